"""The time of a step, from its layers, its pipeline and its reductions."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from meshsweep.predict.experts import near_expert_ranks
from meshsweep.predict.layer_time import LayerTimes
from meshsweep.predict.machine import Machine
from meshsweep.predict.network import exposed, group, hop_seconds_per_byte, near_ranks
from meshsweep.predict.parameter_state import frozen_bytes
from meshsweep.predict.pipelines import bubble_and_pace_s
from meshsweep.predict.runs import Runs
from meshsweep.spec.models.operations import Values, is_present

# What the busiest pipeline rank does, and then what it waits for.
TERMS = {
    "matmul": "the layers' matrix multiplies",
    "experts": "the router's and the routed experts' multiplies",
    "attention": "the kernels of attention and of scans",
    "elementwise": "norms, activations and adding up gradients",
    "recompute": "forward passes that are repeated",
    "measured_layers": "the layers, as a layer benchmark timed them",
    "embedding_and_head": "the embedding, the output head and the loss",
    "optimizer": "clipping, and the update of the weights",
    "host": "waiting for the host to issue kernels",
    "tensor_parallel": "tensor-parallel transfers that nothing hides",
    "context_parallel": "context-parallel transfers that nothing hides, and merging a ring's blocks",
    "expert_parallel": "sending tokens to their experts and back, where nothing hides it",
    "pipeline_transfer": "passing micro-batches between stages",
    "pipeline_bubble": "filling and draining the pipeline",
    "data_parallel": "reducing gradients and gathering weights, where nothing hides it",
    "offload": "moving state or activations to the host and back, and the host's update of the weights",
    "stragglers": "waiting for the slowest of many nodes",
    "crowding": "the allocator's work in nearly full memory, or CPU ranks waiting for a core",
}
COMPUTE_TERMS = (
    "matmul",
    "experts",
    "attention",
    "elementwise",
    "recompute",
    "measured_layers",
    "embedding_and_head",
    "optimizer",
)
# The terms that follow from the compute, and so are about as well known.
WORKING_TERMS = (*COMPUTE_TERMS, "pipeline_bubble", "stragglers")
_CROWDING_WIDTH = 0.02
_USUAL_NODE = 8
# Five steps of Newton and Schulz's iteration take about this many FLOPs for each weight and each of the matrix's rows.
_MUON_FLOPS = 25


def _reduction_s(
    runs: Runs, machine: Machine, trained: Values, held: Values, ranks: tuple[Values, Values, Values], messages: Values
) -> tuple[Values, Values, Values]:
    """The times to scatter gradients, to gather weights, and to reduce across ZeRO groups.

    A rank holds `held` of the model's parameters, and has gradients for `trained`. `ranks` are the replicas, those of
    them in one fast domain, and the shards.
    """
    replicas, near_replicas, shards = ranks
    shards = np.where(runs.zero_stage > 0, shards, replicas)
    near_shards = np.minimum(near_replicas, shards)
    inner, gradient_bytes = group(machine, shards, near_shards), trained * runs.reduced_bytes
    weight_bytes = trained * runs.dtype_bytes
    if is_present(runs.lora_rank):
        frozen = held * np.minimum(runs.frozen_weight_bytes, runs.dtype_bytes)
        weight_bytes = weight_bytes + runs.is_lora * (runs.zero_stage == 3) * frozen
    latency_s, across_s = inner.tree_latency_s * messages, 0.0
    if np.any(shards < replicas):
        outer = group(
            machine, replicas / shards, np.minimum(near_replicas / near_shards, replicas / shards), keeps_pace=True
        )
        across_s = 2 * (outer.tree_latency_s * messages + outer.seconds_per_byte * gradient_bytes / shards)
    return (
        latency_s + gradient_bytes * inner.seconds_per_byte,
        latency_s + weight_bytes * inner.seconds_per_byte,
        across_s,
    )


def _data_parallel_s(runs: Runs, machine: Machine, near: Mapping[str, Values], busy_s: Values) -> Values:
    """The data-parallel transfers that nothing hides. They are those of the first stage, which ends last.

    `busy_s` is the pipeline's time for one micro-batch, which is what can hide them.
    """
    habits, stage = runs.habits, runs.zero_stage
    is_summa = runs.is_summa
    replicas, near_replicas = runs.dp * np.where(is_summa, 1, runs.cp), near["dp"] * np.where(is_summa, 1, near["cp"])
    layers = np.maximum(runs.rank_layers[0], 1)
    # From ZeRO 2 on each layer is a message to wait for. Before that, large buckets stream through behind each other.
    messages = np.where(stage >= 2, layers + 1, 1)
    ranks = replicas, near_replicas, runs.shards
    times_s = _reduction_s(runs, machine, runs.rank_trained[0][0], runs.rank_parameters[0], ranks, messages)
    if is_present(runs.rank_routed):
        routed = runs.rank_routed.max(0)
        copies = np.where(routed, replicas * runs.tp / (runs.ep * runs.expert_tp), 1)
        ranks = copies, np.minimum(near_expert_ranks(runs, machine)[2], copies), runs.expert_shards
        of_experts = _reduction_s(runs, machine, routed * (1 - runs.is_lora), routed, ranks, messages)
        times_s = (times_s[0] + of_experts[0], times_s[1] + of_experts[1], times_s[2] + of_experts[2])
    scatter_s, gather_s, across_s = times_s
    is_zero0, is_zero3 = stage == 0, stage == 3
    reduce_s = scatter_s * (1 + is_zero0 + (stage == 1) * habits.zero1_all_reduces) + 2 * is_zero3 * gather_s
    overlaps = np.where(
        is_zero0, habits.overlaps_zero0 * (runs.pp == 1), np.where(stage == 1, habits.overlaps_zero1, 1)
    )
    # A looped pipeline is done with all its stages but one while it still has a round of micro-batches to go.
    rounds = 1 + (stage < 2) * (np.minimum(runs.pp, runs.micro_batches) - 1) * (1 - 1 / runs.virtual)
    hiding_s = machine.tuning.overlap_efficiency * busy_s * rounds / 3
    repeats = 1 + (stage >= 2) * (runs.micro_batches - 1) * (1 - runs.is_kept_whole)
    cover_s = overlaps * hiding_s * (2 + is_zero3)

    def shown_s(transfer_s: Values, beside_s: Values) -> Values:
        """The exposed part of a transfer. No compute is left to hide the last layer's message."""
        tail_s = transfer_s / (layers + 1)
        return tail_s + exposed(machine, transfer_s - tail_s, np.maximum(beside_s - tail_s, 0))

    each_s = last_s = shown_s(reduce_s, cover_s)
    if is_present(across_s):
        # The reduction between groups has its own stream, and the network too if each group stays in a fast domain.
        together_s = (runs.shards <= near_replicas) * np.minimum(reduce_s, across_s) * layers / (layers + 1)
        last_s = shown_s(reduce_s + across_s - together_s, cover_s)
    gather_s = ((stage == 1) | (stage == 2)) * shown_s(gather_s, habits.overlaps_gather * hiding_s)
    return each_s * (repeats - 1) + last_s + gather_s


