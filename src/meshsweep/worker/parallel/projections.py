"""The model's matrix multiplies, with their backward passes written out.

That allows what autograd's own linear layer does not. Q, K and V are one multiply, and so are the gate and the up
projection. A weight's gradient is added to its fp32 sum inside the multiply, and a zero-bubble schedule can put it off.
Tensor parallelism's transfers can overlap the multiplies.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from meshsweep.worker.devices.kernels import grouped_product
from meshsweep.worker.models.attention import Attention
from meshsweep.worker.models.ends import TokenEmbedding, TokenHead
from meshsweep.worker.models.experts import Experts
from meshsweep.worker.models.feed_forward import FeedForward
from meshsweep.worker.models.transformer import Transformer
from meshsweep.worker.parallel.exchange import Exchange
from meshsweep.worker.parallel.fp8 import Fp8
from meshsweep.worker.parallel.matrix import Matrix, matrix_of

_LOCAL = Exchange()


def _values_of(weights: Sequence[torch.Tensor]) -> torch.Tensor:
    matrix = matrix_of(*weights)
    return matrix.values if matrix else torch.cat(list(weights))


def _times(matrix: torch.Tensor, fp8: Fp8 | None, takes_gradient: bool = False) -> Callable[..., torch.Tensor]:
    return fp8.times(matrix, takes_gradient) if fp8 else functools.partial(torch.mm, mat2=matrix)


def _weight_gradients(
    weights: Sequence[torch.Tensor], output_gradient_nf: torch.Tensor, input_nd: torch.Tensor, fp8: Fp8 | None
) -> Sequence[torch.Tensor | None]:
    """The weights' gradients for autograd. If a bucket holds the weights, it takes them, and each is None."""

    def product() -> torch.Tensor:
        return _times(input_nd, fp8, takes_gradient=True)(output_gradient_nf.T)

    if matrix := matrix_of(*weights):
        matrix.defer(lambda: matrix.add(product()) if fp8 else matrix.add_product(output_gradient_nf, input_nd))
        return [None] * len(weights)
    return product().split([len(weight) for weight in weights])


