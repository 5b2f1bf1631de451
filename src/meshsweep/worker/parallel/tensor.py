"""Tensor parallelism, with or without sequence parallelism."""

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    ParallelStyle,
    PrepareModuleInput,
    RowwiseParallel,
    parallelize_module,
)
from torch.nn import functional

from meshsweep.worker.models.llama import Llama


class ShardedEmbedding(nn.Module):
    """Each rank looks up its own part of the vocabulary.

    DTensor's row-wise embedding would make a gradient of the whole vocabulary on every rank.
    """

    def __init__(self, weight: torch.Tensor, mesh: DeviceMesh, stream: Placement) -> None:
        super().__init__()
        self.weight = nn.Parameter(distribute_tensor(weight, mesh, [Shard(0)], src_data_rank=None))
        self._mesh = mesh
        self._stream = stream

    def forward(self, tokens_bs: torch.Tensor) -> torch.Tensor:
        assert isinstance(self.weight, DTensor)
        own_vd = self.weight.to_local()
        index_bs = tokens_bs - self._mesh.get_local_rank() * len(own_vd)
        is_own_bs = (index_bs >= 0) & (index_bs < len(own_vd))
        part_bsd = functional.embedding(index_bs * is_own_bs, own_vd) * is_own_bs[..., None]
        whole = DTensor.from_local(part_bsd, self._mesh, [Partial()], run_check=False)
        return whole.redistribute(self._mesh, [self._stream]).to_local()


def apply_tensor_parallel(model: Llama, mesh: DeviceMesh, sequence_parallel: bool) -> None:
    """Between blocks the residual stream is a plain tensor: this rank's part of the sequence, or all of it."""
    stream = Shard(1) if sequence_parallel else Replicate()
    # Gathering once for all of a module's projections also reduces their gradients once.
    gather = PrepareModuleInput(input_layouts=stream, desired_input_layouts=Replicate())
    block_plan: dict[str, ParallelStyle] = {
        "self_attn": gather,
        "self_attn.q_proj": ColwiseParallel(),
        "self_attn.k_proj": ColwiseParallel(),
        "self_attn.v_proj": ColwiseParallel(),
        "self_attn.o_proj": RowwiseParallel(output_layouts=stream),
        "mlp": gather,
        "mlp.gate_proj": ColwiseParallel(),
        "mlp.up_proj": ColwiseParallel(),
        "mlp.down_proj": RowwiseParallel(output_layouts=stream),
    }
    for block in model.layers.values():
        parallelize_module(block, mesh, block_plan, src_data_rank=None)
    if isinstance(model.embed_tokens, nn.Embedding):
        model.embed_tokens = ShardedEmbedding(model.embed_tokens.weight, mesh, stream)
    if model.lm_head:
        head_plan = ColwiseParallel(input_layouts=stream, output_layouts=Shard(-1))
        parallelize_module(model.lm_head, mesh, head_plan, src_data_rank=None)
