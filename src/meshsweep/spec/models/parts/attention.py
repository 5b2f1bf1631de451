"""Multi-head and grouped-query attention, over the whole sequence, a window of it, or an encoder's output."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

from meshsweep.spec.models.operations import (
    AttentionKernel,
    Elementwise,
    Operation,
    RankLoad,
    Values,
    Weights,
    at_most,
    is_present,
    larger,
)
from meshsweep.spec.models.parts.base import Part, Projection, Projections, inner_norm, multiply, output_of

ROTARY_PASSES = (7, 8)
_GATE_PASSES = (5, 8)
EVEN_KEY_VALUE_HEADS = "tp must divide the key-value heads"


def masked_effort(seq_len: Values, span: Values, window: Values) -> Values:
    """All pairs of positions over the unmasked pairs: the extra work of a kernel that only applies a mask."""
    return 2 * seq_len / (window * (2 - window / span))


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
    chunk: Values = 0  # attention stays within pieces of this length
    gate_width: Values = 0  # of a gate on the output, for each head or for each channel
    key_projections: Values = 2  # 1 where the keys are the values too; 0 where an earlier layer gives both

    def projections(self) -> Projections:
        key = Projection(self.hidden, self.kv_heads * self.head_dim, self.has_qkv_bias)
        query = key._replace(outputs=self.heads * self.head_dim)
        own = {"k_proj": key} if is_present(self.key_projections) else {}
        if own and is_present(self.key_projections - 1):
            own["v_proj"] = key._replace(outputs=self.kv_heads * self.value_dim)
        return {"q_proj": query, **own, **self._last_projections()}

    def norms(self) -> dict[str, int]:
        """The widths of the norms within it, by their names."""
        return {"q_norm": self.query_norm, "k_norm": self.key_norm} if self.query_norm else {}

    def operations(self, load: RankLoad) -> list[Operation]:
        query, *others = (each for name, each in self.projections().items() if name in ("q_proj", "k_proj", "v_proj"))
        keys = bool(others) * self._kept_key_width(load) * (1 + self.value_dim / self.head_dim)
        kept = load.tokens * (query.outputs / load.tp + keys) * (1 + load.qkv_copies)
        found: list[Operation] = [multiply("qkv_proj", load, load.tokens, query, *others, kept=kept)]
        elements = load.tokens * (query.outputs + bool(others) * self.kv_heads * self.head_dim) / load.tp
        if is_present(self.query_norm):
            found.append(inner_norm("qk_norm", elements * (self.query_norm > 0), self.query_norm + self.key_norm))
        if is_present(self.has_rotary):
            found.append(Elementwise(name="rotary", elements=elements * self.has_rotary, passes=ROTARY_PASSES))
        return [*found, *self._attend(load, load.tokens, load.seq_len)]

    def _last_projections(self) -> Projections:
        gate = {"output_gate": Projection(self.hidden, self.gate_width)} if is_present(self.gate_width) else {}
        return gate | {"o_proj": Projection(self.heads * self.value_dim, self.hidden, self.has_output_bias, "inputs")}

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
        span = at_most(at_most(key_len, load.document_len), self.chunk)
        window, effort = at_most(span, self.window), 1
        if is_present(load.masks_windows):
            is_masked = load.masks_windows * (window < key_len) * (1 - makes_scores)
            effort = 1 + is_masked * (masked_effort(key_len, span, window) - 1)
            # Such a kernel also keeps the mask, and keys and values for every query head.
            kept = kept + is_masked * (
                load.tokens * key_len + 2 * key_tokens * (query_width - self._kept_key_width(load))
            )
        kernel = AttentionKernel(
            name="attention",
            queries=load.tokens,
            seq_len=key_len,
            span=span,
            window=window,
            effort=effort,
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
        last, gating = self._last_projections(), []
        if gate := last.get("output_gate"):
            gated, gates = load.tokens * output_width, load.tokens * gate.outputs / load.tp
            product = Elementwise(name="gating", elements=gated, passes=_GATE_PASSES, kept=gated, matmul_input=gated)
            gating = [multiply("output_gate", load, load.tokens, gate, kept=gates), product]
        return [kernel, *gating, *output_of("o_proj", load, last["o_proj"])]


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
