"""Which attention kernel a run gets."""

import torch

from meshsweep.spec.models.blocks import blocks_of
from meshsweep.spec.models.families import anatomy_of
from meshsweep.spec.run import Run
from meshsweep.spec.sequence import SequenceSplit
from meshsweep.worker.devices.device import TORCH_DTYPES
from meshsweep.worker.devices.kernels import (
    attention_backend,
    has_window_kernel,
    shares_heads_cheaply,
    takes_learned_bias,
    takes_narrow_values,
)
from meshsweep.worker.parallel.ring import ring_backend


def attention_backend_of(run: Run, device: torch.device) -> str:
    """Asks torch, with tensors that have the sizes of the run's self-attention and hold no memory."""
    shape, layout, split = run.shape, run.layout, SequenceSplit.of(run)
    length, heads = run.seq_len // split.ring, shape.num_attention_heads // (layout.tp * split.ulysses)

    def like(heads: int, width: int) -> torch.Tensor:
        row = torch.empty(width, device=device, dtype=TORCH_DTYPES[run.dtype], requires_grad=True)
        return row.expand(layout.micro_batch_size, heads, length, width)

    q = like(heads, shape.head_dim)
    key_heads = max(1, shape.num_key_value_heads // (layout.tp * split.ulysses)) if shares_heads_cheaply(q) else heads
    k = like(key_heads, shape.head_dim)
    bias = like(heads, length) if anatomy_of(shape).positions == "relative" else None
    if layout.attention == "plain" or (bias is not None and not takes_learned_bias(q)):
        return "plain"
    if all(0 < kind.window < run.seq_len for kind in blocks_of(shape)) and has_window_kernel(q):
        return "flash"
    if split.ring > 1:
        return ring_backend(split, q, k, k)
    v = like(key_heads, shape.value_dim) if takes_narrow_values(q) else k
    return attention_backend(q, k, v, bias, split.is_causal and bias is None)
