"""What a trainer provides so that a user's own job can be read, and changed."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

from meshsweep.errors import InputError
from meshsweep.jobs.entries import Unsettled
from meshsweep.jobs.job import Job
from meshsweep.shell.traced import Unknown
from meshsweep.spec.rules import Rule
from meshsweep.spec.run import Row, Run

# By axis: the values that advice may give it, or None for any. An axis that is left out keeps the job's value.
OpenAxes = dict[str, Sequence[Any] | None]


@dataclass
class Reading:
    supplied: Row  # by the user, over what the files say
    columns: Row = field(default_factory=dict)
    unsettled: dict[str, Unknown] = field(default_factory=dict)  # by column; `model` stands for the whole shape
    doubts: list[str] = field(default_factory=list)
    model: str | Mapping[str, Any] | None = None  # as a config would name it, where the job does not spell it out

    def take(self, **columns: Callable[[], Any]) -> None:
        """Each function gives its column's value or None, or raises Unsettled."""
        for column, find in columns.items():
            if column in self.supplied:
                continue
            try:
                if (value := find()) is not None:
                    self.columns[column] = value
                    self.unsettled.pop(column, None)
            except Unsettled as unsettled:
                self.unsettled[column] = unsettled.why

    def need(self, column: str) -> Any:
        """The column's value. Raises Unsettled without one, so that a column that follows from it stays open too."""
        if column not in self.columns:
            raise Unsettled(self.unsettled.get(column) or Unknown(f"nothing gives {column}"))
        return self.columns[column]

    def refuse(self, column: str, why: str) -> None:
        """Drops a value that contradicts the others and leaves its column open. Raises if the user supplied it."""
        if column in self.supplied:
            raise InputError(why)
        self.columns.pop(column, None)
        self.unsettled[column] = Unknown(why)

    def doubt(self, job: Job, key: str, what: str = "") -> None:
        at = job.place_of(key)
        self.doubts.append(f"the row cannot describe {what or key}{f' ({at.place})' if at else ''}")

    def doubt_unless(self, job: Job, harmless: Mapping[str, Collection[Any]]) -> None:
        """Adds a doubt for each key to which the job gives a value that is not among its harmless ones."""
        for key, values in harmless.items():
            if (entry := job.entry(key)) and entry.value not in (None, *values):
                self.doubt(job, key)


class JobFormat:
    # Whether the trainer's planning rules are partly limits of our own script, which the user's job need not share.
    has_own_limits: ClassVar[bool] = False
    # Whether a job is a command's flags, and not a config's keys.
    has_flags: ClassVar[bool] = False
    # Whether a job gives its model's sizes, and not its name.
    spells_model: ClassVar[bool] = False
    # Whether advice is spelled in this format when the user hands in only a log.
    is_usual: ClassVar[bool] = True

    def recognizes(self, keys: Collection[str]) -> bool:
        raise NotImplementedError

    def read(self, job: Job, reading: Reading) -> None:
        """`reading` begins with the GPUs, and with the columns that the user has supplied."""
        raise NotImplementedError

    def habits(self, job: Job, run: Run) -> dict[str, float]:
        """The habits in which the job's fork or settings differ from the trainer, under every layout."""
        return {}

    def tuning(self, job: Job, run: Run) -> tuple[dict[str, Any], dict[str, float]]:
        """The settings that our predictions assume and the job lacks, and its habits without them."""
        return {}, {}

    def can_tune(self, job: Job) -> bool:
        """Whether the job's trainer has the settings of `tuning`."""
        return True

    def open_axes(self, job: Job, run: Run) -> OpenAxes:
        raise NotImplementedError

    def rules(self, job: Job, run: Run) -> Sequence[Rule]:
        """What a layout must satisfy for `changes` to spell it, beside the trainer's rules."""
        return ()

    def changes(self, job: Job, old: Run, new: Run, gpu_model: str) -> dict[str, Any]:
        """The settings that lead from one layout to the other. None removes one."""
        raise NotImplementedError

    def checkpoint_remark(self, job: Job, old: Run, new: Run) -> str:
        """What a checkpoint of the old layout needs under the new one, if anything."""
        return ""

    def sweep_options(self, job: Job, run: Run) -> dict[str, Any]:
        """The `trainer_options` of a sweep with the job's own settings."""
        raise NotImplementedError


def changed_axes(old: Run, new: Run) -> set[str]:
    return {name for name, value in vars(new.layout).items() if value != getattr(old.layout, name)}


def difference(old: Mapping[str, Any], new: Mapping[str, Any]) -> dict[str, Any]:
    return {key: new.get(key) for key in {**old, **new} if old.get(key) != new.get(key)}
