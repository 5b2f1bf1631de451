"""Which of torchtitan's keys follow from which column, in each version, and what both versions take alike."""

from dataclasses import replace
from typing import Any

from meshsweep.spec.job import Training
from meshsweep.spec.models.constants import Constants
from meshsweep.spec.run import Run
from meshsweep.spec.tables.measurements import TRACE_FOLDER
from meshsweep.trainers.settings import SAME, Setting
from meshsweep.trainers.torchtitan.log import SCHEDULES

TEST_TOKENIZER = "tests/assets/tokenizer"
TEST_DATA = "tests/assets/c4_test"


def timed_constants(run: Run) -> Constants:
    """The run's constants, with Llama 3's values for unknown ones, which will do for a benchmark."""
    constants = run.constants
    return replace(constants, norm_eps=constants.norm_eps or 1e-5, rope_theta=constants.rope_theta or 500000.0)


def stage_modules(run: Run, head: str) -> list[list[str]]:
    stages = [[f"layers.{layer}" for layer in layers] for layers in run.stage_layers()]
    stages[0].insert(0, "tok_embeddings")
    stages[-1] += ["norm", head]
    return stages


def _shards(run: Run) -> int:
    return run.layout.zero_shards // run.layout.cp


def _reshard(run: Run) -> str:
    # By default a pipeline keeps its weights whole after the forward pass, which is ZeRO 2.
    return "never" if run.layout.zero_stage == 2 else "always" if run.layout.pp > 1 else "default"


def _local_batch(run: Run) -> int:
    """A pipeline cuts the local batch into micro-batches; without one, torchtitan accumulates local batches."""
    layout = run.layout
    return layout.micro_batch_size * (layout.batch_accumulation_per_replica if layout.pp > 1 else 1)


