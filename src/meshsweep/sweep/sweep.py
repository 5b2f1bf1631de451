"""The training runs of one invocation, round by round."""

import contextlib
import functools
import itertools
import shutil
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from meshsweep.errors import InputError
from meshsweep.files import write_atomic
from meshsweep.importing.earlier import Earlier
from meshsweep.launch.launcher import Task
from meshsweep.launch.nccl_tests import saved_rows
from meshsweep.plan.candidates import find_candidates, with_measured
from meshsweep.plan.dry_runs import skipped_by_dry_run
from meshsweep.plan.remarks import untimed_parts
from meshsweep.results.attempt import RESULT_FILE, VERDICT_FILE, read_attempt
from meshsweep.results.parity import with_parity
from meshsweep.results.summary import read_results
from meshsweep.results.tree import read_planned
from meshsweep.search.rounds import next_round
from meshsweep.spec.run import Row, Run, contest_of
from meshsweep.spec.tables.csv_files import to_csv, write_run_table
from meshsweep.spec.tables.measurements import ATTEMPT_FILE, NETWORK_COLUMNS
from meshsweep.sweep.invocation import Invocation
from meshsweep.sweep.job_list import JobInputs, write_job_list
from meshsweep.sweep.plan_files import PlanFiles, plan_digest, was_planned_for
from meshsweep.sweep.supervisor import say


