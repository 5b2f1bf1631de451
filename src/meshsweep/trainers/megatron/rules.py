"""Which runs Megatron-LM can make, and which layouts it runs alike."""

from dataclasses import replace
from typing import Any

from meshsweep.spec.layout import MERGING_DISPATCHERS, Layout
from meshsweep.spec.models.blocks import attention_of, stack_of
from meshsweep.spec.models.parts import DeltaNet, FeedForward, Mamba2, SparseAttention
from meshsweep.spec.rules import EVEN_SEQUENCE, EVEN_VOCABULARY, WHOLE_ROUNDS, Rule, only
from meshsweep.spec.run import Run
from meshsweep.spec.settings.system import System
from meshsweep.trainers.hardware import dispatcher_rules, lacks_multicast
from meshsweep.trainers.megatron.flags import FP8_FORMATS, MODULES, has_part, usual_modules
from meshsweep.trainers.megatron.stacks import can_build, is_hybrid


def _shares_out_key_value_heads(run: Run) -> bool:
    shape, tp = run.shape, run.layout.tp
    groups = shape.num_key_value_heads
    # With fewer heads than ranks, the fused QKV matrix is cut within a head and its output is gathered.
    return groups % tp == 0 or (tp % groups == 0 and 2 * groups * shape.head_dim % tp == 0)


def _has_key_value_heads_for_ulysses(run: Run) -> bool:
    ulysses = run.layout.ulysses_ranks(run.shape)
    return ulysses == 1 or run.shape.num_key_value_heads % (run.layout.tp * ulysses) == 0


