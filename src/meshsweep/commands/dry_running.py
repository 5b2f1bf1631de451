"""Dry runs of the rows of a table."""

import functools
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from meshsweep.commands.systems import AnySystem, as_system
from meshsweep.errors import InputError
from meshsweep.plan.dry_runs import checked_dry_run, trial_here
from meshsweep.schedulers.local import Local
from meshsweep.spec.job import Job, Placement, read_run
from meshsweep.spec.run import Row, Run
from meshsweep.spec.settings.cluster import Cluster
from meshsweep.spec.tables.measurements import DRY_RUN_COLUMNS, TRIAL_COLUMNS
from meshsweep.table.source import Source


def device_here(path: Path, system: AnySystem | None) -> Placement:
    """The device for trials: the system's, else a CPU rank if the run's config.yaml has those, else this machine's."""
    if system is None and path.suffix in (".yaml", ".yml") and (placement := Job.read(path).placement).device == "cpu":
        return replace(placement, gpus=1, nnodes=1)
    described, gpus = as_system(system or "local"), Local(Cluster()).find_site().gpus
    if described.device == "cuda" and not gpus:
        raise InputError(f"--on-device: {described.name} has GPUs and this machine has none; run this on a GPU node")
    if gpus and described.device != "cpu":
        return Placement("cuda", 1)
    return Placement("cpu", 1, memory_gib=described.memory_gib, threads=described.threads_per_rank)


def dry_run_table(
    path: Path, say: Callable[[str], None], device: Placement | None = None
) -> tuple[list[Row], list[str]]:
    """The rows and columns of a run table, or of a run's config.yaml, with those of the dry runs."""
    added = [*TRIAL_COLUMNS] if device else DRY_RUN_COLUMNS
    measure = functools.partial(trial_here, placement=device) if device else checked_dry_run
    runs: list[Run | None]
    if path.suffix in (".yaml", ".yml"):
        only_run = read_run(path)
        runs, rows, columns, problems = [only_run], [only_run.to_row()], list(only_run.to_row()), {}
    else:
        sheet, runs = Source(path).planned()
        rows, columns, problems = sheet.rows, sheet.columns, sheet.problems
    for index, run in enumerate(runs):
        found = measure(run) if run else {"dry_run_error": problems[index]}
        rows[index] |= dict.fromkeys([*DRY_RUN_COLUMNS, *TRIAL_COLUMNS]) | found
        say(f"{index + 1} of {len(runs)}: {rows[index]['dry_run_error'] or 'ran'}")
    return rows, list(dict.fromkeys([*columns, *added]))
