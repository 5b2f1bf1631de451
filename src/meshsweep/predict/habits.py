"""The habits of each trainer: as known from its source, as fitted across published runs, and as a system has them."""

from dataclasses import replace
from typing import Any

from meshsweep.predict.defaults import fitted_defaults
from meshsweep.predict.machine import is_cpu
from meshsweep.spec.habits import Habits
from meshsweep.spec.models.stages import SPLITTERS
from meshsweep.spec.settings.system import System

HABITS = {
    "native": Habits(
        accumulation_bytes=4,
        overlaps_gather=1,
        fresh_gradients=0,
        fp32_loss=0,
        fuses_head=1,
        compiles_layers=0,
        fp8_experts=0,
        memory_doubt=0.03,
        expands_segments=1,
    ),
    "megatron": Habits(
        splitter=SPLITTERS["megatron"],
        gradient_scratch=1,
        keeps_gathered=0,
        keeps_activation=0,
        logit_bytes=6,
        fused_logit_bytes=2,
        buffers_micro_batches=0,
        selective_drops_activation=0,
        elementwise_passes=0.7,
        accumulation_bytes=4,
        scatters_hops=1,
        tp_overlap=0.3,
        overlaps_gather=1,
        overlaps_zero0=0,
        sums_in_grad_dtype=1,
        selective_by_module=1,
        keeps_expert_outputs=0,
        fp8_activations=1,
        copies_fp8_weights=1,
        memory_doubt=0.06,
        overlaps_hops=0.5,
        expands_segments=1,
    ),
    "nanotron": Habits(
        splitter=SPLITTERS["nanotron"],
        half_gradients=1,
        bucket_copy=1,
        keeps_gathered=0,
        qkv_copies=1,
        logit_bytes=6,
        buffers_micro_batches=0,
        optimizer_bytes=50,
        overlaps_zero1=0,
        zero1_all_reduces=1,
        tp_overlap=0.3,
        memory_doubt=0.06,
    ),
    "torchtitan": Habits(
        logit_bytes=10,
        compiles_loss=1,
        selective_drops_activation=0,
        pipeline_keeps_whole=1,
        selective_by_operation=1,
        memory_doubt=0.08,
        expands_segments=1,
    ),
}
# Where real trainers differ, an unknown one starts between them.
UNKNOWN = Habits(
    splitter=SPLITTERS["even"],
    keeps_gathered=0.3,
    keeps_activation=0.5,
    buffers_micro_batches=0.2,
    selective_drops_activation=0.5,
    gradient_bytes=3.5,
    keeps_expert_outputs=0.5,
    overlaps_zero0=0.6,
    overlaps_zero1=0.6,
    zero1_all_reduces=0.2,
    expands_segments=0.5,
)
# Those whose speed is known from published runs.
FITTED_TRAINERS = ("megatron", "torchtitan", "nanotron")
# The name under which the defaults of all unknown trainers are fitted.
ANY_TRAINER = "command"


def habits_of(trainer: str, system: System | None = None) -> Habits:
    known = HABITS.get(trainer, UNKNOWN)
    if system is None:
        return known
    given = given_habits(trainer, system)
    if split := given.pop("stage_split", None):
        given["splitter"] = SPLITTERS[split]
    # A system that was fitted before habits were learned has its trainer's speed in its tuning.
    if is_cpu(system) or (system.calibration.runs and not system.habits):
        return replace(known, **given)
    fitted: dict[str, Any] = fitted_defaults().habits.get(trainer if trainer in HABITS else ANY_TRAINER, {})
    return replace(known, **fitted | given)


def given_habits(trainer: str, system: System) -> dict[str, Any]:
    section: Any = system.habits.get(trainer)
    return section.model_dump(exclude_none=True) if section else {}
