"""What a trainer keeps for each parameter through the whole step, and where."""

from typing import NamedTuple

import numpy as np

from meshsweep.predict.machine import Machine
from meshsweep.predict.runs import Runs
from meshsweep.spec.models.operations import Values

_MASTER_BYTES, _MOMENT_BYTES = 4, 8


class Copies(NamedTuple):
    """Bytes for each parameter that is trained."""

    whole: Values = 0.0  # on every replica
    sharded: Values = 0.0  # over the ranks of a ZeRO group
    on_host: Values = 0.0  # sharded likewise, in the host's memory


class ParameterState(NamedTuple):
    weights: Copies
    gradients: Copies
    optimizer: Copies


def _optimizer_bytes(runs: Runs) -> Values:
    """Master weights and moments. Under ZeRO 3, a rank's shard of the weights counts as the master copy."""
    size, is_sharded = runs.dtype_bytes, runs.zero_stage == 3
    # In fp32 the weights are their own master copy, unless they are sharded.
    usual = np.where((size < 4) | is_sharded, runs.habits.state_bytes, _MOMENT_BYTES)
    if not (np.any(runs.moment_bytes != _MOMENT_BYTES) or np.any(runs.lacks_master)):
        return usual
    # Muon leaves the embedding and the head to AdamW.
    of_ends = (
        runs.is_muon * (1 - runs.is_lora) * runs.rank_ends / np.maximum(runs.rank_parameters + runs.rank_routed, 1)
    )
    moments = runs.moment_bytes + of_ends * (_MOMENT_BYTES - runs.moment_bytes)
    in_own_dtype = np.where(runs.is_muon, moments / 2, np.minimum(moments, 2 * size))
    return np.where(runs.lacks_master, in_own_dtype + is_sharded * size, usual - _MOMENT_BYTES + moments)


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
    gradient, optimizer, away = runs.gradient_bytes * is_sharded, _optimizer_bytes(runs), runs.offloads_optimizer
    if np.any(is_deepspeed := habits.deepspeed_zero1 * (stage == 1)):
        # Its bf16 optimizer sums in fp32 beside the model's own gradients. In fp16, those are all that it keeps.
        beside = np.where(runs.is_fp16, size - runs.gradient_bytes, size)
        whole_gradient = whole_gradient + is_deepspeed * (size < 4) * beside
        gradient = gradient + is_deepspeed * (size == 4) * size
    if not np.any(away):
        return ParameterState(Copies(weight_bytes), Copies(whole_gradient, gradient), Copies(sharded=optimizer))
    # The host updates the weights, from a copy of their gradients in fp32.
    left = (stage == 3) * (1 - runs.offloads_weights) * size
    return ParameterState(
        weights=Copies(weight_bytes, away * left, runs.offloads_weights * size),
        gradients=Copies(whole_gradient, gradient * (1 - away), away * _MASTER_BYTES),
        optimizer=Copies(0.0, optimizer * (1 - away), away * np.maximum(optimizer, _MASTER_BYTES + runs.moment_bytes)),
    )


def frozen_bytes(runs: Runs) -> Values:
    """The bytes of a rank's frozen weights, on its GPU or its host. The embedding and head are never quantized."""
    size, ends = runs.frozen_weight_bytes, runs.rank_ends
    dense = (runs.rank_parameters - ends) * size + ends * np.maximum(size, runs.dtype_bytes)
    is_sharded = (runs.zero_stage == 3) & (runs.is_kept_whole < 0.5)
    sharded = dense / runs.shards + runs.rank_routed * size / runs.expert_shards
    return runs.is_lora * np.where(is_sharded, sharded, dense + runs.rank_routed * size)
