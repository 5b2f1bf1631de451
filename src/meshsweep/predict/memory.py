"""The peak of allocated tensors on the worst rank."""

import numpy as np

from meshsweep.predict.machine import Machine
from meshsweep.predict.runs import Runs, Values

KINDS = {
    "weights": "in the model's dtype",
    "gradients": "summed in fp32",
    "optimizer": "fp32 master weights and AdamW's two moments",
    "activations": "kept for the backward pass, of every micro-batch in flight",
    "logits": "the output head's, with the loss's work on them",
    "gathered": "whole weights and gradients of the layers at work, under ZeRO 2 and 3",
    "temporaries": "gradients on their way through a layer",
    "buffers": "the pipeline's, and the step's batch",
}
_BY_MOMENT = ("activations", "logits", "gathered", "temporaries")


def _scores(runs: Runs, machine: Machine, tokens: Values, keys: Values, has_bias: Values) -> Values:
    """Elements of the attention matrix, where a kernel makes it."""
    return np.maximum(runs.is_plain, has_bias * machine.is_cpu) * tokens * keys * runs.heads / runs.tp


def _attention_kept(runs: Runs, tokens: Values, key_tokens: Values, scores: Values) -> Values:
    """Elements that one attention keeps, besides its input."""
    query = runs.query / runs.tp
    # Ulysses repeats key-value heads until every rank has one.
    key = np.maximum(runs.key / runs.tp, runs.ulysses * runs.query / runs.heads)
    is_dropped = runs.is_selective * (scores > 0)
    key = np.where(scores * (1 - is_dropped) > 0, query, key)
    own = tokens * query * (2 + runs.habits.qkv_copies + (runs.ulysses > 1)) + key_tokens * key * 2 * (1 + runs.habits.qkv_copies)
    return own + scores * (1 - is_dropped) + (scores == 0) * tokens * runs.heads / runs.tp * 4 / runs.dtype_bytes


def _module_input(runs: Runs, tokens: Values) -> Values:
    """Elements of a norm's input and output."""
    gathered = np.where(runs.habits.keeps_gathered * (1 - runs.is_summa), 1, 1 / runs.stream_parts)
    return tokens * (runs.hidden * (1 / runs.stream_parts + gathered) + 4 / runs.dtype_bytes / runs.stream_parts)


def layer_bytes(runs: Runs, machine: Machine, is_decoder: bool = False) -> tuple[Values, Values]:
    """What a layer keeps for its backward pass, and what more it holds at the peak of that pass."""
    habits = runs.habits
    tokens, seq = (runs.samples * runs.decoder_seq, runs.decoder_seq) if is_decoder else (runs.tokens, runs.seq)
    scores = _scores(runs, machine, tokens, seq, runs.has_score_bias)
    ffn, stream = tokens * runs.ffn / runs.tp, tokens * runs.hidden / runs.stream_parts
    activated = 1 + runs.is_gated * habits.keeps_activation
    dropped = runs.is_selective * habits.selective_drops_activation
    ffn_kept = ffn * (runs.is_gated + np.maximum(runs.keeps_ffn_input, dropped) + activated * (1 - dropped))
    attention_kept = _module_input(runs, tokens) + _attention_kept(runs, tokens, tokens, scores)
    kept = attention_kept + _module_input(runs, tokens) + ffn_kept
    if is_decoder:
        crossed = _attention_kept(runs, tokens, runs.tokens, _scores(runs, machine, tokens, runs.seq, 0.0))
        kept = kept + _module_input(runs, tokens) + crossed + runs.is_sequence_parallel * runs.tokens * runs.hidden
    # The backward pass is at its largest in the feed-forward's activation, or else in attention's softmax.
    in_ffn = stream + ffn * (1 + runs.is_gated + activated * dropped) + runs.hidden * runs.ffn / runs.weight_parts
    in_attention = attention_kept - kept + stream + scores * (2 + runs.is_selective) + 2 * tokens * runs.query / runs.tp
    working = np.maximum(in_ffn, in_attention)
    return (
        np.where(runs.is_full, stream, kept) * runs.dtype_bytes,
        (working + runs.is_full * (kept - stream)) * runs.dtype_bytes,
    )


def _in_flight(runs: Runs) -> Values:
    """Micro-batches whose activations a rank holds at once, counted in whole passes through its layers."""
    behind = runs.pp - 1 - runs.rank
    looped = (runs.pp * (runs.virtual - 1) + (2 - runs.is_zero_bubble) * behind + 1) / runs.virtual
    # A zero-bubble schedule holds later ranks' activations on for the weights' gradients.
    looped = looped + runs.is_zero_bubble * runs.rank / runs.virtual
    return np.where(runs.is_gpipe, runs.micro_batches, np.minimum(runs.micro_batches, np.where(runs.is_looped, looped, behind + 1)))


def _state_bytes(runs: Runs) -> dict[str, Values]:
    habits, stage, size = runs.habits, runs.zero_stage, runs.dtype_bytes
    parameters, shard = runs.rank_parameters, 1 / runs.shards
    has_ddp = (stage == 0) * (runs.dp > 1)
    # In a pipeline without DDP they take the place of the activations that the same backward pass frees.
    copies = (size < 4) * (habits.half_gradients * np.maximum(has_ddp, runs.pp == 1) + habits.bucket_copy * has_ddp)
    # In fp32 the weights are their own master copy, unless they are sharded.
    master = np.where((size < 4) | (stage == 3), 4, 0)
    return {
        "weights": parameters * (size * (stage < 3)),
        "gradients": parameters * (4 * np.where(stage >= 2, shard, 1) + size * copies),
        "optimizer": parameters * ((master + 8) * shard),
    }