def _offloaded_state_s(runs: Runs, machine: Machine, updated: Values) -> Values:
    """Gradients go to the host, whose cores all the node's ranks share for the update, and the weights come back."""
    reductions = np.where(runs.zero_stage >= 2, runs.micro_batches, 1)
    fetches = np.where(runs.offloads_weights, 2 * runs.micro_batches, 1)
    frozen = runs.offloads_weights * frozen_bytes(runs).max(0)
    moved_bytes = updated * runs.gradient_bytes * reductions + (updated * runs.dtype_bytes + frozen) * fetches
    update_s = updated * np.minimum(runs.gpus, machine.node_gpus) * machine.tuning.host_update_ns * 1e-9
    return runs.offloads_optimizer * (moved_bytes / machine.host_bandwidth + update_s)


class PassTimes(NamedTuple):
    """Seconds for one micro-batch, forward and backward."""

    times: LayerTimes
    kinds: dict[str, dict[str, Values]]  # by kind of layer, and by term
    ends: dict[str, Values]  # the embedding and the head
    hop_s: Values  # a rank's transfers to its neighbours in the pipeline
    hop_seconds_per_byte: Values


def pass_times(runs: Runs, machine: Machine, measured: Mapping[str, Values] | None = None) -> PassTimes:
    tuning, near = machine.tuning, near_ranks(runs, machine)
    times = LayerTimes(runs, machine, near)
    kinds = {kind: times.layer(kind) for kind in runs.layers}
    ends = {"embedding": times.embedding_s(), "head": times.head_s() * (1 + runs.depths)}
    for part, given in (measured or {}).items():
        is_known = ~np.isnan(given)
        if part in ends:
            ends[part] = np.where(is_known, given, ends[part])
        elif part in kinds:
            layer_terms = kinds[part]
            layer_terms |= {name: np.where(is_known, 0, layer_s) for name, layer_s in layer_terms.items()}
            layer_terms["measured_layers"] = np.where(is_known, given, 0)

    per_byte_s = hop_seconds_per_byte(machine, runs.pp, near["pp"])
    parts = np.where(runs.habits.scatters_hops, runs.tp, runs.stream_parts)
    stream_bytes = (runs.tokens + runs.samples * runs.decoder_seq) * runs.hidden * runs.dtype_bytes / parts
    stream_bytes = stream_bytes * runs.streams
    hop_s = (runs.pp > 1) * 2 * runs.virtual * (tuning.pipeline_hop_us * 1e-6 + stream_bytes * per_byte_s)
    hop_s = hop_s * (1 - runs.is_looped * runs.habits.overlaps_hops)
    return PassTimes(times, kinds, ends, hop_s, per_byte_s)


