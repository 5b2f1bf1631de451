"""How far a sweep has come."""

import contextlib
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from meshsweep.display.overview import IN_FLIGHT, UNDER_WAY, JobState, Overview, Standings, has_rounds, result_of
from meshsweep.errors import InputError
from meshsweep.launch.control import refresh_statuses
from meshsweep.plan.estimate import run_wall_s
from meshsweep.results.attempt import CONFIG_FILE, LOG_FILE, read_attempt
from meshsweep.results.outcome import status_row
from meshsweep.results.tree import Tree
from meshsweep.results.words import mixed_hardware, status_counts
from meshsweep.spec.job import Job
from meshsweep.spec.run import Row, Run
from meshsweep.table.frames import records, to_frame

COUNT_COLUMNS = ("gpus", "status", "cause", "runs", "gpu_hours")


@dataclass(frozen=True)
class Progress:
    runs: list[Row]  # with their results; each also has its `run`, its `folder` and any `attempt`
    benches: list[Row]
    has_workflow: bool

    @property
    def is_going(self) -> bool:
        return self.has_workflow or any(row["status"] in IN_FLIGHT for row in self.runs + self.benches)

    def counts(self) -> list[Row]:
        runs = to_frame(self.runs, ("gpus", "status", "cause", "gpu_hours")).fillna({"cause": ""})
        groups = runs.groupby(["gpus", "status", "cause"], as_index=False)
        return records(groups.agg(runs=("gpu_hours", "size"), gpu_hours=("gpu_hours", "sum")))

    def logs(self, status_or_cause: str) -> list[Path]:
        chosen = [row for row in self.benches + self.runs if status_or_cause in (row["status"], row.get("cause"))]
        return [log for row in chosen if (log := row["folder"] / LOG_FILE).exists()]

    def words(self) -> str:
        done = sum(row["status"] not in UNDER_WAY for row in self.runs)
        hours = sum(row.get("gpu_hours", 0.0) for row in self.runs + self.benches if not row.get("imported"))
        causes = Counter(row["cause"] for row in self.runs if row.get("cause"))
        lines = [
            f"{done} of {len(self.runs)} runs have ended: {status_counts(self.runs)}. {hours:,.2f} GPU-hours spent."
        ]
        lines += (
            [f"Causes: {', '.join(f'{count} {cause}' for cause, count in causes.most_common())}."] if causes else []
        )
        lines += [f"Benches and trials: {status_counts(self.benches)}."] if self.benches else []
        return "\n".join([*lines, *self.remarks()])

    def remarks(self) -> list[str]:
        is_abandoned = not self.has_workflow and any(row["status"] in UNDER_WAY for row in self.runs)
        advice = ["No workflow is running. The command that started the sweep goes on from here."]
        return [*mixed_hardware(self.runs), *advice * is_abandoned]

    def overview(self, tree: Tree) -> Overview:
        """The overview as read from the jobs' folders, which needs no running workflow."""
        config, jobs, results = tree.read_config(), [], {}
        for row in self.runs:
            run: Run = row["run"]
            # An experiment may have left the config since it was planned.
            steps = config.experiments[run.experiment].steps if run.experiment in config.experiments else 0
            state = JobState(str(run.folder), row["gpus"], run_wall_s(run, steps, config.system), row["status"])
            results[run] = row
            jobs.append(state if row.get("imported") else state.as_recorded(row["folder"], row, row.get("attempt")))
        folders = {row["folder"]: row["gpus"] for row in self.benches}
        folders |= dict(_target_jobs(tree))
        jobs += [
            JobState(str(folder.relative_to(tree.root)), gpus).as_recorded(folder) for folder, gpus in folders.items()
        ]
        # The workflow writes the config again with each round that it stages.
        since = tree.config.stat().st_mtime if self.has_workflow else None
        standings = Standings.of(results, config.verified_experiments, tree.root)
        return Overview(jobs, time.time(), since, standings, config.system.device == "cpu", has_rounds(config))


def _target_jobs(tree: Tree) -> Iterator[tuple[Path, int]]:
    """The folders of the targets beside the sweep, each with its GPU count."""
    for pattern in ("layer_costs/*/*", "studies/*/*", "health/*"):
        for path in sorted(tree.root.glob(f"{pattern}/{CONFIG_FILE}")):
            with contextlib.suppress(InputError):
                job = Job.read(path)
                yield path.parent, 0 if job.prediction else job.placement.gpus


def look_at(tree: Tree) -> Progress:
    """A finished run costs two files, its record and its result, since a shared file system is slow to open each."""
    config = tree.read_config()
    runs: list[Row] = [{**row, "run": run, "folder": tree.root / run.folder} for run, row in tree.read_plan().items()]
    # The other runs have their status from the plan, and no job.
    with_jobs = {row["folder"]: row for row in runs if "status" not in row}
    finished = {folder: attempt for folder in with_jobs if (attempt := read_attempt(folder)) and attempt.is_final}
    has_workflow = refresh_statuses(tree, finished)
    for folder, row in with_jobs.items():
        attempt = finished.get(folder) or read_attempt(folder)
        row |= status_row(folder, row["gpus"], attempt) | {"attempt": attempt}
        if row["status"] == "completed":
            row |= result_of(tree, config, row["run"]) | row
            row |= {"system": attempt.hardware.system} if attempt and attempt.hardware else {}
    sizes = {tree.network_job(gpus): gpus for gpus in sorted({row["gpus"] for row in runs})}
    sizes |= {tree.matmul_job(dtype): 1 for dtype in sorted({row["dtype"] for row in runs})}
    sizes |= dict.fromkeys((tree.trial(row["experiment"], row["run_name"]) for row in runs), 1)
    benches = [
        status_row(folder, gpus) | {"folder": folder, "gpus": gpus} for folder, gpus in sizes.items() if folder.exists()
    ]
    return Progress(runs, benches, has_workflow)
