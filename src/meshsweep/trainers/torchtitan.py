"""PyTorch's torchtitan 0.2, whose configs are TOML."""

import json
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import tomli_w
from pydantic import Field

from meshsweep.parse.dialects import ANY_STEP
from meshsweep.spec.experiment import Experiment
from meshsweep.spec.job import Placement, Program, Training
from meshsweep.spec.measurements import TRACE_FOLDER
from meshsweep.spec.model import Shape
from meshsweep.spec.rules import ENOUGH_MICRO_BATCHES, EVEN_SEQUENCE, EVEN_VOCABULARY, WHOLE_ROUNDS, Rule, only
from meshsweep.spec.run import Run
from meshsweep.spec.validation import Section
from meshsweep.trainers.base import PYTHON, Trainer
from meshsweep.trainers.options import BaseConfig, merged

CONFIG_FILE = "torchtitan.toml"
# torchtitan knows a model only as a named flavor, so a module that it imports adds the run's shape as one.
FLAVOR_MODULE = "meshsweep_flavor"
_SCHEDULES = {
    "1f1b": "1F1B",
    "gpipe": "GPipe",
    "interleaved": "Interleaved1F1B",
    "zero_bubble": "InterleavedZeroBubble",
}

RULES = (
    Rule("torchtitan needs family llama", lambda run: run.shape.family == "llama"),
    Rule("torchtitan's Llama cannot tie its embeddings", lambda run: not run.shape.tie_word_embeddings),
    Rule(
        "torchtitan needs head_dim to be hidden_size / heads",
        lambda run: run.shape.head_dim * run.shape.num_attention_heads == run.shape.hidden_size,
    ),
    Rule("torchtitan needs bf16 or fp32", lambda run: run.dtype != "fp16"),
    only("torchtitan", "zero_stage", 0, 3),
    only("torchtitan", "tp_mode", "reduce_scatter"),
    only("torchtitan", "attention", "flash"),
    only("torchtitan", "fused_loss", False),
    Rule(
        "torchtitan's zero_stage 0 cannot be combined with tp, pp or cp",
        lambda run: run.layout.zero_stage > 0 or run.layout.replicas == 1 or run.layout.dp == run.layout.gpus,
    ),
    Rule("torchtitan needs cp_mode ring", lambda run: run.layout.cp == 1 or run.layout.cp_mode == "ring"),
    Rule("torchtitan shards over all of cp", lambda run: run.layout.zero_shards % run.layout.cp == 0),
    Rule(
        "torchtitan needs 2 x cp x tp to divide the sequence",
        lambda run: run.seq_len % (2 * run.layout.cp * run.layout.tp) == 0,
    ),
    Rule(
        "torchtitan's looped schedules have 2 virtual_stages",
        lambda run: run.layout.pp_schedule in ("1f1b", "gpipe") or run.layout.virtual_stages == 2,
    ),
    EVEN_VOCABULARY,
    EVEN_SEQUENCE,
    ENOUGH_MICRO_BATCHES,
    WHOLE_ROUNDS,
)


class TorchtitanOptions(Section):
    """For `trainer: torchtitan`."""

    checkout: str
    """The absolute path of torchtitan's repository, as the job sees it. It holds the test data and tokenizer."""
    base_config: BaseConfig = Field(default_factory=dict)
    """Your torchtitan config, as a TOML file or a mapping. The run's shape, layout and steps replace its own."""


def _flavor(shape: Shape) -> str:
    arguments = {
        "dim": shape.hidden_size,
        "n_layers": shape.num_hidden_layers,
        "n_heads": shape.num_attention_heads,
        "n_kv_heads": shape.num_key_value_heads,
        "vocab_size": shape.vocab_size,
        # torchtitan rounds its own feed-forward size up to a multiple of this, so it is made small first.
        "multiple_of": shape.intermediate_size,
        "ffn_dim_multiplier": shape.intermediate_size / (4 * shape.hidden_size),
        "rope_theta": 500000,
    }
    return (
        "from torchtitan.models.llama3 import TransformerModelArgs, llama3_args\n\n"
        f'llama3_args["meshsweep"] = TransformerModelArgs(**{json.dumps(arguments)})\n'
    )


def _parallelism(run: Run) -> dict[str, Any]:
    layout = run.layout
    shards = layout.zero_shards // layout.cp
    return {
        "data_parallel_shard_degree": shards,
        "data_parallel_replicate_degree": layout.dp // shards,
        "fsdp_reshard_after_forward": "default",
        "tensor_parallel_degree": layout.tp,
        "context_parallel_degree": layout.cp,
        "context_parallel_rotate_method": "alltoall",
        "pipeline_parallel_degree": layout.pp,
        "pipeline_parallel_schedule": _SCHEDULES[layout.pp_schedule],
        "pipeline_parallel_microbatch_size": layout.micro_batch_size,
    }


def _of_run(training: Training) -> dict[str, Any]:
    run, layout = training.run, training.run.layout
    # A pipeline cuts the local batch into micro-batches; without one, torchtitan accumulates local batches.
    local_batch = layout.micro_batch_size * (layout.batch_accumulation_per_replica if layout.pp > 1 else 1)
    profiling = {"save_traces_folder": TRACE_FOLDER, "profile_freq": training.steps, "profiler_warmup": 0}
    return {
        "job": {"dump_folder": ".", "description": run.name},
        "experimental": {"custom_import": FLAVOR_MODULE},
        "model": {"name": "llama3", "flavor": "meshsweep"},
        "training": {
            "seq_len": run.seq_len,
            "steps": training.steps,
            "local_batch_size": local_batch,
            "global_batch_size": layout.global_batch_size,
            "mixed_precision_param": "bfloat16" if run.dtype == "bf16" else "float32",
        },
        "parallelism": _parallelism(run),
        "activation_checkpoint": {"mode": layout.recompute, "selective_ac_option": "op"},
        "compile": {"enable": layout.compile},
        "metrics": {"log_freq": 1},
        "checkpoint": {"enable": False},
        "profiling": {
            "enable_profiling": bool(training.profiled_steps),
            "profiler_active": training.profiled_steps or 1,
        }
        | profiling,
    }


class Torchtitan(Trainer):
    options = TorchtitanOptions
    config_files = (CONFIG_FILE, f"{FLAVOR_MODULE}.py")

    def rules(self, experiment: Experiment) -> Sequence[Rule]:
        return RULES

    def program(self, training: Training, placement: Placement) -> Program:
        options = TorchtitanOptions.model_validate(training.options)
        assets = Path(options.checkout, "tests", "assets")
        defaults = {
            "model": {"hf_assets_path": str(assets / "tokenizer")},
            "training": {"dataset": "c4_test", "dataset_path": str(assets / "c4_test"), "max_norm": training.grad_clip},
            "optimizer": {"lr": training.learning_rate},
            "lr_scheduler": {"warmup_steps": 1},
            "debug": {"seed": training.seed},
        }
        config = merged(defaults, options.base_config, _of_run(training))
        command = (
            f'export PYTHONPATH={shlex.quote(options.checkout)}"${{PYTHONPATH:+:$PYTHONPATH}}"\n'
            f"exec {PYTHON} -m torchtitan.train --job.config_file {CONFIG_FILE}"
        )
        files = {CONFIG_FILE: tomli_w.dumps(config), f"{FLAVOR_MODULE}.py": _flavor(training.run.shape)}
        return Program(command, "rank", ANY_STEP, files)
