"""Hugging Face's nanotron."""

import math
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

import yaml
from pydantic import Field, field_validator

from meshsweep.logs.dialects import ANY_STEP
from meshsweep.spec.habits import Habits
from meshsweep.spec.job import Placement, Program, Training
from meshsweep.spec.layout import Layout
from meshsweep.spec.models.constants import Constants
from meshsweep.spec.models.stages import SPLITTERS
from meshsweep.spec.rules import EVEN_SEQUENCE, EVEN_VOCABULARY, Rule, only
from meshsweep.spec.run import Run
from meshsweep.spec.settings.experiment import Experiment
from meshsweep.spec.settings.validation import Section
from meshsweep.spec.tables.measurements import TRACE_FOLDER
from meshsweep.trainers import blanks
from meshsweep.trainers.base import ADAMW, PYTHON, Exported, Needs, RealTraining, Trainer
from meshsweep.trainers.constants import with_marks
from meshsweep.trainers.nanotron import constants as nanotron_constants
from meshsweep.trainers.nanotron.constants import constant_keys, users_keys
from meshsweep.trainers.nanotron.export import LAYOUT_KEYS, real_config, starting_weights
from meshsweep.trainers.nanotron.job import NanotronJob
from meshsweep.trainers.nanotron.settings import MODEL, SETTINGS
from meshsweep.trainers.options import BaseConfig, merged, picked
from meshsweep.trainers.settings import changed, value_at, written
from meshsweep.trainers.templates import template

CONFIG_FILE = "nanotron.yaml"
START_FILE = "meshsweep_start.py"
_DEFAULT_VARIABLES = {"CUDA_DEVICE_MAX_CONNECTIONS": "1"}
# Left out and not overridden, since nanotron refuses a key that its version lacks or that contradicts another.
_NOT_FROM_BASE = {"parallelism": ("context_parallel_size", "expert_parallel_size"), "model": ("init_method",)}


def _model_config(base: Any) -> dict[str, Any]:
    return found if isinstance(found := value_at(base, MODEL), dict) else {}


def _stages(base: dict[str, Any]) -> list[dict[str, Any]]:
    stages = base.get("data_stages")
    return stages if isinstance(stages, list) and all(isinstance(stage, dict) for stage in stages) else []


def _may_mask_documents(base: dict[str, Any]) -> bool:
    """Only the Qwen2 code does so, and its default depends on the version."""
    masks = value_at(base, f"{MODEL}._use_doc_masking")
    is_on = value_at(base, f"{MODEL}.is_qwen2_config") if masks is None else masks
    return bool(is_on) and any(value_at(stage, "data.dataset") for stage in _stages(base))


def _has_weights_on_every_stage(run: Run) -> bool:
    """nanotron begins a new stage after each block that takes the running cost past the stage's share."""
    shape, pp = run.shape, run.layout.pp
    layers, layer_cost = shape.num_hidden_layers, 4 * shape.hidden_size + 3 * shape.intermediate_size
    total, stage = layers * layer_cost + shape.vocab_size, 0
    # The final norm is a block that costs nothing.
    for done in (*range(1, layers + 1), layers):
        stage += done * layer_cost * pp > total * (stage + 1)
    return stage == pp - 1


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
        "nanotron's 1f1b needs at least pp - 1 micro-batches",
        lambda run: run.layout.pp_schedule == "gpipe" or run.layout.batch_accumulation_per_replica >= run.layout.pp - 1,
    ),
    Rule("nanotron would leave a pipeline stage without weights", _has_weights_on_every_stage),
)


class NanotronOptions(Section):
    """For `trainer: nanotron`."""

    script: str
    """The absolute path of nanotron's `run_train.py`, as the job sees it."""
    base_config: BaseConfig = Field(default_factory=dict)
    """Your nanotron config, as a file or a mapping. The run's shape, layout and steps replace its own."""

    @field_validator("base_config")
    @classmethod
    def _agrees_with_the_row(cls, base: dict[str, Any]) -> dict[str, Any]:
        for setting in changed(SETTINGS, base):
            if setting.column:
                raise ValueError(f"{setting.key} would contradict the column {setting.column}; remove it")
        return base


def _defaults(training: Training, constants: Constants) -> dict[str, Any]:
    schedule = {"learning_rate": training.learning_rate, "lr_warmup_steps": 1, "lr_warmup_style": "linear"}
    adam = {"name": "adamW", "adam_beta1": ADAMW.beta1, "adam_beta2": ADAMW.beta2, "adam_eps": ADAMW.eps}
    model = {"hidden_act": "silu", "rms_norm_eps": 1e-5} | constant_keys(training.run, constants)
    return {
        "general": {"project": "meshsweep", "seed": training.seed, "ignore_sanity_checks": True},
        "model": {"init_method": {"std": constants.initializer_range}, "model_config": model},
        "optimizer": {
            "optimizer_factory": adam | {"torch_adam_is_fused": True},
            # Without a least rate, nanotron's would never fall.
            "learning_rate_scheduler": schedule | {"lr_decay_style": "cosine", "min_decay_lr": 0.0},
            "accumulate_grad_in_fp32": True,
            "clip_grad": training.grad_clip,
            "weight_decay": ADAMW.weight_decay,
        },
        # Without a dataset nanotron makes up tokens.
        "data_stages": [
            {"name": "benchmark", "start_training_step": 1, "data": {"dataset": None, "seed": training.seed}}
        ],
    }


