"""The feed-forward that every token passes through, with or without a gate."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

from meshsweep.spec.models.operations import Elementwise, Operation, RankLoad, TensorCollectives, Values, is_present
from meshsweep.spec.models.parts.base import Part, Projection, Projections, multiply

EVEN_WIDTH = "tp must divide the feed-forward size"
_PASSES, _GATE_PASSES = (2, 3), (3, 6)


@dataclass(frozen=True)
class FeedForward(Part):
    divisors: ClassVar[Mapping[str, tuple[str, str]]] = {EVEN_WIDTH: ("tp", "width")}

    width: Values
    is_gated: Values = True
    has_bias: Values = False
    needs_input: Values = True  # for the activation's gradient; ReLU needs only its output

    def projections(self) -> Projections:
        up = Projection(self.hidden, self.width, self.has_bias)
        gate = {"gate_proj": up} if is_present(self.is_gated) else {}
        return gate | {"up_proj": up, "down_proj": Projection(self.width, self.hidden, self.has_bias, "inputs")}

    def activation(self, name: str, load: RankLoad, elements: Values, is_routed: bool = False) -> Elementwise:
        gated, needs_input = self.is_gated, self.needs_input
        return Elementwise(
            name=name,
            elements=elements,
            passes=(_PASSES[0] + _GATE_PASSES[0] * gated, _PASSES[1] + _GATE_PASSES[1] * gated),
            kept=elements * (needs_input + gated * load.keeps_activation),
            # Recomputing ReLU would only swap its output for its input.
            always_kept=elements * (1 - needs_input),
            matmul_input=elements * needs_input,
            working=elements * (2 - needs_input * (1 - gated)),
            is_routed=is_routed,
        )

    def operations(self, load: RankLoad) -> list[Operation]:
        *widening, down = self.projections().values()
        elements, stream = load.tokens * self.width / load.tp, load.tokens * self.hidden
        return [
            multiply("up_proj", load, load.tokens, *widening, kept=elements * (self.is_gated + self.needs_input)),
            self.activation("activation", load, elements),
            multiply("down_proj", load, load.tokens, down, working=elements + (load.tp > 1) * stream),
            TensorCollectives(name="tp_collectives", elements=stream),
        ]
