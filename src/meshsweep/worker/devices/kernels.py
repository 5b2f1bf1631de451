"""Where kernels differ between a GPU and a CPU. `device` has every other difference."""

import functools
import itertools
from typing import Any, NamedTuple

import torch
from torch.nn.attention import SDPBackend

_aten = torch.ops.aten


class _RmsNorm(torch.autograd.Function):
    """Keeps only its input and the scales, as the GPU's fused kernel does. torch's CPU version keeps far more."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, weight: torch.Tensor, eps: float) -> torch.Tensor:
        lengths = torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=torch.float32)
        scales = lengths.square_().div_(x.shape[-1]).add_(eps).rsqrt_()
        ctx.save_for_backward(x, weight, scales)
        return (x * scales).to(x.dtype).mul_(weight)

    @staticmethod
    def backward(ctx: Any, *upstream: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, None]:
        x, weight, scales = ctx.saved_tensors
        normed = x * scales
        products = (normed * upstream[0]).flatten(0, -2)
        along = (products @ weight.float()).view(scales.shape) / -x.shape[-1]
        gradient = normed.mul_(along).addcmul_(upstream[0], weight).mul_(scales)
        return gradient.to(x.dtype), products.sum(0).to(weight.dtype), None


class RmsNorm(torch.nn.RMSNorm):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return _RmsNorm.apply(x, self.weight, self.eps) if x.is_cpu else super().forward(x)


def takes_learned_bias(query: torch.Tensor) -> bool:
    """The CPU's flash kernel gives a bias no gradient."""
    return not query.is_cpu


def shares_heads_cheaply(query: torch.Tensor) -> bool:
    """In fp32 a GPU has no kernel for grouped queries but the one with quadratic memory."""
    return not (query.is_cuda and query.dtype == torch.float32)


def attention_backend(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, bias: torch.Tensor | None, is_causal: bool
) -> str:
    """The kernel that scaled_dot_product_attention takes for these [batch, heads, sequence, width] tensors."""
    choice = torch._fused_sdp_choice(q, k, v, bias, 0.0, is_causal, enable_gqa=q.shape[1] != k.shape[1])
    return SDPBackend(choice).name.lower().removesuffix("_attention")


def block_backend(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, is_causal: bool) -> str:
    """As `attention_backend`, among the kernels that `attend_block` has."""
    return "cudnn" if q.is_cuda and attention_backend(q, k, v, None, is_causal) == "cudnn" else "flash"


def _dense(x_bhse: torch.Tensor) -> torch.Tensor:
    """cuDNN reuses a plan whenever q, k and v have the same strides, so the output's must follow from the queries'."""
    return x_bhse.transpose(1, 2).contiguous().transpose(1, 2)


class _GpuState(NamedTuple):
    backend: str
    lse_dims: int  # cuDNN's logsumexp has a fourth in some versions
    starts: tuple[Any, Any]
    random: tuple[Any, Any]


def attend_block(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, is_causal: bool, scale: float, backend: str = "flash"
) -> tuple[torch.Tensor, torch.Tensor, Any]:
    """On [batch, heads, sequence, width]: the output, its logsumexp, and a state for the backward pass."""
    if q.is_cpu:
        out, lse = _aten._scaled_dot_product_flash_attention_for_cpu(q, k, v, 0.0, is_causal, scale=scale)
        return out, lse, None
    if backend == "cudnn":
        found = _aten._scaled_dot_product_cudnn_attention(_dense(q), k, v, None, True, 0.0, is_causal, scale=scale)
    else:
        found = _aten._scaled_dot_product_flash_attention(q, k, v, 0.0, is_causal, False, scale=scale)
    out, lse, starts_q, starts_k, _, _, seed, offset, _ = found
    return out, lse.flatten(2), _GpuState(backend, lse.ndim, (starts_q, starts_k), (seed, offset))


