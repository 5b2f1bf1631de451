"""The settings that both versions of torchtitan take alike."""

from dataclasses import replace
from typing import Any

from meshsweep.spec.job import Training
from meshsweep.spec.layout import Layout
from meshsweep.spec.models.constants import Constants
from meshsweep.spec.run import Run
from meshsweep.spec.tables.measurements import TRACE_FOLDER
from meshsweep.trainers.torchtitan.log import SCHEDULES

TEST_TOKENIZER = "tests/assets/tokenizer"
TEST_DATA = "tests/assets/c4_test"


def timed_constants(run: Run) -> Constants:
    """With Llama 3's values for those that are not known, which will do for a benchmark."""
    constants = run.constants
    return replace(constants, norm_eps=constants.norm_eps or 1e-5, rope_theta=constants.rope_theta or 500000.0)


def stage_modules(run: Run, head: str) -> list[list[str]]:
    stages = [[f"layers.{layer}" for layer in layers] for layers in run.stage_layers()]
    stages[0].insert(0, "tok_embeddings")
    stages[-1] += ["norm", head]
    return stages


def degrees(layout: Layout) -> dict[str, Any]:
    shards = layout.zero_shards // layout.cp
    # By default a pipeline keeps its weights whole after the forward pass, which is ZeRO 2.
    reshard = "never" if layout.zero_stage == 2 else "always" if layout.pp > 1 else "default"
    return {
        "data_parallel_shard_degree": shards,
        "data_parallel_replicate_degree": layout.dp // shards,
        "fsdp_reshard_after_forward": reshard,
        "tensor_parallel_degree": layout.tp,
        "context_parallel_degree": layout.cp,
        "pipeline_parallel_degree": layout.pp,
        "pipeline_parallel_schedule": SCHEDULES[layout.pp_schedule],
        "expert_parallel_degree": layout.ep,
    }


def profiling(training: Training) -> dict[str, Any]:
    return {
        "enable_profiling": bool(training.profiled_steps),
        "profiler_active": training.profiled_steps or 1,
        "save_traces_folder": TRACE_FOLDER,
        "profile_freq": training.steps,
        "profiler_warmup": 0,
    }
