"""The workflow's targets beside the sweep: layer costs, what-if studies and health."""

import functools
import shlex
import sys
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import yaml

import meshsweep
from meshsweep.errors import InputError
from meshsweep.files import digest
from meshsweep.launch.launcher import Task
from meshsweep.results.attempt import VERDICT_FILE
from meshsweep.spec.job import Job, Placement, Program
from meshsweep.sweep.invocation import Invocation
from meshsweep.sweep.job_list import JobInputs, write_job_list

_STUDY_PART_S = 300.0


@dataclass(frozen=True)
class Work:
    """What a target consists of."""

    tasks: list[Task]
    settings: object  # whatever else the outputs depend on


class Target:
    """Some jobs, and the file that is made from them.

    Its stamp is a file that lists the jobs to do. The file gets a new name whenever there are any, or the settings
    have changed, which makes Snakemake run the target's rules.
    """

    def __init__(self, invocation: Invocation, kind: str, name: str, work: Work) -> None:
        self._invocation = invocation
        self.settings = work.settings
        self.verdicts = [task.folder / VERDICT_FILE for task in work.tasks]
        self.pending = {task.folder: task for task in invocation.unfinished(work.tasks)}
        self._digest = digest([meshsweep.__version__, work.settings, [task.job.key for task in work.tasks]], 16)
        folder = invocation.tree.private / "stamps" / kind / name
        latest = max(
            (int(path.name.removeprefix(self._digest)) for path in folder.glob(f"{self._digest}?*")), default=0
        )
        self.stamp = folder / f"{self._digest}{latest + 1 if self.pending else max(latest, 1)}"

    def stage(self) -> str:
        self._invocation.stage(list(self.pending.values()))
        for older in self.stamp.parent.glob("*"):
            older.unlink()
        write_job_list(self.stamp, self.pending.values())
        return f"{len(self.pending)} jobs to do"


def _layer_costs(invocation: Invocation, name: str) -> Work:
    from meshsweep.costs.jobs import layer_tasks

    folder = invocation.tree.layer_costs(name)
    tasks = layer_tasks(invocation.config, invocation.tasks, name, folder)
    if former := invocation.tasks.former:
        # A grid's rows lie under a hash of the environment too.
        pairs = zip(tasks, layer_tasks(invocation.config, former, name, folder), strict=True)
        tasks = [replace(task, former_key=earlier.job.key) for task, earlier in pairs]
    return Work(tasks, invocation.config.layer_costs[name].model.name)


def _study(invocation: Invocation, name: str) -> Work:
    from meshsweep.predict.machine import is_cpu, require_figures
    from meshsweep.studies.jobs import PART_FILE, parts_of

    study, folder = invocation.config.studies[name], invocation.tree.study(name)
    study = study.model_copy(update={"system": study.system or invocation.config.system})
    assert study.system
    try:
        if is_cpu(study.system):
            raise InputError("a study needs the figures of a GPU; name a preset such as h100-sxm")
        require_figures(study.varied(study.system, study.points()[0]), study.dtype)
    except InputError as error:
        raise InputError(f"studies.{name}.system: {error}") from None
    typed, tasks = study.model_dump(mode="json", exclude_none=True), []
    for part, counts, systems in parts_of(study):
        text = yaml.safe_dump(
            {"study": typed, "gpus": counts, "systems": [systems.start, systems.stop]}, sort_keys=False
        )
        # A prediction is cheap and follows the model, so unlike a measurement it is made again after an upgrade.
        job = Job(
            Placement("cpu", 1),
            prediction=digest([meshsweep.__version__, text], 16),
            hang_timeout_s=86400,
            startup_timeout_s=86400,
        )
        program = Program(
            f"exec {shlex.quote(sys.executable)} -m meshsweep.studies.jobs .", "rank", "searched", {PART_FILE: text}
        )
        tasks.append(Task(folder / part, job, _STUDY_PART_S, functools.partial(replace, program)))
    return Work(tasks, None)


def _health(invocation: Invocation, name: str) -> Work:
    from meshsweep.health.jobs import excluded_before, health_tasks, nodes_to_check

    setting, folder = invocation.setting, invocation.tree.health
    nodes = nodes_to_check(setting)
    down, tolerance = setting.backend.broken_nodes(nodes), setting.config.health.tolerance
    tasks = health_tasks(setting, invocation.tasks, [node for node in nodes if node not in down], folder)
    findings = {"down": down, "excluded": excluded_before(setting, nodes), "tolerance": tolerance}
    return Work(tasks, {"nodes": [task.nodes for task in tasks], **findings})


class Targets:
    """Health is planned only when it is asked for."""

    def __init__(self, invocation: Invocation) -> None:
        self.invocation = invocation
        self._planned: dict[tuple[str, str], Target] = {}
        for kind in ("layer_costs", "studies"):
            for name in getattr(invocation.config, kind):
                self.get(kind, name)

    def get(self, kind: str, name: str = "all") -> Target:
        if (kind, name) not in self._planned:
            work = {"layer_costs": _layer_costs, "studies": _study, "health": _health}[kind](self.invocation, name)
            self._planned[kind, name] = Target(self.invocation, kind, name, work)
        return self._planned[kind, name]

    def planned(self) -> list[Target]:
        return list(self._planned.values())

    @property
    def has_health(self) -> bool:
        return ("health", "all") in self._planned

    def before(self, folder: Path) -> list[Any]:
        """The inputs of a job's rule."""
        for target in self._planned.values():
            if folder / VERDICT_FILE in target.verdicts:
                return self.invocation.declare_inputs(folder, JobInputs(target.stamp), folder in target.pending)
        raise InputError(f"{folder}: the config has no such job")
