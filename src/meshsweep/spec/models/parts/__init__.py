"""The kinds of part that a block can have, one file each: its weights, its rules and its operations."""

from meshsweep.spec.models.parts.attention import Attention
from meshsweep.spec.models.parts.base import Part
from meshsweep.spec.models.parts.compressed_attention import CompressedAttention
from meshsweep.spec.models.parts.delta_net import DeltaNet
from meshsweep.spec.models.parts.experts import Experts
from meshsweep.spec.models.parts.feed_forward import FeedForward
from meshsweep.spec.models.parts.latent_attention import LatentAttention
from meshsweep.spec.models.parts.layer_embedding import LayerEmbedding
from meshsweep.spec.models.parts.mamba import Mamba2
from meshsweep.spec.models.parts.short_convolution import ShortConvolution
from meshsweep.spec.models.parts.sparse_attention import SparseAttention

__all__ = [
    "PARTS",
    "Attention",
    "CompressedAttention",
    "DeltaNet",
    "Experts",
    "FeedForward",
    "LatentAttention",
    "LayerEmbedding",
    "Mamba2",
    "Part",
    "ShortConvolution",
    "SparseAttention",
]

# By their names in the column `layer_stack`.
PARTS: dict[str, type[Part]] = {
    "attention": Attention,
    "latent_attention": LatentAttention,
    "sparse_attention": SparseAttention,
    "compressed_attention": CompressedAttention,
    "mamba2": Mamba2,
    "delta_net": DeltaNet,
    "short_convolution": ShortConvolution,
    "feed_forward": FeedForward,
    "experts": Experts,
    "layer_embedding": LayerEmbedding,
}
