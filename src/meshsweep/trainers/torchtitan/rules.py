"""What each version of torchtitan can run."""

import functools
from dataclasses import replace
from typing import Literal

from meshsweep.spec.layout import GradDtype, Layout
from meshsweep.spec.models.block import Block
from meshsweep.spec.models.blocks import attention_of, experts_of, feed_forward_of, stack_of
from meshsweep.spec.models.parts import DeltaNet
from meshsweep.spec.models.shape import Shape
from meshsweep.spec.models.stack import Stack
from meshsweep.spec.rules import ENOUGH_MICRO_BATCHES, EVEN_SEQUENCE, EVEN_VOCABULARY, WHOLE_ROUNDS, Rule, only
from meshsweep.spec.run import Run
from meshsweep.spec.settings.system import System
from meshsweep.trainers.hardware import dispatcher_rules, is_amd
from meshsweep.trainers.torchtitan.version import Version


def model_name(shape: Shape) -> Literal["llama3", "qwen3", "qwen3_5", "deepseek_v3"]:
    """The model of torchtitan's that can take this shape."""
    if shape.layer_stack:
        return "qwen3_5"
    if shape.kv_lora_rank:
        return "deepseek_v3"
    return "qwen3" if shape.num_experts or shape.qk_norm else "llama3"


@functools.lru_cache(maxsize=256)
def qwen35_sizes(shape: Shape) -> dict[str, int] | None:
    """What torchtitan's Qwen3.5 needs beyond the shape's columns. None for any other model."""
    stack, hidden = stack_of(shape), shape.hidden_size
    linear = next(iter(stack.parts(DeltaNet)), None)
    period = next((place for place, block in enumerate(stack.blocks, 1) if block.parts[0] != linear), 0)
    if not (linear and period) or (shape.num_experts and not shape.shared_expert_gate):
        return None
    plain = replace(shape, layer_stack="", qk_norm=True)
    mixers = (
        replace(attention_of(plain), gate_width=shape.num_attention_heads * shape.head_dim),
        DeltaNet(hidden, linear.key_heads, linear.heads, linear.key_dim, linear.value_dim),
    )
    feed_forward = experts_of(plain) if shape.num_experts else feed_forward_of(plain, shape.intermediate_size)
    places = range(1, shape.num_hidden_layers + 1)
    if stack != Stack(tuple(Block((mixers[place % period > 0], feed_forward), hidden) for place in places), 0, hidden):
        return None
    sizes = {"n_key_heads": linear.key_heads, "n_value_heads": linear.heads, "full_attention_interval": period}
    return sizes | {"key_head_dim": linear.key_dim, "value_head_dim": linear.value_dim}


def _is_qwen3(run: Run) -> bool:
    return model_name(run.shape) == "qwen3"


def _is_aligned_for_fp8(run: Run) -> bool:
    """torchtitan 0.2 would silently keep a layer of another width in bf16."""
    shape, layout = run.shape, run.layout
    if layout.fp8 == "none":
        return True
    has_dense_layers = not shape.num_experts or shape.num_dense_layers > 0
    heads = shape.num_attention_heads // layout.tp
    widths = [
        *(shape.hidden_size, heads * shape.head_dim, heads * shape.value_dim),
        has_dense_layers * shape.intermediate_size // layout.tp,
        shape.shared_expert_intermediate_size // layout.tp,
        shape.moe_intermediate_size // layout.expert_tp,
        shape.num_key_value_heads // layout.tp * shape.head_dim,
        *(shape.q_lora_rank, shape.kv_lora_rank, shape.qk_rope_head_dim, heads * shape.qk_nope_head_dim),
    ]
    return all(width % (32 if layout.fp8 == "mxfp8" else 16) == 0 for width in widths)


def _has_float8_experts(run: Run) -> bool:
    return bool(run.shape.num_experts) and run.layout.fp8 in ("tensorwise", "rowwise")


