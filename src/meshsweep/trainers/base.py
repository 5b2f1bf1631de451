"""What an adapter for a trainer provides."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar

from meshsweep.spec.job import Placement, Program, Training
from meshsweep.spec.rules import Rule
from meshsweep.spec.run import Row
from meshsweep.spec.validation import Section


class NoOptions(Section):
    """This trainer has no options."""


class Trainer:
    # Validates an experiment's `trainer_options`. Its dump is `Training.options`, and a change repeats the runs.
    options: ClassVar[type[Section]] = NoOptions

    def rules(self, options: dict[str, Any]) -> Sequence[Rule]:
        """What a run must satisfy. Planning leaves the others out, with the reason."""
        return ()

    def program(self, training: Training, placement: Placement) -> Program | None:
        """The trainer's files and its command. Without one, the worker trains the model itself."""
        return None

    def read_steps(self, log: Path, training: Training) -> list[Row]:
        """A row a step, with `step` and `step_time_s`, and if known `loss`, `grad_norm` and `peak_memory_gib`."""
        return []
