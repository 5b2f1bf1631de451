"""The one table of what has moved or been renamed since a release, and the import hook that serves the old names."""

import importlib
import importlib.abc
import importlib.machinery
import sys
from collections.abc import Sequence
from types import ModuleType
from typing import Any

# From the old place to the new one, without `meshsweep.`. A line is for a whole module, or for one `module:name`.
MOVED = {
    "cli.output:spare": "files:refuse_to_overwrite",
    "files:read_text": "text:read_text",
    "importing.logged_settings": "parse.logged_settings",
    "launch.allocation": "launch.schedulers.allocation",
    "launch.attempt": "results.attempt",
    "launch.backend": "launch.schedulers.backend",
    "launch.judge": "results.judge",
    "launch.local": "launch.schedulers.local",
    "launch.pbs": "launch.schedulers.pbs",
    "launch.places": "launch.schedulers.registry",
    "launch.slurm": "launch.schedulers.slurm",
    "launch.slurm:sbatch_options": "launch.schedulers.slurm_options:sbatch_options",
    "launch.slurm:srun": "launch.schedulers.slurm_options:srun",
    "launch.slurm_site": "launch.schedulers.slurm_site",
    "parse.trace_ranks:PROFILE_COLUMNS": "spec.tables.measurements:PROFILE_COLUMNS",
    "parse.trace_ranks:PROFILE_FILE": "spec.tables.measurements:PROFILE_FILE",
    "parse.trace_ranks:TRACE_COLUMNS": "spec.tables.measurements:TRACE_COLUMNS",
    "plan.rounds": "search.rounds",
    "predict.fitting:LEEWAY": "predict.time_fit:LEEWAY",
    "predict.habits:telling_ranks": "predict.habits:candidate_peak_ranks",
    "predict.prediction:objection": "predict.prediction:why_unpredictable",
    "report.answer": "results.ranking",
    "report.answer:caveats": "results.words:caveats",
    "report.answer:closing_words": "results.words:closing_words",
    "report.answer:layout_words": "results.words:layout_words",
    "report.answer:status_counts": "results.words:status_counts",
    "report.answer:workload_titles": "results.words:workload_titles",
    "report.comparison": "results.comparison",
    "report.sections": "report.page",
    "search.guided:contest_of": "spec.run:contest_of",
    "spec.anatomy": "spec.models.anatomy",
    "spec.axes": "spec.settings.values",
    "spec.cluster": "spec.settings.cluster",
    "spec.columns": "spec.tables.columns",
    "spec.config": "spec.settings.config",
    "spec.config_files": "spec.settings.loading",
    "spec.counts": "spec.models.counts",
    "spec.experiment": "spec.settings.experiment",
    "spec.families": "spec.models.families",
    "spec.families.gpt": "spec.models.families.gpt",
    "spec.families.llama": "spec.models.families.llama",
    "spec.families.t5": "spec.models.families.t5",
    "spec.families.vit": "spec.models.families.vit",
    "spec.layer_settings": "spec.settings.targets",
    "spec.longest_settings": "spec.settings.strategies",
    "spec.measurements": "spec.tables.measurements",
    "spec.model": "spec.models.shape",
    "spec.model_source": "spec.settings.model_source",
    "spec.rates": "spec.run",
    "spec.search_settings": "spec.settings.strategies",
    "spec.study": "spec.settings.study",
    "spec.system": "spec.settings.system",
    "spec.table": "spec.tables.csv_files",
    "spec.tuning": "spec.settings.tuning",
    "spec.validation": "spec.settings.validation",
    "spec.yaml_file": "spec.settings.yaml_file",
    "sweep.conclusions": "search.conclusions",
    "sweep.control": "launch.control",
    "sweep.doctor": "launch.doctor",
    "sweep.dry_runs": "plan.dry_runs",
    "sweep.dry_runs:objection": "plan.dry_runs:skipped_by_dry_run",
    "sweep.earlier": "importing.earlier",
    "sweep.harvest": "results.harvest",
    "sweep.lock": "launch.lock",
    "sweep.nccl_tests": "launch.nccl_tests",
    "sweep.outcome": "results.outcome",
    "sweep.outcome:standing": "results.outcome:status_row",
    "sweep.parity": "results.parity",
    "sweep.progress": "launch.progress",
    "sweep.setting": "launch.setting",
    "sweep.stages:parse_traces": "results.profile:parse_traces",
    "sweep.staging": "launch.staging",
    "sweep.summary": "results.summary",
    "sweep.summary:summary_rows": "search.conclusions:summary_rows",
    "sweep.tasks": "launch.tasks",
    "sweep.tree": "results.tree",
    "worker.collectives": "worker.devices.collectives",
    "worker.device": "worker.devices.device",
    "worker.environment": "worker.nodes.environment",
    "worker.fingerprints": "worker.training.fingerprints",
    "worker.kernels": "worker.devices.kernels",
    "worker.layer_point": "worker.benches.layer_point",
    "worker.layers": "worker.benches.layers",
    "worker.matmul": "worker.benches.matmul",
    "worker.memory": "worker.devices.memory",
    "worker.models.block:FeedForward": "worker.models.feed_forward:FeedForward",
    "worker.network": "worker.benches.network",
    "worker.node": "worker.nodes.node",
    "worker.noise": "worker.training.noise",
    "worker.optimizer": "worker.training.optimizer",
    "worker.processes": "worker.nodes.processes",
    "worker.rank": "worker.nodes.rank",
    "worker.rendezvous": "worker.nodes.rendezvous",
    "worker.share": "worker.training.share",
    "worker.stage": "worker.training.stage",
    "worker.timing": "worker.benches.timing",
    "worker.train": "worker.training.train",
    "worker.trainer": "worker.training.trainer",
    "worker.watch": "worker.nodes.watch",
}
_PREFIX = "meshsweep."
_OLD_MODULES = {_PREFIX + place.partition(":")[0] for place in MOVED}


