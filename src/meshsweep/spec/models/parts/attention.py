"""Multi-head and grouped-query attention, over the whole sequence, a window of it, or an encoder's output."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

from meshsweep.spec.models.operations import (
    AttentionKernel,
    Elementwise,
    Operation,
    RankLoad,
    TensorCollectives,
    Values,
    Weights,
    at_most,
    is_present,
    larger,
)
from meshsweep.spec.models.parts.base import Part, Projection, Projections, inner_norm, multiply

ROTARY_PASSES = (7, 8)
EVEN_KEY_VALUE_HEADS = "tp must divide the key-value heads"


@dataclass(frozen=True)
class Attention(Part):
    is_mixer: ClassVar[bool] = True
    divisors: ClassVar[Mapping[str, tuple[str, str]]] = {
        "tp must divide the attention heads": ("tp", "heads"),
        EVEN_KEY_VALUE_HEADS: ("tp", "kv_heads"),
    }

    heads: Values
    kv_heads: Values
    head_dim: Values
    value_dim: Values
    window: Values = 0  # the positions that a query sees, its own included; 0 for all
    is_causal: Values = True
    has_rotary: Values = True
    has_score_bias: Values = False
    has_qkv_bias: Values = False
    has_output_bias: Values = False
    has_sinks: Values = False
    query_norm: Values = 0  # the widths of QK-norm's weights
    key_norm: Values = 0
    is_fused: Values = False  # whether Q, K and V are one module, and so share an adapter

    def projections(self) -> Projections:
        key = Projection(self.hidden, self.kv_heads * self.head_dim, self.has_qkv_bias)
        query = key._replace(outputs=self.heads * self.head_dim)
        return {"q_proj": query, "k_proj": key, "v_proj": key, "o_proj": self._output_projection()}

    def norms(self) -> dict[str, int]:
        """The widths of the norms within it, by their names."""
        return {"q_norm": self.query_norm, "k_norm": self.key_norm} if self.query_norm else {}

    def operations(self, load: RankLoad) -> list[Operation]:
        query, key, value, _ = self.projections().values()
        kept = load.tokens * (query.outputs / load.tp + 2 * self._kept_key_width(load)) * (1 + load.qkv_copies)
        found: list[Operation] = [multiply("qkv_proj", load, load.tokens, query, key, value, kept=kept)]
        elements = load.tokens * (query.outputs + key.outputs) / load.tp
        if is_present(self.query_norm):
            found.append(inner_norm("qk_norm", elements * (self.query_norm > 0), self.query_norm + self.key_norm))
        if is_present(self.has_rotary):
            found.append(Elementwise(name="rotary", elements=elements * self.has_rotary, passes=ROTARY_PASSES))
        return [*found, *self._attend(load, load.tokens, load.seq_len)]

    def _output_projection(self) -> Projection:
        return Projection(self.heads * self.value_dim, self.hidden, self.has_output_bias, "inputs")

    def _kept_key_width(self, load: RankLoad) -> Values:
        """Ulysses repeats key-value heads until every rank has one."""
        return larger(self.kv_heads / load.tp, load.ulysses) * self.head_dim

    def _attend(self, load: RankLoad, key_tokens: Values, key_len: Values) -> list[Operation]:
        """The kernel, the output projection, and the collectives around the whole part."""
        heads = self.heads / load.tp
        query_width, output_width = heads * self.head_dim, heads * self.value_dim
        makes_scores = larger(load.is_plain_attention, self.has_score_bias * load.lacks_bias_kernel)
        scores = kept = 0
        if is_present(makes_scores):
            scores = makes_scores * load.tokens * key_len * heads
            # Plain attention also repeats the keys and values for every query head.
            repeated = 2 * key_tokens * (query_width - self._kept_key_width(load)) * (1 + load.qkv_copies)
            kept = scores + makes_scores * repeated
        log_sums = (1 - makes_scores) * heads * 4 / load.element_bytes
        span = at_most(key_len, load.document_len)
        kernel = AttentionKernel(
            name="attention",
            queries=load.tokens,
            seq_len=key_len,
            span=span,
            window=at_most(span, self.window),
            heads=heads,
            head_dim=self.head_dim,
            query_width=query_width,
            key_width=self.kv_heads * self.head_dim / load.tp,
            output_width=output_width,
            is_causal=self.is_causal,
            makes_scores=makes_scores,
            weights=Weights(whole=self.has_sinks * self.heads),
            kept=kept,
            # Ulysses keeps the output on both sides of its exchange.
            always_kept=load.tokens * (output_width * (1 + (load.ulysses > 1)) + log_sums),
            working=2 * (scores + load.tokens * query_width),
        )
        output = multiply("o_proj", load, load.tokens, self._output_projection())
        return [kernel, output, TensorCollectives(name="tp_collectives", elements=load.tokens * self.hidden)]


@dataclass(frozen=True)
class CrossAttention(Attention):
    """Its keys and values come from the encoder."""

    def operations(self, load: RankLoad) -> list[Operation]:
        query, key, value, _ = self.projections().values()
        copies = 1 + load.qkv_copies
        # Sequence parallelism gathers the encoder's output anew for each layer.
        gathered = (load.stream_parts > 1) * load.encoder_tokens * self.hidden
        kept = 2 * load.encoder_tokens * self._kept_key_width(load) * copies
        return [
            multiply("q_proj", load, load.tokens, query, kept=load.tokens * query.outputs / load.tp * copies),
            multiply("kv_proj", load, load.encoder_tokens, key, value, kept=kept, always_kept=gathered),
            *self._attend(load, load.encoder_tokens, load.encoder_seq_len),
        ]
