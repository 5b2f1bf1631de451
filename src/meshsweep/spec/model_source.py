"""Finding a model's shape: in a preset, a Hugging Face config, or the config itself."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from meshsweep.errors import InputError, suggestion
from meshsweep.files import read_text
from meshsweep.spec.axes import Count
from meshsweep.spec.model import Family, Shape
from meshsweep.spec.presets import MODELS
from meshsweep.spec.records import from_plain
from meshsweep.spec.validation import Section, shown, validate

_HUB_ID = re.compile(r"\w[\w.-]*/[\w.-]+")
_LLAMA_TYPES = ("llama", "mistral")
# Each of these makes a different model from the one that we would time.
_UNSUPPORTED = ("attention_bias", "mlp_bias", "sliding_window", "num_local_experts")


class InlineModel(Section):
    """A model given by its shape."""

    name: str | None = None
    """The `model` column. By default, the experiment's name."""
    family: Family = "llama"
    """The architecture."""
    num_hidden_layers: Count
    """Transformer layers."""
    hidden_size: Count
    """Width of the residual stream."""
    num_attention_heads: Count
    """Query heads."""
    num_key_value_heads: Count | None = None
    """Key and value heads. By default, as many as query heads."""
    head_dim: Count | None = None
    """Width of a head. By default, `hidden_size / num_attention_heads`."""
    intermediate_size: Count
    """Width of the feed-forward layer."""
    vocab_size: Count
    """Tokens in the vocabulary."""
    tie_word_embeddings: bool = False
    """Whether the output head shares the embedding's weights."""


@dataclass(frozen=True)
class Model:
    name: str  # empty where the experiment's name stands in
    shape: Shape


def find_model(given: Any, folder: Path) -> Model:
    """`folder` is where the config lies; a relative path is looked for there and in the working directory."""
    if isinstance(given, Mapping):
        return _from_shape(given)
    if not isinstance(given, str) or not given:
        raise InputError(f"expected a preset, a config.json, a hub id or a shape, not {shown(given)}")
    for name, shape in MODELS.items():
        if name.lower() == given.lower():
            return Model(name, shape)
    for path in (Path(given).expanduser(), folder / given):
        file = path / "config.json" if path.is_dir() else path
        if file.is_file():
            name = file.absolute().parent.name if file.name == "config.json" else file.stem
            return _from_hugging_face(name, file)
    if given.endswith(".json") or given.startswith(("/", ".", "~")):
        raise InputError(f"{given}: no such file")
    if _HUB_ID.fullmatch(given):
        return _from_hugging_face(given.split("/")[1], _download_config(given))
    raise InputError(f"{given} is no preset, file or hub id (owner/name); {suggestion(given, MODELS)}")


def _from_shape(given: Mapping[str, Any]) -> Model:
    inline = validate(InlineModel, given)
    try:
        return Model(inline.name or "", from_plain(Shape, inline.model_dump()))
    except ValueError as error:
        raise InputError(str(error)) from None


def _from_hugging_face(name: str, path: Path) -> Model:
    try:
        config = json.loads(read_text(path, limit_mib=4))
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path}: not JSON: {error}") from None
    model_type = config.get("model_type", "llama") if isinstance(config, dict) else None
    if model_type not in _LLAMA_TYPES:
        raise InputError(f"{path}: model_type {shown(model_type)} is not supported; use a Llama, or give a shape")
    for key in _UNSUPPORTED:
        if config.get(key):
            raise InputError(f"{path}: {key} is not supported; give a shape to time the model without it")
    try:
        return _from_shape({key: config.get(key) for key in InlineModel.model_fields} | {"name": name})
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def _download_config(hub_id: str) -> Path:
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    # The cached copy wins, so that a sweep keeps its shape and resumes without a network.
    try:
        cached = try_to_load_from_cache(hub_id, "config.json")
        return Path(cached if isinstance(cached, str) else hf_hub_download(hub_id, "config.json"))
    except Exception as error:
        raise InputError(
            f"{hub_id} is no file, and its config.json could not be fetched from the Hugging Face hub "
            f"({type(error).__name__}); check the name, export HF_TOKEN for a gated model, or give a file"
        ) from None