_LLAMA_FAMILY = Rule("torchtitan needs family llama", lambda run: run.shape.family == "llama")
_OF_BOTH = (
    Rule(
        "torchtitan has shared_expert_gate only in Qwen3.5",
        lambda run: not run.shape.shared_expert_gate or bool(run.shape.layer_stack),
    ),
    only("torchtitan", "offload", "none", "all"),
    Rule(
        "torchtitan offloads only with FSDP over several ranks",
        lambda run: run.layout.offload == "none" or run.layout.zero_shards > 1,
    ),
    Rule("torchtitan shards over all of cp", lambda run: run.layout.zero_shards % run.layout.cp == 0),
    Rule(
        "torchtitan needs ep x expert_tp to divide tp x the ranks that ZeRO shards over",
        lambda run: run.layout.zero_shards * run.layout.tp % (run.layout.ep * run.layout.expert_tp) == 0,
    ),
    Rule("torchtitan's FP8 needs each GPU's matrix widths to be multiples of 16, or 32 for mxfp8", _is_aligned_for_fp8),
    EVEN_VOCABULARY,
    EVEN_SEQUENCE,
    ENOUGH_MICRO_BATCHES,
    WHOLE_ROUNDS,
)

RULES_02 = (
    _LLAMA_FAMILY,
    Rule("torchtitan 0.2 cannot build this model's layers", lambda run: not run.shape.layer_stack),
    Rule("torchtitan 0.2 has no multi-token prediction", lambda run: not run.shape.mtp_layers),
    Rule(
        "torchtitan's Llama cannot tie its embeddings, nor can its DeepSeek",
        lambda run: not run.shape.tie_word_embeddings or _is_qwen3(run),
    ),
    Rule(
        "torchtitan needs head_dim to be hidden_size / heads",
        lambda run: (
            run.shape.head_dim * run.shape.num_attention_heads == run.shape.hidden_size
            or model_name(run.shape) != "llama3"
        ),
    ),
    Rule("torchtitan needs bf16 or fp32", lambda run: run.dtype != "fp16"),
    only("torchtitan", "zero_stage", 0, 2, 3),
    only("torchtitan", "tp_mode", "reduce_scatter"),
    Rule(
        "torchtitan's attention is flash in bf16 and plain in fp32",
        lambda run: (run.layout.attention == "flash") == (run.dtype == "bf16"),
    ),
    only("torchtitan", "fused_loss", False),
    only("torchtitan 0.2", "optimizer", "adamw"),
    Rule("torchtitan 0.2 has no LoRA", lambda run: not run.layout.lora_rank),
    Rule("torchtitan 0.2 has no document_len", lambda run: not run.layout.document_len),
    Rule(
        "torchtitan's zero_stage 0 cannot be combined with tp, pp or cp",
        lambda run: run.layout.zero_stage > 0 or run.layout.replicas == 1 or run.layout.dp == run.layout.gpus,
    ),
    Rule(
        "torchtitan would train in fp32: tp and pp have bf16 only with zero_stage 2 or 3 over several ranks",
        lambda run: run.dtype == "fp32" or run.layout.zero_shards > 1 or run.layout.tp * run.layout.pp == 1,
    ),
    Rule("torchtitan's context parallelism needs bf16", lambda run: run.layout.cp == 1 or run.dtype == "bf16"),
    Rule("torchtitan needs cp_mode ring", lambda run: run.layout.cp == 1 or run.layout.cp_mode == "ring"),
    Rule(
        "torchtitan needs 2 x cp x tp to divide the sequence",
        lambda run: run.seq_len % (2 * run.layout.cp * run.layout.tp) == 0,
    ),
    Rule(
        "torchtitan cannot compile a zero_bubble pipeline",
        lambda run: run.layout.pp_schedule != "zero_bubble" or not run.layout.compile,
    ),
    Rule("torchtitan 0.2 reduces gradients in fp32", lambda run: run.layout.grad_dtype != "bf16"),
    Rule("torchtitan 0.2's tp_overlap needs compile", lambda run: run.layout.compile or not run.layout.tp_overlap),
    Rule(
        "torchtitan 0.2 has no pipeline for Qwen3, its model for experts or qk_norm without latent attention",
        lambda run: run.layout.pp == 1 or not _is_qwen3(run),
    ),
    Rule(
        "torchtitan 0.2 has dense layers before those with experts only with latent attention",
        lambda run: not (run.shape.num_dense_layers and _is_qwen3(run)),
    ),
    Rule(
        "torchtitan 0.2 needs the shared experts to be as wide as a whole number of experts",
        lambda run: run.shape.shared_expert_intermediate_size % (run.shape.moe_intermediate_size or 1) == 0,
    ),
    Rule(
        "torchtitan's experts and FP8 need bf16",
        lambda run: run.dtype == "bf16" or not (run.shape.num_experts or run.layout.fp8 != "none"),
    ),
    Rule("torchtitan 0.2 needs expert_tp to be 1 or tp", lambda run: run.layout.expert_tp in (1, run.layout.tp)),
    Rule("torchtitan 0.2 needs dispatcher alltoall or deepep", lambda run: run.layout.dispatcher in ("", "deepep")),
    Rule(
        "torchtitan 0.2 has deepep only with latent attention and expert_tp 1",
        lambda run: run.layout.dispatcher != "deepep" or (run.shape.kv_lora_rank > 0 and run.layout.expert_tp == 1),
    ),
    only("torchtitan 0.2", "fp8", "none", "tensorwise", "rowwise", "mxfp8"),
    Rule(
        "torchtitan 0.2's experts have fp8 rowwise, without pp or cp, or mxfp8",
        lambda run: (
            not _has_float8_experts(run) or (run.layout.fp8 == "rowwise" and run.layout.pp * run.layout.cp == 1)
        ),
    ),
    Rule(
        "torchtitan 0.2's deepep does not pad the experts' tokens, as mxfp8 needs",
        lambda run: not (run.layout.fp8 == "mxfp8" and run.layout.dispatcher == "deepep"),
    ),
    Rule(
        "torchtitan 0.2 cannot compile mxfp8 with tp",
        lambda run: not (run.layout.fp8 == "mxfp8" and run.layout.compile and run.layout.tp > 1),
    ),
    *_OF_BOTH,
)

