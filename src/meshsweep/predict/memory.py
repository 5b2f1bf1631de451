"""The peak of allocated tensors on the worst rank."""

import functools
import math
from typing import NamedTuple

import numpy as np
import scipy

from meshsweep.files import GIB
from meshsweep.predict.layer_memory import LayerMemory
from meshsweep.predict.machine import Machine
from meshsweep.predict.parameter_state import frozen_bytes, parameter_state
from meshsweep.predict.runs import Runs
from meshsweep.spec.models.block import norm_before
from meshsweep.spec.models.operations import Values, is_present

_DEGREES_OF_FREEDOM = 4
# The gradients that DeepSpeed's bf16 optimizer copies into one tensor to reduce them.
_DEEPSPEED_BUCKET = 500_000_000
KINDS = {
    "weights": "in the model's dtype, or frozen in their own",
    "gradients": "summed over the micro-batches",
    "optimizer": "master weights and the optimizer's moments",
    "activations": "kept for the backward pass, of every micro-batch in flight",
    "logits": "the output head's, with the loss's work on them",
    "gathered": "whole weights and gradients of the layers at work, under ZeRO 2 and 3",
    "temporaries": "gradients on their way through a layer",
    "buffers": "the pipeline's, and the step's batch",
}

_SHORT_LIVED = ("activations", "logits", "gathered", "temporaries")


class Peak(NamedTuple):
    """Short-lived bytes at one point of the backward pass. All but `due` are among the `KINDS`."""

    activations: Values
    logits: Values
    gathered: Values
    temporaries: Values
    due: Values  # the share of the step's gradients that does not exist yet

    def added_bytes(self, gradient_bytes: Values) -> Values:
        """What this moment adds to the lasting bytes, which count all of `gradient_bytes` as present."""
        return sum(getattr(self, kind) for kind in _SHORT_LIVED) - self.due * gradient_bytes


def _in_flight(runs: Runs) -> Values:
    """Micro-batches whose activations a rank holds at once, counted in whole passes through its layers."""
    behind = runs.pp - 1 - runs.rank
    looped = (runs.pp * (runs.virtual - 1) + (2 - runs.is_zero_bubble) * behind + 1) / runs.virtual
    # A zero-bubble schedule holds later ranks' activations on for the weights' gradients.
    # With `ep_overlap`, a rank runs one more forward pass ahead, to pair it with a backward pass.
    looped = looped + (runs.is_zero_bubble * runs.rank + runs.is_ep_overlapped) / runs.virtual
    return np.where(
        runs.is_gpipe, runs.micro_batches, np.minimum(runs.micro_batches, np.where(runs.is_looped, looped, behind + 1))
    )


def _state_bytes(runs: Runs, machine: Machine) -> dict[str, Values]:
    parameters, shard = sum(runs.rank_trained), runs.rank_shard
    state = parameter_state(runs, machine)._asdict()
    found = {kind: parameters * copies.whole + shard * copies.sharded for kind, copies in state.items()}
    if is_present(runs.lora_rank):
        found["weights"] = found["weights"] + frozen_bytes(runs) * (1 - runs.offloads_weights)
    return found


def _buffer_bytes(runs: Runs) -> Values:
    all_tokens = runs.tokens + runs.samples * runs.decoder_seq
    stream_bytes = all_tokens * runs.hidden / runs.stream_parts * runs.dtype_bytes
    ends = 2 * runs.virtual - runs.is_first - runs.is_last
    batch_bytes = np.where(
        runs.patch_values > 0,
        runs.tokens / runs.stream_parts * runs.patch_values * runs.dtype_bytes,
        8 * (all_tokens + runs.head_tokens),
    )
    held = 1 + runs.habits.buffers_micro_batches * (runs.micro_batches - 1)
    tables = runs.virtual * 2 * runs.seq / runs.cp * runs.rotary_width * runs.dtype_bytes
    return (ends * stream_bytes + batch_bytes) * held + tables


class _Layers(NamedTuple):
    """A pipeline rank's layers, with one micro-batch."""

    kept: Values
    deferred: Values
    last_working: Values
    last_parameters: Values
    offloaded: Values  # to the host, and so not in `kept`


