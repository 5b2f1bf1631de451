"""What every kind of part provides, and the operations that several of them share."""

import abc
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from meshsweep.spec.models.operations import (
    Elementwise,
    Matmul,
    Operation,
    RankLoad,
    Scan,
    TensorCollectives,
    Values,
    Weights,
    total_weights,
)

_NORM_PASSES = (2, 3)
_GATED_NORM_PASSES = (3, 6)


class Projection(NamedTuple):
    inputs: Values
    outputs: Values
    has_bias: Values = False
    # The side that tensor parallelism cuts: "outputs", "inputs", or "" where every rank holds it whole.
    split: str = "outputs"

    @property
    def weights(self) -> Weights:
        matrix, bias = self.inputs * self.outputs, self.has_bias * self.outputs
        if self.split == "outputs":
            return Weights(split=matrix + bias)
        return Weights(split=matrix, whole=bias) if self.split else Weights(whole=matrix + bias)


Projections = Mapping[str, Projection]


@dataclass(frozen=True)
class Part(abc.ABC):
    """A mixer or a feed-forward. Its fields are numbers, which the predictor replaces by arrays over many models.

    So a method multiplies by a flag, and branches only on what changes the names of `projections`.
    """

    # Whether it mixes positions, as attention does.
    is_mixer: ClassVar[bool] = False
    # For each refusal that planning may give: a layout's axis, and the field that it must divide.
    divisors: ClassVar[Mapping[str, tuple[str, str]]] = {}

    hidden: Values

    @abc.abstractmethod
    def projections(self) -> Projections:
        """Its weight matrices, in the order in which they run. The built-in trainer builds its modules from these."""

    @abc.abstractmethod
    def operations(self, load: RankLoad) -> list[Operation]:
        """The part's operations on one rank, without the norm before it."""


def multiply(name: str, load: RankLoad, tokens: Values, *fused: Projection, **fields: Any) -> Matmul:
    """One kernel for projections of the same input. One that tp does not cut works on the rank's own tokens."""
    split = fused[0].split
    return Matmul(
        name=name,
        rows=tokens if split else tokens / load.stream_parts,
        inputs=fused[0].inputs / load.tp if split == "inputs" else fused[0].inputs,
        pieces=tuple(each.outputs / load.tp if split == "outputs" else each.outputs for each in fused),
        is_summed=split == "inputs",
        weights=total_weights(*(each.weights for each in fused)),
        **fields,
    )


def inner_norm(name: str, elements: Values, weights: Values) -> Elementwise:
    """A norm other than the one before a part. Its input is one more tensor to keep."""
    return Elementwise(
        name=name,
        elements=elements,
        passes=_NORM_PASSES,
        spans_modules=True,
        is_norm=True,
        always_kept=elements,
        weights=Weights(whole=weights),
    )


def output_of(name: str, load: RankLoad, projection: Projection) -> list[Operation]:
    """A part's last projection, and the collectives around the whole part."""
    collectives = TensorCollectives(name="tp_collectives", elements=load.tokens * projection.outputs)
    return [multiply(name, load, load.tokens, projection), collectives]


def convolution(load: RankLoad, channels: Values, size: Values, has_bias: Values = 0, kept_copies: Values = 0) -> Scan:
    """A causal depthwise convolution."""
    elements, weights = load.tokens * channels / load.tp, Weights(split=channels * (size + has_bias))
    sizes = {"products": 2 * size * elements, "moved": 2 * elements, "kept": kept_copies * elements}
    return Scan(name="convolution", executed=0, weights=weights, **sizes)


def gated_norm(load: RankLoad, width: Values, weights: Weights) -> Elementwise:
    """The gated norm on a scan's output. Plain PyTorch keeps each of its steps in fp32."""
    elements = load.tokens * width / load.tp
    steps = load.lacks_scan_kernel * 3 * elements * 4 / load.element_bytes
    sizes = {"elements": elements, "kept": elements, "matmul_input": elements, "always_kept": steps}
    return Elementwise(name="gated_norm", passes=_GATED_NORM_PASSES, weights=weights, **sizes)
