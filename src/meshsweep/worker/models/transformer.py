"""A model, or the stretch of it that one pipeline stage holds."""

from dataclasses import dataclass

import torch
from torch import nn

from meshsweep.spec.models import blocks as described
from meshsweep.spec.models.block import Block as DescribedBlock
from meshsweep.spec.models.families import FAMILIES, anatomy_of
from meshsweep.spec.models.shape import Shape
from meshsweep.spec.run import Run
from meshsweep.worker.models.attention import kernel_for
from meshsweep.worker.models.block import Block, make_norm
from meshsweep.worker.models.ends import ClassHead, PatchEmbedding, TokenEmbedding, TokenHead
from meshsweep.worker.models.experts import MixtureOfExperts
from meshsweep.worker.models.positions import RelativeBias, Rotary

TIED_EMBEDDING = "embedding.tokens.weight"


@dataclass(frozen=True)
class Stretch:
    layers: range
    has_embedding: bool
    has_head: bool

    @staticmethod
    def of(shape: Shape, layers: range) -> "Stretch":
        return Stretch(layers, layers.start == 0, layers.stop == shape.total_layers)

    def shared_weights(self, shape: Shape) -> set[str]:
        """The names of its weights that another stage may hold too."""
        is_relative = anatomy_of(shape).positions == "relative"
        holds = {
            TIED_EMBEDDING: shape.tie_word_embeddings and (self.has_embedding or self.has_head),
            "encoder_bias.table.weight": is_relative and any(i < shape.num_hidden_layers for i in self.layers),
            "decoder_bias.table.weight": is_relative and any(i >= shape.num_hidden_layers for i in self.layers),
        }
        return {name for name, is_held in holds.items() if is_held}


class Transformer(nn.Module):
    """The weights stay on the meta device until `parallel.weights` gives each rank its own part of them.

    Attention sees the tokens at `attended_s`, and everything between it those at `streamed_s`. With a decoder, two
    streams pass through every stage: the encoder's and the decoder's.
    """

    def __init__(
        self, run: Run, stretch: Stretch, attended_s: torch.Tensor, streamed_s: torch.Tensor, dtype: torch.dtype
    ) -> None:
        super().__init__()
        shape, device = run.shape, attended_s.device
        self.device = device
        reads_images, shared = FAMILIES[shape.family].reads_images, stretch.shared_weights(shape)
        rotary = Rotary(shape.rotary_dim, attended_s, dtype) if anatomy_of(shape).positions == "rotary" else None
        ends = (shape, run.seq_len, streamed_s, dtype)

        def bias(name: str, seq_len: int, is_causal: bool) -> RelativeBias | None:
            is_held = f"{name}.table.weight" in shared
            return RelativeBias(shape.num_attention_heads, seq_len, is_causal, device) if is_held else None

        def block(kind: DescribedBlock) -> Block:
            window = kind.window if kind.window < run.seq_len else 0
            forced_s = streamed_s if run.layout.routing == "balanced" else None
            with torch.device("meta"):
                experts = MixtureOfExperts(shape, run.seq_len, forced_s) if kind.has_experts else None
            return Block(shape, kernel_for(run.layout.attention, window), rotary, kind.is_decoder, window, experts)

        def blocks(is_decoder: bool) -> nn.ModuleDict:
            kinds = {str(index): described.blocks_of(shape)[index] for index in stretch.layers}
            return nn.ModuleDict({name: block(kind) for name, kind in kinds.items() if kind.is_decoder == is_decoder})

        # In the order in which they run.
        self.embedding = (PatchEmbedding if reads_images else TokenEmbedding)(*ends) if stretch.has_embedding else None
        self.encoder_bias = bias("encoder_bias", run.seq_len, is_causal=False)
        self.layers = blocks(is_decoder=False)
        ends_encoder = shape.num_decoder_layers and shape.num_hidden_layers - 1 in stretch.layers
        self.encoder_norm = make_norm(shape) if ends_encoder else None
        self.decoder_bias = bias("decoder_bias", run.decoder_seq_len, is_causal=True)
        self.decoder_layers = blocks(is_decoder=True)
        self.head = (ClassHead(*ends) if reads_images else TokenHead(shape)) if stretch.has_head else None
        self.aliases = {"head.logits.weight": TIED_EMBEDDING} if shape.tie_word_embeddings else {}

    def blocks(self) -> list[Block]:
        return [module for module in self.modules() if isinstance(module, Block)]

    def mixtures(self) -> dict[int, MixtureOfExperts]:
        """This stretch's mixtures of experts, by the index of their layer."""
        layers = {int(index): block.mlp for index, block in self.layers.items()}
        return {index: mlp for index, mlp in layers.items() if isinstance(mlp, MixtureOfExperts)}

    def units(self) -> dict[str, nn.Module]:
        """The modules that are called one after another, by name."""
        units: dict[str, nn.Module] = {}
        for name, child in self.named_children():
            is_list = isinstance(child, nn.ModuleDict)
            units |= {f"{name}.{index}": block for index, block in child.named_children()} if is_list else {name: child}
        return units

    def forward(self, *streams: torch.Tensor) -> torch.Tensor | tuple[torch.Tensor, ...]:
        x_bsd, *decoded = self.embedding(*streams) if self.embedding else streams
        bias = self.encoder_bias() if self.encoder_bias else None
        for block in self.layers.values():
            x_bsd = block(x_bsd, bias)
        if self.encoder_norm:
            x_bsd = self.encoder_norm(x_bsd)
        bias = self.decoder_bias() if self.decoder_bias else None
        for block in self.decoder_layers.values():
            decoded = [block(decoded[0], bias, x_bsd)]
        if self.head:
            return self.head(decoded[0] if decoded else x_bsd)
        # A stream that only passes through must still be a step of the graph, to pass its gradient back.
        return tuple(stream.clone() if stream.is_leaf else stream for stream in (x_bsd, *decoded))
