"""Rules for the project as a whole."""

import ast
import re
import subprocess
import sys

import pytest
from support import ROOT, Project

SOURCE = ROOT / "src" / "meshsweep"


def imports_of(path):
    nodes = list(ast.walk(ast.parse(path.read_text())))
    plain = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    return plain + [node.module for node in nodes if isinstance(node, ast.ImportFrom)]


def modules_after(statement):
    code = f"import sys\n{statement}\nprint(*sys.modules)"
    return set(subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split())


@pytest.mark.slow
def test_only_the_worker_and_the_reader_of_the_library_import_torch():
    users = {
        path.relative_to(SOURCE).parts[0]
        for path in SOURCE.rglob("*.py")
        if path.parent.name != "templates" and any(name.startswith("torch") for name in imports_of(path))
    }
    assert users == {"worker", "spec"}
    assert "torch" not in modules_after(
        "import meshsweep.sweep.hooks, meshsweep.report.of_sweep, meshsweep.search.conclusions"
    )


@pytest.mark.slow
def test_the_worker_needs_only_torch_yaml_and_the_standard_library():
    entries = ("nodes.node", "training.train", "benches.network", "benches.matmul", "benches.layers")
    loaded = modules_after("\n".join(f"import meshsweep.worker.{entry}" for entry in entries))
    own = [SOURCE.parent.joinpath(*name.split(".")) for name in loaded if name.startswith("meshsweep")]
    files = [path / "__init__.py" if path.is_dir() else path.with_suffix(".py") for path in own]
    needed = {name.partition(".")[0] for file in files for name in imports_of(file)}
    assert needed - sys.stdlib_module_names == {"meshsweep", "torch", "yaml"}


def test_help_loads_nothing_heavy():
    assert not modules_after("import meshsweep.cli.main") & {"numpy", "pydantic", "snakemake", "matplotlib"}


def test_the_generated_files_are_current():
    done = subprocess.run(
        [sys.executable, ROOT / "scripts" / "write_reference.py", "--check"], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr


def test_every_link_of_the_manual_leads_somewhere():
    for page in (
        ROOT / "README.md",
        ROOT / "CHANGELOG.md",
        ROOT / "config" / "README.md",
        *(ROOT / "docs").glob("*.md"),
    ):
        for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / name if name else page
            assert target.exists(), f"{page.name}: {name}"
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else [""]
            anchors = [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]
            assert anchor in anchors, f"{page.name}: {name}#{anchor}"


def test_every_column_and_command_is_in_the_manual():
    from meshsweep.cli.main import app
    from meshsweep.spec.tables.columns import COLUMNS

    columns, commands = ((ROOT / "docs" / name).read_text() for name in ("columns.md", "commands.md"))
    assert [name for name in COLUMNS if f"`{name}`" not in columns] == []
    names = [
        own.name or own.callback.__name__
        for group in app.registered_groups
        for own in group.typer_instance.registered_commands
    ]
    assert [name for name in names if not re.search(rf"`meshsweep (\w+ )?{name}\b", commands)] == []


@pytest.mark.slow
def test_the_wheel_runs_a_sweep_outside_the_checkout(tmp_path):
    project = Project(tmp_path / "user")
    project.call(sys.executable, "-m", "pip", "install", "--no-deps", "--quiet", "--target", tmp_path / "site", ROOT)
    project.env |= {"PYTHONPATH": str(tmp_path / "site"), "PATH": f"{tmp_path}/site/bin:{project.env['PATH']}"}
    assert str(tmp_path) in project.call(sys.executable, "-c", "import meshsweep; print(meshsweep.__file__)").stdout
    project.meshsweep("init")
    project.meshsweep("run", "--config", "experiments={demo: {gpus: 1, micro_batch_size: 4}}")
    assert [row["status"] for row in project.summary()] == ["completed"]
    assert (project.folder / "profiles" / "slurm" / "config.yaml").exists()
    assert 'id="answer"' in (project.results / "report.html").read_text()
