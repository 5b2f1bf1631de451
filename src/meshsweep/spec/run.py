"""A run: one model trained with one layout. It is a row of the run table."""

import functools
import operator
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from meshsweep.files import digest
from meshsweep.spec.layout import AXES, TRAINING_AXES, Layout
from meshsweep.spec.models import counts
from meshsweep.spec.models.anatomy import image_tokens
from meshsweep.spec.models.constants import Constants, constants_field, constants_in_cell
from meshsweep.spec.models.families import columns_of, make_shape
from meshsweep.spec.models.shape import LLAMA_OPTIONS, Dtype, Precision, Shape
from meshsweep.spec.records import off_default
from meshsweep.spec.tables.columns import CONTEST, IDENTITY

Row = dict[str, Any]
BUILT_IN_TRAINER = "native"
FINE_TUNING_TRAINER = "transformers"


@dataclass(frozen=True)
class Run:
    shape: Shape
    layout: Layout
    seq_len: int
    dtype: Dtype = "bf16"
    trainer: str = BUILT_IN_TRAINER
    nnodes: int = 1
    experiment: str = ""
    model: str = ""
    decoder_seq_len: int = 0
    repeat: int = 0  # counts further measurements of the same run
    constants: Constants = constants_field()  # noqa: RUF009

    @property
    def name(self) -> str:
        return f"{self.layout.label}{f'_repeat-{self.repeat}' if self.repeat else ''}_{self.workload}"

    @property
    def workload(self) -> str:
        """A hash of what is trained, and with which trainer."""
        return _workload_hash(self.shape, self.seq_len, self.dtype, self.trainer, self.decoder_seq_len)

    @property
    def identity(self) -> tuple[str, Layout]:
        """The same for two runs that measure the same thing, whatever they are called."""
        return self.workload, _collapsed(self.layout, self.shape.num_experts > 0)

    @property
    def folder(self) -> Path:
        """The run's folder, relative to the results folder."""
        return Path(self.experiment, f"{self.layout.gpus}_GPUS", self.name)

    @property
    def precision(self) -> Precision:
        """The precision of the run's matmuls, which selects the peak for MFU."""
        return self.dtype if self.layout.fp8 == "none" else "fp8"

    @property
    def tokens_per_step(self) -> int:
        return self.layout.global_batch_size * self.seq_len

    def flops_per_token(self, causal: bool = False) -> float:
        return counts.flops_per_token(self.shape, self.seq_len, causal, self.decoder_seq_len, self.layout.mode)

    def stage_layers(self) -> list[range]:
        """Stage i is on pipeline rank i % pp."""
        stages = self.layout.pp * self.layout.virtual_stages
        return counts.stage_layers(self.shape, self.seq_len, stages, self.decoder_seq_len)

    def with_layout(self, layout: Layout, nnodes: int | None = None) -> "Run":
        return Run(**{**vars(self), "layout": layout, "nnodes": nnodes or self.nnodes})

    def to_row(self) -> Row:
        row = {
            "experiment": self.experiment,
            "model": self.model,
            "run_name": self.name,
            "trainer": self.trainer,
            **{column: getattr(self.shape, column) for column in columns_of(self.shape.family)},
            "constants": self.constants.text,
            "seq_len": self.seq_len,
            "decoder_seq_len": self.decoder_seq_len,
            "dtype": self.dtype,
            "nnodes": self.nnodes,
            "gpus": self.layout.gpus,
            **vars(self.layout),
            "global_batch_size": self.layout.global_batch_size,
            "global_batch_tokens": self.tokens_per_step,
            "parameters": counts.parameter_count(self.shape, self.seq_len),
            "active_parameters": counts.active_parameter_count(self.shape, self.seq_len),
            "repeat": self.repeat,
            "lora_targets": self.layout.lora_targets if self.layout.lora_rank else None,
        }
        return row | {column: row.get(column) or None for column in _ZERO_IS_EMPTY}

    @staticmethod
    def from_row(row: Mapping[str, Any]) -> "Run":
        """Raises ValueError for a row that describes no run."""
        shape = _shape_of(*map(row.get, _SHAPE_FIELDS))
        seq_len = row.get("seq_len") or (image_tokens(shape) if shape.image_size and shape.patch_size else 0)
        if not seq_len:
            raise ValueError("seq_len is missing")
        samples = row.get("global_batch_size") or (row.get("global_batch_tokens") or 0) // seq_len
        run = Run(
            shape,
            _layout_of(row.get("gpus"), samples, *map(row.get, AXES)),
            seq_len,
            decoder_seq_len=(row.get("decoder_seq_len") or seq_len) if shape.num_decoder_layers else 0,
            constants=constants_in_cell(row.get("constants"), shape),
            **{name: value for name in _PLAIN_FIELDS if (value := row.get(name)) is not None},
        )
        if run.layout.gpus != (row.get("gpus") or run.layout.gpus):
            raise ValueError(f"gpus is {row['gpus']}, but dp x tp x pp x cp is {run.layout.gpus}")
        return run


