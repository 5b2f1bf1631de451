"""The files of a real training with torchtitan, in both versions."""

import json
from pathlib import Path
from typing import Any

import tomli_w

from meshsweep.errors import InputError
from meshsweep.spec.job import Training
from meshsweep.spec.run import Run
from meshsweep.trainers import blanks
from meshsweep.trainers.base import ADAMW, RealTraining, Weights
from meshsweep.trainers.constants import with_marks
from meshsweep.trainers.options import merged, picked, without
from meshsweep.trainers.settings import value_at
from meshsweep.trainers.torchtitan import recipe as torchtitan_recipe
from meshsweep.trainers.torchtitan import toml as torchtitan_toml
from meshsweep.trainers.torchtitan.options import TorchtitanOptions
from meshsweep.trainers.torchtitan.settings import TEST_DATA, TEST_TOKENIZER

_OF_A_BENCHMARK = (
    "job",
    "dump_folder",
    "training.steps",
    "metrics",
    "checkpoint",
    "validation",
    "profiling",
    "profiler",
)
_LAYOUT_02 = (
    *("training.local_batch_size", "training.global_batch_size", "training.enable_cpu_offload", "training.dtype"),
    *("parallelism", "activation_checkpoint", "compile"),
)
# In 0.4 these are objects of the model's config, and no plain settings.
_BUILT_IN_04 = (
    "recompute",
    "recompute_layers",
    "fused_loss",
    "compile",
    "tp_overlap",
    "fp8",
    "dispatcher",
    "lora_rank",
)
_DOCUMENTS_OVER_MEAN = 4
# The model types whose names for tensors torchtitan's three models know.
_READABLE_TYPES = ("llama", "mistral", "qwen3", "qwen3_moe", "deepseek_v3", "kimi_k2")
_CHECKPOINTS_04 = """

from torchtitan.components.checkpointer import CheckpointManager

SETTINGS["checkpointer"] = CheckpointManager.Config(**{!r})
"""


def _is_test_asset(path: str, asset: str, options: TorchtitanOptions) -> bool:
    return Path(path).is_relative_to(Path(options.checkout, asset))


def _with_real_defaults(real: RealTraining, options: TorchtitanOptions, defaults: dict[str, Any]) -> TorchtitanOptions:
    steps = {"training": {"steps": real.steps}} if real.steps else {}
    base = merged({"training": {"steps": blanks.STEPS}}, defaults, without(options.base_config, "profiling"), steps)
    return options.model_copy(update={"base_config": base})


def _optimizer(real: RealTraining, **betas: Any) -> dict[str, Any]:
    rate = real.learning_rate or blanks.LEARNING_RATE
    return {
        "optimizer": {"lr": rate, **betas, "eps": ADAMW.eps, "weight_decay": ADAMW.weight_decay},
        "lr_scheduler": {"warmup_steps": blanks.WARMUP_STEPS, "decay_type": "cosine", "min_lr_factor": 0.0},
    }


def _initial_load(weights: Weights | None) -> dict[str, Any]:
    """torchtitan reads these only while the job has no checkpoint of its own."""
    if not weights:
        return {}
    return {"initial_load_path": weights.path, "initial_load_in_hf": weights.is_hugging_face is not False}


def _toml_files(real: RealTraining, options: TorchtitanOptions) -> dict[str, str]:
    training, run = real.training, real.training.run
    has_checkpoints = value_at(options.base_config, "checkpoint.enable") is not False
    checkpoints = {"checkpoint": {"enable": True, "interval": blanks.CHECKPOINT_STEPS}} if has_checkpoints else {}
    if real.weights and not has_checkpoints:
        raise InputError("--weights: your base config turns checkpoints off, and torchtitan then loads none")
    defaults = _optimizer(real, beta1=ADAMW.beta1, beta2=ADAMW.beta2) | checkpoints
    config = merged(
        torchtitan_toml.with_defaults(training, _with_real_defaults(real, options, defaults)),
        {"checkpoint": _initial_load(real.weights)},
        without(torchtitan_toml.of_run(training), *_OF_A_BENCHMARK),
        torchtitan_toml.fp8_settings(run, options.base_config),
    )
    if _is_test_asset(config["model"]["hf_assets_path"], TEST_TOKENIZER, options):
        config["model"]["hf_assets_path"] = blanks.TOKENIZER
    if _is_test_asset(str(config["training"].get("dataset_path", "")), TEST_DATA, options):
        config["training"] = without(config["training"], "dataset_path") | {"dataset": blanks.DATASET}
    flavor = torchtitan_toml.flavor_module(run, with_marks(run))
    return {
        torchtitan_toml.CONFIG_FILE: blanks.with_bare_numbers(tomli_w.dumps(config)),
        f"{torchtitan_toml.FLAVOR_MODULE}.py": blanks.with_bare_numbers(flavor),
    }


