"""DeepSeek's latent attention, which compresses the stream and expands that for each head."""

from dataclasses import dataclass

from meshsweep.spec.models.operations import Elementwise, Operation, RankLoad, Values, is_present
from meshsweep.spec.models.parts.attention import ROTARY_PASSES, Attention
from meshsweep.spec.models.parts.base import Projection, Projections, inner_norm, multiply


@dataclass(frozen=True)
class LatentAttention(Attention):
    query_rank: Values = 0  # 0 where the queries come straight from the stream
    key_rank: Values = 0
    rotary_dim: Values = 0  # of `head_dim`; all heads share that part of the keys

    def projections(self) -> Projections:
        query_width = self.heads * self.head_dim
        queries = {"q_proj": Projection(self.hidden, query_width)}
        if is_present(self.query_rank):
            compress = Projection(self.hidden, self.query_rank, self.has_qkv_bias, "")
            queries = {"q_a_proj": compress, "q_b_proj": Projection(self.query_rank, query_width)}
        return queries | {
            "kv_a_proj": Projection(self.hidden, self.key_rank + self.rotary_dim, self.has_qkv_bias, ""),
            "kv_b_proj": Projection(self.key_rank, self.heads * (self.head_dim - self.rotary_dim + self.value_dim)),
            **self._last_projections(),
        }

    def norms(self) -> dict[str, int]:
        return {name: rank for name, rank in (("q_a_norm", self.query_rank), ("kv_a_norm", self.key_rank)) if rank}

    def operations(self, load: RankLoad) -> list[Operation]:
        matrices, tokens = self.projections(), load.tokens
        queries, values = (tokens * self.heads / load.tp * width for width in (self.head_dim, self.value_dim))

        def compress(name: str, rank: Values) -> list[Operation]:
            latent = load.own_tokens * rank
            projection = multiply(f"{name}_proj", load, tokens, matrices[f"{name}_proj"], kept=latent)
            return [projection, inner_norm(f"{name}_norm", latent, rank)]

        is_compressed, copies = "q_a_proj" in matrices, 1 + load.qkv_copies
        to_queries = matrices["q_b_proj" if is_compressed else "q_proj"]
        return [
            *(compress("q_a", self.query_rank) if is_compressed else ()),
            multiply("q_expansion", load, tokens, to_queries, kept=queries * copies),
            *compress("kv_a", self.key_rank),
            multiply("kv_expansion", load, tokens, matrices["kv_b_proj"], kept=(queries + values) * copies),
            # It rotates a part of each head, and joins that to the rest.
            Elementwise(name="rotary_expansion", elements=queries, passes=ROTARY_PASSES),
            *self._attend(load, tokens, load.seq_len),
        ]
