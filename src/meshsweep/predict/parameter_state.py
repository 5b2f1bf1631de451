"""What a trainer keeps for each parameter through the whole step."""

from typing import NamedTuple

import numpy as np

from meshsweep.predict.machine import Machine
from meshsweep.predict.runs import Runs
from meshsweep.spec.models.operations import Values


class Copies(NamedTuple):
    """Bytes for each parameter."""

    whole: Values = 0.0  # on every replica
    sharded: Values = 0.0  # over the ranks of a ZeRO group


class ParameterState(NamedTuple):
    weights: Copies
    gradients: Copies
    optimizer: Copies


def parameter_state(runs: Runs, machine: Machine) -> ParameterState:
    habits, stage, size = runs.habits, runs.zero_stage, runs.dtype_bytes
    weight_bytes = size * np.maximum(stage < 3, runs.is_kept_whole)
    if runs.has_fp8:
        # With a sharded optimizer the weights are gathered in FP8, and the copies take their place.
        fp8_copies = habits.copies_fp8_weights * (stage == 0) * np.where(runs.is_fine_fp8, 2, machine.fp8_copies)
        weight_bytes = weight_bytes + runs.is_fp8 * ((stage < 3) * habits.fp8_weight_bytes + fp8_copies)
    has_ddp, is_sharded = (stage == 0) * (runs.dp > 1), stage >= 2
    # In a pipeline without DDP, gradients in the model's dtype take the place of the activations that their pass frees.
    halves = (size < 4) * (habits.half_gradients * np.maximum(has_ddp, runs.pp == 1) + habits.bucket_copy * has_ddp)
    whole_gradient = runs.gradient_bytes * np.maximum(1 - is_sharded, runs.is_kept_whole) + size * halves
    return ParameterState(
        weights=Copies(whole=weight_bytes),
        gradients=Copies(whole_gradient, runs.gradient_bytes * is_sharded),
        # In fp32 the weights are their own master copy, unless they are sharded.
        optimizer=Copies(sharded=np.where((size < 4) | (stage == 3), habits.state_bytes, 8)),
    )