def _layers(runs: Runs, machine: Machine) -> _Layers:
    memory, size = LayerMemory(runs, machine.is_cpu), runs.dtype_bytes
    found = [(layers, memory.layer(kind)) for kind, layers in runs.layers.items()]
    share = runs.recomputed_share(runs.rank_layers / runs.virtual)
    # The last layer is recomputed only if all are.
    found = [
        (layers, one._replace(kept=one.kept - share * one.freed, working=one.working + (share == 1) * one.freed))
        for layers, one in found
    ]
    kept = sum(layers.on_rank * one.kept for layers, one in found)
    deferred = sum(layers.on_rank * one.deferred for layers, one in found)
    # A trainer may leave its last stage with the head alone.
    working: Values = 0.0
    parameters: Values = 0.0
    last_index: Values = -1
    for layers, one in found:
        is_here, is_decoder = layers.on_rank > 0, layers.block.is_decoder
        own = one.working
        if is_present(runs.biased_heads):
            # A learned bias of the scores has a gradient of its own size, and a checkpoint makes the bias again.
            bias = runs.biased_heads / runs.tp * (runs.decoder_seq if is_decoder else runs.seq) ** 2 * size
            own = own + bias * (is_decoder + runs.is_full)
        if is_decoder:
            # The encoder's output gets a gradient, and each stage holds a copy of both streams.
            encoded = runs.tokens * runs.hidden * size
            own, kept = own + encoded, kept + (layers.count > 0) * encoded / runs.stream_parts * (1 + runs.virtual)
        # The layers after it have freed their activations by then.
        others = (pair for pair in found if pair[0] is not layers)
        freed = sum((other.last_index > layers.last_index) * other.on_rank * its.kept for other, its in others)
        working = np.maximum(working, is_here * own - freed)
        is_later = is_here & (layers.last_index > last_index)
        parameters = np.where(is_later, runs.local_weights(layers.weights), parameters)
        last_index = np.where(is_later, layers.last_index, last_index)
    offloaded: Values = 0.0
    if is_present(runs.offloads_activations):
        # One layer's activations stay on the GPU for its backward pass, and the next layer's if they move meanwhile.
        staying = (1 + runs.habits.overlaps_offload) / np.maximum(runs.rank_layers, 1)
        offloaded = runs.offloads_activations * kept * np.maximum(1 - staying, 0)
    return _Layers(kept - offloaded, deferred, working, parameters, offloaded)


class _Output(NamedTuple):
    """The head's and the loss's bytes for one micro-batch, on the last rank."""

    kept: Values  # for the backward pass
    working: Values  # what more the loss needs at its peak
    held: Values  # a pipeline holds on to a stage's output, here the logits, until the stage's backward pass is over
    beside: Values  # the part of `held` that is not in `kept`
    deferred: Values  # for the weights' pass of a zero-bubble schedule


def _output(runs: Runs) -> _Output:
    habits, size, is_head_fused = runs.habits, runs.dtype_bytes, runs.is_head_fused
    logits = runs.is_last * (runs.patch_values == 0) * runs.head_tokens * np.ceil(runs.vocab / runs.tp)
    whole_bytes = logits * size * (1 - is_head_fused)
    # A fused head makes its input's gradient in the forward pass.
    norm = norm_before(runs.hidden, runs.load(None, False))
    inputs = norm.kept + norm.always_kept + is_head_fused * runs.head_tokens * runs.hidden
    # The loss's fp32 work, and its result in the model's dtype.
    fp32_work = habits.logit_bytes * (1 - runs.is_compiled * habits.compiles_loss)
    in_fp32 = np.where(
        runs.is_fused_loss, habits.fused_logit_bytes, fp32_work + size * np.maximum(size < 4, fp32_work == 0)
    )
    in_own_dtype = size * np.where(is_head_fused, 2 / runs.head_pieces, 1)
    # Each further depth keeps what its loss needs: the logits, or unless the loss is fused their softmax in fp32.
    of_depth = np.where(runs.is_fused_loss, whole_bytes, 4 * logits) if is_present(runs.depths) else 0.0
    held = (runs.pp > 1) * habits.buffers_micro_batches * whole_bytes
    return _Output(
        kept=runs.is_last * inputs * size * (1 + runs.depths) + whole_bytes + runs.depths * of_depth,
        working=logits * np.where(habits.fp32_loss, in_fp32, in_own_dtype),
        held=held,
        beside=held * (1 - habits.fp32_loss),
        deferred=whole_bytes * (1 - runs.is_fused_loss) * habits.fp32_loss,
    )


def _freed_gradients(runs: Runs) -> Values:
    """The share of the gradients' memory that is free when the step's last backward pass begins."""
    if not is_present(runs.habits.frees_gradients):
        return 0.0
    beside_shard = runs.habits.deepspeed_zero1 * (runs.dtype_bytes == 4) * runs.shards / (runs.shards + 1)
    stage = runs.zero_stage
    share = np.select([stage == 0, stage == 1, stage == 3], [runs.dp == 1, beside_shard, 1])
    return runs.habits.frees_gradients * (runs.micro_batches == 1) * share


