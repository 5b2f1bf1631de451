"""Where a matrix multiply finds its weights, and adds their gradient."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Protocol

import torch

from meshsweep.worker.devices import kernels


class Storage(Protocol):
    """What a matrix needs of its bucket."""

    values: torch.Tensor
    replication: Any

    def sum_to_write(self, names: Sequence[str], span: slice) -> tuple[torch.Tensor, bool]: ...


@dataclass(frozen=True)
class Matrix:
    """Neighbouring weights of a bucket as one matrix, with the fp32 sum of its gradients."""

    bucket: Storage
    names: tuple[str, ...]
    span: slice
    columns: int

    @property
    def values(self) -> torch.Tensor:
        return self.bucket.values[self.span].view(-1, self.columns)

    def defer(self, work: Callable[[], object]) -> None:
        self.bucket.replication.defer(work)

    def add_product(self, output_gradient_nf: torch.Tensor, input_nd: torch.Tensor) -> None:
        total, is_stale = self.bucket.sum_to_write(self.names, self.span)
        kernels.add_product(total.view(-1, self.columns), output_gradient_nf.T, input_nd, overwrites=is_stale)

    def add(self, gradient: torch.Tensor) -> None:
        total, is_stale = self.bucket.sum_to_write(self.names, self.span)
        (total.copy_ if is_stale else total.add_)(gradient.flatten())

    def add_grouped_product(
        self, output_gradient_rf: torch.Tensor, input_rd: torch.Tensor, ends_e: torch.Tensor
    ) -> None:
        if input_rd.dtype != torch.float32:
            self.add(kernels.grouped_product(output_gradient_rf.T, input_rd, ends_e))
            return
        total, is_stale = self.bucket.sum_to_write(self.names, self.span)
        kernels.add_grouped_product(
            total.view(len(ends_e), -1, self.columns), output_gradient_rf.T, input_rd, ends_e, is_stale
        )

    def add_rows(self, rows_n: torch.Tensor, gradient_nd: torch.Tensor) -> None:
        total, is_stale = self.bucket.sum_to_write(self.names, self.span)
        (total.zero_() if is_stale else total).view(-1, self.columns).index_add_(0, rows_n, gradient_nd.float())


def matrix_of(*parameters: torch.Tensor) -> Matrix | None:
    """The parameters as one matrix, or None unless they lie side by side in one bucket."""
    parts: list[Any] = [getattr(parameter, "matrix", None) for parameter in parameters]
    if not all(parts) or any(a.bucket is not b.bucket or a.span.stop != b.span.start for a, b in pairwise(parts)):
        return None
    names = tuple(name for part in parts for name in part.names)
    return Matrix(parts[0].bucket, names, slice(parts[0].span.start, parts[-1].span.stop), parts[0].columns)
