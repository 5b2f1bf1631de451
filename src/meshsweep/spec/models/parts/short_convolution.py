"""LFM2's mixer: a short convolution between two gates."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

from meshsweep.spec.models.operations import Elementwise, Operation, RankLoad, Values
from meshsweep.spec.models.parts.base import Part, Projection, Projections, convolution, multiply, output_of

_GATE_PASSES = (6, 12)


@dataclass(frozen=True)
class ShortConvolution(Part):
    is_mixer: ClassVar[bool] = True
    divisors: ClassVar[Mapping[str, tuple[str, str]]] = {"tp must divide a convolution's channels": ("tp", "hidden")}

    kernel_size: Values
    has_bias: Values = False

    def projections(self) -> Projections:
        return {
            "in_proj": Projection(self.hidden, 3 * self.hidden, self.has_bias),
            "out_proj": Projection(self.hidden, self.hidden, self.has_bias, "inputs"),
        }

    def operations(self, load: RankLoad) -> list[Operation]:
        (widening, narrowing), elements = self.projections().values(), load.tokens * self.hidden / load.tp
        return [
            multiply("in_proj", load, load.tokens, widening, kept=3 * elements),
            convolution(load, self.hidden, self.kernel_size, self.has_bias, kept_copies=1),
            Elementwise(name="gates", elements=elements, passes=_GATE_PASSES, kept=2 * elements, matmul_input=elements),
            *output_of("out_proj", load, narrowing),
        ]
