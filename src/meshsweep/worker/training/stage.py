"""A stretch of the model on this rank, with every technique of the layout applied to it."""

from collections.abc import Collection

import torch

from meshsweep.spec.models.families import anatomy_of
from meshsweep.spec.run import Run
from meshsweep.worker.models.ends import ClassHead, TokenHead
from meshsweep.worker.models.experts import Experts
from meshsweep.worker.models.feed_forward import FeedForward
from meshsweep.worker.models.positions import Rotary
from meshsweep.worker.models.transformer import Stretch, Transformer
from meshsweep.worker.parallel.bucket import Bucket, Replication, group_into_buckets
from meshsweep.worker.parallel.context import apply_context_parallel, count_over_ranks, pool_over_ranks
from meshsweep.worker.parallel.experts import apply_expert_parallel
from meshsweep.worker.parallel.fp8 import Fp8
from meshsweep.worker.parallel.gathering import apply_gathering, apply_waiting
from meshsweep.worker.parallel.loss import CrossEntropy, leave_to_loss
from meshsweep.worker.parallel.projections import apply_fast_projections
from meshsweep.worker.parallel.recompute import apply_full_recompute, apply_selective_recompute
from meshsweep.worker.parallel.tensor import apply_tensor_parallel
from meshsweep.worker.parallel.weights import weights_of
from meshsweep.worker.training.share import Share


def _compile_elementwise_parts(model: Transformer) -> None:
    """Compiling can only fuse what lies between the multiplies, and a whole layer would lose our own backward pass."""
    for module in model.modules():
        if isinstance(module, FeedForward):
            module.activate = torch.compile(module.activate, dynamic=False)
        elif isinstance(module, Experts):
            # The number of rows changes with the routing.
            module.activate = torch.compile(module.activate, dynamic=True)
        elif isinstance(module, Rotary):
            module.forward = torch.compile(module.forward, dynamic=False)  # type: ignore[method-assign]


class Stage:
    """`tied` names the weights that other stages hold too. Without a seed the weights stay zero."""

    def __init__(
        self,
        run: Run,
        stretch: Stretch,
        share: Share,
        replication: Replication,
        seed: int | None,
        index: int = 0,
        tied: Collection[str] = (),
    ) -> None:
        layout, mesh = run.layout, replication.mesh
        self.index = index
        self._run, self._stretch, self._share, self._dtype = run, stretch, share, replication.dtype
        self.model = model = Transformer(run, stretch, share.attended_s, share.streamed_s, replication.dtype)
        if layout.tp > 1:
            lengths = len(share.attended_s), run.decoder_seq_len
            apply_tensor_parallel(model, mesh.tp, layout.sequence_parallel, *lengths, layout.tp_overlap)
        apply_fast_projections(model, None if layout.fp8 == "none" else Fp8(layout.fp8 == "rowwise", layout.compile))
        self.fused_head = None  # the output head, where the loss multiplies by it
        if layout.fused_loss and isinstance(model.head, TokenHead):
            self.fused_head, model.head.project = model.head.logits, leave_to_loss
        if layout.cp > 1:
            apply_context_parallel(model, share.split, mesh, layout.packed_qkv)
        groups = [mesh.cp, mesh.tp.get_group() if layout.sequence_parallel else None]
        along_sequence = [group for group in groups if group is not None]
        if isinstance(model.head, ClassHead):
            pool_over_ranks(model.head, along_sequence)
        for mixture in model.mixtures().values():
            count_over_ranks(mixture, along_sequence)
            if layout.ep * layout.expert_tp > 1:
                apply_expert_parallel(mixture.experts, layout, mesh)
        if layout.recompute == "selective":
            apply_selective_recompute(
                model, layout.attention == "plain" or anatomy_of(run.shape).positions == "relative"
            )
        if layout.compile:
            _compile_elementwise_parts(model)
        if layout.recompute == "full":
            apply_full_recompute(model, layout.recompute_layers)
        grouped = group_into_buckets(weights_of(model), tied, by_unit=layout.zero_stage >= 2)
        self.buckets = [Bucket(weights, replication, seed) for weights in grouped]
        if layout.zero_stage == 3:
            apply_gathering(model, self.buckets, backward_follows=layout.pp == 1 or bool(self.fused_head))
        elif layout.zero_stage:
            apply_waiting(model, self.buckets)

    def _example(self, *shape: int, is_tokens: bool = False, is_data: bool = False) -> torch.Tensor:
        dtype = torch.int64 if is_tokens else self._dtype
        batch = self._run.layout.micro_batch_size
        return torch.empty(batch, *shape, dtype=dtype, device="meta", requires_grad=not (is_tokens or is_data))

    def _example_streams(self) -> tuple[torch.Tensor, ...]:
        positions = [self._share.streamed_s, *([self._share.decoder_streamed_s] if self._run.decoder_seq_len else [])]
        return tuple(self._example(len(stream), self._run.shape.hidden_size) for stream in positions)

    def example_inputs(self) -> tuple[torch.Tensor, ...]:
        if not self._stretch.has_embedding:
            return self._example_streams()
        if self._share.reads_images:
            return (self._example(len(self._share.streamed_s), self._run.shape.patch_values, is_data=True),)
        lengths = filter(None, (len(self._share.attended_s), self._run.decoder_seq_len))
        return tuple(self._example(length, is_tokens=True) for length in lengths)

    def example_outputs(self) -> tuple[torch.Tensor, ...]:
        if not self._stretch.has_head:
            return self._example_streams()
        tokens = () if self._share.reads_images else (self._run.decoder_seq_len or len(self._share.attended_s),)
        logits = self._share.vocabulary.stop - self._share.vocabulary.start
        return (self._example(*tokens, self._run.shape.hidden_size if self.fused_head else logits),)

    def loss(
        self, cross_entropy: CrossEntropy, output: torch.Tensor, targets: torch.Tensor, scale: torch.Tensor
    ) -> torch.Tensor:
        """The loss of the last stage's output: the sum over its targets, times `scale`."""
        if self.fused_head:
            return cross_entropy.with_head(self.fused_head, output, targets, scale)
        return cross_entropy(output, targets) * scale
