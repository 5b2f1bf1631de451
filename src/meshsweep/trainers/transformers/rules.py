"""Which runs the transformers Trainer can make."""

from typing import Any

from meshsweep.spec.models.blocks import parts_of
from meshsweep.spec.models.parts import CompressedAttention
from meshsweep.spec.rules import Rule, only
from meshsweep.spec.run import Run
from meshsweep.trainers.transformers.model import library_config
from meshsweep.trainers.transformers.settings import uses_deepspeed

_WITH_LIGER = (
    *("llama", "llama4_text", "mistral", "mixtral", "gemma", "gemma2", "gemma3_text", "gemma4_text", "granite", "phi3"),
    *("qwen2", "qwen3", "qwen3_moe", "qwen3_next", "qwen3_5_text", "qwen3_5_moe_text", "olmo2", "olmo3", "smollm3"),
    *("glm4", "gpt_oss", "falcon_h1", "exaone4", "nemotron", "ministral"),
)


def _config(run: Run) -> dict[str, Any]:
    return library_config(run.shape, run.constants) or {}


def _is_quantized(run: Run) -> bool:
    return run.layout.frozen_bits in (4, 8)


def _has_sinks(run: Run) -> bool:
    parts = parts_of(run.shape)
    return any(getattr(part, "has_sinks", False) or isinstance(part, CompressedAttention) for part in parts)


def _has_flash_kernel(run: Run) -> bool:
    return run.layout.attention_kernel in ("fa2", "fa3")


def needs_plain_attention(run: Run) -> bool:
    lacks_sinks = _has_sinks(run) and run.layout.attention_kernel != "fa3"
    return lacks_sinks or bool(run.constants.attn_logit_softcapping and not _has_flash_kernel(run))


RULES = (
    Rule("transformers has no causal language model of this shape", lambda run: bool(_config(run))),
    Rule(
        "transformers has no causal language model class for this text model alone",
        lambda run: (
            not run.constants.library_type.endswith("_vl_text") or run.constants.library_type.startswith("minimax")
        ),
    ),
    only("transformers", "recompute", "none", "full"),
    only("transformers", "optimizer", "adamw", "adamw_8bit"),
    Rule("transformers needs zero_stage 0 for fp16", lambda run: run.dtype != "fp16" or not run.layout.zero_stage),
    Rule(
        "bitsandbytes needs zero_stage 0 for adamw_8bit and for frozen_bits 8",
        lambda run: (
            not (run.layout.zero_stage and (run.layout.optimizer == "adamw_8bit" or run.layout.frozen_bits == 8))
        ),
    ),
    Rule(
        "DeepSpeed, which has zero_stage 1 and 2 and offloads state, needs master_weights and unquantized weights",
        lambda run: not uses_deepspeed(run.layout) or (run.layout.master_weights and not _is_quantized(run)),
    ),
    Rule(
        "transformers needs zero_stage 2 or 3 to offload the optimizer",
        lambda run: run.layout.offload != "optimizer" or run.layout.zero_stage >= 2,
    ),
    Rule(
        "transformers offloads activations only with every layer recomputed",
        lambda run: (
            run.layout.offload != "activations" or (run.layout.recompute, run.layout.recompute_layers) == ("full", 0)
        ),
    ),
    Rule(
        "transformers keeps frozen weights in dtype, or in 4 or 8 bits", lambda run: run.layout.frozen_bits in (0, 4, 8)
    ),
    Rule("bitsandbytes cannot quantize routed experts", lambda run: not (_is_quantized(run) and run.shape.num_experts)),
    Rule(
        "compile is not combined with DeepSpeed, Liger, bitsandbytes, offloading or routed experts",
        lambda run: (
            not run.layout.compile
            or not (
                uses_deepspeed(run.layout)
                or run.layout.fused_loss
                or _is_quantized(run)
                or run.shape.num_experts
                or run.layout.offload != "none"
            )
        ),
    ),
    Rule(
        "Liger, which has the fused loss, lacks this model type",
        lambda run: not run.layout.fused_loss or _config(run).get("model_type") in _WITH_LIGER,
    ),
    Rule(
        "transformers has attention sinks only in plain attention and fa3, and soft-capping not in PyTorch's kernels",
        lambda run: run.layout.attention == "plain" or not needs_plain_attention(run),
    ),
)
GPU_RULES = (
    Rule("attention_kernel needs bf16 or fp16", lambda run: not run.layout.attention_kernel or run.dtype != "fp32"),
)
CPU_RULES = (
    Rule("transformers cannot compile while a CPU rank counts its tensors", lambda run: not run.layout.compile),
    Rule(
        "Liger, the attention kernels and offloading need a GPU",
        lambda run: not (run.layout.fused_loss or run.layout.attention_kernel or run.layout.offload != "none"),
    ),
)