def _documents(run: Run) -> int:
    return run.layout.micro_batch_size * -(-run.seq_len // (run.layout.document_len or run.seq_len))


_DEGREES = (
    Setting("parallelism.data_parallel_shard_degree", "zero_group_size", _shards),
    Setting("parallelism.data_parallel_replicate_degree", "zero_group_size", lambda run: run.layout.dp // _shards(run)),
    Setting("parallelism.fsdp_reshard_after_forward", "zero_stage", _reshard),
    Setting("parallelism.tensor_parallel_degree", "tp", SAME),
    Setting("parallelism.context_parallel_degree", "cp", SAME),
    Setting("parallelism.pipeline_parallel_degree", "pp", SAME),
    Setting("parallelism.pipeline_parallel_schedule", "pp_schedule", SCHEDULES),
)
# A whole TOML may spell out a default, and the run replaces the other keys of its shape and layout.
SETTINGS_02 = (
    Setting("training.seq_len", "seq_len", SAME),
    Setting("training.local_batch_size", "micro_batch_size", _local_batch),
    Setting("training.global_batch_size", "global_batch_size", SAME),
    Setting("training.dtype", "dtype", lambda run: "float32" if run.dtype == "fp32" else None),
    Setting("training.mixed_precision_param", "dtype", {"bf16": "bfloat16", "fp32": "float32"}),
    Setting("training.mixed_precision_reduce", "grad_dtype", harmless=("float32",)),
    *_DEGREES,
    Setting("parallelism.expert_parallel_degree", "ep", SAME, harmless=(1,)),
    Setting("parallelism.context_parallel_rotate_method", "cp_mode", lambda run: "alltoall"),
    Setting("parallelism.pipeline_parallel_microbatch_size", "micro_batch_size", SAME),
    Setting("parallelism.pipeline_parallel_schedule_csv", "pp_schedule", lambda run: ""),
    Setting(
        "parallelism.module_fqns_per_model_part",
        "virtual_stages",
        lambda run: stage_modules(run, "output") if run.layout.pp > 1 else None,
    ),
    Setting("parallelism.enable_async_tensor_parallel", "tp_overlap", {True: True}, harmless=(False,)),
    Setting(
        "parallelism.expert_tensor_parallel_degree",
        "expert_tp",
        lambda run: run.layout.expert_tp if run.shape.num_experts else None,
        harmless=(1,),
    ),
    Setting("parallelism.expert_parallel_comm_backend", "dispatcher", {"deepep": "deepep"}, harmless=("standard",)),
    Setting("activation_checkpoint.mode", "recompute", SAME),
    Setting("activation_checkpoint.selective_ac_option", "recompute", lambda run: "op"),
    Setting("compile.enable", "compile", SAME),
    Setting(
        "debug.moe_force_load_balance",
        "routing",
        lambda run: run.layout.routing == "balanced" if run.shape.num_experts else None,
        harmless=(False,),
    ),
    Setting("quantize.linear.float8.recipe_name", "fp8", harmless=()),
    Setting("quantize.linear.mx.recipe_name", "fp8", harmless=("mxfp8_cublas",)),
)
# 0.4 has no TOML that a user would hand in whole, so every one of these is refused in a base config.
SETTINGS_04 = (
    Setting("model", "model"),
    Setting("loss", "fused_loss"),
    Setting("activation_remat", "recompute"),
    Setting("profiler", "profile"),
    Setting("training.steps", "steps"),
    Setting("training.max_context_length", "seq_len", SAME),
    Setting(
        "training.num_tokens_per_microbatch_per_dp_rank",
        "micro_batch_size",
        lambda run: run.layout.micro_batch_size * run.seq_len,
    ),
    Setting(
        "training.num_tokens_per_train_step",
        "global_batch_size",
        lambda run: run.layout.global_batch_size * run.seq_len,
    ),
    Setting("training.mixed_precision_param", "dtype", lambda run: "bfloat16"),
    Setting("training.mixed_precision_reduce", "grad_dtype", {"": "float32", "fp32": "float32", "bf16": "bfloat16"}),
    Setting("dataloader.max_num_documents", "micro_batch_size", _documents),
    Setting("dataloader.num_mtp_layers", "mtp_layers", SAME),
    *_DEGREES,
    Setting("parallelism.expert_parallel_degree", "ep", SAME),
    Setting("parallelism.enable_sequence_parallel", "tp_mode", {"reduce_scatter": True, "all_reduce": False}),
    Setting("parallelism.context_parallel_load_balancer", "cp_mode"),
    Setting("parallelism.pipeline_parallel_schedule_csv", "pp_schedule"),
    Setting("parallelism.pipeline_parallel_layers_per_stage", "virtual_stages"),
    Setting(
        "parallelism.num_pp_microbatches",
        "batch_accumulation_per_replica",
        lambda run: run.layout.batch_accumulation_per_replica if run.layout.pp > 1 else None,
    ),
    Setting(
        "parallelism.pipeline_parallel_module_fqns_per_model_part",
        "virtual_stages",
        lambda run: stage_modules(run, "lm_head") if run.layout.pp > 1 else None,
    ),
)


# A user's own value for one of these gives the row a doubt, unless it agrees.
OF_STATE = (
    Setting("training.enable_cpu_offload", "offload", {"all": True}),
    Setting("training.dtype", "master_weights", {False: "bfloat16"}),
    Setting("optim.optimizer.moment_dtype", "optimizer", {"adamw_bf16": "bfloat16"}),
)


def recomputed_layers(run: Run) -> list[int]:
    """The indices of the recomputed layers. Empty if all layers are recomputed, or none."""
    return [layer for layers in run.stage_layers() for layer in layers[: run.layout.recompute_layers]]


def profiling(training: Training) -> dict[str, Any]:
    return {
        "enable_profiling": bool(training.profiled_steps),
        "profiler_active": training.profiled_steps or 1,
        "save_traces_folder": TRACE_FOLDER,
        "profile_freq": training.steps,
        "profiler_warmup": 0,
    }
