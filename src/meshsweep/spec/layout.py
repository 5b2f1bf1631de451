"""How one training step is spread over devices. The fields of `Layout` are the one table of axes."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, Literal, NamedTuple

from meshsweep.spec.models.counts import TrainingMode
from meshsweep.spec.models.shape import Shape

TpMode = Literal["reduce_scatter", "all_reduce"]
CpMode = Literal["ulysses", "ring", "hybrid"]
PpSchedule = Literal["1f1b", "gpipe", "interleaved", "zero_bubble"]
LOOPED_SCHEDULES = ("interleaved", "zero_bubble")
Recompute = Literal["none", "selective", "full"]
Attention = Literal["flash", "plain"]
Routing = Literal["balanced", "natural"]
Fp8 = Literal["none", "tensorwise", "rowwise", "blockwise", "mxfp8"]
# In these, the empty text stands for the trainer's own default.
GradDtype = Literal["", "fp32", "bf16"]
Dispatcher = Literal["", "alltoall", "allgather", "deepep", "hybridep", "ncclep"]
# These are libraries of their own. They send a token once to a GPU or a node, however many of its experts are there.
MERGING_DISPATCHERS = ("deepep", "hybridep", "ncclep")
RecomputedModules = Literal["", "latent", "experts", "mlp", "latent_and_mlp"]
AttentionKernelName = Literal["", "fa2", "cudnn", "fa3"]
Offload = Literal["none", "optimizer", "all", "activations"]
Optimizer = Literal["adamw", "adamw_bf16", "adamw_8bit", "muon"]
LoraTargets = Literal["all", "attention"]
# With `tp_overlap`, one of this many pieces is multiplied while the next is on its way.
TP_OVERLAP_PIECES = 4


class Axis(NamedTuple):
    """An axis is a column of the run table, a key of an experiment and a part of a run's name."""

    short: str  # its word in a run's name
    meaning: str  # its entry in the reference of the config
    is_idle: Callable[["Layout"], bool] = lambda layout: False  # whether it cannot matter in a layout
    is_always_named: bool = False  # otherwise a name has it only when it is off its default
    is_derived: bool = False  # whether planning chooses its values where the experiment gives none
    values: Sequence[int] = ()  # of a number that is no size; a range of sizes stands for its powers of two
    is_splitting: bool = False  # whether it shares out the GPUs or the global batch
    is_following: bool = False  # whether a search works it out from the other splitting axes
    is_named_only: bool = False  # it changes what is learned or measured, so it opens only where a user names it
    is_of_training: bool = False  # runs that differ in it train differently, and do not compete
    least_gain: float = 0.0  # a search leaves the axis at its default unless that saves this share of the time
    is_of_experts: bool = False  # whether it cannot matter in a dense model
    # For an axis that saves memory: its place among the remedies, of which the first costs the least speed.
    remedy: int = 0
    # These three come from the field.
    name: str = ""
    default: Any = None
    annotation: Any = None

    @property
    def kind(self) -> type:
        return type(self.default)

    @property
    def is_unset_at_zero(self) -> bool:
        """Whether 0 stands for "not given", which a table shows as an empty cell."""
        return (self.is_derived or self.is_of_training) and self.default == 0


def _axis(default: Any, *description: Any, **traits: Any) -> Any:
    return field(default=default, metadata={"axis": Axis(*description, **traits)})


_SPLIT = {"is_always_named": True, "is_derived": True, "is_splitting": True}
_TRAINING = {"is_named_only": True, "is_of_training": True}


