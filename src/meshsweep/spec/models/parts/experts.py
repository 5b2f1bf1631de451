"""A mixture of experts: a router, the routed experts, and shared ones that every token passes through."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from meshsweep.spec.models.operations import (
    Elementwise,
    ExpertExchange,
    Matmul,
    Operation,
    RankLoad,
    Values,
    Weights,
    is_present,
)
from meshsweep.spec.models.parts.base import Part, Projection, Projections, multiply
from meshsweep.spec.models.parts.feed_forward import EVEN_WIDTH, FeedForward

_SCORE_PASSES = (6, 6)
# For each of a token's choices: the expert and the row's two places as 64-bit indexes, and the weight twice.
_CHOICE_BYTES = 32


@dataclass(frozen=True)
class Experts(Part):
    divisors: ClassVar[Mapping[str, tuple[str, str]]] = {
        EVEN_WIDTH: ("tp", "shared_width"),
        "ep must divide the experts": ("ep", "count"),
        "expert_tp must divide an expert's width": ("expert_tp", "width"),
    }

    count: Values
    chosen: Values  # for each token
    width: Values
    shared_width: Values = 0  # of all shared experts together
    is_gated: Values = True
    has_bias: Values = False
    has_shared_gate: Values = False
    latent_width: Values = 0  # above 0, tokens are projected to this width before they are sent
    is_dense_in_library: Values = False  # transformers' Llama 4 multiplies every token by every expert

    @property
    def routed(self) -> FeedForward:
        """One of the routed experts."""
        inputs = self.latent_width if is_present(self.latent_width) else self.hidden
        return FeedForward(inputs, self.width, self.is_gated, self.has_bias)

    @property
    def shared(self) -> FeedForward:
        return FeedForward(self.hidden, self.shared_width, self.is_gated, self.has_bias)

    def router_projections(self) -> Projections:
        gate = {"shared_gate": Projection(self.hidden, 1, split="")} if is_present(self.has_shared_gate) else {}
        return {"router": Projection(self.hidden, self.count, self.has_bias, "")} | gate

    def _latent_projections(self) -> Projections:
        sides = {"to_latent": (self.hidden, self.latent_width), "from_latent": (self.latent_width, self.hidden)}
        return {name: Projection(*sides[name], split="") for name in sides if is_present(self.latent_width)}

    def projections(self) -> Projections:
        shared = self.shared.projections() if is_present(self.shared_width) else {}
        routed = {f"expert_{name}": each for name, each in self.routed.projections().items()}
        return {**self.router_projections(), **routed, **shared, **self._latent_projections()}

    def operations(self, load: RankLoad) -> list[Operation]:
        """The sizes assume equal loads on the experts. Routed experts work on a rank's own tokens."""
        *widening, down = self.routed.projections().values()
        visited = self.chosen + self.is_dense_in_library * load.masks_sparse * (self.count - self.chosen)
        rows, width = load.own_tokens * visited * load.expert_tp, self.width / load.expert_tp
        # The router works in fp32, and keeps its logits and their softmax.
        scores = load.own_tokens * self.count * 4 / load.element_bytes
        choices = load.own_tokens * self.chosen * _CHOICE_BYTES / load.element_bytes
        sizes = {"tokens": load.own_tokens, "width": down.outputs, "chosen": self.chosen, "rows": rows}
        sent, latents = rows * down.outputs, load.own_tokens * self.latent_width / 2

        def grouped(name: str, *fused: Projection, **fields: Any) -> Matmul:
            weights = Weights(routed=self.count * sum(sum(each.weights) for each in fused))
            return Matmul(name=name, rows=rows, groups=self.count / load.ep, weights=weights, is_routed=True, **fields)

        count = len(widening)
        return [
            multiply("router", load, load.tokens, *self.router_projections().values(), is_router=True),
            Elementwise(name="router_scores", elements=scores, passes=_SCORE_PASSES, always_kept=2 * scores + choices),
            ExpertExchange(name="dispatch", kept=sent, matmul_input=sent, is_routed=True, **sizes),
            grouped(
                "expert_up_proj", *widening, inputs=down.outputs, pieces=(width,) * count, kept=rows * width * count
            ),
            self.routed.activation("expert_activation", load, rows * width, is_routed=True),
            grouped("expert_down_proj", down, inputs=width, pieces=(down.outputs,), working=2 * sent),
            ExpertExchange(
                name="combine", kept=sent * load.keeps_expert_outputs / load.expert_tp, is_routed=True, **sizes
            ),
            *(
                multiply(name, load, load.tokens, each, kept=latents)
                for name, each in self._latent_projections().items()
            ),
            *(self.shared.operations(load) if is_present(self.shared_width) else ()),
        ]
