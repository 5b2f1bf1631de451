"""DeepSeek-V4's attention: one head of keys, which are the values too, in a window and compressed beyond it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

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
from meshsweep.spec.models.parts.attention import ROTARY_PASSES
from meshsweep.spec.models.parts.base import Part, Projection, Projections, inner_norm, multiply, output_of
from meshsweep.spec.models.parts.sparse_attention import indexing

_POOLING_PASSES = (4, 8)


@dataclass(frozen=True)
class CompressedAttention(Part):
    is_mixer: ClassVar[bool] = True
    divisors: ClassVar[Mapping[str, tuple[str, str]]] = {"tp must divide attention's groups": ("tp", "output_groups")}

    heads: Values
    head_dim: Values
    query_rank: Values
    output_groups: Values
    output_rank: Values  # of each group
    window: Values
    ratio: Values = 0  # the positions that are compressed into one; 0 where there is only the window
    # With an indexer, a query sees only its best compressed keys, and those overlap.
    top_keys: Values = 0
    index_heads: Values = 0
    index_dim: Values = 0

    def projections(self) -> Projections:
        narrow, width = self.output_groups * self.output_rank, self.heads * self.head_dim
        found = {
            "q_a_proj": Projection(self.hidden, self.query_rank, split=""),
            "kv_proj": Projection(self.hidden, self.head_dim, split=""),
            "q_b_proj": Projection(self.query_rank, width),
            "o_a_proj": Projection(width // self.output_groups, narrow),
            "o_b_proj": Projection(narrow, self.hidden, split="inputs"),
        }
        if is_present(self.ratio):
            found["compressor_proj"] = Projection(self.hidden, 2 * self._pooled(self.head_dim), split="")
        if is_present(self.index_heads):
            found["index_q_proj"] = Projection(self.query_rank, self.index_heads * self.index_dim, split="")
            found["index_k_proj"] = Projection(
                self.hidden, 2 * self._pooled(self.index_dim) + self.index_heads, split=""
            )
        return found

    def _pooled(self, width: Values) -> Values:
        return width * (1 + (self.index_heads > 0))

    def operations(self, load: RankLoad) -> list[Operation]:
        matrices, tokens, own = self.projections(), load.tokens, load.own_tokens
        queries, span = tokens * self.heads / load.tp * self.head_dim, at_most(load.seq_len, load.document_len)

        def project(name: str, rows: Values) -> Operation:
            return multiply(name, load, tokens, matrices[name], kept=rows * matrices[name].outputs)

        found = [
            project("q_a_proj", own),
            inner_norm("q_a_norm", own * self.query_rank, self.query_rank),
            project("kv_proj", own),
            inner_norm("kv_norm", own * self.head_dim, self.head_dim),
            project("q_b_proj", tokens / load.tp),
            inner_norm("q_b_norm", queries, 0),
            # The output is rotated back, too.
            Elementwise(name="rotary", elements=2 * queries, passes=ROTARY_PASSES, kept=queries),
            self._kernel("attention", load, span, self.window, weights=Weights(whole=self.heads), always_kept=queries),
        ]
        if "compressor_proj" in matrices:
            pooled, norms = self._pooled(self.head_dim + self.index_dim), self.head_dim + self.index_dim
            weights, elements = Weights(whole=self.ratio * pooled + norms), own * pooled
            found.append(project("compressor_proj", own))
            found.append(
                Elementwise(name="pooling", elements=elements, passes=_POOLING_PASSES, weights=weights, kept=elements)
            )
            found.append(self._kernel("compressed_attention", load, span / self.ratio, self.top_keys))
        if of_index := {name: each for name, each in matrices.items() if name.startswith("index_")}:
            found += indexing(load, of_index, self.index_heads, self.index_dim, span / self.ratio)
        return [*found, project("o_a_proj", tokens / load.tp), *output_of("o_b_proj", load, matrices["o_b_proj"])]

    def _kernel(self, name: str, load: RankLoad, keys: Values, most: Values, **fields: Any) -> AttentionKernel:
        heads, makes_scores = self.heads / load.tp, larger(load.is_plain_attention, load.masks_sparse)
        scores = makes_scores * load.tokens * keys * heads
        return AttentionKernel(
            name=name,
            queries=load.tokens,
            seq_len=keys,
            span=keys,
            window=at_most(keys, most),
            heads=heads,
            head_dim=self.head_dim,
            query_width=heads * self.head_dim,
            key_width=self.head_dim,
            output_width=heads * self.head_dim,
            is_causal=True,
            makes_scores=makes_scores,
            # Plain attention also repeats the keys for every head.
            kept=2 * scores + makes_scores * 2 * keys / load.seq_len * load.tokens * heads * self.head_dim,
            working=2 * (scores + load.tokens * heads * self.head_dim),
            **fields,
        )
