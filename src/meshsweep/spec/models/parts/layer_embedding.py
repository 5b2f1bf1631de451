"""The small Gemma models' own embedding for each layer, which gates a narrow projection of the stream."""

from dataclasses import dataclass

from meshsweep.spec.models.operations import Elementwise, Operation, RankLoad, Values, Weights
from meshsweep.spec.models.parts.base import Part, Projection, Projections, multiply

_PASSES = (9, 14)


@dataclass(frozen=True)
class LayerEmbedding(Part):
    width: Values
    vocab: Values

    def projections(self) -> Projections:
        narrowing = Projection(self.hidden, self.width, split="")
        return {
            "input_proj": narrowing,
            "gate_proj": narrowing,
            "out_proj": Projection(self.width, self.hidden, split=""),
        }

    def operations(self, load: RankLoad) -> list[Operation]:
        elements, table = load.own_tokens * self.width, Weights(split=self.vocab * self.width)
        return [
            Elementwise(name="lookup", elements=elements, passes=_PASSES, weights=table, kept=5 * elements),
            *(multiply(name, load, load.tokens, each) for name, each in self.projections().items()),
        ]