RULES_04 = (
    _LLAMA_FAMILY,
    Rule(
        "torchtitan cannot build this model's layers",
        lambda run: not run.shape.layer_stack or bool(qwen35_sizes(run.shape)),
    ),
    Rule(
        "torchtitan's Qwen3.5 needs cp 1 and untied embeddings, and excludes fp8, tp_overlap and LoRA",
        lambda run: (
            not run.shape.layer_stack
            or not (
                run.layout.cp > 1
                or run.shape.tie_word_embeddings
                or run.layout.fp8 != "none"
                or run.layout.tp_overlap
                or run.layout.lora_rank
            )
        ),
    ),
    Rule(
        "torchtitan has multi-token prediction only with latent attention, and without pp, cp or fused_loss",
        lambda run: (
            not run.shape.mtp_layers
            or (run.shape.kv_lora_rank > 0 and run.layout.pp * run.layout.cp == 1 and not run.layout.fused_loss)
        ),
    ),
    Rule("torchtitan 0.4 needs bf16", lambda run: run.dtype == "bf16"),
    only("torchtitan", "zero_stage", 0, 2, 3),
    only("torchtitan 0.4", "attention", "flash"),
    only("torchtitan 0.4", "optimizer", "adamw", "adamw_bf16"),
    Rule(
        "torchtitan's adamw_bf16 needs master_weights, and no offloading",
        lambda run: run.layout.optimizer == "adamw" or (run.layout.master_weights and run.layout.offload == "none"),
    ),
    Rule(
        "torchtitan's LoRA excludes latent attention, fp8 and tp_overlap",
        lambda run: (
            not (run.layout.lora_rank and (run.shape.kv_lora_rank or run.layout.fp8 != "none" or run.layout.tp_overlap))
        ),
    ),
    Rule(
        "torchtitan cannot tie the embeddings in a pipeline",
        lambda run: run.layout.pp == 1 or not run.shape.tie_word_embeddings,
    ),
    only("torchtitan 0.4", "cp_mode", "ulysses"),
    Rule(
        "torchtitan 0.4 needs tp x cp to divide the key-value heads",
        lambda run: run.shape.num_key_value_heads % (run.layout.tp * run.layout.cp) == 0,
    ),
    Rule(
        "torchtitan 0.4 needs tp x cp to divide the sequence",
        lambda run: run.seq_len % (run.layout.tp * run.layout.cp) == 0,
    ),
    Rule(
        "torchtitan 0.4's fused_loss needs 8 x cp to divide the tokens of a micro-batch",
        lambda run: not run.layout.fused_loss or run.seq_len * run.layout.micro_batch_size % (8 * run.layout.cp) == 0,
    ),
    Rule(
        "torchtitan's tp_overlap needs tp_mode reduce_scatter",
        lambda run: run.layout.sequence_parallel or not run.layout.tp_overlap,
    ),
    only("torchtitan 0.4", "expert_tp", 1),
    Rule(
        "torchtitan 0.4 needs ep to be at least tp",
        lambda run: not run.shape.num_experts or run.layout.ep >= run.layout.tp,
    ),
    Rule(
        "torchtitan 0.4 needs dispatcher alltoall, deepep or hybridep",
        lambda run: run.layout.dispatcher not in ("allgather", "ncclep"),
    ),
    only("torchtitan 0.4", "fp8", "none", "mxfp8"),
    Rule(
        "torchtitan 0.4's mxfp8 needs 32 to divide head_dim, and excludes tp_overlap and deepep",
        lambda run: (
            run.layout.fp8 == "none"
            or not (run.shape.head_dim % 32 or run.layout.tp_overlap or run.layout.dispatcher == "deepep")
        ),
    ),
    *_OF_BOTH,
)

