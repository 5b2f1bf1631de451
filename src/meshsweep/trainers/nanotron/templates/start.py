"""Runs a nanotron script, after mending those faults of nanotron's that this checkout has.

This file is copied into a run's folder and runs in the job's Python, so it needs only what nanotron does.
"""

import inspect
import math
import os
import pkgutil
import runpy
import sys
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import yaml


def _find(name: str) -> Any:
    """None where this version lacks it. The script itself reports a nanotron that cannot be imported."""
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        return None


def _source(name: str) -> str:
    try:
        return inspect.getsource(_find(name))
    except (TypeError, OSError):
        return ""


def _say(what: str) -> None:
    if os.environ.get("RANK", "0") == "0":
        sys.stderr.write(f"meshsweep mends nanotron: {what}\n")


def mend_llama_initialisation() -> None:
    """Llama hands the config's model section to a parametrizator that wants the whole config."""
    gives_section = "(config=config.model)" in _source("nanotron.models.llama:LlamaForTraining.init_model_randomly")
    if not (gives_section and "config.model." in _source("nanotron.models.llama:StandardParametrizator.__init__")):
        return
    llama = _find("nanotron.models.llama")
    initialise, parametrizator = llama.LlamaForTraining.init_model_randomly, llama.StandardParametrizator

    def init_model_randomly(model: Any, config: Any) -> None:
        whole = parametrizator(config=config)
        with patch.object(llama, "StandardParametrizator", lambda config: whole):
            initialise(model, config)

    llama.LlamaForTraining.init_model_randomly = init_model_randomly
    _say("Llama is initialised from the whole config")


def mend_zero(trainer_class: Any) -> None:
    """DDP's hook for fp32 gradients refuses ZeRO. Without DDP, the trainer all-reduces them after the last pass."""
    if "raise NotImplementedError" not in _source("nanotron.optim.gradient_accumulator:get_fp32_accum_hook"):
        return
    build = trainer_class._init_model

    class NoDdp:
        """A class, since the trainer also passes DDP to `isinstance`."""

        def __new__(cls, model: Any, **_: Any) -> Any:
            _say("ZeRO 1 all-reduces its gradients after the last backward pass, without DDP")
            return model

    def init_model(trainer: Any, *args: Any, **kwargs: Any) -> Any:
        optimizer = trainer.config.optimizer
        if not (optimizer.zero_stage and optimizer.accumulate_grad_in_fp32):
            return build(trainer, *args, **kwargs)
        with patch("nanotron.trainer.DistributedDataParallel", NoDdp):
            return build(trainer, *args, **kwargs)

    trainer_class._init_model = init_model


def mend_token_counts(trainer_class: Any) -> None:
    """The trainer asks every dataset what it has consumed, which only blended datasets know."""
    if "current_base_dl.dataset" not in _source("nanotron.trainer:DistributedTrainer.train"):
        return
    step = trainer_class.training_step
    uncounted = SimpleNamespace(update_consumption_metrics=lambda **_: None, get_consumption_stats=dict)

    def training_step(trainer: Any, *args: Any, **kwargs: Any) -> Any:
        # The batches come from `current_dataloader`, which stays as it is.
        if not hasattr(getattr(trainer.current_base_dl, "dataset", None), "get_consumption_stats"):
            trainer.current_base_dl = SimpleNamespace(dataset=uncounted)
        return step(trainer, *args, **kwargs)

    trainer_class.training_step = training_step


def mend_logged_loss(trainer_class: Any) -> None:
    """The trainer logs the loss on every pipeline stage, though only the last has one."""
    log_step = trainer_class.train_step_logs

    def train_step_logs(trainer: Any, *, loss_avg: Any, **others: Any) -> None:
        log_step(trainer, loss_avg=_find("torch").zeros(()) if loss_avg is None else loss_avg, **others)

    trainer_class.train_step_logs = train_step_logs


def mend_rope_scaling(config_file: str) -> None:
    """nanotron's config has `rope_scaling`, but its models do not read it."""
    scaling = yaml.safe_load(Path(config_file).read_bytes())["model"]["model_config"].get("rope_scaling") or {}
    if (kind := scaling.get("rope_type")) not in ("linear", "llama3"):
        return
    rotary = pkgutil.resolve_name("flash_attn.layers.rotary:RotaryEmbedding")
    unscaled = rotary._compute_inv_freq

    def scaled(embedding: Any, device: Any = None) -> Any:
        frequencies, kept = unscaled(embedding, device), 0
        if kind == "llama3":
            # A frequency that turns often within the first context is kept, and one that hardly turns is slowed.
            turns = frequencies * scaling["original_max_position_embeddings"] / (2 * math.pi)
            low, high = scaling["low_freq_factor"], scaling["high_freq_factor"]
            kept = ((turns - low) / (high - low)).clamp(0, 1)
        return frequencies * (kept + (1 - kept) / scaling["factor"])

    rotary._compute_inv_freq = scaled
    _say(f"RoPE is scaled by {scaling['factor']} ({kind})")


if __name__ == "__main__":
    del sys.argv[0]
    sys.path[0] = os.path.dirname(sys.argv[0])
    if found := _find("nanotron.trainer:DistributedTrainer"):
        mend_llama_initialisation()
        mend_zero(found)
        mend_token_counts(found)
        mend_logged_loss(found)
        mend_rope_scaling(sys.argv[sys.argv.index("--config-file") + 1])
    runpy.run_path(sys.argv[0], run_name="__main__")
