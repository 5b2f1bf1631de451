"""A model's constants as keys of nanotron's `model_config`, and those that it cannot take."""

from collections.abc import Mapping
from typing import Any

from meshsweep.spec.models.constants import Constants
from meshsweep.spec.run import Run
from meshsweep.trainers.constants import lacking

SIZES = ("num_hidden_layers", "hidden_size", "num_attention_heads", "num_key_value_heads", "intermediate_size")
# nanotron itself ignores `rope_scaling`. Our start script applies these types, with these keys.
_SCALING_KEYS = {
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"),
}
_KEYS = ("rms_norm_eps", "rope_theta", "rope_scaling", "rope_interleaved", "hidden_act", "no_rope_layer")


def _period_without_rope(run: Run) -> int | None:
    """nanotron can leave the positions out of every nth layer, where n divides the layers."""
    listed, layers = sorted(run.constants.layers_without_rope), run.shape.num_hidden_layers
    period = listed[0] + 1 if listed else 0
    return period if period and layers % period == 0 and listed == list(range(period - 1, layers, period)) else None


def unbuildable(run: Run, model_config: Mapping[str, Any]) -> list[str]:
    """`model_config` is the base config's, which may choose nanotron's Qwen2 code."""
    scaling, taken = run.constants.rope_scaling, ["rope_scaling"]
    taken += ["layers_without_rope"] if model_config.get("is_qwen2_config") and _period_without_rope(run) else []
    others = [f"rope_scaling {scaling.rope_type}"] if scaling and scaling.rope_type not in _SCALING_KEYS else []
    return lacking(run, taken) + others


def constant_keys(run: Run, constants: Constants) -> dict[str, Any]:
    """The keys for the run's constants, none of which may be `unbuildable`. An unknown constant gives no key."""
    keys: dict[str, Any] = {"rms_norm_eps": constants.norm_eps, "rope_theta": constants.rope_theta}
    keys["no_rope_layer"] = _period_without_rope(run)
    if scaling := constants.rope_scaling:
        names = ("rope_type", *_SCALING_KEYS[scaling.rope_type])
        keys["rope_scaling"] = {name: getattr(scaling, name) for name in names}
    return {name: value for name, value in keys.items() if value is not None}


def users_keys(run: Run, model_config: Mapping[str, Any]) -> dict[str, Any]:
    """The base config's `model_config`, without its constants if its sizes show that they are another model's."""
    is_other = any(model_config.get(name) not in (None, getattr(run.shape, name)) for name in SIZES)
    return {name: value for name, value in model_config.items() if name not in _KEYS or not (is_other or value is None)}


def notes(run: Run, model_config: Mapping[str, Any]) -> list[str]:
    theirs = users_keys(run, model_config)
    return [
        f"Your base config's {name}, {theirs[name]}, replaces the model's {value}."
        for name, value in constant_keys(run, run.constants).items()
        if theirs.get(name) not in (None, value)
    ]