class Sweep:
    """Whether a job needs running is decided here, from its folder. Snakemake's own records play no part in that.

    A round that has runs is never planned again within a plan. Only the last, empty one is, when a result changes.
    """

    def __init__(self, invocation: Invocation) -> None:
        self.invocation = invocation
        self.config, self.tree = invocation.config, invocation.tree
        candidates = find_candidates(self.config)
        self._earlier = Earlier(self.config)
        self.candidates = with_measured(candidates, self.config, self._measured_before())
        self.saved_network = saved_rows(self.config.network_bench.saved)
        self._borrowed = [list(self._earlier.results.values()), list(self.saved_network.values())]
        self._task = functools.cache(invocation.tasks.training)
        self.gpu_counts = list(dict.fromkeys((run.experiment, run.layout.gpus) for run in self.candidates.runs))
        self.benches = self._benches()
        self.files = PlanFiles.stored(self.tree)
        self._rounds = self._finished_rounds()
        self.is_finished = bool(self._rounds) or not self.config.experiments
        self.pending: dict[Path, Task] = {}
        if not self.is_finished:
            self.files, self._rounds = PlanFiles.new(self.tree), [self._first_round()]
            self.pending = {task.folder: task for task in invocation.unfinished(self._tasks_of(0))}
        self._round_of: dict[Path, int] = {}
        for number in range(len(self._rounds)):
            self._note_round(number)
        # Runs outside `limit` that were measured before may add a GPU count.
        self.gpu_counts += sorted({(run.experiment, run.layout.gpus) for run in self.runs()} - set(self.gpu_counts))

    @property
    def network_counts(self) -> list[int]:
        return sorted({gpus for _, gpus in self.gpu_counts}) if self.config.network_bench.enabled else []

    def _benches(self) -> list[Task]:
        return self.invocation.tasks.benches(self.candidates.runs, self.saved_network)

    def _tasks(self, runs: Mapping[Run, Row]) -> list[Task]:
        """A row that has its status from the plan is never run."""
        return [self._task(run) for run, row in runs.items() if "status" not in row]

    def _with_trials(self, number: int) -> list[Task]:
        tasks = self._tasks_of(number)
        return [*(task.trial for task in tasks if task.trial), *tasks]

    def _tasks_of(self, number: int) -> list[Task]:
        return [*(self.benches if number == 0 else []), *self._tasks(self._rounds[number])]

    def _note_round(self, number: int) -> None:
        self._round_of |= {task.folder: number for task in self._with_trials(number)}

    def _next_round(self, results: Mapping[Run, Row]) -> dict[Run, Row]:
        chosen = next_round(self.config, self.candidates.runs, results, list(self._earlier.results.items()))
        for run in (run for run, row in chosen.items() if "status" not in row):
            chosen[run] |= self._in_place_of(run, is_checking=bool(results))
        return chosen

    def _in_place_of(self, run: Run, is_checking: bool) -> Row:
        """The row that spares a run its job: an imported result, or a dry run's objection. Empty if it has finished."""
        found = self._earlier.result_of(run)
        wants_check = is_checking and self.config.experiments[run.experiment].dry_run is True
        if not (found or wants_check) or not self.invocation.unfinished([self._task(run)]):
            return {}
        if found.get("status") == "oom":
            self.invocation.proofs.add(run)
        if not found:
            say(f"dry run of {run.folder}")
        return found or skipped_by_dry_run(run, self.config.system, self.tree.private / "dry_runs")

    def _first_round(self) -> dict[Run, Row]:
        """A guided search goes on from the runs that it has begun, and from the imported ones."""
        begun: dict[Run, Row] = {}
        for name in (name for name, experiment in self.config.experiments.items() if experiment.search == "guided"):
            folders = {path.parent.name for path in (self.tree.root / name).glob(f"*/*/{ATTEMPT_FILE}")}
            planned = [run for run in self.candidates.runs if run.experiment == name]
            contests = set(map(contest_of, planned))
            smaller = {
                run: {"fallback_of": row["fallback_of"]}
                for run, row in (self._stored_plan() if self.config.experiments[name].fallback else {}).items()
                if "fallback_of" in row and contest_of(run) in contests and run.trainer == planned[0].trainer
            }
            planned += smaller
            for run in [*planned, *(replace(run, repeat=1) for run in planned if run.name in folders)]:
                attempt = read_attempt(self.tree.root / run.folder) if run.name in folders else None
                if (attempt and self._task(run).is_measured_by(attempt)) or self._earlier.result_of(run):
                    begun[run] = smaller.get(run, {}) | self._in_place_of(run, is_checking=False)
        resumed = {run.experiment for run in begun}
        fresh = {run: row for run, row in self._next_round({}).items() if run.experiment not in resumed}
        return fresh | begun | self._measured_outside_limit()

    def _finished_rounds(self) -> list[Mapping[Run, Row]]:
        """The stored plan's rounds, if it is that of this config and leaves nothing to do."""
        paths = list(itertools.takewhile(Path.exists, map(self.files.round, itertools.count())))
        try:
            if not was_planned_for(self.tree, self.config, self._borrowed):
                return []
            rounds: list[Mapping[Run, Row]] = [read_planned(path) for path in paths]
            is_whole = read_planned(self.tree.plan).keys() == {run for runs in rounds for run in runs}
        except InputError:
            # Planning again writes each of these files anew.
            return []
        if len(rounds) < 2 or rounds[-1] or not is_whole:
            return []
        for run, row in (pair for runs in rounds for pair in runs.items()):
            if row.get("status") == "oom":
                self.invocation.proofs.add(run)
        tasks = [*self.benches, *(task for runs in rounds for task in self._tasks(runs))]
        return [] if self.invocation.unfinished(tasks) else rounds

    def _measured_outside_limit(self) -> dict[Run, Row]:
        """The finished runs outside `limit`, so that slices which are run one after another add up to one summary."""
        measured = [run for run in self.candidates.outside_limit if read_attempt(self.tree.root / run.folder)]
        unfinished = {task.folder for task in self.invocation.unfinished(map(self._task, measured))}
        return {run: {} for run in measured if self._task(run).folder not in unfinished}

    def _stored_plan(self) -> dict[Run, Row]:
        with contextlib.suppress(InputError):
            return self.tree.read_plan()
        return {}

    def _measured_before(self) -> list[Run]:
        """The imported and the attempted runs, which only `all_axes` needs. Fallbacks are left out, and replanned."""
        if not any(experiment.all_axes for experiment in self.config.experiments.values()):
            return []
        own = (run for run, row in self._stored_plan().items() if not row.get("fallback_of"))
        return [*self._earlier.results, *(run for run in own if (self.tree.root / run.folder / ATTEMPT_FILE).exists())]

    def _measured_elsewhere(self) -> list[str]:
        """What to say of finished runs whose system or partition is not that of this config."""
        now = self.config.system.hardware(
            self.config.cluster.partition if self.invocation.setting.backend.has_queue else None
        )
        folders = [folder for folder in self.run_folders() if folder not in self.pending]
        earlier = Counter(
            f"{then.system} (partition {then.partition or 'not named'})"
            for attempt in map(read_attempt, folders)
            if attempt and (then := attempt.hardware) and not then.is_described_by(now)
        )
        advice = "For other hardware, name another results folder"
        return [
            f"{count} runs keep the name and the figures of the system that they were measured on, {place}. {advice}"
            for place, count in earlier.items()
        ]

    def _dropped(self) -> list[str]:
        """What to say of the runs that the config before this one planned and this one does not."""
        planned = {run.folder for run in (*self.candidates.runs, *self.candidates.outside_limit)}
        attempts = [
            read_attempt(self.tree.root / run.folder)
            for run, row in self._stored_plan().items()
            if run.folder not in planned and not any(map(row.get, ("fallback_of", "probes", "repeat")))
        ]
        counts = {
            "leave the summary; 'meshsweep import' still reads their folders": [a for a in attempts if a and a.verdict],
            "may still be queued; 'meshsweep cancel' ends them": [a for a in attempts if a and a.is_open],
        }
        return [f"{len(runs)} runs that are no longer in the config {text}" for text, runs in counts.items() if runs]

    def round_file(self, number: int | str) -> Path:
        return self.files.round(number)

    def round(self, number: int) -> Mapping[Run, Row]:
        return self._rounds[number] if number < len(self._rounds) else {}

    @property
    def open_round(self) -> int:
        """The first round after round 0 that has no runs, so far."""
        return next(number for number in itertools.count(1) if not self.round(number))

    def runs(self) -> list[Run]:
        """The runs of every round so far that have a folder."""
        return [run for runs in self._rounds for run, row in runs.items() if "status" not in row]

    def finished_tasks(self) -> list[Task]:
        """The jobs of the rounds so far that earlier invocations have finished."""
        tasks = (task for number in range(len(self._rounds)) for task in self._with_trials(number))
        return [task for task in tasks if task.folder not in self.pending]

    def run_folders(self, experiment: str | None = None, gpus: int | str | None = None) -> list[Path]:
        runs = (run for run in self.runs() if experiment in (None, run.experiment))
        return [self._task(run).folder for run in runs if gpus is None or run.layout.gpus == int(gpus)]

    def gpu_counts_of(self, experiment: str) -> list[int]:
        return [gpus for name, gpus in self.gpu_counts if name == experiment]

    def inputs_of_round(self, number: int) -> list[Path]:
        """A round that has its runs is only written out again, and needs nothing."""
        if self.round(number):
            return []
        results = [folder / RESULT_FILE for folder in self.run_folders()]
        return [*map(self.round_file, range(number)), *results]

    def inputs_of(self, folder: Path) -> list[Any]:
        """The input files of the rule of a run or a bench."""
        if not self.invocation.supervisor.expects(folder):
            self._expect_unplanned(folder)
        size = folder.parent.name.removesuffix("_GPUS")
        network = self.tree.network_table(size) if size.isdigit() and int(size) in self.network_counts else None
        job_list = self.files.jobs(self._round_of[folder]) if folder in self._round_of else None
        inputs = JobInputs(job_list, network, *self.trial_verdicts(folder))
        return self.invocation.declare_inputs(folder, inputs, folder in self.pending)

    def trial_verdicts(self, folder: Path) -> list[Path]:
        """The verdict file of a run's trial, if one is due or was made for this plan."""
        trial = self.tree.trial(folder.parents[1].name, folder.name)
        is_planned = trial != folder and trial in self._round_of
        return (
            [trial / VERDICT_FILE] if is_planned and (trial in self.pending or (trial / VERDICT_FILE).exists()) else []
        )

    def _expect_unplanned(self, folder: Path) -> None:
        """A target may name a run of a later round before that round is planned."""
        known = (*self.candidates.runs, *self.candidates.outside_limit, *self._stored_plan())
        runs = [
            run for run in known if run.experiment in self.config.experiments and self.tree.root / run.folder == folder
        ]
        if not runs:
            raise InputError(f"{folder}: the config has no such job; 'meshsweep plan' lists its runs")
        self.invocation.unfinished([self._task(runs[0])])

    def write_first_round(self) -> str:
        dropped = self._dropped()
        self.invocation.stage(list(self.pending.values()))
        for warning in [*self.candidates.gaps, *untimed_parts(self.config), *dropped, *self._measured_elsewhere()]:
            say(f"warning: {warning}")
        for run, row in self.round(0).items():
            # The first round is planned before any work may be done, so its dry runs end in verdicts.
            is_due = "status" not in row and self._task(run).folder in self.pending
            if is_due and (found := self._in_place_of(run, is_checking=True)):
                self.invocation.skip(self._task(run), found["evidence"])
        for folder in self.tree.private.glob("rounds-*"):
            if folder != self.files.folder:
                shutil.rmtree(folder)
        write_run_table(self.files.earlier, [run.to_row() | row for run, row in self._earlier.results.items()])
        saved = [row for rows in self.saved_network.values() for row in rows]
        write_atomic(self.files.saved_network, to_csv(saved, list(NETWORK_COLUMNS)))
        self.tree.update_state(digest=plan_digest(self.config, self._borrowed), rounds=self.files.folder.name)
        return self._write(0)

    def write_round(self, number: int) -> str:
        if not self.round(number):
            plans = [self.round_file(earlier) for earlier in range(number)]
            results = read_results(plans, [folder / RESULT_FILE for folder in self.run_folders()])
            chosen = self._next_round(with_parity(results, self.config.verified_experiments, self.tree.root))
            tasks = self.invocation.unfinished(self._tasks(chosen))
            self.invocation.stage(tasks)
            self.pending |= {task.folder: task for task in tasks}
            self._rounds[number:] = [chosen]
            self._note_round(number)
        return self._write(number)

    def _write(self, number: int) -> str:
        rounds = [list(self._with_run_columns(runs).values()) for runs in self._rounds]
        tasks = [task for task in self._with_trials(number) if task.folder in self.pending]
        write_run_table(self.tree.plan, [row for rows in rounds for row in rows])
        write_job_list(self.files.jobs(number), tasks)
        write_run_table(self.round_file(number), rounds[number])
        return f"{len(rounds[number])} runs; {len(tasks)} jobs to do"

    def _with_run_columns(self, runs: Mapping[Run, Row]) -> dict[Run, Row]:
        # A run that only probes what fits competes with no other.
        axes = {
            name: experiment.longest and experiment.longest.axis for name, experiment in self.config.experiments.items()
        }
        system = self.config.system.name
        return {
            run: row | run.to_row() | {"system": system, "probes": axes[run.experiment]} for run, row in runs.items()
        }