def _moments(runs: Runs, machine: Machine) -> list[Peak]:
    """The points of the backward pass at which memory could be at its fullest."""
    habits, size, first, last = runs.habits, runs.dtype_bytes, runs.is_first, runs.is_last
    layers, in_flight = _layers(runs, machine), _in_flight(runs)
    layer, head, embedding = layers.last_parameters, runs.local_weights(runs.head), runs.local_weights(runs.embedding)
    one_stage = layers.kept / runs.virtual

    output = _output(runs)
    head_bytes, output_bytes = output.kept, output.held
    # A zero-bubble schedule puts off the weights' gradients of as many micro-batches as there are ranks before.
    put_off = runs.is_zero_bubble * np.minimum(runs.rank, runs.micro_batches - 1)
    deferred = (layers.deferred + output.deferred) / runs.virtual
    earlier = (head_bytes + output.beside) * runs.is_gpipe * (runs.micro_batches - 1)
    earlier = earlier + (head_bytes * (1 - runs.is_head_fused) + output.deferred / runs.virtual) * put_off
    activations = layers.kept * in_flight + layers.deferred / runs.virtual * put_off
    stream_bytes = runs.head_tokens * runs.hidden * size

    whole_weight = size * (runs.zero_stage == 3) * (1 - runs.is_kept_whole)
    is_trained = 1 - runs.is_lora
    whole_gradient = runs.gradient_bytes * (runs.zero_stage >= 2) * (1 - runs.is_kept_whole) * is_trained
    # The previous micro-batch's last gradient bucket is still being reduced.
    carried = (runs.micro_batches > 1) * np.where(first, embedding, layer)
    is_tied = runs.is_tied * (runs.pp == 1)
    # There is one scratch tensor for each shape, which all experts share.
    of_kinds = ((each.count > 0) * runs.local_weights(each.weights._replace(routed=0)) for each in runs.layers.values())
    scratch = habits.gradient_scratch * is_trained * size * functools.reduce(np.maximum, of_kinds)
    fresh = size * (1 - habits.half_gradients) * habits.fresh_gradients * is_trained
    tied_bytes = is_tied * head * fresh * (1 - habits.gradient_scratch)
    # Autograd adds up the gradients of a weight that is used twice into a third tensor.
    sums = np.where((tied_bytes > 0) | (runs.decoder_seq > 0), 3, 1)
    # During layer i-1's backward pass, layer i's gradient bucket is still being reduced, and its activations are freed.
    behind_next = layer - layers.kept / np.maximum(runs.rank_layers, 1) / 4
    # A tied head has a bucket of its own, which the bucket of its norm waits for unless tp keeps the two apart.
    is_head_on_its_way = last * (1 - runs.is_tied * ((runs.pp == 1) | (runs.tp == 1)))
    sent_before = np.maximum(np.where(is_head_on_its_way, head, carried), behind_next)
    last_layer = layers.last_working + runs.is_zero_bubble * (1 - first) * np.maximum(deferred, 0)
    # Summing within the multiply needs the head's whole fp32 gradient at once.
    head_sum = last * head * (1 - habits.fresh_gradients)
    head_weights = last * whole_weight * (head + layer)
    head_gradient = last * (head * fresh + stream_bytes)
    # A rank may have no weights at all.
    is_freed, held = _freed_gradients(runs), np.maximum(runs.rank_parameters + runs.rank_routed, 1)
    of_head = is_freed * is_trained * last * head / held
    # Without shards, the fresh gradient is then the lasting one.
    if np.any(is_own := is_freed * (runs.zero_stage == 0)):
        head_gradient, fresh = head_gradient - is_own * last * head * fresh, fresh * (1 - is_own * (1 - is_tied))
    loss_backward = Peak(
        activations=activations,
        logits=earlier + head_bytes + output.working,
        gathered=whole_gradient * (carried + runs.is_head_fused * head_sum) + last * whole_weight * head,
        temporaries=scratch,
        due=is_freed,
    )
    head_backward = Peak(
        activations=activations,
        logits=earlier + head_bytes + output_bytes * (1 - runs.is_fused_loss),
        gathered=whole_gradient * (carried + head_sum) + head_weights,
        temporaries=scratch + head_gradient,
        due=is_freed - of_head,
    )
    head_reduction = Peak(
        activations=activations,
        logits=earlier + output_bytes,
        gathered=whole_gradient * (carried + np.maximum(last * (1 - is_tied) * head, head_sum)) + head_weights,
        temporaries=scratch + head_gradient,
        due=is_freed - of_head,
    )
    last_layer_backward = Peak(
        activations=activations,
        logits=earlier + output_bytes + runs.is_zero_bubble * output.beside,
        gathered=whole_gradient * (layer + sent_before + is_tied * head_sum)
        + whole_weight * (2 * layer + is_tied * head),
        temporaries=scratch + last_layer + tied_bytes,
        due=is_freed - of_head,
    )
    embedding_bucket = embedding * np.maximum(1 - (sums - 1) * size / 4 * habits.fresh_gradients, 0)
    embedding_backward = Peak(
        activations=activations - one_stage,
        logits=earlier,
        gathered=first * (whole_weight * embedding + whole_gradient * (layer + embedding_bucket)),
        temporaries=scratch + first * (embedding * fresh * sums + stream_bytes),
        due=0.0,
    )
    moments = [loss_backward, head_backward, head_reduction, last_layer_backward, embedding_backward]
    if np.any(is_freed):
        # Gradients may grow faster than the activations shrink, so the first layer counts too.
        one_layer = layers.kept / np.maximum(runs.rank_layers, 1)
        of_rest = is_trained * (layer + (1 - is_tied) * embedding) / held
        moments.append(last_layer_backward._replace(activations=one_layer, due=is_freed * of_rest))
    if np.any(is_copied := habits.deepspeed_zero1 * (runs.zero_stage == 1) * (size < 4)):
        bucket = np.minimum(sum(runs.rank_trained), _DEEPSPEED_BUCKET) * runs.gradient_bytes
        moments.append(Peak(0.0, 0.0, 0.0, temporaries=is_copied * bucket, due=0.0))
    return moments