def _of_base(base: dict[str, Any], run: Run, steps: float) -> dict[str, Any]:
    # nanotron's main loads only the last stage, and insists that a stage's sequence length is the run's.
    stages = [
        {key: value for key, value in stage.items() if key != "sequence_length"}
        for stage in _stages(base)
        if not (isinstance(start := stage.get("start_training_step"), int) and start > steps)
    ]
    base = base | {"data_stages": stages} if stages else base
    if model_config := _model_config(base):
        base = base | {"model": base["model"] | {"model_config": users_keys(run, model_config)}}
    return base | {
        section: {key: value for key, value in base[section].items() if key not in keys}
        for section, keys in _NOT_FROM_BASE.items()
        if isinstance(base.get(section), dict)
    }


def _of_run(training: Training) -> dict[str, Any]:
    # nanotron advances its profiler before each step, so one more is skipped. Its check that the profiler ends in
    # time does not allow for that, but passes an endless `repeat`.
    profiler = {
        "profiler_export_path": TRACE_FOLDER,
        "skip_first": training.steps - training.profiled_steps + 1,
        **{"wait": 0, "warmup": 0, "active": training.profiled_steps, "repeat": 0},
    }
    of_benchmark = {
        "general": {"run": training.run.name, "benchmark_csv_path": None},
        "tokens": {"train_steps": training.steps, "val_check_interval": -1},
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
    # Without `is_llama_config`, which is the default, a base config can choose nanotron's Qwen2 code.
    return merged(written(SETTINGS, training.run), of_benchmark)


def _program(config: dict[str, Any], script: str, default_variables: Mapping[str, str]) -> Program:
    variables = " ".join(f'{name}="${{{name}:-{value}}}"' for name, value in default_variables.items())
    start = f"exec {PYTHON} {START_FILE} {shlex.quote(script)} --config-file {CONFIG_FILE}"
    files = {CONFIG_FILE: yaml.safe_dump(config), START_FILE: template(__file__, "start")}
    return Program(f"export {variables}\n{start}", "rank", ANY_STEP, files)


class Nanotron(Trainer):
    habits = Habits(
        splitter=SPLITTERS["nanotron"],
        half_gradients=1,
        bucket_copy=1,
        keeps_gathered=0,
        qkv_copies=1,
        logit_bytes=6,
        buffers_micro_batches=0,
        optimizer_bytes=50,
        overlaps_zero1=0,
        zero1_all_reduces=1,
        tp_overlap=0.3,
        memory_doubt=0.06,
    )
    has_published_runs = True
    starts_layouts_alike = False
    options = NanotronOptions
    config_files = (CONFIG_FILE, START_FILE)
    loads_weights = True
    job_formats = (NanotronJob(),)

    placeholder_options: ClassVar = {"script": "/path/to/nanotron/run_train.py"}

    def rules(self, experiment: Experiment) -> Sequence[Rule]:
        return RULES

    def unbuildable(self, run: Run, options: Mapping[str, Any]) -> Sequence[str]:
        return nanotron_constants.unbuildable(run, _model_config(options.get("base_config")))

    def collapsed(self, run: Run, experiment: Experiment) -> Layout:
        """One micro-batch can be scheduled in only one way. On more than two stages, nanotron's 1f1b refuses it."""
        layout = run.layout
        is_same = (layout.pp_schedule, layout.pp, layout.batch_accumulation_per_replica) == ("gpipe", 2, 1)
        return replace(layout, pp_schedule="1f1b") if is_same and "1f1b" in experiment.given("pp_schedule") else layout

    def doubts(self, training: Training) -> Sequence[str]:
        base = (training.options or {}).get("base_config") or {}
        doubts = [
            f"base_config sets {setting.key} to {value_at(base, setting.key)}" for setting in changed(SETTINGS, base)
        ]
        if _may_mask_documents(base):
            doubts.append("attention may stay within documents, since base_config's _use_doc_masking is not false")
        return doubts

    def needs(self, experiment: Experiment) -> Needs:
        script = NanotronOptions.model_validate(experiment.trainer_options).script
        return Needs([script], ["nanotron"], [str(Path(script).parent)])

    def program(self, training: Training, placement: Placement) -> Program:
        options = NanotronOptions.model_validate(training.options)
        timed = self.as_timed(training)
        base = _of_base(options.base_config, timed.run, timed.steps)
        config = merged(_defaults(timed, timed.run.constants), base, _of_run(timed))
        return _program(config, options.script, _DEFAULT_VARIABLES | {"WANDB_MODE": "disabled"})

    def export_options(self, run: Run, given: Mapping[str, Any], folder: Path | None) -> Mapping[str, Any]:
        return {"script": blanks.RUN_TRAIN, **given}

    def export(self, real: RealTraining, placement: Placement) -> Exported:
        training, options = real.training, NanotronOptions.model_validate(real.training.options)
        run, base = training.run, _of_base(options.base_config, training.run, math.inf)
        config = real_config(_defaults(training, with_marks(run)), base, _of_run(training), real)
        if start := starting_weights(real) or value_at(options.base_config, "model.init_method"):
            config["model"]["init_method"] = start
        notes = nanotron_constants.notes(run, _model_config(options.base_config))
        return Exported(_program(config, options.script, _DEFAULT_VARIABLES), notes)

    def layout_flags(self, training: Training) -> str:
        return yaml.safe_dump(picked(_of_run(training), *LAYOUT_KEYS)).strip()
