"""The start of a depth of multi-token prediction, which joins the stream and the next token's embedding."""

from dataclasses import dataclass

from meshsweep.spec.models.operations import Operation, RankLoad, TensorCollectives
from meshsweep.spec.models.parts.base import Part, Projection, Projections, inner_norm, multiply


@dataclass(frozen=True)
class NextToken(Part):
    def projections(self) -> Projections:
        return {"eh_proj": Projection(2 * self.hidden, self.hidden)}

    def operations(self, load: RankLoad) -> list[Operation]:
        joined = 2 * load.own_tokens * self.hidden
        return [
            inner_norm("eh_norm", joined, 2 * self.hidden),
            multiply("eh_proj", load, load.tokens, *self.projections().values(), always_kept=joined),
            TensorCollectives(name="tp_collectives", elements=2 * load.tokens * self.hidden),
        ]