def step_terms(
    runs: Runs, machine: Machine, used_bytes: Values, measured: Mapping[str, Values] | None = None
) -> dict[str, Values]:
    """Seconds by term, which add up to the step. `measured` has seconds by kind of layer, or NaN for none."""
    tuning, near = machine.tuning, near_ranks(runs, machine)
    times, kinds, ends, hop_s, per_byte_s = pass_times(runs, machine, measured)
    ends_s = runs.is_first * ends["embedding"] + runs.is_last * ends["head"]
    rank_s, all_ranks_s = ends_s, ends["embedding"] + ends["head"] + runs.pp * hop_s
    before_s = (1 - runs.is_first) * ends["embedding"] + runs.rank * hop_s
    for kind, layers in runs.layers.items():
        layer_s = sum(kinds[kind].values())
        rank_s, before_s = rank_s + layers.on_rank * layer_s, before_s + layers.before_rank * layer_s
        all_ranks_s = all_ranks_s + layers.count * layer_s
    busiest_s = rank_s.max(0)

    is_busiest = list(rank_s == busiest_s)

    def of_busiest(values: Values) -> Values:
        return np.select(is_busiest, list(values))

    terms: dict[str, Values] = dict.fromkeys(TERMS, 0.0)
    for kind, layer_terms in kinds.items():
        passes = of_busiest(runs.layers[kind].on_rank) * runs.micro_batches
        terms |= {name: terms[name] + passes * layer_s for name, layer_s in layer_terms.items()}
    terms["embedding_and_head"] = of_busiest(ends_s) * runs.micro_batches
    terms["pipeline_transfer"] = hop_s * runs.micro_batches
    terms["pipeline_bubble"], pace_s = bubble_and_pace_s(runs, rank_s + hop_s, before_s, all_ranks_s)
    # Tied embeddings on the first and the last stage sum their gradients.
    tie_bytes = (
        runs.is_tied * (runs.pp > 1) * (1 - runs.is_lora) * runs.head.split / runs.weight_parts * runs.reduced_bytes
    )
    terms["data_parallel"] = _data_parallel_s(runs, machine, near, pace_s - hop_s) + tie_bytes * per_byte_s
    updated = runs.rank_shard.max(0)
    update_s = (measured or {}).get("optimizer", np.nan)
    update_s = np.where(np.isnan(update_s), runs.habits.optimizer_bytes * times.seconds_per_byte, update_s)
    if is_present(runs.is_muon):
        rows = np.where(runs.is_lora, runs.lora_rank, runs.hidden * runs.tp)
        update_s = update_s + runs.is_muon * _MUON_FLOPS * rows * times.seconds_per_flop
    terms["optimizer"] = updated * update_s * (1 - runs.offloads_optimizer) + tuning.step_overhead_ms / 1e3
    if is_present(runs.offloads_optimizer):
        terms["offload"] = terms["offload"] + _offloaded_state_s(runs, machine, updated)
    # The busiest stage sets the pace, so only its GPUs can hold up the step.
    doublings = np.log2(np.maximum(runs.gpus / runs.pp / _USUAL_NODE, 1))
    terms["stragglers"] = sum(terms[name] for name in COMPUTE_TERMS) * tuning.straggler_share * doublings
    terms["crowding"] = sum(terms.values()) * crowding(runs, machine, used_bytes)
    return terms


def crowding(runs: Runs, machine: Machine, used_bytes: Values) -> Values:
    tuning = machine.tuning
    if machine.is_cpu:
        return np.maximum(runs.gpus / tuning.cores - 1, 0) if np.all(tuning.cores) else 0.0
    fullness = (np.nan_to_num(used_bytes / machine.capacity_bytes) - tuning.crowding_share) / _CROWDING_WIDTH
    return (1 - runs.habits.expands_segments) * tuning.crowding_slowdown * np.clip(fullness / 4 + 0.5, 0, 1)