def peak_bytes(runs: Runs, machine: Machine) -> dict[str, Values]:
    """The allocated bytes of each of the `KINDS`, at the worst moment of the worst rank."""
    lasting = _state_bytes(runs, machine) | {"buffers": _buffer_bytes(runs)}
    moments = _moments(runs, machine)
    sums = (peak.added_bytes(lasting["gradients"]) for peak in moments)
    *totals, held = np.broadcast_arrays(*sums, sum(lasting.values()))
    rank = (held + functools.reduce(np.maximum, totals)).argmax(0)
    worst = (rank, *np.indices(rank.shape, sparse=True))

    def of_worst(values: Values) -> Values:
        return np.broadcast_to(values, held.shape)[worst]

    moment = np.argmax([total[worst] for total in totals], 0)
    changing = {kind: np.choose(moment, [of_worst(getattr(peak, kind)) for peak in moments]) for kind in Peak._fields}
    found = {kind: of_worst(values) for kind, values in lasting.items()} | changing
    found["gradients"] = found["gradients"] * (1 - found["due"])
    return {kind: found[kind] * runs.habits.memory_scale for kind in KINDS}


def bytes_by_rank(runs: Runs, machine: Machine) -> tuple[Values, Values, Values]:
    """What each rank holds throughout, what it keeps for each pass in flight, and its peak."""
    lasting = _state_bytes(runs, machine) | {"buffers": _buffer_bytes(runs)}
    sums = (peak.added_bytes(lasting["gradients"]) for peak in _moments(runs, machine))
    held, scale = sum(lasting.values()), runs.habits.memory_scale
    peak = held + functools.reduce(np.maximum, sums)
    return np.minimum(held, peak) * scale, _layers(runs, machine).kept / runs.virtual * scale, peak * scale


def host_bytes(runs: Runs, machine: Machine) -> Values:
    """What the GPUs of the fullest node offload."""
    if not (is_present(runs.offloads_optimizer) or is_present(runs.offloads_activations)):
        return 0.0
    found = runs.rank_shard * sum(copies.on_host for copies in parameter_state(runs, machine))
    found = found + runs.offloads_weights * frozen_bytes(runs) + _layers(runs, machine).offloaded * _in_flight(runs)
    return found.max(0) * np.minimum(runs.gpus, machine.node_gpus)


def used_bytes(peak: dict[str, Values], machine: Machine, runs: Runs | None = None) -> Values:
    """The tensors' bytes plus fragmentation and the device's own overhead. This decides whether a run fits."""
    fragmenting = sum(peak[kind] for kind in _SHORT_LIVED)
    if runs is not None:
        # A pipeline's micro-batches take over each other's blocks, so only one of them fragments.
        fragmenting = fragmenting - peak["activations"] * (1 - 1 / np.minimum(runs.pp, runs.micro_batches))
        fragmenting = fragmenting * (1 - runs.habits.expands_segments * 2 / 3)
    return sum(peak.values()) + machine.tuning.fragmentation * fragmenting + machine.tuning.reserved_gib * GIB


def fit_chance(log_fullness: Values, doubt: Values) -> Values:
    """The chance that a run fits. It follows Student's t, since the model is now and then far off."""
    return scipy.special.stdtr(_DEGREES_OF_FREEDOM, -log_fullness / doubt)


def margin_for(chance: float, doubt: float) -> float:
    """The inverse of `fit_chance`: how many times a run's memory must be there for it to fit with this chance."""
    return math.exp(doubt * scipy.special.stdtrit(_DEGREES_OF_FREEDOM, chance))