def attend_block_backward(
    tensors: tuple[torch.Tensor, ...], is_causal: bool, scale: float, state: Any
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """From the output's gradient, q, k, v, the output and its logsumexp, to the gradients of q, k and v."""
    if tensors[0].is_cpu:
        return _aten._scaled_dot_product_flash_attention_for_cpu_backward(*tensors, 0.0, is_causal, scale=scale)
    gradient, q, k, v, out, lse = tensors
    lse = lse.contiguous() if state.lse_dims == 3 else lse.contiguous().unsqueeze(-1)
    sizes = (*state.starts, q.shape[2], k.shape[2], 0.0, is_causal)
    if state.backend == "cudnn":
        return _aten._scaled_dot_product_cudnn_attention_backward(
            _dense(gradient), _dense(q), k, v, _dense(out), lse, *state.random, None, *sizes, scale=scale
        )
    return _aten._scaled_dot_product_flash_attention_backward(
        gradient, q, k, v, out, lse, *sizes, *state.random, scale=scale
    )


@torch.library.custom_op("meshsweep::add_product", mutates_args=["total"])
def _add_rounded_product(total: torch.Tensor, left: torch.Tensor, right: torch.Tensor, overwrites: bool) -> None:
    """An operator, so that a CPU rank counts the product as a kernel's scratch space: a GPU never makes it."""
    (total.copy_ if overwrites else total.add_)(left @ right)


@_add_rounded_product.register_fake
def _add_nothing(total: torch.Tensor, left: torch.Tensor, right: torch.Tensor, overwrites: bool) -> None:
    pass


@functools.cache
def accumulates_in_fp32(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether a multiply of this dtype can add to an fp32 tensor. cuBLAS can, and not every build of ROCm."""
    if device.type != "cuda":
        return False
    total, factor = torch.ones(8, 8, device=device), torch.ones(8, 8, device=device, dtype=dtype)
    try:
        torch.addmm(total, factor.T, factor, out_dtype=torch.float32, out=total)
    except RuntimeError:
        return False
    return bool((total == 9).all())


def add_product(total: torch.Tensor, left: torch.Tensor, right: torch.Tensor, overwrites: bool) -> None:
    """Adds to an fp32 sum, without a tensor for the product."""
    beta = int(not overwrites)
    if left.dtype == total.dtype:
        torch.addmm(total, left, right, beta=beta, out=total)
    elif accumulates_in_fp32(left.device, left.dtype):
        torch.addmm(total, left, right, out_dtype=total.dtype, beta=beta, out=total)
    else:
        _add_rounded_product(total, left, right, overwrites)


def has_window_kernel(query: torch.Tensor) -> bool:
    return query.is_cuda and query.dtype != torch.float32 and query.shape[-1] % 8 == 0 and query.shape[-1] <= 256


def attend_in_window(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, window: int, scale: float) -> torch.Tensor:
    """FlashAttention on [batch, sequence, heads, width]. scaled_dot_product_attention does not offer its window."""
    sizes = (None, None, q.shape[1], k.shape[1], 0.0, True, False)
    return _aten._flash_attention_forward(
        q, k, v, *sizes, scale=scale, window_size_left=window - 1, window_size_right=0
    )[0]


def takes_narrow_values(query: torch.Tensor) -> bool:
    """The CPU's flash kernel needs values as wide as the queries."""
    return not query.is_cpu


@torch.library.custom_op("meshsweep::grouped_product", mutates_args=[])
def grouped_product(left: torch.Tensor, right: torch.Tensor, ends: torch.Tensor) -> torch.Tensor:
    """Each group of `left`'s rows by its own matrix of `right`; or, if that is one matrix, a sum over each group.

    An operator, so that a dry run needs no values of `ends`. torch's kernel takes only rows of whole 16 bytes.
    """
    steps = [stride * tensor.itemsize for tensor in (left, right) for stride in tensor.stride() if stride > 1]
    if left.numel() and not any(step % 16 for step in steps) and right.shape[-1] * right.itemsize % 16 == 0:
        product = torch._grouped_mm(left, right, ends)
        if right.ndim == 2 and left.is_cuda and torch.cuda.get_device_capability(left.device) >= (10, 0):
            # Blackwell's kernel may leave the sum of an empty group unwritten.
            product.masked_fill_((ends.diff(prepend=ends.new_zeros(1)) == 0).view(-1, 1, 1), 0)
        return product
    groups = [slice(*pair) for pair in itertools.pairwise([0, *ends.tolist()])]
    if right.ndim == 2:
        return torch.stack([left[:, group] @ right[group] for group in groups])
    return torch.cat([left[group] @ matrix for group, matrix in zip(groups, right, strict=True)])


@grouped_product.register_fake
def _grouped_shape(left: torch.Tensor, right: torch.Tensor, ends: torch.Tensor) -> torch.Tensor:
    return left.new_empty(*ends.shape[: right.ndim == 2], len(left), right.shape[-1])


@torch.library.custom_op("meshsweep::add_grouped_product", mutates_args=["total"])
def add_grouped_product(
    total: torch.Tensor, left: torch.Tensor, right: torch.Tensor, ends: torch.Tensor, overwrites: bool
) -> None:
    """For fp32, where torch would take the groups one by one too, and could not add within the multiply."""
    for matrix, pair in zip(total, itertools.pairwise([0, *ends.tolist()]), strict=True):
        matrix.addmm_(left[:, slice(*pair)], right[slice(*pair)], beta=int(not overwrites))


@add_grouped_product.register_fake
def _add_no_groups(
    total: torch.Tensor, left: torch.Tensor, right: torch.Tensor, ends: torch.Tensor, overwrites: bool
) -> None:
    pass


def has_fp8(device: torch.device) -> bool:
    least = (9, 4) if torch.version.hip else (8, 9)
    return device.type != "cuda" or torch.cuda.get_device_capability(device) >= least


@functools.cache
def fp8_dtypes(device: torch.device) -> tuple[torch.dtype, torch.dtype]:
    """The FP8 dtype with more precision, and the one with more range. MI300 has variants of its own."""
    if torch.version.hip and device.type == "cuda" and "gfx94" in torch.cuda.get_device_properties(device).gcnArchName:
        return torch.float8_e4m3fnuz, torch.float8_e5m2fnuz
    return torch.float8_e4m3fn, torch.float8_e5m2
