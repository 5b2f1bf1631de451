"""From a config of any type that the library can build, to a shape and its constants."""

import functools
import json
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from meshsweep.spec.library.building import Built, build
from meshsweep.spec.models.blocks import blocks_of
from meshsweep.spec.models.counts import parameter_count
from meshsweep.spec.models.families import make_shape
from meshsweep.spec.models.llama_constants import rope_in
from meshsweep.spec.models.parts import Attention, Experts
from meshsweep.spec.models.stack import Stack

PRESETS_FILE = Path(__file__).with_name("presets.json")
_EPSILONS = ("rms_norm_eps", "layer_norm_epsilon", "layer_norm_eps", "norm_eps")
_OF_ROUTER = ("norm_topk_prob", "routed_scaling_factor", "n_group", "topk_group")
_DEPTHS = ("num_nextn_predict_layers", "mtp_num_hidden_layers", "num_mtp_modules", "num_mtp_layers")


def _plain_columns(stack: Stack, columns: dict[str, Any]) -> dict[str, Any] | None:
    """Shape columns that describe the model without `layer_stack`, which most trainers lack; or None."""
    attention, windows = stack.parts(Attention), [block.window for block in stack.blocks]
    if not attention:
        return None
    plain = columns | {"qkv_bias": attention[0].has_qkv_bias, "attention_out_bias": attention[0].has_output_bias}
    plain |= {
        "qk_norm": attention[0].query_norm > 0,
        "qk_norm_across_heads": attention[0].query_norm > attention[0].head_dim,
    }
    plain |= {"attention_sinks": attention[0].has_sinks, "post_norms": stack.blocks[0].has_post_norms}
    plain["mlp_bias"] = any(getattr(part, "has_bias", False) for part in stack.all_parts)
    plain |= {"sliding_window": max(windows), "sliding_window_layers": sum(map(bool, windows))}
    try:
        blocks = blocks_of(make_shape(plain))
    except ValueError:
        return None
    is_same = Counter(blocks) == Counter(stack.blocks) and stack[1:] == (0, columns["hidden_size"])
    if not is_same or [each.has_experts for each in blocks] != [each.has_experts for each in stack.blocks]:
        return None
    return plain | {"windowed_layers": [index for index, window in enumerate(windows) if window]}


def _constants(built: Built) -> dict[str, Any]:
    """The constants that mean the same in every model type. All others stay within `library_config`."""
    config = built.config.to_dict()
    found = {name: config.get(name) for name in _OF_ROUTER if type(config.get(name)) is bool or config.get(name)}
    found["norm_eps"] = next(filter(None, map(config.get, _EPSILONS)), None)
    found["hidden_act"] = config.get("mlp_hidden_act") or config.get("hidden_act")
    if (rope := config.get("rope_parameters") or {}).get("rope_type") in ("default", "yarn"):
        found |= rope_in(config) | {"partial_rotary_factor": rope.get("partial_rotary_factor") or None}
    return found | {"library_config": json.dumps(built.plain_config(), separators=(",", ":"), sort_keys=True)}


@functools.lru_cache(maxsize=64)
def _read(text: str) -> tuple[dict[str, Any], list[str]]:
    from meshsweep.spec.library import layers

    given = json.loads(text)
    built = build(given)
    stack, table = layers.stack_of_modules(built), built.model.get_input_embeddings().weight
    is_tied = (
        built.model.get_output_embeddings().weight is table if built.has_head else built.config.tie_word_embeddings
    )
    columns = stack.columns() | {"vocab_size": len(table), "tie_word_embeddings": bool(is_tied)}
    names = (name for name, _ in (*built.model.named_buffers(), *built.model.named_parameters()))
    columns["sigmoid_router"] = bool(stack.parts(Experts)) and any("e_score_correction" in name for name in names)
    columns = _plain_columns(stack, columns) or columns | {"layer_stack": stack.text}
    if (ours := parameter_count(make_shape(columns))) != (theirs := layers.text_parameters(built)):
        raise ValueError(f"the library counts {theirs:,} parameters, and its recognised parts have {ours:,}")
    left_out = {"its towers for images or sound": layers.has_towers(built)}
    left_out["multi-token prediction"] = any(map(given.get, _DEPTHS))
    return columns | _constants(built), [name for name, is_there in left_out.items() if is_there]


def read_with_library(config: Mapping[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """The keys of a model, and what the config has beyond them. It takes seconds, and raises ValueError."""
    return _read(json.dumps(config, sort_keys=True))


@functools.cache
def library_presets() -> dict[str, Any]:
    """Models that were read once, so that their names need no library. scripts/add_preset.py writes the file."""
    return dict(json.loads(PRESETS_FILE.read_text(encoding="utf-8")))


def changed_config(library_config: str, changes: Mapping[str, Any]) -> dict[str, Any]:
    """The config with `changes`. Per-layer lists are cut or repeated to the new depth. Raises ValueError."""
    config = json.loads(library_config)
    lengths = [len(config[name]) for name in ("layer_types", "layers_block_type") if config.get(name)]
    before, after = config.get("num_hidden_layers") or max(lengths, default=0), changes.get("num_hidden_layers")
    if foreign := [name for name in changes if name not in (*config, "num_hidden_layers", "tie_word_embeddings")]:
        raise ValueError(f"{foreign[0]} is no key of a {config['model_type']} config; edit a copy of its config.json")
    for name, value in config.items() if after else ():
        if isinstance(value, list) and len(value) == before:
            config[name] = [value[index % before] for index in range(after or 0)]
        elif name == "per_layer_config":
            config[name] = {index: each for index, each in value.items() if int(index) < (after or 0)}
    return config | changes
