"""Which runs the transformers Trainer can make."""

from typing import Any

from meshsweep.spec.rules import Rule, only
from meshsweep.spec.run import Run
from meshsweep.trainers.transformers.model import library_config
from meshsweep.trainers.transformers.settings import uses_deepspeed

_WITHOUT_LIGER = ("gpt2", "qwen2_moe")


def _config(run: Run) -> dict[str, Any]:
    return library_config(run.shape, run.constants) or {}


def _is_quantized(run: Run) -> bool:
    return run.layout.frozen_bits in (4, 8)


def _has_flash_kernel(run: Run) -> bool:
    return run.layout.attention_kernel in ("fa2", "fa3")


RULES = (
    Rule("transformers has no causal language model of this shape", lambda run: bool(_config(run))),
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
        lambda run: not run.layout.fused_loss or _config(run).get("model_type") not in _WITHOUT_LIGER,
    ),
    Rule(
        "transformers has attention sinks only in plain attention and fa3, and soft-capping not in PyTorch's kernels",
        lambda run: (
            run.layout.attention == "plain"
            or (
                (run.layout.attention_kernel == "fa3" or not run.shape.attention_sinks)
                and (_has_flash_kernel(run) or not run.constants.attn_logit_softcapping)
            )
        ),
    ),
)
# PyTorch's kernels would get a whole mask, and skip nothing of what it hides.
GPU_RULES = (
    Rule(
        "transformers needs attention_kernel fa2 or fa3 to gain from document_len or from a window",
        lambda run: (
            _has_flash_kernel(run)
            or not (
                run.layout.document_len
                or (run.layout.attention == "flash" and 0 < run.shape.sliding_window < run.seq_len)
            )
        ),
    ),
    Rule("attention_kernel needs bf16 or fp16", lambda run: not run.layout.attention_kernel or run.dtype != "fp32"),
)
CPU_RULES = (
    Rule("transformers cannot compile while a CPU rank counts its tensors", lambda run: not run.layout.compile),
    Rule(
        "Liger, the attention kernels and offloading need a GPU",
        lambda run: not (run.layout.fused_loss or run.layout.attention_kernel or run.layout.offload != "none"),
    ),
)