def _buffer_bytes(runs: Runs) -> Values:
    all_tokens = runs.tokens + runs.samples * runs.decoder_seq
    stream_bytes = all_tokens * runs.hidden / runs.stream_parts * runs.dtype_bytes
    ends = 2 * runs.virtual - runs.is_first - runs.is_last
    batch_bytes = np.where(
        runs.patch_values > 0, runs.tokens / runs.stream_parts * runs.patch_values * runs.dtype_bytes, 8 * (all_tokens + runs.head_tokens)
    )
    held = np.where(runs.habits.buffers_micro_batches, runs.micro_batches, 1)
    tables = runs.has_rotary * runs.virtual * 2 * runs.seq / runs.cp * runs.query / runs.heads * runs.dtype_bytes
    return (ends * stream_bytes + batch_bytes) * held + tables


def _moments(runs: Runs, machine: Machine) -> list[tuple[Values, ...]]:
    """The bytes of each kind in `_BY_MOMENT`, at each moment that could be the peak."""
    habits, size, first, last = runs.habits, runs.dtype_bytes, runs.is_first, runs.is_last
    kept, working = layer_bytes(runs, machine)
    one_pass = runs.rank_layers * kept
    layer = runs.parameters("layer")
    if runs.has_decoder:
        decoder_kept, decoder_working = layer_bytes(runs, machine, is_decoder=True)
        has_decoder = runs.rank_decoder_layers > 0
        one_pass = one_pass + runs.rank_decoder_layers * decoder_kept
        working = np.where(has_decoder, decoder_working, working)
        layer = np.where(has_decoder, runs.parameters("decoder"), layer)
        # The encoder's norm, and the bias of each stack.
        biases = runs.has_score_bias * runs.heads / runs.tp * (runs.seq**2 * (runs.rank_layers > 0) + runs.decoder_seq**2 * has_decoder)
        one_pass = one_pass + (runs.decoder_layers > 0) * 2 * runs.tokens * runs.hidden / runs.stream_parts * size
        working = working + biases * size
    in_flight = _in_flight(runs)
    activations = one_pass * in_flight

    has_tokens = runs.patch_values == 0
    head, embedding = runs.parameters("head"), runs.parameters("embedding")
    logits = has_tokens * runs.head_tokens * np.ceil(runs.vocab / runs.tp)
    head_kept = last * (_module_input(runs, runs.head_tokens) + logits) * size
    heads_held = np.where(runs.is_gpipe, runs.micro_batches, 1 + runs.is_zero_bubble * (in_flight - 1) / runs.virtual)
    # The loss's fp32 work, and its result in the model's dtype.
    loss_bytes = np.where(runs.is_fused_loss, habits.fused_logit_bytes, habits.logit_bytes + size * (size < 4))
    stream_bytes = runs.head_tokens * runs.hidden * size

    whole_weight, whole_gradient = size * (runs.zero_stage == 3), 4 * (runs.zero_stage >= 2)
    # The last bucket of the micro-batch before is still on its way.
    carried = whole_gradient * (runs.micro_batches > 1) * np.where(first, embedding, layer)
    is_tied_here = runs.is_tied * (runs.pp == 1)
    scratch = habits.gradient_scratch * size * layer
    earlier_heads = head_kept * (heads_held - 1)
    tied_gradient = is_tied_here * head * size * (1 - habits.gradient_scratch) * (1 - habits.half_gradients)
    own_gradient = size * (1 - habits.half_gradients)
    return [
        # The loss's backward pass, the head's, the last layer's, and the embedding's.
        (activations, head_kept * heads_held + last * logits * loss_bytes, carried + last * whole_weight * head, scratch),
        (
            activations,
            head_kept * heads_held,
            carried + last * (whole_weight * (head + layer) + whole_gradient * head * (1 - is_tied_here)),
            scratch + last * (head * own_gradient + stream_bytes),
        ),
        (
            activations,
            earlier_heads,
            whole_weight * (2 * layer + is_tied_here * head) + whole_gradient * (layer + np.where(last * (1 - is_tied_here), head, carried / np.maximum(whole_gradient, 1))),
            scratch + working + tied_gradient,
        ),
        (
            activations - one_pass / runs.virtual,
            earlier_heads,
            first * (whole_weight * embedding + whole_gradient * (embedding + layer)),
            scratch + first * (embedding * own_gradient + 2 * tied_gradient + stream_bytes),
        ),
    ]


def peak_bytes(runs: Runs, machine: Machine) -> dict[str, Values]:
    """By kind, at the worst moment of the worst rank."""
    lasting = _state_bytes(runs) | {"buffers": _buffer_bytes(runs)}
    moments = _moments(runs, machine)
    totals = np.stack([sum(moment) for moment in moments])
    rank = (sum(lasting.values()) + totals.max(0)).argmax(0)
    columns = np.arange(len(runs))
    moment = totals[:, rank, columns].argmax(0)

    def of_worst(values: Values) -> Values:
        return np.broadcast_to(values, runs.rank.shape)[rank, columns]

    changing = {kind: np.choose(moment, [of_worst(own[index]) for own in moments]) for index, kind in enumerate(_BY_MOMENT)}
    found = {kind: of_worst(values) for kind, values in lasting.items()} | changing
    return {kind: found[kind] for kind in KINDS}


def used_bytes(peak: dict[str, Values], machine: Machine) -> Values:
    """With the device's own overhead, which decides whether a run fits."""
    short_lived = sum(peak[kind] for kind in _BY_MOMENT)
    return sum(peak.values()) + machine.tuning.fragmentation * short_lived + machine.tuning.reserved_gib * 2**30