def _recipe_files(real: RealTraining, options: TorchtitanOptions) -> dict[str, str]:
    training, optimizer = real.training, _optimizer(real, betas=(ADAMW.beta1, ADAMW.beta2))
    config = merged(
        torchtitan_recipe.with_defaults(training, _with_real_defaults(real, options, {"optim": optimizer})),
        without(torchtitan_recipe.of_run(training), *_OF_A_BENCHMARK),
    )
    if _is_test_asset(config["hf_assets_path"], TEST_TOKENIZER, options):
        config["hf_assets_path"] = blanks.TOKENIZER
    if _is_test_asset(config["dataloader"]["dataset"], TEST_DATA, options):
        config["dataloader"]["dataset"] = blanks.DATA_FILES
    if training.run.layout.document_len:
        # Real documents differ in length, and the packer pads a micro-batch that has more than this many.
        most = _DOCUMENTS_OVER_MEAN * config["dataloader"]["max_num_documents"]
        config["dataloader"] |= {"within_documents": True, "max_num_documents": most}
    source = torchtitan_recipe.recipe_module(training.run, with_marks(training.run), config)
    source += _CHECKPOINTS_04.format({"interval": blanks.CHECKPOINT_STEPS} | _initial_load(real.weights))
    return {f"{torchtitan_recipe.RECIPE_MODULE}.py": blanks.with_bare_numbers(source)}


def real_files(real: RealTraining, options: TorchtitanOptions) -> dict[str, str]:
    if real.weights and real.weights.model_type not in ("", *_READABLE_TYPES):
        raise InputError(
            f"--weights: torchtitan cannot read the tensors of {real.weights.model_type}, "
            f"only those of {', '.join(_READABLE_TYPES)}; convert them to its own checkpoint format"
        )
    return (_toml_files if options.planned_version == "0.2" else _recipe_files)(real, options)


def notes(run: Run, options: TorchtitanOptions) -> list[str]:
    base = options.base_config
    remarks = {
        f"These files are for torchtitan {options.planned_version}.": True,
        "torchtitan 0.2 has no loss that balances experts, and gives each router a bias in its place, which this "
        "model's Hugging Face format cannot hold. 0.4 has the loss.": options.planned_version == "0.2"
        and run.shape.num_experts
        and not run.shape.sigmoid_router,
        "Your base config turns checkpoints off, and so does the export.": value_at(base, "checkpoint.enable") is False,
        f"{torchtitan_toml.FLAVOR_MODULE}.py replaces your custom_import; import yours there if you need it.": value_at(
            base, "experimental.custom_import"
        ),
    }
    return [remark for remark, applies in remarks.items() if applies]


def layout_settings(training: Training, options: TorchtitanOptions) -> str:
    """The layout as lines of a config: 0.2's flags cannot hold a pipeline's stages, and 0.4 has no such flags."""
    if options.planned_version == "0.2":
        layout = picked(torchtitan_toml.of_run(training), *_LAYOUT_02)
        return tomli_w.dumps(merged(layout, torchtitan_toml.fp8_settings(training.run, {}))).strip()
    settings = without(torchtitan_recipe.of_run(training), "training.steps")
    lines = [
        f"config.{section}.{name} = {value!r}"
        for section in ("training", "parallelism")
        for name, value in settings[section].items()
    ]
    built = {
        axis: value for axis in _BUILT_IN_04 if (value := getattr(training.run.layout, axis)) not in ("none", "", False)
    }
    return "\n".join(
        [
            *lines,
            *(f"# Also {axis}: {json.dumps(value)}; the exported module shows how" for axis, value in built.items()),
        ]
    )
