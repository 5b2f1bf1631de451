"""Using meshsweep as a user does: through its commands."""

import contextlib
import csv
import importlib.util
import io
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest
import yaml

from meshsweep.spec.models.blocks import mtp_blocks
from meshsweep.spec.models.counts import block_totals
from meshsweep.spec.tables.csv_files import read_own_csv

TESTS = Path(__file__).parent
ROOT = TESTS.parent
# A stand-in for a trainer, for tests of the workflow: it starts at once, where torch takes seconds.
STEPS = 'for step in 1 2 3 4; do echo "step $step took 0.{micro_batch_size}5"; done'
PATTERN = r"step (?P<step>\d+) took (?P<step_time_s>\S+)"
IS_FIRST_ATTEMPT = "[ ! -d {run_dir}/attempts ]"


def thorough(*values, **options):
    """A case that only `test.sh --all` runs."""
    return pytest.param(*values, marks=pytest.mark.thorough, **options)


def require(is_there, why_not):
    if not is_there:
        (pytest.fail if os.environ.get("MESHSWEEP_REQUIRE_TOOLS") else pytest.skip)(why_not)


def wait_for(condition, timeout_s=90):
    deadline = time.monotonic() + timeout_s
    while not (found := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.1)
    return found


def python_without_meshsweep(folder):
    """An environment with a link to every other package."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder / "bare"], check=True)
    (packages,) = (folder / "bare").glob("lib/*/site-packages")
    for path in Path(importlib.util.find_spec("torch").origin).parents[1].iterdir():
        if "meshsweep" not in path.name and path.suffix != ".pth":
            (packages / path.name).symlink_to(path)
    return str(folder / "bare/bin/python")


def mtp_count(shape):
    """The weights of multi-token prediction, which `parameters` leaves out."""
    return sum(sum(block_totals(block, 1).weights) for block in mtp_blocks(shape))


def rows_in(text):
    return list(csv.DictReader(io.StringIO(text)))


def scripted(before="", **settings):
    """An experiment whose runs do `before`, and then print their steps."""
    options = {"command": f"{before}\n{STEPS}", "pattern": PATTERN}
    sizes = {
        "model": "llama-tiny",
        "gpus": 1,
        "seq_len": 16,
        "global_batch_size": 16,
        "micro_batch_size": 1,
        "steps": 4,
    }
    return {"trainer": "command", "trainer_options": options, **sizes, **settings}


def native(**settings):
    sizes = {"gpus": 1, "seq_len": 16, "global_batch_size": 4, "micro_batch_size": 2, "tp": 1, "pp": 1, "steps": 3}
    return {"model": "llama-tiny", **sizes, **settings}


class Project:
    def __init__(self, folder):
        self.folder, self.results = folder, folder / "results"
        self.env = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
        self._started = []
        folder.mkdir(exist_ok=True)

    def configure(self, experiments, **sections):
        defaults = {"system": {"device": "cpu", "gpus_per_node": 4, "peak_tflops": 1}, "network_bench": False}
        (self.folder / "sweep.yaml").write_text(
            yaml.safe_dump(defaults | sections | {"experiments": experiments}, sort_keys=False)
        )

    def call(self, *command, code=0, cwd=None):
        done = subprocess.run(
            list(map(str, command)),
            cwd=cwd or self.folder,
            env=os.environ | self.env,
            capture_output=True,
            text=True,
            timeout=600,
        )
        assert done.returncode == code, done.stdout[-3000:] + done.stderr[-3000:]
        return done

    def meshsweep(self, *arguments, code=0):
        return self.call("meshsweep", *arguments, code=code)

    def table(self, *arguments, code=0):
        return rows_in(self.meshsweep(*arguments, code=code).stdout)

    def command(self, profile, arguments):
        return [
            "meshsweep",
            "run",
            *arguments,
            "--configfile",
            "sweep.yaml",
            *(["--profile", ROOT / "profiles" / profile] if profile else []),
        ]

    def run(self, *arguments, profile=None, code=0):
        return self.call(*self.command(profile, arguments), code=code)

    def measure(self, *arguments, profile=None):
        """Runs as far as the summary. The recommendations and the report take a third of a small sweep's time."""
        return self.run("summarize_all", *arguments, profile=profile)

    def spawn(self, *command):
        with (self.folder / "workflow.log").open("a") as log:
            environment = os.environ | self.env
            self._started.append(
                subprocess.Popen(list(map(str, command)), cwd=self.folder, env=environment, stdout=log, stderr=log)
            )
        return self._started[-1]

    def adopt(self, process):
        """It is ended with the test."""
        self._started.append(process)

    def start(self, profile=None):
        return self.spawn(*self.command(profile, ()))

    def end_processes(self):
        for process in self._started:
            process.kill()
            process.wait()

    def summary(self):
        return read_own_csv(self.results / "global_summary.csv")

    def by_experiment(self):
        return {row["experiment"]: row for row in self.summary()}

    def folders(self, experiment="*"):
        return sorted(self.results.glob(f"{experiment}/*_GPUS/dp-*"))

    def running(self, experiment="*"):
        """The folders whose status says so."""
        files = (folder / "status.txt" for folder in self.folders(experiment))
        return [file.parent for file in files if file.exists() and file.read_text() == "running\n"]

    def workers(self):
        """The processes that work in one of this project's job folders."""
        import psutil

        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                found += [process] if Path(process.cwd()).is_relative_to(self.results) else []
        return found
