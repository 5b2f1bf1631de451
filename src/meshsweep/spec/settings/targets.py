"""The sections of a config that measure layers, and the health of nodes."""

import math
from typing import Annotated

from pydantic import Field, model_validator

from meshsweep.spec.layout import Attention, Recompute, TpMode
from meshsweep.spec.models.shape import Dtype
from meshsweep.spec.settings.cluster import Word
from meshsweep.spec.settings.experiment import ModelChoice
from meshsweep.spec.settings.validation import KeyProblem, Section
from meshsweep.spec.settings.values import MAX_COUNT, Count, CountAxis, Counts, OneOrMore, Positive, Several

MAX_POINTS = 20_000


class LayerCosts(Section):
    """A grid on which single layers are timed."""

    model: ModelChoice
    """As in an experiment."""
    tp: CountAxis = Counts((1,))
    """Tensor-parallel degrees, each within a node."""
    micro_batch_size: CountAxis
    """Samples in a pass. A range stands for the powers of two in it."""
    seq_len: CountAxis
    """Tokens in a sample; for a ViT, its patches."""
    decoder_seq_len: CountAxis | None = None
    """For T5. By default, the values of `seq_len`."""
    recompute: OneOrMore[Recompute] = ("none",)
    """The kinds to time."""
    tp_mode: TpMode = "reduce_scatter"
    """As in an experiment."""
    attention: Attention = "flash"
    """As in an experiment."""
    fused_loss: bool = False
    """As in an experiment."""
    dtype: Dtype | None = None
    """By default `bf16` on a GPU and `fp32` on CPU."""
    gpus: Count | None = None
    """Devices of one node on which TP groups work side by side. By default all; on CPU, the largest `tp`."""
    layers: Annotated[Count, Field(le=16)] = 3
    """Layers that are timed together. After running out of memory, fewer are tried."""
    iterations: Count = 5
    """The fewest timed passes at a point."""
    timed_s: Positive = 0.5
    """Short passes are repeated for about this long."""

    @model_validator(mode="after")
    def _consistent(self) -> "LayerCosts":
        if self.model.shape.layer_stack:
            raise KeyProblem("model", "the built-in trainer cannot build this model's layers, so they cannot be timed")
        keys = [key for key in ("tp", "micro_batch_size", "seq_len", "decoder_seq_len") if getattr(self, key)]
        for key, counts in ((key, getattr(self, key)) for key in keys):
            if not counts.doublings() or (not counts.listed and counts.high == MAX_COUNT):
                raise KeyProblem(key, "expected values, or a range with a max that holds a power of two")
        if math.prod(len(getattr(self, key).doublings()) for key in keys) > MAX_POINTS:
            raise KeyProblem("seq_len", f"the grid has over {MAX_POINTS:,} points; take fewer values")
        shape, least = (
            self.model.shape,
            min(self.seq_len.doublings()[0], (self.decoder_seq_len or self.seq_len).doublings()[0]),
        )
        for tp in self.tp.doublings():
            if shape.num_experts % tp or shape.shared_expert_intermediate_size % tp:
                raise KeyProblem(
                    "tp", f"{tp} must divide the experts, which a group shares out, and the shared ones' width"
                )
            if shape.num_experts and tp > 1 and self.tp_mode == "all_reduce":
                raise KeyProblem("tp_mode", "experts need reduce_scatter")
            if shape.num_key_value_heads % tp or shape.intermediate_size % tp or (least % tp and least < tp * tp):
                raise KeyProblem(
                    "tp", f"{tp} must divide the key-value heads and the feed-forward size, and suit {least} tokens"
                )
        return self


class Health(Section):
    """For the target `health`."""

    nodes: Several[Word] = ()
    """The nodes to check, such as `node[01-64]`. By default, those of the partition."""
    tolerance: Annotated[float, Field(gt=0, lt=1)] = 0.15
    """A device or a node is slow when it is this share below the median of its peers."""
    message_bytes: Count | None = None
    """The size of the collectives' messages. By default 256Mi on GPUs and 1Mi on CPU."""
