"""Hugging Face's nanotron."""

import shlex
from collections.abc import Sequence
from typing import Any

import yaml
from pydantic import Field

from meshsweep.parse.dialects import ANY_STEP
from meshsweep.spec.experiment import Experiment
from meshsweep.spec.job import Placement, Program, Training
from meshsweep.spec.measurements import TRACE_FOLDER
from meshsweep.spec.rules import EVEN_SEQUENCE, EVEN_VOCABULARY, Rule, only
from meshsweep.spec.validation import Section
from meshsweep.trainers.base import PYTHON, Trainer
from meshsweep.trainers.options import BaseConfig, merged

CONFIG_FILE = "nanotron.yaml"

RULES = (
    Rule("nanotron needs family llama", lambda run: run.shape.family == "llama"),
    Rule(
        "nanotron needs head_dim to be hidden_size / heads",
        lambda run: run.shape.head_dim * run.shape.num_attention_heads == run.shape.hidden_size,
    ),
    Rule("nanotron's flash attention needs bf16 or fp16", lambda run: run.dtype != "fp32"),
    only("nanotron", "cp", 1),
    only("nanotron", "zero_stage", 0, 1),
    only("nanotron", "zero_group_size", 0),
    only("nanotron", "pp_schedule", "1f1b", "gpipe"),
    only("nanotron", "recompute", "none", "full"),
    only("nanotron", "attention", "flash"),
    only("nanotron", "fused_loss", False),
    only("nanotron", "compile", False),
    EVEN_VOCABULARY,
    EVEN_SEQUENCE,
    Rule(
        "nanotron needs at least pp - 1 micro-batches",
        lambda run: run.layout.batch_accumulation_per_replica >= run.layout.pp - 1,
    ),
)


class NanotronOptions(Section):
    """For `trainer: nanotron`."""

    script: str
    """The absolute path of nanotron's `run_train.py`, as the job sees it."""
    base_config: BaseConfig = Field(default_factory=dict)
    """Your nanotron config, as a file or a mapping. The run's shape, layout and steps replace its own."""


def _defaults(training: Training) -> dict[str, Any]:
    schedule = {"learning_rate": training.learning_rate, "lr_warmup_steps": 1, "lr_warmup_style": "linear"}
    adam = {"name": "adamW", "adam_beta1": 0.9, "adam_beta2": 0.95, "adam_eps": 1e-8, "torch_adam_is_fused": True}
    return {
        "general": {"project": "meshsweep", "seed": training.seed, "ignore_sanity_checks": True},
        "model": {"init_method": {"std": 0.02}, "model_config": {"hidden_act": "silu", "rms_norm_eps": 1e-5}},
        "optimizer": {
            "optimizer_factory": adam,
            "learning_rate_scheduler": schedule | {"lr_decay_style": "cosine"},
            "accumulate_grad_in_fp32": True,
            "clip_grad": training.grad_clip,
            "weight_decay": 0.1,
        },
        # Without a dataset nanotron makes up tokens.
        "data_stages": [
            {"name": "benchmark", "start_training_step": 1, "data": {"dataset": None, "seed": training.seed}}
        ],
    }


def _of_run(training: Training) -> dict[str, Any]:
    run, shape, layout = training.run, training.run.shape, training.run.layout
    sizes = ("num_hidden_layers", "hidden_size", "num_attention_heads", "num_key_value_heads", "intermediate_size")
    model = {name: getattr(shape, name) for name in (*sizes, "vocab_size", "tie_word_embeddings")}
    profiler = {
        "profiler_export_path": TRACE_FOLDER,
        "skip_first": training.steps - training.profiled_steps,
        **{"wait": 0, "warmup": 0, "active": training.profiled_steps, "repeat": 1},
    }
    return {
        "general": {"run": run.name, "benchmark_csv_path": None},
        "model": {
            "dtype": {"bf16": "bfloat16", "fp16": "float16"}[run.dtype],
            "make_vocab_size_divisible_by": 1,
            "model_config": model | {"is_llama_config": True, "max_position_embeddings": run.seq_len},
        },
        "parallelism": {
            **{axis: getattr(layout, axis) for axis in ("dp", "tp", "pp")},
            "pp_engine": "afab" if layout.pp_schedule == "gpipe" else "1f1b",
            "tp_mode": layout.tp_mode.upper(),
            # Only sequence parallelism can overlap its transfers.
            "tp_linear_async_communication": layout.tp_mode == "reduce_scatter",
            "recompute_layer": layout.recompute == "full",
        },
        "tokens": {
            "sequence_length": run.seq_len,
            "train_steps": training.steps,
            "micro_batch_size": layout.micro_batch_size,
            "batch_accumulation_per_replica": layout.batch_accumulation_per_replica,
            "val_check_interval": -1,
        },
        "optimizer": {"zero_stage": layout.zero_stage},
        "logging": {"log_level": "info", "log_level_replica": "info", "iteration_step_info_interval": 1},
        # A benchmark neither resumes from the user's checkpoints nor writes over them.
        "checkpoints": {
            "checkpoints_path": "checkpoints",
            "checkpoint_interval": training.steps + 1,
            "resume_checkpoint_path": None,
            **dict.fromkeys(("save_initial_state", "save_final_state"), False),
        },
        "profiler": profiler if training.profiled_steps else None,
        "lighteval": None,
        "s3_upload": None,
    }


class Nanotron(Trainer):
    options = NanotronOptions
    config_files = (CONFIG_FILE,)

    def rules(self, experiment: Experiment) -> Sequence[Rule]:
        return RULES

    def program(self, training: Training, placement: Placement) -> Program:
        options = NanotronOptions.model_validate(training.options)
        config = merged(_defaults(training), options.base_config, _of_run(training))
        variables = 'export CUDA_DEVICE_MAX_CONNECTIONS=1 WANDB_MODE="${WANDB_MODE:-disabled}"'
        command = f"{variables}\nexec {PYTHON} {shlex.quote(options.script)} --config-file {CONFIG_FILE}"
        return Program(command, "rank", ANY_STEP, {CONFIG_FILE: yaml.safe_dump(config)})
