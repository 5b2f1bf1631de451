"""The habits of each trainer: as known from its source, as fitted across published runs, and as a system has them."""

from dataclasses import replace
from typing import Any

from meshsweep.predict.defaults import fitted_defaults
from meshsweep.predict.machine import is_cpu
from meshsweep.spec.habits import Habits
from meshsweep.spec.models.stages import SPLITTERS
from meshsweep.spec.settings.habits import TrainerHabits
from meshsweep.spec.settings.system import System
from meshsweep.trainers import trainer_or_default

# Where real trainers differ, an unknown one starts between them.
UNKNOWN = Habits(
    splitter=SPLITTERS["even"],
    logit_bytes=10,
    fuses_head=1,
    keeps_gathered=0.3,
    keeps_activation=0.5,
    buffers_micro_batches=0.2,
    selective_drops_activation=0.5,
    gradient_bytes=3.5,
    keeps_expert_outputs=0.5,
    reduced_bytes=3,
    overlaps_zero0=0.8,
    overlaps_zero1=0.8,
    zero1_all_reduces=0.2,
    expands_segments=0.5,
)
# The name under which the defaults of all unknown trainers are fitted.
ANY_TRAINER = "command"


def is_known(trainer: str) -> bool:
    """Whether its adapter declares its habits."""
    return trainer_or_default(trainer).habits is not None


def habits_of(trainer: str, system: System | None = None) -> Habits:
    known = trainer_or_default(trainer).habits or UNKNOWN
    if system is None:
        return known
    given = given_habits(trainer, system)
    if split := given.pop("stage_split", None):
        given["splitter"] = SPLITTERS[split]
    # A system that was fitted before habits were learned has its trainer's speed in its tuning.
    if is_cpu(system) or (system.calibration.runs and not system.habits):
        return replace(known, **given)
    fitted: dict[str, Any] = fitted_defaults().habits.get(trainer if is_known(trainer) else ANY_TRAINER, {})
    return replace(known, **fitted | given)


def given_habits(trainer: str, system: System) -> dict[str, Any]:
    section: Any = system.habits.get(trainer)
    return section.model_dump(exclude_none=True) if section else {}


def with_habits(system: System, trainer: str, **habits: object) -> System:
    section = TrainerHabits(**given_habits(trainer, system) | habits)
    return system.model_copy(update={"habits": system.habits | {trainer: section}})
