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
)

_ACTIVATIONS = ("activation", "expert_activation")
# Under the habit `selective_by_module`, a model repeats these in place of attention, and with experts its norms too.
_MODULES = ("q_expansion", "kv_expansion", "rotary_expansion", "expert_activation")


def has_modules(runs: Runs, operations: dict[str, list[list[Operation]]]) -> Values:
    found: Values = 0.0
    for kind, parts in operations.items():
        if any(operation.name in _MODULES for part in parts for operation in part):
            found = np.maximum(found, runs.layers[kind].count > 0)
    return found


def repeated_by_name(operation: Operation, runs: Runs, has_modules: Values) -> Values:
    """1 for an operation that runs twice and keeps nothing, under a trainer that recomputes certain ones."""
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