FITS_TEST_TOKENIZER = Rule(
    "torchtitan's test tokenizer needs a vocabulary of at least 2048", lambda run: run.shape.vocab_size >= 2048
)


def system_rules(system: System, version: Version) -> list[Rule]:
    """torchtitan asks for compute capability 10 for MXFP8: 0.4 always, and 0.2 in the experts."""

    def has_mxfp8(run: Run) -> bool:
        return not is_amd(system.gpu_model) or (version == "0.2" and not run.shape.num_experts)

    reason = "torchtitan's mxfp8 needs a Blackwell GPU here"
    return [*dispatcher_rules(system), Rule(reason, lambda run: run.layout.fp8 != "mxfp8" or has_mxfp8(run))]


def as_it_runs(run: Run, version: Version) -> Layout:
    """The layout with the settings that torchtitan ignores at the values that it uses."""
    layout = run.layout
    if layout.dispatcher == "alltoall" or (layout.dispatcher and layout.ep == 1):
        layout = replace(layout, dispatcher="")
    if layout.grad_dtype != "bf16":
        # Without master weights, an empty cell would be predicted as a reduction in bf16.
        usual: GradDtype = "" if layout.master_weights else "fp32"
        layout = replace(layout, grad_dtype=usual) if layout.grad_dtype != usual else layout
    if version == "0.2" and run.shape.num_experts and layout.ep == layout.expert_tp == 1 < layout.tp:
        layout = replace(layout, expert_tp=layout.tp)
    if version == "0.4" and layout.cp > 1 and layout.cp_mode == "ulysses" and layout.packed_qkv:
        layout = replace(layout, packed_qkv=False)
    return layout
