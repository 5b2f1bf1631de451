"""One layer: its parts, with the norms and the residual stream around them."""

from dataclasses import dataclass, replace

from meshsweep.spec.models.adapters import with_adapters
from meshsweep.spec.models.operations import Elementwise, Operation, RankLoad, Values, Weights, is_present
from meshsweep.spec.models.parts.attention import CrossAttention
from meshsweep.spec.models.parts.base import Part, Projection, inner_norm, multiply
from meshsweep.spec.models.parts.experts import Experts

_MIXING_PASSES = (4, 8)
# Of a norm and the residual sum together.
_STREAM_PASSES = (5, 8)


@dataclass(frozen=True)
class Block:
    """One layer. Each of its parts has a norm before it, and adds its output to the residual stream."""

    parts: tuple[Part, ...]
    norm_weights: Values
    has_post_norms: Values = False
    other_weights: Values = 0  # of scales and of further norms; below 0 where parts share a norm
    streams: Values = 1  # the copies of the residual stream that hyper-connections mix

    def __hash__(self) -> int:
        # Lists of layers are counted and looked up often, and a few fields tell a model's blocks apart.
        return hash((self.norm_weights, self.window, type(self.parts[-1]), len(self.parts)))

    @property
    def window(self) -> Values:
        return getattr(self.parts[0], "window", 0)

    @property
    def has_experts(self) -> bool:
        return any(isinstance(part, Experts) for part in self.parts)

    @property
    def is_decoder(self) -> bool:
        """Whether it also attends to an encoder."""
        return any(isinstance(part, CrossAttention) for part in self.parts)

    def operations(self, load: RankLoad) -> list[list[Operation]]:
        """A list for each part."""
        norm = norm_before(self.parts[0].hidden, load, self.norm_weights)
        after = []
        if is_present(self.has_post_norms):
            after = [
                inner_norm("post_norm", self.has_post_norms * norm.elements, self.has_post_norms * self.norm_weights)
            ]
        found = [[norm, *part.operations(load), *after] for part in self.parts]
        if is_present(self.other_weights):
            found[0][0] = replace(norm, weights=Weights(whole=self.norm_weights + self.other_weights))
        if is_present(load.lora_rank):
            found = [with_adapters(own, load, part) for own, part in zip(found, self.parts, strict=True)]
        return [[*self._mixing(load), *own] for own in found] if is_present(self.streams - 1) else found

    def _mixing(self, load: RankLoad) -> list[Operation]:
        """Each token's weights for reading, writing and mixing the streams, and their use."""
        width, factors = self.streams * self.parts[0].hidden, self.streams * (self.streams + 2)
        elements, output = load.own_tokens * width, load.own_tokens * self.parts[0].hidden
        return [
            multiply("stream_weights", load, load.tokens, Projection(width, factors, True, ""), is_router=True),
            Elementwise(
                name="stream_mixing",
                elements=elements,
                passes=_MIXING_PASSES,
                weights=Weights(whole=3),
                always_kept=elements * (1 + load.masks_sparse * 4 / load.element_bytes) + output,
            ),
        ]


def norm_before(hidden: Values, load: RankLoad, weights: Values = 0) -> Elementwise:
    """It keeps its input and a statistic in fp32, and the projections after it keep its output."""
    stream = load.own_tokens * hidden
    return Elementwise(
        name="norm",
        elements=stream,
        passes=_STREAM_PASSES,
        spans_modules=True,
        is_norm=True,
        weights=Weights(whole=weights),
        kept=stream + load.keeps_gathered * (load.tokens * hidden - stream),
        always_kept=stream + load.own_tokens * 4 / load.element_bytes,
        matmul_input=stream,
    )
