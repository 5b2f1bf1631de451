"""A what-if study of a config."""

import itertools
import math
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, model_validator

from meshsweep.errors import suggestion
from meshsweep.spec.layout import Dispatcher, Fp8, GradDtype, PpSchedule, Recompute
from meshsweep.spec.models.families import FAMILIES
from meshsweep.spec.models.shape import Dtype
from meshsweep.spec.settings.experiment import ModelChoice
from meshsweep.spec.settings.system import GivenSystem, System
from meshsweep.spec.settings.tuning import Tuning
from meshsweep.spec.settings.validation import KeyProblem, Section
from meshsweep.spec.settings.values import Count, CountAxis, Counts, Index, OneOrMore, Positive, parse_count

MAX_SYSTEMS = 100_000
HARDWARE = ("memory_gib", "memory_bandwidth_gbs", "peak_tflops", "fast_domain", "fast_link_gbs", "slow_link_gbs")
Strategy = Literal["1d", "2d", "2d-seqp"]


def _spread_out(given: Any) -> Any:
    if not isinstance(given, Mapping):
        return given
    if set(given) != {"min", "max", "count"} or not all(type(given[end]) in (int, float) for end in ("min", "max")):
        raise ValueError("expected a list of numbers, or the numbers min, max and count")
    count = min(parse_count(given["count"], 2), MAX_SYSTEMS + 1)
    return [
        float(f"{given['min'] + (given['max'] - given['min']) * index / (count - 1):.6g}") for index in range(count)
    ]


class Study(Section):
    """The best layouts on systems that need not exist. Nothing is run."""

    model: ModelChoice
    """As in an experiment."""
    system: GivenSystem | None = None
    """By default, the config's own."""
    vary: dict[str, Annotated[OneOrMore[Positive], BeforeValidator(_spread_out)]] = Field(default_factory=dict)
    """Figures of the system or of its `tuning`, each with a list or with `{min, max, count}`. All are combined."""
    gpus: CountAxis = Counts(low=4, high=16384)
    """GPU counts. A range stands for the powers of two in it."""
    seq_len: Count | None = None
    """Tokens in a sample. A ViT's follow from its image."""
    global_batch_size: Count
    """Samples in a step."""
    strategies: OneOrMore[Strategy] = ("1d", "2d", "2d-seqp")
    """Kinds of tensor parallelism: Megatron's, SUMMA on a grid, or Megatron's with a second axis over the sequence."""
    trainer: Literal["megatron", "native", "nanotron", "torchtitan"] = "megatron"
    """Whose habits of memory and overlap apply."""
    dtype: Dtype = "bf16"
    """The dtype of the weights and activations."""
    zero_stage: OneOrMore[Annotated[Index, Field(le=3)]] = (1,)
    """The stages to choose from."""
    pp_schedule: OneOrMore[PpSchedule] = ("1f1b",)
    """The schedules to choose from. `interleaved` has 2 or 4 stages a rank."""
    recompute: OneOrMore[Recompute] = ("none",)
    """The kinds to choose from."""
    train_tokens: Count | None = None
    """For the days and GPU-hours to train."""
    keep: Annotated[Count, Field(le=100)] = 10
    """Layouts kept for each system, GPU count and strategy."""
    ep: CountAxis = Counts(low=1)
    """For a model with experts. By default, every valid value."""
    expert_tp: CountAxis = Counts((1,))
    """The degrees to choose from."""
    dispatcher: OneOrMore[Dispatcher] = ("",)
    """The dispatchers to choose from."""
    tp_overlap: OneOrMore[bool] = (False,)
    """`[false, true]` tries both."""
    fp8: OneOrMore[Fp8] = ("none",)
    """The recipes to choose from."""
    grad_dtype: OneOrMore[GradDtype] = ("",)
    """The dtypes to choose from."""

    def points(self) -> list[dict[str, float]]:
        return [dict(zip(self.vary, values, strict=True)) for values in itertools.product(*self.vary.values())]

    def varied(self, system: System, point: Mapping[str, float]) -> System:
        hardware: dict[str, Any] = {name: value for name, value in point.items() if name in HARDWARE}
        if "peak_tflops" in hardware:
            # The FP8 peak keeps its ratio to this one.
            factor = hardware["peak_tflops"] / system.peak_tflops.get(self.dtype, hardware["peak_tflops"])
            scaled = {precision: peak * factor for precision, peak in system.peak_tflops.items()}
            hardware["peak_tflops"] = scaled | {self.dtype: hardware["peak_tflops"]}
        tuning = system.tuning.model_copy(update={name: value for name, value in point.items() if name not in HARDWARE})
        return system.model_copy(update=hardware | {"tuning": tuning})

    @model_validator(mode="after")
    def _consistent(self) -> "Study":
        known = (*HARDWARE, *Tuning.model_fields)
        for name in (name for name in self.vary if name not in known):
            raise KeyProblem(f"vary.{name}", f"no figure of a system; {suggestion(name, known)}")
        if any(size < 1 or size % 1 for size in self.vary.get("fast_domain", ())):
            raise KeyProblem("vary.fast_domain", "expected whole numbers")
        if math.prod(map(len, self.vary.values())) > MAX_SYSTEMS:
            raise KeyProblem("vary", f"it makes over {MAX_SYSTEMS:,} systems; take fewer values")
        if bool(self.seq_len) == FAMILIES[self.model.shape.family].reads_images:
            raise KeyProblem(
                "seq_len", "a ViT's follows from its image; remove it" if self.seq_len else "missing; add this key"
            )
        if not self.gpus.doublings() or max(self.gpus.doublings()) > 2**20:
            raise KeyProblem("gpus", "expected counts, or a range that holds a power of two, up to 1,048,576")
        return self
