"""The config of a real training with nanotron."""

from typing import Any

from meshsweep.errors import InputError
from meshsweep.trainers import blanks
from meshsweep.trainers.base import RealTraining
from meshsweep.trainers.options import merged, without

LAYOUT_KEYS = (
    "parallelism",
    "tokens.micro_batch_size",
    "tokens.batch_accumulation_per_replica",
    "optimizer.zero_stage",
)
_OF_A_BENCHMARK = (
    *("general.run", "tokens.train_steps", "tokens.val_check_interval"),
    *("logging", "checkpoints", "lighteval", "s3_upload"),
)


def _with_data(stage: dict[str, Any]) -> dict[str, Any]:
    """Without a dataset nanotron makes up tokens. A folder of tokens names its own tokenizer."""
    has_dataset = isinstance(stage.get("data"), dict) and stage["data"].get("dataset")
    return stage if has_dataset else merged(stage, {"data": {"dataset": {"dataset_folder": [blanks.DATA_FOLDER]}}})


def starting_weights(real: RealTraining) -> dict[str, str]:
    """The `init_method`, which nanotron reads only while the job has no checkpoint of its own."""
    if real.weights and real.weights.is_hugging_face:
        raise InputError(
            f"--weights: {real.weights.path} is in Hugging Face's format, which nanotron cannot read; "
            "convert it with nanotron's examples/llama/convert_hf_to_nanotron.py, or export for torchtitan"
        )
    return {"path": real.weights.path} if real.weights else {}


def real_config(
    defaults: dict[str, Any], base: dict[str, Any], of_run: dict[str, Any], real: RealTraining
) -> dict[str, Any]:
    """A real training's config, from a benchmark's three layers: our defaults, the user's base and the run's keys."""
    run = real.training.run
    schedule = {"learning_rate": real.learning_rate or blanks.LEARNING_RATE, "lr_warmup_steps": blanks.WARMUP_STEPS}
    checkpoints = {"checkpoints_path": "checkpoints", "resume_checkpoint_path": "checkpoints", "save_final_state": True}
    real_defaults = {
        "general": {"project": run.model or "training", "run": run.name},
        "optimizer": {"learning_rate_scheduler": schedule},
        "tokens": {"train_steps": blanks.STEPS},
        "logging": of_run["logging"],
        "checkpoints": ({} if base.get("checkpoints") else checkpoints)
        | {"checkpoint_interval": blanks.CHECKPOINT_STEPS},
        "data_stages": [stage | {"name": "training"} for stage in defaults["data_stages"]],
    }
    # An empty section would undo its defaults.
    given = {name: section for name, section in base.items() if section is not None}
    steps = {"tokens": {"train_steps": real.steps}} if real.steps else {}
    config = merged(defaults, real_defaults, given, without(of_run, *_OF_A_BENCHMARK), steps)
    if isinstance(stages := config["data_stages"], list):
        config["data_stages"] = [_with_data(stage) if isinstance(stage, dict) else stage for stage in stages]
    return config
