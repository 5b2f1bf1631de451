"""DeepSeek's sparse attention: latent attention over the keys that a small indexer scores highest."""

from dataclasses import dataclass, replace

from meshsweep.spec.models.operations import AttentionKernel, Operation, RankLoad, Scan, Values, at_most, is_present
from meshsweep.spec.models.parts.attention import masked_effort
from meshsweep.spec.models.parts.base import Projection, Projections, inner_norm, multiply
from meshsweep.spec.models.parts.latent_attention import LatentAttention


def indexing(load: RankLoad, matrices: Projections, heads: Values, width: Values, keys: Values) -> list[Operation]:
    """An indexer, whole on every tensor-parallel rank. Only a loss of its own gives it gradients."""
    learns, pairs = load.has_sparse_kernel, load.own_tokens * keys
    scores = pairs * 4 / load.element_bytes
    return [
        *(
            multiply(
                name,
                load,
                load.tokens,
                each,
                is_trained=learns,
                passes_gradient=0,
                kept=learns * load.own_tokens * each.outputs,
            )
            for name, each in matrices.items()
        ),
        Scan(
            name="index_scores",
            products=2 * pairs * heads * width,
            executed=pairs * heads * width * (1 + load.masks_sparse),
            # Plain PyTorch writes out every head's scores, twice.
            moved=scores * (2 + 6 * load.masks_sparse * heads),
            has_backward=learns,
            masked_share=0.5,
            working=scores * (1 + 2 * load.masks_sparse * heads),
        ),
    ]


@dataclass(frozen=True)
class SparseAttention(LatentAttention):
    top_keys: Values = 0
    index_heads: Values = 0  # 0 in a layer that takes over the choice of the one before
    index_dim: Values = 0

    def _index_projections(self) -> Projections:
        if not is_present(self.index_heads):
            return {}
        return {
            "index_q_proj": Projection(self.query_rank, self.index_heads * self.index_dim, split=""),
            "index_k_proj": Projection(self.hidden, self.index_dim + self.index_heads, split=""),
        }

    def projections(self) -> Projections:
        return {**super().projections(), **self._index_projections()}

    def operations(self, load: RankLoad) -> list[Operation]:
        found = [
            self._sparse(each, load) if isinstance(each, AttentionKernel) else each for each in super().operations(load)
        ]
        if not (matrices := self._index_projections()):
            return found
        norm = inner_norm("index_norm", load.own_tokens * self.index_dim, 2 * self.index_dim)
        keys = at_most(load.seq_len, load.document_len)
        return [norm, *indexing(load, matrices, self.index_heads, self.index_dim, keys), *found]

    def _sparse(self, kernel: AttentionKernel, load: RankLoad) -> AttentionKernel:
        """A sparse kernel works on the latents themselves, which are wider than a head."""
        window = at_most(kernel.span, self.top_keys)
        latents = kernel.heads * (2 * self.key_rank + self.rotary_dim)
        wider = load.has_sparse_kernel * (latents / (kernel.query_width + kernel.output_width) - 1)
        masked = load.masks_sparse * (masked_effort(kernel.seq_len, kernel.span, window) - 1)
        choices = load.tokens * (window * 4 / load.element_bytes + load.masks_sparse * kernel.seq_len)
        kept = kernel.always_kept + choices + load.has_sparse_kernel * load.tokens * latents
        return replace(kernel, window=window, effort=1 + wider + masked, always_kept=kept)