def _serve_old_names(module: ModuleType) -> None:
    old = module.__name__.removeprefix(_PREFIX)

    def look_up(name: str) -> Any:
        place = MOVED.get(f"{old}:{name}") or (old in MOVED and not name.startswith("__") and f"{MOVED[old]}:{name}")
        if not place:
            raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}")
        new_module, _, new_name = place.partition(":")
        return getattr(importlib.import_module(_PREFIX + new_module), new_name)

    vars(module)["__getattr__"] = look_up
    if old in MOVED:
        # For `from module import *`.
        names = {name for name in vars(importlib.import_module(_PREFIX + MOVED[old])) if not name.startswith("_")}
        names |= {place.partition(":")[2] for place in MOVED if place.startswith(f"{old}:")}
        vars(module)["__all__"] = sorted(names)


class _Loader(importlib.abc.Loader):
    """Runs the module's own file, if it still has one."""

    def __init__(self, of_file: Any) -> None:
        self._of_file = of_file

    def exec_module(self, module: ModuleType) -> None:
        if self._of_file:
            self._of_file.exec_module(module)
        _serve_old_names(module)

    def __getattr__(self, name: str) -> Any:
        # `python -m` and tracebacks ask a loader for the code and the source.
        return getattr(self._of_file, name)


class _Finder(importlib.abc.MetaPathFinder):
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        if name not in _OLD_MODULES:
            return None
        if name.removeprefix(_PREFIX) in MOVED:
            is_package = any(other.startswith(f"{name}.") for other in _OLD_MODULES)
            return importlib.machinery.ModuleSpec(name, _Loader(None), is_package=is_package)
        spec = importlib.machinery.PathFinder.find_spec(name, path)
        if spec:
            spec.loader = _Loader(spec.loader)
        return spec


def install() -> None:
    sys.meta_path.insert(0, _Finder())
