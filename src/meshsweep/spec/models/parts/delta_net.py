"""Gated DeltaNet: linear attention whose state decays by the head, or in Kimi's variant by the channel."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

from meshsweep.spec.models.operations import Operation, RankLoad, Scan, Values, Weights, is_present
from meshsweep.spec.models.parts.base import Part, Projection, Projections, convolution, gated_norm, multiply, output_of

# The tokens that the kernels solve for at once.
_CHUNK = 64


@dataclass(frozen=True)
class DeltaNet(Part):
    is_mixer: ClassVar[bool] = True
    divisors: ClassVar[Mapping[str, tuple[str, str]]] = {
        "tp x cp must divide DeltaNet's key heads": ("head_parts", "key_heads"),
    }

    key_heads: Values
    heads: Values  # of values
    key_dim: Values
    value_dim: Values
    kernel_size: Values = 4
    decays_by_channel: Values = False
    gate_rank: Values = 0  # above 0, the decay and the output's gate each come through a projection this narrow

    def projections(self) -> Projections:
        keys, values = self.key_heads * self.key_dim, self.heads * self.value_dim
        gates = values + self._decays
        narrow = {}
        if is_present(self.gate_rank):
            narrow = {"gate_a_proj": Projection(self.hidden, 2 * self.gate_rank, split="")}
            narrow["gate_b_proj"] = Projection(self.gate_rank, gates)
        widening = Projection(self.hidden, 2 * keys + values + self.heads + (0 if narrow else gates))
        return {"in_proj": widening, **narrow, "out_proj": Projection(values, self.hidden, split="inputs")}

    @property
    def _decays(self) -> Values:
        return self.heads * (1 + self.decays_by_channel * (self.key_dim - 1))

    def operations(self, load: RankLoad) -> list[Operation]:
        *inward, (_, narrowing) = self.projections().items()
        tokens, fp32, is_plain = load.tokens / load.tp, 4 / load.element_bytes, load.lacks_scan_kernel
        # Queries and keys are repeated for every head of values.
        keys, values, state = self.heads * self.key_dim, narrowing.inputs, self.key_dim * narrowing.inputs
        mixed, solved = 2 * self.key_heads * self.key_dim + values, self.heads * _CHUNK
        plain = 9 * keys + 4 * values + 4 * solved * (1 + self.decays_by_channel * self.key_dim) + state / _CHUNK
        scan = Scan(
            name="scan",
            products=8 * tokens * state,
            executed=tokens * (6 * state + _CHUNK * (6 * keys + 4 * values)),
            moved=tokens * (12 * keys + 7 * values + 4 * solved + 2 * state / _CHUNK + 2 * fp32 * self._decays),
            exchanged=tokens * (mixed + 2 * values),
            weights=Weights(split=self.heads + self._decays),
            always_kept=tokens * (2 * keys + 2 * values + solved + fp32 * (self._decays + is_plain * plain)),
            working=tokens * (4 * keys + 3 * values + 2 * state / _CHUNK),
        )
        return [
            *(multiply(name, load, load.tokens, each, kept=tokens * each.outputs) for name, each in inward),
            convolution(load, mixed, self.kernel_size, kept_copies=is_plain),
            scan,
            gated_norm(load, values, Weights(whole=self.value_dim)),
            *output_of("out_proj", load, narrowing),
        ]
