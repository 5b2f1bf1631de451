"""Which operations `recompute: selective` repeats. A habit may be a fraction, where it was learned from runs."""

import functools

import numpy as np

from meshsweep.predict.runs import Runs
from meshsweep.spec.models.operations import (
    AttentionKernel,
    Elementwise,
    ExpertExchange,
    Matmul,
    Operation,
    TensorCollectives,
    Values,
    is_present,
)

_ACTIVATIONS = ("activation", "expert_activation")
# Under the habit `selective_by_module`, a model repeats these in place of attention, and with experts its norms too.
_LATENT = ("q_expansion", "kv_expansion", "rotary_expansion")
_MODULES = (*_LATENT, "expert_activation")
_MLP = ("up_proj", "activation", "down_proj", "tp_collectives")


def has_modules(runs: Runs, operations: dict[str, list[list[Operation]]]) -> Values:
    found: Values = 0.0
    for kind, parts in operations.items():
        if any(operation.name in _MODULES for part in parts for operation in part):
            found = np.maximum(found, runs.layers[kind].count > 0)
    return found


def repeated_by_name(part: list[Operation], runs: Runs, has_modules: Values) -> list[Values]:
    """1 for each operation of a part that runs twice and keeps nothing, under a trainer that recomputes by module."""
    shares = [_by_default(operation, runs, has_modules) for operation in part]
    is_named = np.minimum(runs.repeats_latent + runs.repeats_experts + runs.repeats_mlp, 1)
    if not is_present(is_named):
        return shares
    names = {operation.name for operation in part}
    named = dict.fromkeys(_LATENT, runs.repeats_latent) | dict.fromkeys(
        ("expert_activation", "norm"), runs.repeats_experts
    )
    # A shared expert has the same operations, and is no `mlp`.
    named |= dict.fromkeys(_MLP, runs.repeats_mlp) if "activation" in names and "router" not in names else {}
    return [
        np.where(is_named, each.makes_scores if isinstance(each, AttentionKernel) else named.get(each.name, 0), share)
        for each, share in zip(part, shares, strict=True)
    ]


def _by_default(operation: Operation, runs: Runs, has_modules: Values) -> Values:
    habits = runs.habits
    if isinstance(operation, AttentionKernel):
        return np.maximum(operation.makes_scores, habits.selective_by_module * (1 - has_modules))
    share = habits.selective_by_module * has_modules if operation.name in _MODULES else 0.0
    if operation.name == "norm":
        of_experts = (layers.count > 0 for layers in runs.layers.values() if layers.block.has_experts)
        share = habits.selective_by_module * functools.reduce(np.maximum, of_experts, 0.0)
    return np.maximum(share, habits.selective_drops_activation) if operation.name in _ACTIVATIONS else share


def checkpoint_by_operation(operations: list[Operation], runs: Runs) -> tuple[list[Values], Values]:
    """Under the habit `selective_by_operation`: the share of each operation that is repeated, and the elements saved.

    That trainer saves the outputs of attention, of every second projection and of the collectives.
    """
    shares: list[Values] = []
    saved: Values = 0.0
    projections = 0
    for operation in operations:
        share: Values = float(isinstance(operation, Elementwise | Matmul))
        if isinstance(operation, Matmul) and not (operation.is_routed or operation.is_router):
            width = sum(operation.pieces[projections % 2 :: 2])
            projections += len(operation.pieces)
            share = 1 - width / operation.outputs
            # Under tensor parallelism a partial sum is saved only once it is reduced.
            saved = saved + operation.rows * width * (runs.tp == 1 if operation.is_summed else 1)
        elif isinstance(operation, AttentionKernel):
            saved = saved + operation.queries * operation.output_width
        elif isinstance(operation, TensorCollectives):
            # The gather is repeated, and the reduction is not.
            share, saved = 0.5, saved + (runs.tp > 1) * operation.elements / runs.stream_parts
        elif isinstance(operation, ExpertExchange):
            saved = saved + (runs.ep > 1) * operation.rows * operation.width
        shares.append(share)
    return shares, saved
