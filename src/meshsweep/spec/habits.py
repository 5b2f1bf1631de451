"""What differs between trainers. The fields of `Habits` are the one table of it."""

import math
from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple

from meshsweep.spec.models.stages import SPLITTERS, Splitter


class Habit(NamedTuple):
    meaning: str  # its entry in the reference of the config
    low: float = 0
    high: float = math.inf
    choices: tuple[float, ...] = ()  # the values that real trainers have
    # How far an unknown trainer may be from its starting value. A habit with neither is never learned.
    memory_leeway: float = 0
    time_leeway: float = 0
    is_factor: bool = False  # if so, `time_leeway` is in log units


def _habit(default: float, meaning: str, **traits: Any) -> Any:
    return field(default=default, metadata={"habit": Habit(meaning, **traits)})


def _share(default: float, meaning: str, **traits: Any) -> Any:
    return _habit(default, meaning, high=1, **traits)


def _flag(default: float, meaning: str, **traits: Any) -> Any:
    return _share(default, f"1 if it {meaning}.", choices=(0, 1), **traits)


def _factor(default: float, meaning: str, **traits: Any) -> Any:
    return _habit(default, meaning, low=0.01, is_factor=True, **traits)


@dataclass(frozen=True)
class Habits:
    """The defaults are a plain PyTorch trainer's. A new habit goes last."""

    splitter: Splitter = SPLITTERS["flops"]
    half_gradients: float = _flag(0, "keeps gradients in the model's dtype too", memory_leeway=0.45)
    bucket_copy: float = _flag(0, "keeps them once more under ZeRO 0, in DDP's buckets", memory_leeway=0.45)
    gradient_scratch: float = _flag(0, "keeps one layer's gradients in the model's dtype")
    keeps_gathered: float = _flag(
        1, "keeps a projection's gathered input under sequence parallelism", memory_leeway=0.5
    )
    keeps_activation: float = _flag(1, "keeps a gate's activation beside its product", memory_leeway=0.45)
    qkv_copies: float = _habit(
        0, "Copies of Q, K and V beside those that attention reads.", high=2, choices=(0, 1, 2), memory_leeway=0.5
    )
    logit_bytes: float = _habit(4, "Bytes of fp32 work for each logit, at the loss's peak.", high=16, memory_leeway=3)
    fused_logit_bytes: float = _habit(0.25, "The same, with `fused_loss`.", high=16, memory_leeway=1.5)
    buffers_micro_batches: float = _flag(1, "has a pipeline buffer for every micro-batch of a step", memory_leeway=0.4)
    selective_drops_activation: float = _flag(
        1, "drops the feed-forward's activation under `selective`, besides attention's matrix", memory_leeway=0.45
    )
    elementwise_passes: float = _factor(1, "Passes over activations, relative to unfused kernels.", time_leeway=0.5)
    accumulation_bytes: float = _factor(10, "Bytes moved for each weight and micro-batch.", time_leeway=0.6)
    optimizer_bytes: float = _factor(38, "Bytes moved for each weight that a rank updates.", time_leeway=0.5)
    reduced_bytes: float = _habit(
        4, "Bytes of a gradient on the wire, where `grad_dtype` is empty.", low=2, high=4, time_leeway=1
    )
    overlaps_zero0: float = _share(1, "How far ZeRO 0 reduces behind the backward pass.", time_leeway=0.6)
    overlaps_zero1: float = _share(1, "The same, for ZeRO 1.", time_leeway=0.6)
    zero1_all_reduces: float = _flag(0, "all-reduces under ZeRO 1, in place of a reduce-scatter", time_leeway=0.6)
    scatters_hops: float = _flag(0, "splits what it sends to the next stage over `tp`, whatever `tp_mode` is")
    tp_overlap: float = _share(0, "The share of TP's backward transfers that hides without that axis.", time_leeway=0.3)
    overlaps_gather: float = _share(0, "How far ZeRO 1 and 2 gather weights behind the forward pass.", time_leeway=0.5)
    fresh_gradients: float = _flag(1, "makes a weight's gradient a new tensor, instead of summing within the multiply")
    fp32_loss: float = _flag(1, "works out the loss in fp32; otherwise `logit_bytes` does not apply")
    fuses_head: float = _flag(0, "multiplies by the head within its fused loss, so the logits never exist whole")
    compiles_layers: float = _flag(1, "compiles layers whole, which also fuses the norms and spares the host")
    gradient_bytes: float = _habit(
        4, "Bytes of a gradient's sum: 4 in fp32, 2 in bf16.", low=2, high=4, choices=(2, 4), memory_leeway=1.3
    )
    sums_in_grad_dtype: float = _flag(0, "also sums gradients in `grad_dtype`, and does not only reduce them in it")
    state_bytes: float = _habit(
        12,
        "Bytes of optimizer state for a weight: 12 for fp32 master weights and two moments.",
        low=4,
        high=16,
        choices=(4, 6, 8, 12, 16),
        memory_leeway=2,
    )
    pipeline_keeps_whole: float = _flag(
        0, "keeps weights and gradients whole through a pipeline's step, under ZeRO 2 and 3", memory_leeway=0.45
    )
    selective_by_operation: float = _flag(
        0, "keeps only the outputs of attention and of every second multiply under `selective`", memory_leeway=0.4
    )
    selective_by_module: float = _flag(
        0,
        "repeats Megatron's modules under `selective`: latent attention's expansion, the experts' activation and "
        "the norms, or in a model with neither, attention",
    )
    keeps_expert_outputs: float = _flag(1, "keeps the experts' outputs for the router's gradient", memory_leeway=0.5)
    imbalance_memory: float = _habit(
        0.3, "The share of rows that the fullest rank holds extra under natural routing.", high=8, memory_leeway=1
    )
    fp8_experts: float = _flag(1, "multiplies the routed experts in FP8 too")
    fp8_activations: float = _flag(0, "keeps and gathers the multiplies' inputs in FP8")
    fp8_weight_bytes: float = _habit(0, "Bytes of lasting FP8 copies of a weight.", high=2, memory_leeway=1)
    activation_scale: float = _factor(1, "A factor on activations, for what no habit explains.", memory_leeway=0.2)
    memory_scale: float = _factor(1, "The same, on all tensors.", memory_leeway=0.12)
    memory_doubt: float = _factor(0.15, "The typical error of predicted memory, for `predicted_fit_chance`.")
    matmul_speed: float = _factor(1, "A factor on the system's `matmul_efficiency`.", time_leeway=0.1)
    attention_speed: float = _factor(1, "A factor on its `attention_efficiency`.", time_leeway=0.25)
    expert_speed: float = _factor(1, "A factor on its `expert_efficiency`.", time_leeway=0.3)
    host_speed: float = _factor(1, "A divisor of its times for the host.", time_leeway=0.6)
    fp8_cast_bytes: float = _factor(5, "Bytes moved to cast an element to FP8, once compiled.", time_leeway=0.6)
    tp_overlap_gain: float = _share(0.6, "The share of TP's transfers that `tp_overlap` hides.", time_leeway=0.3)
    overlaps_hops: float = _share(0, "How far a looped pipeline's transfers hide behind compute.", time_leeway=0.5)
    overlaps_dispatch: float = _share(0, "How far the experts' transfers hide behind compute.", time_leeway=0.4)
    merges_copies: float = _share(
        0, "Where `dispatcher` is empty: how far a token goes only once to a GPU or a node.", time_leeway=0.5
    )
    uses_flash2: float = _share(0, "1 if its attention is FlashAttention-2, not cuDNN's or newer.", time_leeway=0.4)
    pipelined_tp_drift: float = _factor(1, "A factor on the system's `pipelined_tp_us`.", time_leeway=1)
    expands_segments: float = _share(
        0, "1 if its allocator has expandable segments: no crowding, and a third of the fragmentation."
    )
    copies_fp8_weights: float = _flag(0, "keeps Transformer Engine's FP8 copies of the weights under ZeRO 0")
    compiles_loss: float = _flag(0, "compiles its loss under `compile`, which then makes no fp32 copy of the logits")
    plain_norms: float = _flag(0, "has norms in plain PyTorch, which keep an fp32 copy of their input")
    fuses_with_loss: float = _flag(0, "also fuses norms, rotary positions and activations under `fused_loss`")
    frees_gradients: float = _flag(
        0, "frees gradients after a step, unless they lie in the buckets of DDP or ZeRO 1 or 2"
    )
    autocasts: float = _flag(0, "keeps an fp32 model under ZeRO 0, and casts the operands of each multiply")
    freezes_master: float = _flag(0, "keeps frozen weights in fp32 where it has master weights")
    overlaps_offload: float = _share(0.9, "How far offloaded activations move behind the layers' compute.")
    deepspeed_zero1: float = _flag(
        0, "has DeepSpeed's ZeRO 1, which sums bf16 gradients in a whole fp32 copy, and keeps fp16 ones as they are"
    )
    masks_sparse: float = _flag(0, "computes every pair under a mask, in sparse attention and without FlashAttention")
    ep_overlap_gain: float = _share(
        0.6, "The share of the experts' transfers that `ep_overlap` hides.", time_leeway=0.3
    )
    tunes_experts: float = _share(
        0,
        "Where a row with experts names no `dispatcher`: the chance that it has `cuda_graphs` and `ep_overlap` unsaid.",
        time_leeway=1,
    )


HABIT_TABLE: dict[str, Habit] = {entry.name: entry.metadata["habit"] for entry in fields(Habits) if entry.metadata}
