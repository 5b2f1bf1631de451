"""Mamba-2: a short convolution, and a scan over a state for each head."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

from meshsweep.spec.models.operations import Operation, RankLoad, Scan, Values, Weights
from meshsweep.spec.models.parts.base import Part, Projection, Projections, convolution, gated_norm, multiply, output_of

# The tokens that the kernels take at once.
_CHUNK = 128


@dataclass(frozen=True)
class Mamba2(Part):
    is_mixer: ClassVar[bool] = True
    divisors: ClassVar[Mapping[str, tuple[str, str]]] = {
        "tp must divide Mamba's groups": ("tp", "groups"),
        "tp x cp must divide Mamba's heads": ("head_parts", "heads"),
    }

    heads: Values
    head_dim: Values
    state_size: Values
    groups: Values  # of heads that share their B and C
    kernel_size: Values = 4
    has_bias: Values = False
    has_convolution_bias: Values = True
    has_norm: Values = True

    def projections(self) -> Projections:
        width = self.heads * self.head_dim
        return {
            "in_proj": Projection(
                self.hidden, 2 * width + 2 * self.groups * self.state_size + self.heads, self.has_bias
            ),
            "out_proj": Projection(width, self.hidden, self.has_bias, "inputs"),
        }

    def operations(self, load: RankLoad) -> list[Operation]:
        """The fused kernel keeps the projection's output, and repeats the convolution in its backward pass."""
        widening, narrowing = self.projections().values()
        width, shared = narrowing.inputs, 2 * self.groups * self.state_size
        tokens, fp32, is_plain = load.tokens / load.tp, 4 / load.element_bytes, load.lacks_scan_kernel
        states = width * self.state_size / _CHUNK
        # Plain PyTorch keeps B and C for every head, and three matrices over each chunk.
        plain = 3 * self.heads * (self.state_size + _CHUNK) + 4 * width + 2 * states
        scan = Scan(
            name="scan",
            products=7 * tokens * width * self.state_size,
            executed=tokens * (_CHUNK * (shared + 2 * width) + 4 * width * self.state_size),
            moved=tokens * (3 * width + 2 * shared + 4 * fp32 * states),
            exchanged=tokens * (widening.outputs + width),
            weights=Weights(split=3 * self.heads),
            always_kept=tokens * (width + is_plain * fp32 * plain),
            working=tokens * (widening.outputs + fp32 * (2 * states + is_plain * 2 * self.heads * _CHUNK)),
        )
        return [
            multiply("in_proj", load, load.tokens, widening, kept=tokens * widening.outputs),
            convolution(load, width + shared, self.kernel_size, self.has_convolution_bias, kept_copies=2 * is_plain),
            scan,
            gated_norm(load, width, Weights(split=self.has_norm * width)),
            *output_of("mamba_out_proj", load, narrowing),
        ]
