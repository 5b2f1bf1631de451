"""The built-in trainer, which `meshsweep.worker` runs."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from meshsweep.spec.datasets import token_layout
from meshsweep.spec.habits import Habits
from meshsweep.spec.layout import Layout
from meshsweep.spec.models.blocks import dense_projections
from meshsweep.spec.models.constants import Constants
from meshsweep.spec.models.families import FAMILIES
from meshsweep.spec.models.shape import Shape
from meshsweep.spec.rules import ENOUGH_MICRO_BATCHES, WHOLE_ROUNDS, Rule, only
from meshsweep.spec.run import Run
from meshsweep.spec.sequence import SequenceSplit, chunk_of
from meshsweep.spec.settings.experiment import Experiment
from meshsweep.trainers.base import FIRST_AXES, Trainer


def _leaves_none_empty(length: int, parts: int) -> bool:
    return chunk_of(length, parts, parts - 1).start < length


def _every_rank_has_tokens(run: Run) -> bool:
    layout = run.layout
    if layout.cp > 1 and run.seq_len < 2 * layout.cp:
        return False
    lengths = {run.seq_len} if layout.cp == 1 else set(map(SequenceSplit.of(run).length, range(layout.cp)))
    lengths |= {run.decoder_seq_len} - {0}
    return not layout.sequence_parallel or all(_leaves_none_empty(length, layout.tp) for length in lengths)


def _has_ring(run: Run) -> bool:
    return run.layout.cp > 1 and run.layout.cp_mode != "ulysses"


RULES = (
    Rule("the sequence is too short to give every rank a token", _every_rank_has_tokens),
    Rule(
        "the vocabulary is too small for this tp",
        lambda run: FAMILIES[run.shape.family].reads_images or _leaves_none_empty(run.shape.vocab_size, run.layout.tp),
    ),
    Rule(
        "T5's bias on the whole attention matrix rules out cp",
        lambda run: run.layout.cp == 1 or not run.decoder_seq_len,
    ),
    Rule(
        "cp needs flash attention, or a rank would hold a whole attention matrix",
        lambda run: run.layout.cp == 1 or run.layout.attention == "flash",
    ),
    ENOUGH_MICRO_BATCHES,
    WHOLE_ROUNDS,
    Rule(
        "experts need tp_mode reduce_scatter, or every tp rank would route the same tokens",
        lambda run: not run.shape.num_experts or run.layout.tp == 1 or run.layout.sequence_parallel,
    ),
    Rule("the built-in trainer reduces gradients in fp32", lambda run: run.layout.grad_dtype != "bf16"),
    Rule("the built-in trainer dispatches by all-to-all", lambda run: run.layout.dispatcher in ("", "alltoall")),
    only("the built-in trainer", "fp8", "none", "tensorwise", "rowwise"),
    Rule("fp8 needs another dtype than fp16", lambda run: run.layout.fp8 == "none" or run.dtype != "fp16"),
)


def _has_fp8_widths(run: Run) -> bool:
    return not any(
        getattr(projection, side) % (16 * (run.layout.tp if projection.split == side else 1))
        for projection in dense_projections(run.shape)
        for side in ("inputs", "outputs")
    )


GPU_RULES = (
    Rule("fp8 on a GPU needs dtype bf16", lambda run: run.layout.fp8 == "none" or run.dtype == "bf16"),
    Rule(
        "fp8 on a GPU needs each rank's part of every projection to be a multiple of 16 wide",
        lambda run: run.layout.fp8 == "none" or _has_fp8_widths(run),
    ),
    Rule("ring attention on a GPU needs bf16 or fp16", lambda run: not _has_ring(run) or run.dtype != "fp32"),
    Rule(
        "ring attention on a GPU needs a head_dim that is a multiple of 8, up to 256",
        lambda run: not _has_ring(run) or (run.shape.head_dim % 8 == 0 and run.shape.head_dim <= 256),
    ),
)


def _data_rules(experiment: Experiment) -> list[Rule]:
    data = experiment.data
    if data.tokens:
        count = token_layout(Path(data.tokens), data.token_bytes)[2]
        return [
            Rule("a model of images cannot train on tokens", lambda run: not FAMILIES[run.shape.family].reads_images),
            Rule("the token file is shorter than one sample", lambda run: count > run.seq_len + run.decoder_seq_len),
        ]

    def fits_cifar(run: Run) -> bool:
        shape = run.shape
        return bool(shape.patch_size) and (shape.image_dims, shape.num_channels) == (2, 3) and shape.vocab_size >= 10

    return (
        [Rule("CIFAR-10 needs a model of 2-D images with 3 channels and 10 classes", fits_cifar)]
        if data.cifar10
        else []
    )


def left_out_of(shape: Shape, constants: Constants) -> list[str]:
    """What costs time or memory in the model, and is not in the one that this trainer builds."""
    parts = {
        "its attention sinks": shape.attention_sinks,
        "the biases of its routed experts": shape.mlp_bias and shape.num_experts,
        "a QK-norm across heads, in place of which each head is normed": shape.qk_norm_across_heads,
        "the limit on a token's groups of experts": constants.has_groups,
        "the place of its dense layers, which come first": constants.dense_layers,
    }
    return [name for name, is_there in parts.items() if is_there]


class Native(Trainer):
    habits = Habits(
        accumulation_bytes=4,
        overlaps_gather=1,
        fresh_gradients=0,
        fp32_loss=0,
        fuses_head=1,
        compiles_layers=0,
        fp8_experts=0,
        memory_doubt=0.03,
        expands_segments=1,
    )
    stages_without_layers = 0
    config_files = ("config.yaml",)
    axes = FIRST_AXES | {
        "tp_overlap",
        "grad_dtype",
        "ep",
        "expert_tp",
        "routing",
        "dispatcher",
        "fp8",
        "recompute_layers",
    }
    llama_options = frozenset(
        (
            *("num_experts", "num_experts_per_tok", "moe_intermediate_size", "shared_expert_intermediate_size"),
            *("num_dense_layers", "q_lora_rank", "kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim"),
            *("v_head_dim", "sliding_window", "sliding_window_layers", "qkv_bias", "qk_norm"),
            *("attention_out_bias", "mlp_bias", "post_norms", "qk_norm_across_heads", "attention_sinks"),
            *("shared_expert_gate", "sigmoid_router"),
        )
    )
    has_trials = True

    def rules(self, experiment: Experiment) -> Sequence[Rule]:
        return (*RULES, *_data_rules(experiment))

    def collapsed(self, run: Run, experiment: Experiment) -> Layout:
        defaults = {"grad_dtype": "fp32", "dispatcher": "alltoall"}
        same: dict[str, Any] = {axis: "" for axis, value in defaults.items() if getattr(run.layout, axis) == value}
        return replace(run.layout, **same) if same else run.layout

    def gpu_rules(self) -> Sequence[Rule]:
        return GPU_RULES