@dataclass(frozen=True)
class Layout:
    """A new axis goes last, and its default is the behaviour so far, so that no run's name or hash changes."""

    dp: int = _axis(
        1, "dp", "Data-parallel replicas. By default, what the other axes leave.", is_following=True, **_SPLIT
    )
    tp: int = _axis(1, "tp", "Tensor-parallel degree. By default, every valid value within a node.", remedy=6, **_SPLIT)
    pp: int = _axis(1, "pp", "Pipeline stages. By default, every valid value.", remedy=7, **_SPLIT)
    cp: int = _axis(1, "cp", "Context-parallel degree.", is_splitting=True, remedy=8)
    micro_batch_size: int = _axis(
        1, "mbz", "Samples in one forward pass. By default, every valid power of two.", remedy=4, **_SPLIT
    )
    batch_accumulation_per_replica: int = _axis(
        1, "bapr", "Micro-batches in a step. By default, what the global batch needs.", is_following=True, **_SPLIT
    )
    zero_stage: int = _axis(
        0,
        "zero",
        "0 replicates the optimizer state, 1 shards it, 2 also the gradients, 3 also the weights.",
        is_idle=lambda layout: layout.zero_shards == 1 and not layout.offloads_state,
        values=range(4),
        remedy=3,
    )
    zero_group_size: int = _axis(
        0,
        "zerogroup",
        "Hybrid sharding: ZeRO shards within groups of this many ranks, and replicates across them.",
        is_idle=lambda layout: layout.zero_shards in (1, layout.replicas),
        is_derived=True,
    )
    tp_mode: TpMode = _axis(
        "reduce_scatter", "tpmode", "`reduce_scatter` is sequence parallelism.", is_idle=lambda layout: layout.tp == 1
    )
    cp_mode: CpMode = _axis(
        "ulysses", "cpmode", "How context-parallel ranks exchange the sequence.", is_idle=lambda layout: layout.cp == 1
    )
    ulysses_degree: int = _axis(
        0,
        "ulysses",
        "The share of `cp` that a `hybrid` gives to Ulysses. By default, the most that leaves a ring.",
        is_idle=lambda layout: layout.cp == 1 or layout.cp_mode != "hybrid",
        is_derived=True,
    )
    packed_qkv: bool = _axis(
        True,
        "packed",
        "Whether Ulysses sends Q, K and V in one all-to-all.",
        is_idle=lambda layout: layout.cp == 1 or layout.cp_mode == "ring",
    )
    pp_schedule: PpSchedule = _axis(
        "1f1b", "schedule", "The order of a pipeline's passes.", is_idle=lambda layout: layout.pp == 1
    )
    virtual_stages: int = _axis(
        1,
        "vstages",
        "Stages on each rank of an `interleaved` or `zero_bubble` pipeline. By default 1, and 2 for `interleaved`.",
        is_idle=lambda layout: layout.pp == 1 or layout.pp_schedule in ("1f1b", "gpipe"),
        is_derived=True,
        values=range(1, 17),
    )
    recompute: Recompute = _axis(
        "none", "recompute", "Which activations are recomputed in the backward pass.", remedy=9
    )
    attention: Attention = _axis("flash", "attention", "The attention kernel.", remedy=2)
    fused_loss: bool = _axis(False, "fusedloss", "Whether cross-entropy is one fused kernel.", remedy=1)
    compile: bool = _axis(False, "compile", "`torch.compile`.")
    tp_overlap: bool = _axis(
        False,
        "tpoverlap",
        "Whether tensor parallelism's transfers overlap its matrix multiplies.",
        is_idle=lambda layout: layout.tp == 1,
    )
    ep: int = _axis(1, "ep", "Expert-parallel degree: the GPUs that share out a layer's experts.", remedy=5)
    expert_tp: int = _axis(1, "etp", "Tensor-parallel degree within each expert.")
    routing: Routing = _axis(
        "balanced",
        "routing",
        "`balanced` forces equal loads on the experts; `natural` follows the router.",
        is_named_only=True,
        is_of_experts=True,
    )
    fp8: Fp8 = _axis(
        "none", "fp8", "The scaling recipe of FP8 matrix multiplies. `dtype` stays bf16.", is_named_only=True
    )
    grad_dtype: GradDtype = _axis(
        "", "grad", "The dtype in which gradients are reduced. By default, the trainer's.", is_named_only=True
    )
    dispatcher: Dispatcher = _axis(
        "", "dispatcher", "How tokens reach their experts. By default, by all-to-all.", is_of_experts=True
    )
    recompute_layers: int = _axis(
        0,
        "recomputed",
        "With `recompute: full`, how many layers of each stage, from its first. By default, all of them.",
        is_idle=lambda layout: layout.recompute != "full",
        is_derived=True,
    )
    offload: Offload = _axis(
        "none",
        "offload",
        "What the host's memory holds: the `optimizer`'s state, `all` state with the weights, or the `activations`.",
        remedy=10,
        least_gain=0.02,
    )
    attention_kernel: AttentionKernelName = _axis(
        "",
        "kernel",
        "Which flash attention: FlashAttention-2 or 3, or cuDNN's. By default, the trainer's choice.",
        is_idle=lambda layout: layout.attention == "plain",
        least_gain=0.02,
    )
    optimizer: Optimizer = _axis(
        "adamw", "optimizer", "AdamW with moments in fp32, in bf16 or in 8 bits; or Muon.", **_TRAINING
    )
    master_weights: bool = _axis(
        True, "master", "Whether fp32 weights are updated. Without them, all state has the model's dtype.", **_TRAINING
    )
    lora_rank: int = _axis(0, "lora", "The rank of LoRA's adapters. With 0, every weight is trained.", **_TRAINING)
    lora_targets: LoraTargets = _axis(
        "all",
        "targets",
        "The projections that get adapters: `all` in the layers but those of routed experts, or `attention`'s.",
        is_idle=lambda layout: not layout.lora_rank,
        **_TRAINING,
    )
    frozen_bits: int = _axis(
        0,
        "frozen",
        "The bits of a frozen weight: 4 (QLoRA), 8, 16 or 32. By default, those of `dtype`.",
        is_idle=lambda layout: not layout.lora_rank,
        values=(0, 4, 8, 16, 32),
        **_TRAINING,
    )
    document_len: int = _axis(
        0,
        "documents",
        "The mean length of the documents in a sample, if attention stays within each. With 0, it spans the sample.",
        **_TRAINING,
    )
    cuda_graphs: bool = _axis(
        False, "graphs", "Whether the host replays a layer's kernels as CUDA graphs.", least_gain=0.02
    )
    ep_overlap: bool = _axis(
        False,
        "epoverlap",
        "Whether the experts' transfers overlap the compute of another micro-batch.",
        is_idle=lambda layout: layout.ep == 1,
        least_gain=0.02,
    )
    recompute_modules: RecomputedModules = _axis(
        "",
        "modules",
        "What `selective` repeats: `latent` attention's expansion, the `experts`' activation with the norms, the `mlp` "
        "of dense layers, or `latent_and_mlp`. By default, the trainer's choice.",
        is_idle=lambda layout: layout.recompute != "selective",
    )

    @property
    def offloads_state(self) -> bool:
        return self.offload in ("optimizer", "all")

    @property
    def mode(self) -> TrainingMode:
        return TrainingMode(self.lora_rank, self.lora_targets == "all", self.document_len)

    @property
    def gpus(self) -> int:
        return self.dp * self.tp * self.pp * self.cp

    @property
    def head_parts(self) -> int:
        """The ranks that share out the heads of Mamba or DeltaNet, whose context parallelism works as Ulysses does."""
        return self.tp * self.cp

    @property
    def replicas(self) -> int:
        """Ranks that compute gradients for the same weights."""
        return self.dp * self.cp

    @property
    def zero_shards(self) -> int:
        return (self.zero_group_size or self.replicas) if self.zero_stage else 1

    @property
    def expert_replicas(self) -> int:
        """Ranks that compute gradients for the same experts' weights."""
        return self.replicas * self.tp // (self.ep * self.expert_tp)

    @property
    def expert_zero_shards(self) -> int:
        """There are as many ZeRO groups as for the other weights, as far as that number divides the replicas."""
        groups = math.gcd(self.expert_replicas, self.replicas // self.zero_shards) or 1
        return self.expert_replicas // groups if self.zero_stage else 1

    @property
    def global_batch_size(self) -> int:
        return self.dp * self.micro_batch_size * self.batch_accumulation_per_replica

    @property
    def sequence_parallel(self) -> bool:
        return self.tp > 1 and self.tp_mode == "reduce_scatter"

    @property
    def is_looped(self) -> bool:
        return self.pp > 1 and self.pp_schedule in LOOPED_SCHEDULES

    def ulysses_ranks(self, shape: Shape) -> int:
        """The context-parallel ranks that trade heads for positions. Such groups form the ring."""
        if self.cp_mode != "hybrid":
            return self.cp if self.cp_mode == "ulysses" else 1
        most = math.gcd(self.cp, max(1, shape.num_key_value_heads // self.tp))
        return self.ulysses_degree or max(d for d in range(1, most + 1) if most % d == 0 and (d < self.cp or d == 1))

    @property
    def label(self) -> str:
        values = vars(self)
        parts = [f"{short}-{values[name]}" for name, short in ALWAYS_NAMED.items()]
        parts += [f"{axis.short}-{values[axis.name]}" for axis in _OPTIONAL if values[axis.name] != axis.default]
        return "_".join(parts)

    def collapsed(self, shape: Shape | None = None) -> "Layout":
        """The layout with each setting that cannot matter reset to its default. No `shape` means a dense model."""
        return self.collapsed_for(has_experts=bool(shape and shape.num_experts))

    def collapsed_for(self, has_experts: bool) -> "Layout":
        values = vars(self)
        changes = {
            axis.name: axis.default
            for axis in _OPTIONAL
            if values[axis.name] != axis.default and (axis.is_idle(self) or (axis.is_of_experts and not has_experts))
        }
        if has_experts and self.zero_shards == 1 and self.expert_zero_shards > 1:
            # The tensor-parallel ranks hold copies of the experts, which ZeRO shards even where it shards nothing else.
            for name in ("zero_stage", *(["zero_group_size"] if self.replicas > 1 else [])):
                changes.pop(name, None)
        return replace(self, **changes) if changes else self


AXES: dict[str, Axis] = {
    entry.name: entry.metadata["axis"]._replace(name=entry.name, default=entry.default, annotation=entry.type)
    for entry in fields(Layout)
}
ALWAYS_NAMED = {axis.name: axis.short for axis in AXES.values() if axis.is_always_named}
_OPTIONAL = [axis for axis in AXES.values() if not axis.is_always_named]
FOLLOWING_AXES = tuple(name for name, axis in AXES.items() if axis.is_following)
FREE_AXES = tuple(name for name, axis in AXES.items() if not (axis.is_following or axis.is_named_only))
TRAINING_AXES = tuple(name for name, axis in AXES.items() if axis.is_of_training)
