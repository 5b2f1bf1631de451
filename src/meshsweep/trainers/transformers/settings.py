"""Which of the libraries' settings follow from which column, and the files that hold them."""

from typing import Any

from meshsweep.spec.layout import Layout
from meshsweep.spec.run import Run
from meshsweep.trainers.settings import SAME, TORCH_DTYPES, Setting

DEEPSPEED_FILE = "deepspeed.json"
# These cost time or memory that no column describes.
UNDESCRIBED = (
    *("label_smoothing_factor", "neftune_noise_alpha", "torch_empty_cache_steps", "full_determinism", "optim_args"),
    "ddp_backend",
)
_KERNELS = {"fa2": "flash_attention_2", "fa3": "flash_attention_3"}
# The elements that DeepSpeed reduces or gathers at once. Its default of 500 million takes gigabytes of buffers.
_BUCKET_PER_WIDTH = 4


def uses_deepspeed(layout: Layout) -> bool:
    """FSDP2 has only ZeRO 3."""
    return layout.zero_stage in (1, 2) or layout.offloads_state


def uses_fsdp(layout: Layout) -> bool:
    return layout.zero_stage == 3 and not layout.offloads_state


def _only_if(is_due: object, value: Any) -> Any:
    return value if is_due else None


def _has_mixed(run: Run, dtype: str) -> bool:
    return run.dtype == dtype and run.layout.master_weights


# The fields of `TrainingArguments` that follow from a column. A user may give none of them.
ARGUMENTS = (
    Setting("per_device_train_batch_size", "micro_batch_size", SAME),
    Setting("gradient_accumulation_steps", "batch_accumulation_per_replica", SAME),
    Setting("auto_find_batch_size", "micro_batch_size"),
    Setting("bf16", "dtype", lambda run: _has_mixed(run, "bf16")),
    Setting("fp16", "dtype", lambda run: _only_if(_has_mixed(run, "fp16"), True)),
    Setting("tf32", "dtype"),
    Setting("optim", "optimizer", {"adamw": "adamw_torch_fused", "adamw_8bit": "adamw_bnb_8bit"}),
    Setting("activation_checkpointing", "recompute", {"none": False, "full": True}),
    Setting("gradient_checkpointing", "recompute"),
    Setting("gradient_checkpointing_kwargs", "recompute"),
    Setting("activation_checkpointing_kwargs", "offload", {"activations": {"offload": True, "use_reentrant": False}}),
    Setting("use_liger_kernel", "fused_loss", SAME),
    Setting("liger_kernel_config", "fused_loss"),
    Setting("torch_compile", "compile", SAME),
    Setting("deepspeed", "zero_stage", lambda run: _only_if(uses_deepspeed(run.layout), DEEPSPEED_FILE)),
    Setting("fsdp", "zero_stage", lambda run: _only_if(uses_fsdp(run.layout), True)),
    Setting(
        "fsdp_config",
        "zero_stage",
        lambda run: _only_if(
            uses_fsdp(run.layout), {"version": 2, "reshard_after_forward": True, "cpu_ram_efficient_loading": True}
        ),
    ),
    # Otherwise FSDP2 would keep whole gradients until the last micro-batch.
    Setting(
        "accelerator_config",
        "zero_stage",
        lambda run: _only_if(uses_fsdp(run.layout), {"gradient_accumulation_kwargs": {"sync_each_batch": True}}),
    ),
    Setting("parallelism_config", "tp"),
    Setting("use_cpu", "system"),
)


def deepspeed_config(run: Run) -> dict[str, Any]:
    """The Trainer fills in each `auto`."""
    layout, bucket = run.layout, _BUCKET_PER_WIDTH * run.shape.hidden_size**2
    zero: dict[str, Any] = {"stage": layout.zero_stage, "reduce_bucket_size": bucket, "allgather_bucket_size": bucket}
    host = {"device": "cpu", "pin_memory": True}
    zero |= {"offload_optimizer": host} if layout.offloads_state else {}
    zero |= {"offload_param": host} if layout.offload == "all" else {}
    if layout.zero_stage == 3:
        zero |= {"stage3_prefetch_bucket_size": bucket, "stage3_param_persistence_threshold": "auto"}
        # By default it would keep a billion gathered weights for their next use.
        zero |= {"stage3_max_reuse_distance": 0, "stage3_gather_16bit_weights_on_model_save": True}
    automatic = ("train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping")
    return dict.fromkeys(automatic, "auto") | {
        "zero_optimization": zero,
        "bf16": {"enabled": "auto"},
        "communication_data_type": "fp32",
        "data_types": {"grad_accum_dtype": "fp32"},
    }


def lora_config(run: Run) -> dict[str, Any]:
    """PEFT's `LoraConfig`. train.py finds `target_modules` in the model, since their names differ by model type."""
    return {"task_type": "CAUSAL_LM", "r": run.layout.lora_rank, "lora_alpha": 2 * run.layout.lora_rank}


def loading_options(run: Run) -> dict[str, Any]:
    """The options of `from_pretrained`. Master weights load as fp32, unless FSDP2, DeepSpeed or PEFT makes them."""
    layout, dtype = run.layout, TORCH_DTYPES[run.dtype]
    is_master = layout.master_weights and not (layout.lora_rank or layout.zero_stage)
    kernel = "eager" if layout.attention == "plain" else _KERNELS.get(layout.attention_kernel, "sdpa")
    options: dict[str, Any] = {"dtype": "float32" if is_master else dtype, "attn_implementation": kernel}
    if layout.frozen_bits == 4:
        # FSDP2 can shard them only if they are stored as floats.
        of_4 = {"quant_type": "nf4", "compute_dtype": dtype, "quant_storage": dtype}
        options["quantization_config"] = {"load_in_4bit": True} | {f"bnb_4bit_{key}": of_4[key] for key in of_4}
    elif layout.frozen_bits == 8:
        options["quantization_config"] = {"load_in_8bit": True}
    return options
