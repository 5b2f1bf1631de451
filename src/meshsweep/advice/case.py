"""A user's job, what is known of how it ran, and the predictor held to that."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from meshsweep.files import GIB
from meshsweep.jobs.flags import spelled
from meshsweep.jobs.job import Job
from meshsweep.predict.evidence import step_time_of
from meshsweep.predict.habits import given_habits, habits_of, with_habits
from meshsweep.predict.prediction import predict
from meshsweep.spec.run import Row, Run
from meshsweep.spec.settings.system import System
from meshsweep.spec.status import is_device_oom
from meshsweep.trainers.job_format import JobFormat

# A job that ran out of memory, though predicted to fit, is taken to need this share of the device.
_OVERFULL = 1.05


@dataclass(frozen=True)
class Case:
    run: Run
    site: System
    job: Job  # empty where there is only a log or a row
    format: JobFormat | None
    row: Row  # with the results of its log, if there is one
    log: Path | None = None
    ranks: Sequence[Row] = ()  # of its traces
    network: Sequence[Row] = field(default_factory=list)

    @property
    def measured_s(self) -> float | None:
        """The measured step time, from the log or else from the traces."""
        traced_s = [rank["span_us"] / rank["steps"] / 1e6 for rank in self.ranks if rank.get("steps")]
        return None if self.is_out_of_memory else step_time_of(self.run, self.row) or max(traced_s, default=None)

    @property
    def is_out_of_memory(self) -> bool:
        return is_device_oom(self.row)

    @functools.cached_property
    def tuning(self) -> tuple[dict[str, Any], dict[str, float]]:
        return self.format.tuning(self.job, self.run) if self.format else ({}, {})

    def _with(self, system: System, habits: Mapping[str, float]) -> System:
        """The system with these habits, except where the site's own file or fit sets them."""
        trainer = self.run.trainer
        return with_habits(system, trainer, **{**habits, **given_habits(trainer, self.site)}) if habits else system

    @functools.cached_property
    def as_predicted(self) -> System:
        """The site with the job's habits, and nothing from its log."""
        return self._with(self.site, self.format.habits(self.job, self.run) if self.format else {})

    def fullness(self, system: System) -> float:
        return float(predict([self.run], system, {}).used_bytes[0]) / GIB / (system.memory_gib or float("inf"))

    @functools.cached_property
    def _held_to_log(self) -> System:
        """The system with memory scaled so that the job fits if it ran, and does not if it ran out of memory."""
        system, trainer = self.as_predicted, self.run.trainer
        # The device's overhead does not scale, so it takes a few rounds.
        for _ in range(4 * bool(system.memory_gib)):
            fullness = self.fullness(system)
            wanted = (
                max(fullness, _OVERFULL) if self.is_out_of_memory else min(fullness, 1 if self.measured_s else fullness)
            )
            if wanted != fullness:
                scale = habits_of(trainer, system).memory_scale * wanted / fullness
                system = with_habits(system, trainer, memory_scale=max(scale, 0.01))
        return system

    @functools.cached_property
    def as_it_is(self) -> System:
        """The system to predict the job itself on. The job may lack settings that predictions assume."""
        return self._with(self._held_to_log, self.tuning[1])

    @property
    def as_advised(self) -> System:
        """The system to predict other layouts on. They get the assumed settings if the job's trainer has them."""
        return self._held_to_log if self.format and self.format.can_tune(self.job) else self.as_it_is

    def changes(self, old: Run, new: Run) -> dict[str, Any]:
        """What turns `old` into `new`, in the trainer's own settings, or in our axes if it has no job format."""
        if not self.format:
            return {name: value for name, value in vars(new.layout).items() if value != getattr(old.layout, name)}
        changes = self.format.changes(self.job, old, new, self.site.gpu_model)
        changes |= self.format.tuning(self.job, new)[0] if old is self.run else {}
        if not self.job.path:
            return changes
        # A later step may undo an earlier one, and then names the job's own value again.
        kept = self.job.differing(changes).keys()
        earlier = self.job.differing(self.changes(self.run, old)) if old is not self.run else {}
        return {
            key: value for key, value in changes.items() if (value != earlier[key] if key in earlier else key in kept)
        }

    def spelled(self, changes: Mapping[str, Any]) -> str:
        def one(key: str, value: Any) -> str:
            if key.startswith("$"):
                return f"export {key[1:]}={value}"
            if not (self.job.is_flag(key) if self.job.path else self.format and self.format.has_flags):
                return f"{key}: {str(value).lower() if isinstance(value, bool) else value}"
            is_removed = value is None or (value is False and (entry := self.job.entry(key)) and not entry.text)
            return f"without --{key}" if is_removed else spelled(key, value)

        return ", ".join(one(key, value) for key, value in changes.items())
