"""The kinds of part that a block can have, one file each: its weights, its rules and its operations."""

from meshsweep.spec.models.parts.attention import Attention
from meshsweep.spec.models.parts.base import Part
from meshsweep.spec.models.parts.experts import Experts
from meshsweep.spec.models.parts.feed_forward import FeedForward
from meshsweep.spec.models.parts.latent_attention import LatentAttention

PARTS: tuple[type[Part], ...] = (Attention, LatentAttention, FeedForward, Experts)
