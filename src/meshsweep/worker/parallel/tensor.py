"""Tensor parallelism, with or without sequence parallelism."""

from collections.abc import Sequence

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, ParallelStyle, RowwiseParallel, parallelize_module
from torch.nn import functional

from meshsweep.spec.sequence import chunk_of
from meshsweep.worker.models.ends import TokenEmbedding, TokenHead
from meshsweep.worker.models.transformer import Transformer


class ShardedEmbedding(nn.Module):
    """Each rank looks up its own part of the vocabulary.

    DTensor's row-wise embedding would make a gradient of the whole vocabulary on every rank.
    """

    def __init__(self, weight: torch.Tensor, mesh: DeviceMesh, stream: Placement) -> None:
        super().__init__()
        self.weight = nn.Parameter(distribute_tensor(weight, mesh, [Shard(0)], src_data_rank=None))
        self._first_token = chunk_of(len(weight), mesh.size(), mesh.get_local_rank()).start
        self._mesh = mesh
        self._stream = stream

    def forward(self, tokens_bs: torch.Tensor) -> torch.Tensor:
        assert isinstance(self.weight, DTensor)
        own_vd = self.weight.to_local()
        index_bs = tokens_bs - self._first_token
        is_own_bs = (index_bs >= 0) & (index_bs < len(own_vd))
        part_bsd = functional.embedding(index_bs * is_own_bs, own_vd) * is_own_bs[..., None]
        whole = DTensor.from_local(part_bsd, self._mesh, [Partial()], run_check=False)
        return whole.redistribute(self._mesh, [self._stream]).to_local()


def _gather_inputs(module: nn.Module, mesh: DeviceMesh, stream: Placement, lengths: Sequence[int]) -> None:
    """Gathering once for all of a module's projections also reduces their gradients once.

    torch's PrepareModuleInput would assume that every rank holds as many tokens as this one.
    """

    def gathered(x_bsd: torch.Tensor, length: int) -> torch.Tensor:
        batch, _, hidden = x_bsd.shape
        shape, stride = torch.Size((batch, length, hidden)), (length * hidden, hidden, 1)
        whole = DTensor.from_local(x_bsd, mesh, [stream], run_check=False, shape=shape, stride=stride)
        return whole.redistribute(mesh, [Replicate()])

    module.register_forward_pre_hook(lambda _, inputs: tuple(map(gathered, inputs, lengths)))


def apply_tensor_parallel(
    model: Transformer, mesh: DeviceMesh, sequence_parallel: bool, length: int, decoder_length: int
) -> None:
    """Between modules the residual stream is a plain tensor: this rank's part of the sequence, or all of it."""
    stream = Shard(1) if sequence_parallel else Replicate()

    def split(module: nn.Module, *lengths: int) -> None:
        plan: dict[str, ParallelStyle] = {
            name: RowwiseParallel(output_layouts=stream) if name in ("o_proj", "down_proj") else ColwiseParallel()
            for name, child in module.named_children()
            if isinstance(child, nn.Linear | nn.Embedding)
        }
        parallelize_module(module, mesh, plan, src_data_rank=None)
        if lengths:
            _gather_inputs(module, mesh, stream, lengths)

    for block in model.blocks():
        own_length = decoder_length if block.cross_attention else length
        split(block.attention, own_length)
        split(block.mlp, own_length)
        if block.cross_attention:
            split(block.cross_attention, decoder_length, length)
    for bias in filter(None, (model.encoder_bias, model.decoder_bias)):
        split(bias)
    # The two ends of a model of images are small, and stay whole.
    if isinstance(model.embedding, TokenEmbedding):
        assert isinstance(model.embedding.tokens, nn.Embedding)
        model.embedding.tokens = ShardedEmbedding(model.embedding.tokens.weight, mesh, stream)
    if isinstance(model.head, TokenHead):
        _gather_inputs(model.head.logits, mesh, stream, [decoder_length or length])
        split(model.head)
