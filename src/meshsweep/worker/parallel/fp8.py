"""Matrix multiplies in FP8. Each operand is scaled by its own largest value as it is used, so no state is kept."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn import functional

from meshsweep.worker.devices.kernels import fp8_dtypes

# The kernels sum over a multiple of this many elements.
_ALIGNMENT = 16


def _quantized(x_mk: torch.Tensor, dtype: torch.dtype, is_rowwise: bool) -> tuple[torch.Tensor, torch.Tensor]:
    """The tensor in FP8, contiguous along the summed dimension, and the scale that gives its values back."""
    limit = torch.finfo(dtype).max
    largest = x_mk.abs().amax(1, keepdim=True) if is_rowwise else x_mk.abs().amax()
    scale = largest.float().clamp(min=1e-12) / limit
    spare = -x_mk.shape[1] % _ALIGNMENT
    scaled_mk = (x_mk.float() / scale).clamp(-limit, limit)
    return (functional.pad(scaled_mk, (0, spare)) if spare else scaled_mk).to(dtype).contiguous(), scale


@functools.cache
def _compiled_quantized() -> Any:
    # One graph for each dtype and memory order, whatever the sizes of the layers.
    return torch.compile(_quantized, dynamic=True)


@dataclass(frozen=True)
class Fp8:
    """An FP8 recipe. With one scale for a whole tensor, gradients need the dtype that has more range."""

    is_rowwise: bool
    is_compiled: bool

    def times(self, matrix_kn: torch.Tensor, takes_gradient: bool) -> Callable[..., torch.Tensor]:
        """A function that multiplies rows by the matrix, as torch.mm would."""
        quantized = _compiled_quantized() if self.is_compiled else _quantized
        precise, wide = fp8_dtypes(matrix_kn.device)
        right_nk, right_scale = quantized(matrix_kn.detach().T, precise, self.is_rowwise)
        dtype = wide if takes_gradient and not self.is_rowwise else precise

        def multiply(x_mk: torch.Tensor, out: torch.Tensor | None = None) -> torch.Tensor:
            left_mk, left_scale = quantized(x_mk.detach(), dtype, self.is_rowwise)
            scales = left_scale, right_scale.view(1, -1) if self.is_rowwise else right_scale
            return torch._scaled_mm(
                left_mk, right_nk.T, *scales, out_dtype=x_mk.dtype, use_fast_accum=not takes_gradient, out=out
            )

        return multiply