def _shares_out_groups(run: Run) -> bool:
    if run.layout.cp == 1 or not is_hybrid(run.shape):
        return True
    groups = (max(1, part.groups // run.layout.tp) for part in stack_of(run.shape).parts(Mamba2))
    return all(max(count, run.layout.cp) % min(count, run.layout.cp) == 0 for count in groups)


def _has_its_biases(run: Run) -> bool:
    """One switch gives every matrix a bias, and another only Q, K and V."""
    shape = run.shape
    return shape.attention_out_bias == shape.mlp_bias and (shape.qkv_bias or not shape.mlp_bias)


def _is_aligned_for_fp8(run: Run) -> bool:
    shape, layout = run.shape, run.layout
    if layout.fp8 == "none":
        return True
    sides = [layout.micro_batch_size * run.seq_len // layout.cp // (layout.tp if layout.sequence_parallel else 1)]
    sides += [shape.moe_intermediate_size // layout.expert_tp]
    has_dense_layers = not shape.num_experts or shape.num_dense_layers > 0
    sides += [
        has_dense_layers * shape.intermediate_size // layout.tp,
        shape.shared_expert_intermediate_size // layout.tp,
    ]
    projections = dict(attention_of(shape).projections())
    if shape.layer_stack:
        scans = (*stack_of(shape).parts(Mamba2), *stack_of(shape).parts(DeltaNet))
        projections |= {name: each for part in scans for name, each in part.projections().items()}
    if not shape.kv_lora_rank:
        fused = sum(projections.pop(name).outputs for name in ("q_proj", "k_proj", "v_proj"))
        sides.append(fused // layout.tp)
    for inputs, outputs, _, split in projections.values():
        sides += [
            inputs // (layout.tp if split == "inputs" else 1),
            outputs // (layout.tp if split == "outputs" else 1),
        ]
    return all(side % (32 if layout.fp8 == "mxfp8" else 16) == 0 for side in sides)


def _has_recomputed_modules(run: Run) -> bool:
    named, shape = run.layout.recompute_modules, run.shape
    return not (
        ("latent" in named and not shape.kv_lora_rank)
        or (named == "experts" and not shape.num_experts)
        or ("mlp" in named and (is_hybrid(shape) or not has_part(run, FeedForward)))
    )


_MODEL_RULES = (
    Rule("megatron needs family llama or gpt", lambda run: run.shape.family in ("llama", "gpt")),
    Rule("megatron needs qkv_bias, attention_out_bias and mlp_bias together, or qkv_bias alone", _has_its_biases),
    Rule("megatron's latent attention has no biases", lambda run: not (run.shape.kv_lora_rank and run.shape.qkv_bias)),
    Rule(
        "megatron's shared experts have no biases",
        lambda run: not (run.shape.shared_expert_intermediate_size and run.shape.mlp_bias),
    ),
)
_STACK_RULES = (
    Rule("megatron cannot build this model's layers", lambda run: can_build(run.shape, run.seq_len)),
    Rule(
        "megatron's sparse attention needs cp 1",
        lambda run: run.layout.cp == 1 or not (run.shape.layer_stack and stack_of(run.shape).parts(SparseAttention)),
    ),
    Rule("megatron needs cp to divide a rank's groups of Mamba heads, or to be a multiple of them", _shares_out_groups),
    Rule(
        "every stage of megatron's hybrid model needs a layer",
        lambda run: (
            run.layout.pp * run.layout.virtual_stages <= run.shape.num_hidden_layers or not is_hybrid(run.shape)
        ),
    ),
)
_ATTENTION_RULES = (
    Rule("flash attention needs bf16 or fp16", lambda run: run.dtype != "fp32" or run.layout.attention == "plain"),
    Rule(
        "megatron's context parallelism needs flash attention",
        lambda run: run.layout.cp == 1 or run.layout.attention == "flash",
    ),
    Rule(
        "megatron needs 2 x cp to divide the sequence",
        lambda run: run.layout.cp == 1 or run.seq_len % (2 * run.layout.cp) == 0,
    ),
    Rule("megatron needs tp to divide the key-value heads, or to be a multiple of them", _shares_out_key_value_heads),
    Rule("megatron needs tp times the Ulysses degree to divide the key-value heads", _has_key_value_heads_for_ulysses),
    Rule(
        "megatron needs cp_mode ulysses for a sliding window or attention sinks",
        lambda run: (
            not (run.shape.sliding_window or run.shape.attention_sinks)
            or run.layout.ulysses_ranks(run.shape) == run.layout.cp
        ),
    ),
)
_EXPERT_RULES = (
    Rule(
        "megatron's experts need tp_mode reduce_scatter",
        lambda run: not run.shape.num_experts or run.layout.tp == 1 or run.layout.sequence_parallel,
    ),
    Rule(
        "megatron needs expert_tp 1 for experts with biases",
        lambda run: run.layout.expert_tp == 1 or not run.shape.mlp_bias,
    ),
    Rule(
        "megatron needs the number of ZeRO groups to divide the experts' replicas",
        lambda run: (
            not run.layout.zero_group_size
            or run.layout.expert_replicas % (run.layout.replicas // run.layout.zero_shards) == 0
        ),
    ),
    Rule(
        "deepep and hybridep need bf16, and ep x expert_tp above 1",
        lambda run: (
            run.layout.dispatcher not in MERGING_DISPATCHERS
            or (run.dtype == "bf16" and run.layout.ep * run.layout.expert_tp > 1)
        ),
    ),
)
_STATE_RULES = (
    only("megatron", "optimizer", "adamw", "adamw_bf16", "muon"),
    only("megatron", "offload", "none", "optimizer", "activations"),
    Rule(
        "megatron needs zero_stage 1 and bf16 for adamw_bf16",
        lambda run: run.layout.optimizer != "adamw_bf16" or (run.layout.zero_stage == 1 and run.dtype == "bf16"),
    ),
    Rule(
        "megatron's muon needs zero_stage 0 or 1 over all replicas, bf16, and no fp8",
        lambda run: (
            run.layout.optimizer != "muon"
            or (
                run.layout.zero_stage < 2
                and not run.layout.zero_group_size
                and run.dtype == "bf16"
                and run.layout.fp8 == "none"
            )
        ),
    ),
    Rule(
        "megatron offloads the optimizer only with zero_stage 1, adamw, bf16 and no fp8",
        lambda run: (
            not run.layout.offloads_state
            or (run.layout.zero_stage, run.layout.optimizer, run.dtype, run.layout.fp8) == (1, "adamw", "bf16", "none")
        ),
    ),
    Rule(
        "megatron offloads activations only of several layers, without pp or recompute",
        lambda run: (
            run.layout.offload != "activations"
            or (run.layout.pp == 1 < run.shape.num_hidden_layers and run.layout.recompute == "none")
        ),
    ),
    Rule(
        "megatron's document_len needs flash attention",
        lambda run: not run.layout.document_len or run.layout.attention == "flash",
    ),
)
_SPEED_RULES = (
    Rule(
        "megatron's cuda_graphs exclude full recomputation, offloading, FSDP and document_len",
        lambda run: (
            not run.layout.cuda_graphs
            or not (
                run.layout.recompute == "full"
                or run.layout.offload != "none"
                or run.layout.zero_stage > 1
                or run.layout.document_len
            )
        ),
    ),
    Rule(
        "megatron's ep_overlap needs several micro-batches, and in a pipeline the interleaved schedule",
        lambda run: (
            not run.layout.ep_overlap
            or (run.layout.batch_accumulation_per_replica > 1 and (run.layout.pp == 1 or run.layout.virtual_stages > 1))
        ),
    ),
    Rule(
        "megatron's ep_overlap excludes hybrids, fp32, allgather, full recomputation, offloading, FSDP "
        "and mtp_layers above 1",
        lambda run: (
            not run.layout.ep_overlap
            or not (
                is_hybrid(run.shape)
                or run.dtype == "fp32"
                or run.layout.dispatcher == "allgather"
                or run.layout.recompute == "full"
                or run.layout.offload != "none"
                or run.layout.zero_stage > 1
                or run.shape.mtp_layers > 1
            )
        ),
    ),
    Rule("recompute_modules names a module that this model lacks", _has_recomputed_modules),
)
RULES = (
    *_SPEED_RULES,
    *_MODEL_RULES,
    *_STACK_RULES,
    *_STATE_RULES,
    only("megatron", "pp_schedule", "1f1b", "interleaved"),
    only("megatron", "compile", False),
    only("megatron", "packed_qkv", True),
    only("megatron", "fp8", "none", *FP8_FORMATS),
    Rule(
        "every pipeline stage needs a layer, the embedding or the loss",
        lambda run: run.layout.pp * run.layout.virtual_stages <= run.shape.num_hidden_layers + 2,
    ),
    Rule(
        "megatron's FSDP (zero_stage 2 or 3) needs bf16", lambda run: run.layout.zero_stage < 2 or run.dtype == "bf16"
    ),
    # Its device mesh has no dimension for the stages.
    Rule("megatron's FSDP (zero_stage 2 or 3) needs pp 1", lambda run: run.layout.zero_stage < 2 or run.layout.pp == 1),
    *_ATTENTION_RULES,
    *_EXPERT_RULES,
    EVEN_VOCABULARY,
    EVEN_SEQUENCE,
    WHOLE_ROUNDS,
    Rule("fp8 needs dtype bf16", lambda run: run.layout.fp8 == "none" or run.dtype == "bf16"),
    Rule("fp8 needs the sides of each rank's matrices to be multiples of 16, and mxfp8 of 32", _is_aligned_for_fp8),
    Rule(
        "megatron's tp_overlap excludes fp8 blockwise",
        lambda run: not (run.layout.tp_overlap and run.layout.fp8 == "blockwise"),
    ),
    Rule(
        "megatron's tp_overlap with mxfp8 needs a rank's tokens to be a multiple of 128",
        lambda run: (
            not (run.layout.tp_overlap and run.layout.fp8 == "mxfp8")
            or run.layout.micro_batch_size * run.seq_len % (128 * run.layout.cp * run.layout.tp) == 0
        ),
    ),
)


def system_rules(system: System, chooses_overlap: bool) -> list[Rule]:
    """Without multicast, TP overlap takes a path whose gain is unknown, so it is used only where it is named."""
    is_untried = chooses_overlap and (lacks_multicast(system.gpu_model) or system.generation == "ampere")

    def is_tp_near(run: Run) -> bool:
        domain = system.domain_for(run.layout.gpus) or run.layout.gpus
        return run.layout.gpus <= domain or domain % run.layout.tp == 0

    return [
        *dispatcher_rules(system),
        Rule("tp_overlap needs NVLink", lambda run: not (run.layout.tp_overlap and system.fast_topology == "pcie")),
        Rule("this GPU has no multicast for tp_overlap", lambda run: not (is_untried and run.layout.tp_overlap)),
        Rule("tp_overlap needs tp within NVLink's reach", lambda run: not run.layout.tp_overlap or is_tp_near(run)),
    ]


def collapsed(run: Run) -> Layout:
    """The layout with one spelling for each of Megatron's defaults, and without what it cannot apply to this run."""
    layout = run.layout
    changes: dict[str, Any] = {}
    # The overlap's buffers hold bf16, and Megatron turns it off when it builds latent attention.
    if layout.tp_overlap and not (layout.sequence_parallel and run.dtype == "bf16" and not run.shape.kv_lora_rank):
        changes["tp_overlap"] = False
    # By default it reduces gradients in fp16 for an fp16 model, and otherwise in fp32.
    if layout.grad_dtype and (run.dtype, layout.grad_dtype) not in (("bf16", "bf16"), ("fp16", "fp32")):
        changes["grad_dtype"] = ""
    # The row names the dispatcher, since an empty cell is predicted as an unknown one.
    if run.shape.num_experts and not layout.dispatcher:
        changes["dispatcher"] = "alltoall"
    if MODULES.get(layout.recompute_modules) == usual_modules(run.shape.kv_lora_rank, run.shape.num_experts):
        changes["recompute_modules"] = ""
    return replace(layout, **changes) if changes else layout
