"""A run: one model trained with one layout. It is a row of the run table."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from meshsweep.files import digest
from meshsweep.spec.layout import Layout
from meshsweep.spec.model import Dtype, Shape
from meshsweep.spec.records import from_plain, off_default

Row = dict[str, Any]


@dataclass(frozen=True)
class Run:
    shape: Shape
    layout: Layout
    seq_len: int
    dtype: Dtype = "bf16"
    trainer: str = "native"
    nnodes: int = 1
    experiment: str = ""
    model: str = ""

    @property
    def name(self) -> str:
        return f"{self.layout.label}_{self.workload}"

    @property
    def workload(self) -> str:
        """A hash of what is trained, and with which trainer."""
        return _workload_hash(self.shape, self.seq_len, self.dtype, self.trainer)

    @property
    def folder(self) -> Path:
        """Relative to the results folder."""
        return Path(self.experiment, f"{self.layout.gpus}_GPUS", self.name)

    @property
    def tokens_per_step(self) -> int:
        return self.layout.global_batch_size * self.seq_len

    def with_layout(self, layout: Layout, nnodes: int | None = None) -> "Run":
        return Run(**{**vars(self), "layout": layout, "nnodes": nnodes or self.nnodes})

    def to_row(self) -> Row:
        return {
            "experiment": self.experiment,
            "model": self.model,
            "run_name": self.name,
            "trainer": self.trainer,
            **vars(self.shape),
            "seq_len": self.seq_len,
            "dtype": self.dtype,
            "nnodes": self.nnodes,
            "gpus": self.layout.gpus,
            **vars(self.layout),
            "global_batch_size": self.layout.global_batch_size,
            "global_batch_tokens": self.tokens_per_step,
        }

    @staticmethod
    def from_row(row: Mapping[str, Any]) -> "Run":
        return from_plain(Run, {**row, "shape": row, "layout": row})


@functools.cache
def _workload_hash(shape: Shape, seq_len: int, dtype: Dtype, trainer: str) -> str:
    return digest([off_default(shape), seq_len, dtype, trainer], 6)
