"""The plan of a config."""

from dataclasses import dataclass
from pathlib import Path

from meshsweep.errors import InputError
from meshsweep.export.folder import write_folder
from meshsweep.launch.launcher import Launcher
from meshsweep.launch.nccl_tests import saved_rows
from meshsweep.launch.resolved import Setting, settle_under_profile
from meshsweep.launch.tasks import Tasks
from meshsweep.plan import estimate
from meshsweep.plan.candidates import Candidates, find_candidates
from meshsweep.plan.remarks import untimed_parts
from meshsweep.results.attempt import Attempt
from meshsweep.results.tree import Tree
from meshsweep.spec.run import Row
from meshsweep.spec.settings.config import Config
from meshsweep.spec.settings.loading import LoadedConfig
from meshsweep.spec.tables.columns import PLANNED
from meshsweep.spec.tables.csv_files import versioned


@dataclass(frozen=True)
class Plan:
    setting: Setting
    candidates: Candidates

    @staticmethod
    def of(loaded: LoadedConfig, profile: str) -> "Plan":
        """`profile` is a scheduler's name or its profile's path."""
        setting = settle_under_profile(loaded, profile)
        with loaded.blamed():
            return Plan(setting, find_candidates(setting.config))

    @property
    def config(self) -> Config:
        return self.setting.config

    @property
    def warnings(self) -> list[str]:
        return [*self.candidates.gaps, *untimed_parts(self.config)]

    def write_scripts(self, folder: Path) -> int:
        """Each job's script and its trainer's config, as they would be submitted. Gives the number of jobs."""
        from meshsweep.costs.jobs import layer_tasks

        config, tree, runs = self.config, self.setting.tree, self.candidates.runs
        if folder.resolve() == tree.root.resolve() or Tree(folder).config.exists():
            raise InputError(f"--scripts: {folder} is a results folder, whose jobs' scripts must stay; name another")
        tasks = Tasks(config, tree)
        jobs = [*tasks.benches(runs, saved_rows(config.network_bench.saved)), *map(tasks.training, runs)]
        jobs += [task.trial for task in jobs if task.trial]
        jobs += [
            task for name in config.layer_costs for task in layer_tasks(config, tasks, name, tree.layer_costs(name))
        ]
        launcher = Launcher(self.setting.backend, self.setting.site, config.system.gpus_per_node or 0, tree.private)
        files = {
            str(task.folder.relative_to(tree.root) / name): text
            for task in jobs
            for name, text in launcher.inputs(task, launcher.request(task, Attempt("")))[1].items()
        }
        write_folder(folder, files, ".scripts.json", "name another folder, or delete those files")
        return len(jobs)

    def table(self, left_out: bool) -> tuple[list[Row], list[str]]:
        """The rows and the columns of the runs, or of what is left out."""
        if left_out:
            return [left.to_row() for left in self.candidates.left_out], [*PLANNED, "reason"]
        rows = versioned(run.to_row() | {"system": self.config.system.name} for run in self.candidates.runs)
        return rows, [*PLANNED, "format_version"]

    @property
    def gpu_hours(self) -> float:
        return estimate.gpu_hours(self.config, self.candidates.runs)

    def words(self) -> str:
        hours, runs, left_out = self.gpu_hours, self.candidates.runs, self.candidates.left_out
        unit = "GPU-hours" if self.config.system.device == "cuda" else "GPU-hours (of CPU ranks)"
        cost = f"{hours:,.{2 if hours < 10 else 0}f} {unit}"
        count = f"{len(runs):,} runs"
        if any(experiment.search == "guided" for experiment in self.config.experiments.values()):
            most = estimate.most_runs(self.config, runs)
            count = f"{len(runs):,} candidates, of which the budget allows at most {most:,} runs"
        lines = [
            f"{count}: about {cost}, {estimate.assumptions(self.config.system)}.",
            f"{len(left_out):,} combinations are left out{':' if left_out else '.'}",
        ]
        lines += [f"{count:>8,}  {reason}" for reason, count in self.candidates.reasons]
        return "\n".join([*lines, *self._advice()])

    def _advice(self) -> list[str]:
        from meshsweep.search.remedies import closed_axes

        return closed_axes(self.config, self.candidates.runs)
