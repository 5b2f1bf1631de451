"""Dry runs for a command, and as a check before a sweep submits its runs."""

import json
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

from meshsweep.files import digest, write_json
from meshsweep.logs.verdict import read_verdict
from meshsweep.plan import validity
from meshsweep.plan.fallback import BY_DRY_RUN, TOO_LARGE_FOR_DRY_RUN
from meshsweep.spec.job import Job, Placement
from meshsweep.spec.rules import Rule, first_broken
from meshsweep.spec.run import Row, Run
from meshsweep.spec.settings.system import System
from meshsweep.spec.tables.csv_files import read_own_csv
from meshsweep.spec.tables.measurements import TRIAL_COLUMNS, TRIAL_FILE
from meshsweep.trainers import native

MAX_LAYERS = 1000
MAX_GPUS = 2**16


def _as_native(run: Run) -> Run:
    """The run on one node, with idle settings reset. The built-in trainer runs it, whatever trainer it names."""
    return replace(run.with_layout(run.layout.collapsed(run.shape)), nnodes=1)


def _why_impossible(run: Run, *more: Rule) -> str:
    if run.shape.total_layers > MAX_LAYERS or run.layout.gpus > MAX_GPUS:
        return f"over the limit of {MAX_LAYERS:,} layers or {MAX_GPUS:,} GPUs"
    return first_broken((*validity.RULES, *native.RULES, *more), run) or ""


def checked_dry_run(run: Run) -> Row:
    if reason := _why_impossible(run := _as_native(run)):
        return {"dry_run_error": reason}
    from meshsweep.worker.dry.ranks import dry_run

    return dry_run(run)


def trial_here(run: Run, placement: Placement) -> Row:
    """A trial on this machine's first device, as the same job that an experiment would submit."""
    if reason := _why_impossible(run := _as_native(run), *(native.GPU_RULES if placement.device == "cuda" else ())):
        return {"dry_run_error": reason}
    with tempfile.TemporaryDirectory() as folder:
        (config := Path(folder, "config.yaml")).write_text(Job(placement, trial=run).to_yaml())
        done = subprocess.run([sys.executable, "-m", "meshsweep.worker", config], capture_output=True, text=True)
        if rows := read_own_csv(Path(folder, TRIAL_FILE), TRIAL_COLUMNS):
            return rows[0]
        (log := Path(folder, "log.out")).write_text(done.stdout + done.stderr)
        return {"dry_run_error": read_verdict(log).evidence or f"the worker ended with code {done.returncode}"}


def skipped_by_dry_run(run: Run, system: System, cache: Path) -> Row:
    """The `status` and `evidence` of a run whose dry run fails or needs too much memory; otherwise an empty row."""
    file = cache / f"{digest(run.name, 16)}.json"
    if not file.exists():
        # In a process of its own, since the workflow's has threads and must not fork or import torch.
        done = subprocess.run(
            [sys.executable, "-m", __name__], input=json.dumps(run.to_row()), capture_output=True, text=True
        )
        if done.returncode:
            return {}
        write_json(file, json.loads(done.stdout.splitlines()[-1]))
    found = json.loads(file.read_bytes())
    if error := found.get("dry_run_error"):
        return {"status": "skipped", "evidence": f"{BY_DRY_RUN} failed: {error}"}
    if system.memory_gib and found["dry_run_memory_gib"] > system.memory_gib:
        return {
            "status": "skipped",
            "evidence": f"{TOO_LARGE_FOR_DRY_RUN} {found['dry_run_memory_gib']:.4g} GiB for tensors alone",
        }
    return {}


if __name__ == "__main__":
    print(json.dumps(checked_dry_run(Run.from_row(json.load(sys.stdin)))))