_CONTEST_WITHOUT_LABELS = tuple(name for name in CONTEST if name not in IDENTITY)
_OF_WORKLOAD = ("experiment", "model", "seq_len", "decoder_seq_len", "dtype")
_workload_of = operator.attrgetter(*_OF_WORKLOAD)
_training_of = operator.attrgetter(*TRAINING_AXES)
_MAY_BE_EMPTY = frozenset(LLAMA_OPTIONS)
_PLAIN_FIELDS = ("dtype", "trainer", "nnodes", "experiment", "model", "repeat")
_SHAPE_FIELDS = tuple(Shape.__dataclass_fields__)
_ZERO_IS_EMPTY = (
    "decoder_seq_len",
    "max_position_embeddings",
    *("repeat", "grad_dtype", "dispatcher", "attention_kernel"),
    *LLAMA_OPTIONS,
    *(name for name in AXES if AXES[name].is_unset_at_zero),
)


@functools.lru_cache(maxsize=4096)
def _shape_of(*values: Any) -> Shape:
    return make_shape(dict(zip(_SHAPE_FIELDS, values, strict=True)))


@functools.lru_cache(maxsize=65536)
def _layout_of(gpus: int | None, samples: int, *values: Any) -> Layout:
    """A layout from a value or None for each axis. `gpus` and `samples` fill in `dp` and the micro-batch count."""
    layout = {axis: value for axis, value in zip(AXES, values, strict=True) if value is not None}
    has_count = layout.get("batch_accumulation_per_replica")
    if not layout.get("dp") and gpus:
        layout["dp"] = max(1, gpus // Layout(**layout).gpus)
    if not has_count:
        count, spare = divmod(samples, Layout(**layout).global_batch_size)
        if spare:
            raise ValueError(f"dp x micro_batch_size must divide the global batch of {samples} samples")
        layout["batch_accumulation_per_replica"] = max(1, count)
    return Layout(**layout)


_collapsed = functools.lru_cache(maxsize=65536)(Layout.collapsed_for)


@functools.cache
def _workload_hash(shape: Shape, seq_len: int, dtype: Dtype, trainer: str, decoder_seq_len: int) -> str:
    return digest([off_default(shape), seq_len, dtype, trainer, *filter(None, [decoder_seq_len])], 6)


def rates(run: Run, step_time_s: float, peak_tflops: float | None) -> Row:
    tokens_per_gpu_s = run.tokens_per_step / step_time_s / run.layout.gpus
    full, causal = (run.flops_per_token(is_causal) * tokens_per_gpu_s / 1e12 for is_causal in (False, True))
    row = {"step_time_s": step_time_s, "tok/s/gpu": tokens_per_gpu_s, "model_tflops": full}
    if peak_tflops:
        row |= {"mfu": 100 * full / peak_tflops, "mfu_causal": 100 * causal / peak_tflops, "peak_tflops": peak_tflops}
    return row


def contest_of(run: Run | Mapping[str, Any], is_labelled: bool = True) -> tuple[Any, ...]:
    """Runs, or rows, with the same contest do the same work on the same devices, so the fastest of them wins."""
    if isinstance(run, Run):
        sizes = run.layout.global_batch_size, run.layout.gpus
        return _contest_of_run(run.shape, is_labelled, *_workload_of(run), *sizes, *_training_of(run.layout))
    names = CONTEST if is_labelled else _CONTEST_WITHOUT_LABELS
    return _contest_of_values(names, *map(run.get, names))


@functools.lru_cache(maxsize=4096)
def _contest_of_values(names: tuple[str, ...], *values: Any) -> tuple[Any, ...]:
    given = dict(zip(names, values, strict=True))
    idle = {name for name in TRAINING_AXES if given[name] == AXES[name].default}
    idle |= set() if given["lora_rank"] else {"lora_targets", "frozen_bits"}
    idle |= {"frozen_bits"} if given["frozen_bits"] == (32 if given["dtype"] == "fp32" else 16) else set()
    idle |= {name for name in _MAY_BE_EMPTY if not given[name]}
    return tuple(None if name in idle else value for name, value in given.items())


@functools.lru_cache(maxsize=4096)
def _contest_of_run(shape: Shape, is_labelled: bool, *values: Any) -> tuple[Any, ...]:
    columns = dict(zip((*_OF_WORKLOAD, "global_batch_size", "gpus", *TRAINING_AXES), values, strict=True))
    return contest_of(vars(shape) | columns, is_labelled)
