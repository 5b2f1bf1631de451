import contextlib
import importlib.util
import os
import shutil
import signal
import tempfile
from pathlib import Path

import pytest
from support import ROOT, TESTS, Project, require, wait_for

if importlib.util.find_spec("hypothesis"):
    from hypothesis import settings

    settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
    settings.load_profile("seeded")
else:
    # A GPU machine may have only torch, PyYAML and pytest.
    collect_ignore = [path for path in TESTS.rglob("test_*.py") if path.name != "test_gpu.py"]


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """The demo takes minutes, so the tests that read it share one process. xdist starts that group first."""
    for item in items if config.pluginmanager.hasplugin("xdist") else ():
        if "demo" in item.fixturenames:
            item.add_marker(pytest.mark.xdist_group("demo"))


@pytest.fixture(scope="session", autouse=True)
def _ctrl_c():
    """A shell's `&` starts the tests with SIGINT ignored, and the commands that they interrupt would inherit that."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture
def project(tmp_path):
    """A folder to run commands in, whose name a careless shell would trip over."""
    project = Project(tmp_path / "my sweep's 100%j")
    yield project
    project.end_processes()


@pytest.fixture(scope="session")
def data():
    folder = Path(os.environ.get("MESHSWEEP_DATA", ROOT.parent / "shared" / "data"))
    why_not = "the reference data is not here; set MESHSWEEP_DATA to its folder"
    if not folder.exists():
        (pytest.fail if os.environ.get("CI") and os.environ.get("MESHSWEEP_REQUIRE_TOOLS") else pytest.skip)(why_not)
    return folder


@contextlib.contextmanager
def _cluster(**options):
    from meshsweep.rehearsal.cluster import PACKAGES, RehearsalCluster, missing_programs

    require(not missing_programs(), f"SLURM is not installed: apt-get install {PACKAGES}")
    # pytest's own folders have paths too long for a socket.
    cluster = RehearsalCluster(Path(tempfile.mkdtemp(prefix="slurm-")))
    cluster.start(**options)
    yield cluster
    cluster.stop()
    shutil.rmtree(cluster.folder)


@pytest.fixture(scope="session")
def _shared_cluster():
    with _cluster() as running:
        yield running


@pytest.fixture
def cluster(_shared_cluster, project):
    """Left empty and whole, since one job of a failed test would block every later test that needs all the nodes."""
    yield _shared_cluster
    # A workflow that still ran would submit again.
    project.end_processes()
    call = _shared_cluster.call
    call("scancel", "--me")
    call("scontrol", "update", "nodename=n[1-3]", "state=resume", check=False)
    wait_for(lambda: not call("squeue", "--noheader").stdout)


@pytest.fixture
def start_cluster():
    """For a test that needs a cluster of another kind."""
    with contextlib.ExitStack() as stack:
        yield lambda **options: stack.enter_context(_cluster(**options))


@pytest.fixture(scope="session")
def demo(tmp_path_factory):
    """The demo, run once with plain `snakemake` in the checkout."""
    project = Project(tmp_path_factory.mktemp("demo"))
    project.output = project.call("snakemake", "--cores", "all", "--config", f"results={project.results}", cwd=ROOT)
    return project


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    require(shutil.which("chromium"), "Chromium is not installed: apt-get install chromium")
    with sync_playwright() as playwright:
        own = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        yield own
        own.close()


@pytest.fixture
def visit(browser):
    """Opens a file, and fails the test if the page errs or asks for anything."""
    page, troubles = browser.new_page(viewport={"width": 1300, "height": 900}), []
    page.on("console", lambda message: message.type == "error" and troubles.append(message.text))
    page.on("pageerror", troubles.append)
    page.on("dialog", troubles.append)
    page.on(
        "request", lambda request: request.url.startswith(("file:", "data:", "blob:")) or troubles.append(request.url)
    )

    def opened(path, view=""):
        page.goto(path.as_uri() + view)
        if path.name != "all.html":
            page.wait_for_selector("body.ready")
        return page

    yield opened
    page.close()
    assert not troubles


@pytest.fixture
def no_figures(monkeypatch):
    """They take most of a report's time."""
    monkeypatch.setattr("meshsweep.report.page._pictures", lambda *_: [])