class _ColumnParallel(torch.autograd.Function):
    """A module's first projections, which read the residual stream."""

    @staticmethod
    def forward(
        ctx: Any,
        x_bsd: torch.Tensor,
        exchange: Exchange,
        is_stacked: bool,
        fp8: Fp8 | None,
        bias: torch.Tensor | None,
        *weights: torch.Tensor,
    ) -> tuple[torch.Tensor, ...]:
        x_nd, arrivals = exchange.gather(x_bsd)
        matrix, widths = _values_of(weights), [len(weight) for weight in weights]
        ctx.save_for_backward(x_nd)
        ctx.arguments = exchange, is_stacked, fp8, bias is not None, weights
        if is_stacked:
            # A batched multiply leaves each output contiguous. On slices, a GPU's elementwise kernels are far slower.
            outputs_knf = x_nd.new_empty(len(weights), len(x_nd), widths[0])
            for rows in arrivals:
                inputs_knd = x_nd[rows].expand(len(weights), -1, -1)
                torch.bmm(inputs_knd, matrix.unflatten(0, (len(weights), -1)).mT, out=outputs_knf[:, rows])
            return tuple(exchange.to_sequences(output, len(x_bsd)) for output in outputs_knf)
        output_nf = x_nd.new_empty(len(x_nd), len(matrix))
        multiply = _times(matrix.T, fp8) if fp8 or bias is None else functools.partial(torch.addmm, bias, mat2=matrix.T)
        for rows in arrivals:
            multiply(x_nd[rows], out=output_nf[rows])
        if fp8 and bias is not None:
            output_nf += bias
        return exchange.to_sequences(output_nf, len(x_bsd)).split(widths, 2)

    @staticmethod
    def backward(ctx: Any, *upstream: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        (x_nd,), (exchange, is_stacked, fp8, has_bias, weights) = ctx.saved_tensors, ctx.arguments
        if is_stacked or len(weights) == 1:
            parts = [([weight], exchange.to_rows(part)) for weight, part in zip(weights, upstream, strict=True)]
        else:
            parts = [(weights, exchange.to_rows(torch.cat(upstream, 2)))]
        gradient_nd = x_nd.new_empty(x_nd.shape)

        (of_first, first_nf), *others = parts
        times_first = _times(_values_of(of_first), fp8, takes_gradient=True)

        def multiply(rows: slice) -> None:
            total = times_first(first_nf[rows], out=gradient_nd[rows])
            for of_part, part_nf in others:
                total.addmm_(part_nf[rows], _values_of(of_part))

        summed = exchange.sum(gradient_nd, multiply, len(upstream[0]))
        of_weights = [each for of_part, part_nf in parts for each in _weight_gradients(of_part, part_nf, x_nd, fp8)]
        return summed(), None, None, None, first_nf.sum(0) if has_bias else None, *of_weights


class _RowParallel(torch.autograd.Function):
    """A module's last projection, which writes to the residual stream."""

    @staticmethod
    def forward(
        ctx: Any, x_bsf: torch.Tensor, exchange: Exchange, needs_output: bool, fp8: Fp8 | None, weight: torch.Tensor
    ) -> torch.Tensor:
        ctx.save_for_backward(x_bsf)
        ctx.arguments = exchange, fp8, weight
        if not needs_output:
            return x_bsf.new_empty(0)
        x_nf = exchange.to_rows(x_bsf)
        product_nd = x_nf.new_empty(len(x_nf), len(weight))
        multiply = _times(weight.T, fp8)
        return exchange.sum(product_nd, lambda rows: multiply(x_nf[rows], out=product_nd[rows]), len(x_bsf))()

    @staticmethod
    def backward(ctx: Any, *upstream: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        (x_bsf,), (exchange, fp8, weight) = ctx.saved_tensors, ctx.arguments
        whole_nd, arrivals = exchange.gather(upstream[0])
        gradient_nf = whole_nd.new_empty(len(whole_nd), weight.shape[1])
        multiply = _times(weight, fp8, takes_gradient=True)
        for rows in arrivals:
            multiply(whole_nd[rows], out=gradient_nf[rows])
        of_weight = _weight_gradients([weight], whole_nd, exchange.to_rows(x_bsf), fp8)
        return exchange.to_sequences(gradient_nf, len(x_bsf)), None, None, None, *of_weight


class _Grouped(torch.autograd.Function):
    """The routed experts' projections."""

    @staticmethod
    def forward(
        ctx: Any, x_rd: torch.Tensor, ends_e: torch.Tensor, needs_output: bool, *weights: torch.Tensor
    ) -> tuple[torch.Tensor, ...]:
        ctx.save_for_backward(x_rd, ends_e)
        ctx.weights = weights
        return tuple(grouped_product(x_rd, each.mT, ends_e) if needs_output else x_rd.new_empty(0) for each in weights)

    @staticmethod
    def backward(ctx: Any, *upstream: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        x_rd, ends_e = ctx.saved_tensors
        pairs = [(gradient.contiguous(), weight) for gradient, weight in zip(upstream, ctx.weights, strict=True)]
        gradient_rd = functools.reduce(torch.Tensor.add_, (grouped_product(*pair, ends_e) for pair in pairs))
        for gradient_rf, weight in pairs:
            weight.matrix.defer(functools.partial(weight.matrix.add_grouped_product, gradient_rf, x_rd, ends_e))
        return gradient_rd, None, None, *[None] * len(pairs)


class _MaySkipOutput:
    _needs_output = True

    @contextlib.contextmanager
    def without_output(self) -> Iterator[None]:
        """For recomputation, which needs the last projection's input and not its product."""
        self._needs_output = False
        try:
            yield
        finally:
            self._needs_output = True


class GroupedProjector(_MaySkipOutput):
    """Takes the place of the routed experts' `project`."""

    def __call__(self, x_rd: torch.Tensor, ends_e: torch.Tensor, *weights: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return _Grouped.apply(x_rd, ends_e, self._needs_output, *weights)


class Projector(_MaySkipOutput):
    """Takes the place of a module's `project`."""

    def __init__(self, last: nn.Linear | None, is_gated: bool) -> None:
        self.fp8: Fp8 | None = None
        self.exchanges: dict[nn.Module, Exchange] = {}  # by linear layer
        self._last, self._is_gated = last, is_gated

    def __call__(self, x_bsd: torch.Tensor, *linears: nn.Linear) -> tuple[torch.Tensor, ...]:
        exchange, weights = self.exchanges.get(linears[0], _LOCAL), [linear.weight for linear in linears]
        if linears[0] is self._last:
            return (_RowParallel.apply(x_bsd, exchange, self._needs_output, self.fp8, *weights),)
        bias = None if linears[0].bias is None else torch.cat([linear.bias for linear in linears])
        is_stacked = self._is_gated and bias is None and not self.fp8
        return _ColumnParallel.apply(x_bsd, exchange, is_stacked, self.fp8, bias, *weights)


def projector_of(module: Attention | FeedForward | TokenHead) -> Projector:
    """The module's `Projector`, which is installed first if the module has none."""
    if not isinstance(module.project, Projector):
        last = getattr(module, "o_proj", None) or getattr(module, "down_proj", None)
        module.project = Projector(last, bool(getattr(module, "gate_proj", None)))
    return module.project


class _LookUp(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tokens_bs: torch.Tensor, weight: torch.Tensor, matrix: Matrix) -> torch.Tensor:
        ctx.save_for_backward(tokens_bs)
        ctx.matrix = matrix
        return functional.embedding(tokens_bs, weight)

    @staticmethod
    def backward(ctx: Any, *upstream: torch.Tensor) -> tuple[None, None, None]:
        (tokens_bs,), matrix = ctx.saved_tensors, ctx.matrix
        matrix.defer(functools.partial(matrix.add_rows, tokens_bs.flatten(), upstream[0].flatten(0, 1)))
        return None, None, None


def look_up(tokens_bs: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """Its backward pass adds to the rows of these tokens. Autograd's would make a gradient of the whole vocabulary."""
    matrix = matrix_of(weight)
    return _LookUp.apply(tokens_bs, weight, matrix) if matrix else functional.embedding(tokens_bs, weight)


def apply_fast_projections(model: Transformer, fp8: Fp8 | None = None) -> None:
    """The output head, the router and the routed experts are never in FP8."""
    for module in model.modules():
        if isinstance(module, Attention | FeedForward | TokenHead):
            projector_of(module).fp8 = None if isinstance(module, TokenHead) else fp8
        elif isinstance(module, Experts):
            module.project = GroupedProjector()
    if isinstance(model.embedding, TokenEmbedding) and isinstance(table := model.embedding.tokens, nn.Embedding):
        table.forward = lambda tokens_bs: look_up(tokens_bs, table.weight)  # type: ignore[assignment,method-assign]
