"""Finding a model's shape and constants: in a preset, a Hugging Face config, or the config itself."""

import json
import queue
import re
import threading
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from meshsweep.errors import InputError, suggestion
from meshsweep.spec.library.reading import changed_config, library_presets, read_with_library
from meshsweep.spec.models.anatomy import refuse
from meshsweep.spec.models.constants import UNKNOWN, Constants
from meshsweep.spec.models.families import FAMILIES, PRESETS, columns_of, make_shape
from meshsweep.spec.models.llama_configs import EXPERT_COUNTS, MODEL_TYPES
from meshsweep.spec.models.shape import Pooling, Positions, Shape
from meshsweep.spec.records import from_plain
from meshsweep.spec.settings.constants import ModelConstants
from meshsweep.spec.settings.validation import Section, shown, validate
from meshsweep.spec.settings.values import Count, Index
from meshsweep.spec.settings.yaml_file import read_mapping
from meshsweep.text import read_text

_TEXT_MODELS = ("text_config", "llm_config", "language_config")
_TOWERS = "its towers for images or sound; only the text model counts"
HUB_ID = re.compile(r"\w[\w.-]*/[\w.-]+(?:@\w[\w./-]*)?")
_HUB_WAIT_S = 20


class ModelShape(Section):
    """A model given by its shape. It may also hold its constants, and `seq_len`, `decoder_seq_len` and `dtype`."""

    name: str | None = None
    """The `model` column. By default, the experiment's name."""
    base: str | None = None
    """A preset, a `config.json` or a hub id, whose values the other keys override."""
    family: str | None = None
    """`llama` (the default), `gpt`, `t5` or `vit`."""
    num_hidden_layers: Count | None = None
    """Transformer layers; for T5, the encoder's."""
    hidden_size: Count | None = None
    """Width of the residual stream."""
    num_attention_heads: Count | None = None
    """Query heads."""
    num_key_value_heads: Count | None = None
    """Key and value heads. By default, as many as query heads."""
    head_dim: Count | None = None
    """Width of a head. By default, `hidden_size / num_attention_heads`."""
    intermediate_size: Count | None = None
    """Width of the feed-forward layer."""
    vocab_size: Count | None = None
    """Tokens in the vocabulary; for a ViT, classes (by default 1000)."""
    tie_word_embeddings: bool | None = None
    """Whether the output head shares the embedding's weights. By default, only for GPT and T5."""
    max_position_embeddings: Count | None = None
    """GPT: learned positions. There are never fewer than `seq_len`."""
    num_decoder_layers: Count | None = None
    """T5: by default, as many as the encoder has."""
    gated_ffn: bool | None = None
    """T5: the gated feed-forward layer of version 1.1."""
    image_size: Count | None = None
    """ViT: pixels along a side."""
    patch_size: Count | None = None
    """ViT: pixels along a side of a patch."""
    image_dims: Literal[2, 3] | None = None
    """ViT: 2 (the default), or 3 for volumes."""
    image_aspect: Count | None = None
    """ViT: how many times longer the last side is."""
    num_channels: Count | None = None
    """ViT: by default 3."""
    pooling: Pooling | None = None
    """ViT: by default `class_token`."""
    positions: Positions | None = None
    """ViT: by default `learned`."""
    num_experts: Index | None = None
    """Routed experts in a layer. This key and those below are for the `llama` family."""
    num_experts_per_tok: Index | None = None
    """The experts that each token is sent to."""
    moe_intermediate_size: Index | None = None
    """Width of one routed expert. By default, `intermediate_size`."""
    shared_expert_intermediate_size: Index | None = None
    """Width of all shared experts together."""
    num_dense_layers: Index | None = None
    """Leading layers that have no experts."""
    q_lora_rank: Index | None = None
    """Latent attention: width of the compressed queries. By default they are not compressed."""
    kv_lora_rank: Index | None = None
    """Width of the compressed keys and values. It makes attention latent, and needs the next three keys."""
    qk_nope_head_dim: Index | None = None
    """Latent attention: the part of a head's queries and keys that has no position."""
    qk_rope_head_dim: Index | None = None
    """Latent attention: their rotary part."""
    v_head_dim: Index | None = None
    """Latent attention: width of a head's values."""
    sliding_window: Index | None = None
    """The positions that a query sees, its own included."""
    sliding_window_layers: Index | None = None
    """How many layers have that window. By default, all."""
    qkv_bias: bool | None = None
    """Biases on the projections of queries, keys and values."""
    qk_norm: bool | None = None
    """A norm on each head's queries and keys."""
    attention_out_bias: bool | None = None
    """A bias on attention's output."""
    mlp_bias: bool | None = None
    """Biases in the feed-forward layers, the experts and the router."""
    post_norms: bool | None = None
    """Gemma's second norm, after attention and after the feed-forward."""
    qk_norm_across_heads: bool | None = None
    """OLMo 2's `qk_norm`, with weights for every head."""
    attention_sinks: bool | None = None
    """gpt-oss's learned logit for each head."""
    shared_expert_gate: bool | None = None
    """Qwen2-MoE's gate on the shared experts."""
    sigmoid_router: bool | None = None
    """DeepSeek-V3's scores for experts, in place of a softmax."""
    mtp_layers: Index | None = None
    """The depths of multi-token prediction that are trained. By default none, whatever the model was trained with."""
    layer_stack: str | None = None
    """Written by meshsweep: [the layers](../docs/models.md#in-a-row), where the keys above cannot describe them."""


class InlineModel(ModelConstants, ModelShape):
    """A model given by its shape and its constants."""


@dataclass(frozen=True)
class Model:
    name: str  # empty where the experiment's name stands in
    shape: Shape
    left_out: tuple[str, ...] = field(default=(), compare=False)  # what its source has beyond the shape
    constants: Constants = UNKNOWN


def name_of(given: object) -> str:
    """The name of a model that is given as a preset, a file or a hub id."""
    path = Path(str(given).partition("@")[0])
    return path.absolute().parent.name if path.name == "config.json" else re.sub(r"\.(json|ya?ml)$", "", path.name)


def find_model(given: Any, folder: Path) -> Model:
    """`folder` is where the config lies; a relative path is looked for there and in the working directory."""
    if isinstance(given, Mapping):
        return _from_shape(given, folder)
    if not isinstance(given, str) or not given:
        raise InputError(f"expected a preset, a config.json, a hub id or a shape, not {shown(given)}")
    for name, shape in PRESETS.items():
        if name.lower() == given.lower():
            family = FAMILIES[shape.family]
            constants = _constants_of(family.constants_of_presets.get(name, {}), shape)
            return Model(name, shape, tuple(family.left_out_of_presets.get(name, ())), constants)
    for name, keys in library_presets().items():
        if name.lower() == given.lower():
            return replace(_from_shape(keys["model"], folder), name=name, left_out=tuple(keys["left_out"]))
    for path in (Path(given).expanduser(), folder / given):
        file = path / "config.json" if path.is_dir() else path
        if file.is_file():
            name = file.absolute().parent.name if file.name == "config.json" else file.stem
            return _from_file(name, file)
    if given.endswith((".json", ".yaml", ".yml")) or given.startswith(("/", ".", "~")):
        raise InputError(f"{given}: no such file")
    if HUB_ID.fullmatch(given):
        return _from_file(given.partition("@")[0].split("/")[1], _download_config(given))
    raise InputError(
        f"{given} is no preset, file or hub id (owner/name); {suggestion(given, [*PRESETS, *library_presets()])}"
    )


def _constants_of(values: Mapping[str, Any], shape: Shape) -> Constants:
    return from_plain(Constants, values).settled_for(shape)


def _inherited_constants(base: Model, shape: Shape) -> dict[str, Any]:
    """The base's lists of layers hold only while the shape still has those layers."""
    values, layers = asdict(base.constants), base.shape.num_hidden_layers
    counted_by = {"windowed_layers": "sliding_window_layers", "dense_layers": "num_dense_layers"}
    for name, count in counted_by.items():
        if (shape.num_hidden_layers, getattr(shape, count)) != (layers, getattr(base.shape, count)):
            del values[name]
    if listed := set(base.constants.layers_without_rope):
        values["layers_without_rope"] = [index for index in range(shape.num_hidden_layers) if index % layers in listed]
    return values


def _of_library(values: Mapping[str, Any], base: Shape) -> dict[str, Any]:
    """The keys that change a model which the library builds, so that it must be read again."""
    return {key: value for key, value in values.items() if key != "mtp_layers" and value != getattr(base, key)}


def _from_shape(given: Mapping[str, Any], folder: Path) -> Model:
    inline = validate(InlineModel, given)
    values = inline.model_dump(exclude_none=True, exclude={"name", "base", *ModelConstants.model_fields})
    constants = inline.model_dump(exclude_none=True, include=set(ModelConstants.model_fields))
    below, found = {}, find_model(inline.base, folder) if inline.base else None
    if found and found.constants.library_config and (changes := _of_library(values, found.shape)):
        try:
            found = _any_model(changed_config(found.constants.library_config, changes))
        except ValueError as error:
            raise InputError(str(error)) from None
    if found:
        base = found.shape
        below = {column: getattr(base, column) for column in columns_of(base.family)}
        # What the base only derived follows the new values.
        if base.head_dim * base.num_attention_heads == base.hidden_size:
            del below["head_dim"]
        if base.num_key_value_heads == base.num_attention_heads:
            del below["num_key_value_heads"]
        if base.moe_intermediate_size == base.intermediate_size:
            del below["moe_intermediate_size"]
        if base.sliding_window_layers and (layers := inline.num_hidden_layers):
            below["sliding_window_layers"] = -(-layers * base.sliding_window_layers // base.num_hidden_layers)
    try:
        shape = make_shape(below | values)
        settled = _constants_of((_inherited_constants(found, shape) if found else {}) | constants, shape)
    except ValueError as error:
        raise InputError(str(error)) from None
    if foreign := [key for key in values if key not in columns_of(shape.family)]:
        raise InputError(f"{foreign[0]} means nothing to a {shape.family} model; remove it, or set family")
    if FAMILIES[shape.family].reads_images and (
        shape.tie_word_embeddings or not (shape.image_size and shape.patch_size)
    ):
        raise InputError("a model of images needs image_size and patch_size, and has no embeddings to tie")
    left_out = [name for name in (found.left_out if found else ()) if not (shape.mtp_layers and "multi-token" in name)]
    return Model(inline.name or "", shape, tuple(left_out), settled)


def _is_listed(model_type: object) -> bool:
    return any(model_type in family.model_types for family in FAMILIES.values())


def _listed_type(config: Mapping[str, Any]) -> str | None:
    """The config's `model_type` if we have an entry for it, or else the type of a known class in `architectures`."""
    if _is_listed(own := config.get("model_type", "llama")):
        return str(own)
    names = str(config.get("architectures")).lower()
    return next((kind for kind in MODEL_TYPES if f"'{kind.replace('_', '')}forcausallm'" in names), None)


def _any_model(config: Mapping[str, Any]) -> Model:
    if not isinstance(config.get("model_type", ""), str):
        raise ValueError(f"model_type must be a name, not {shown(config['model_type'])}")
    if str(config.get("model_type")).endswith("_assistant"):
        raise ValueError("it is a draft model, which reads another model's keys and values")
    inner: dict[str, Any] = next((config[key] for key in _TEXT_MODELS if isinstance(config.get(key), dict)), {})
    if "model_type" in inner and not _is_listed(config.get("model_type")):
        # The output head belongs to the outer model.
        text = _any_model(inner | {key: config[key] for key in config.keys() & {"tie_word_embeddings"}})
        return replace(text, left_out=(_TOWERS, *text.left_out))
    if listed := _listed_type(config):
        return model_in({**config, "model_type": listed} if "model_type" in config else config)
    keys, left_out = read_with_library(config)
    return replace(_from_shape(keys, Path()), left_out=(*[_TOWERS] * bool(inner), *left_out))


def _from_file(name: str, path: Path) -> Model:
    """A Hugging Face config, or a shape as an experiment would give it."""
    if path.suffix in (".yaml", ".yml"):
        given = read_mapping(path)
    else:
        try:
            given = json.loads(read_text(path, limit_mib=4))
        except (ValueError, RecursionError) as error:
            raise InputError(f"{path}: not JSON: {error}") from None
    try:
        if not isinstance(given, dict):
            raise ValueError("expected a mapping; is this a model's config.json?")
        if "model_type" in given or (path.suffix == ".json" and not given.keys() <= InlineModel.model_fields.keys()):
            return replace(_any_model(given), name=name)
        if (base := str(given.get("base", ""))).endswith((".yaml", ".yml")) or Path(base).name == path.name:
            raise ValueError("base must be a preset, a config.json or a hub id")
        return _from_shape({"name": name, **given}, path.parent)
    except (InputError, ValueError) as error:
        raise InputError(f"{path}: {error}") from None
    except RecursionError:
        raise InputError(f"{path}: its configs are nested too deeply, or name each other") from None


def model_in(config: Mapping[str, Any]) -> Model:
    """The model in a Hugging Face config of a known `model_type`. Raises InputError or ValueError."""
    name = next(name for name in FAMILIES if config.get("model_type", "llama") in FAMILIES[name].model_types)
    if name != "llama":
        refuse(config, *EXPERT_COUNTS)
    family = FAMILIES[name]
    values = family.from_hugging_face(config)
    columns = {column: values.get(column) for column in columns_of(name)}
    model = _from_shape(columns | family.constants_in(config) | {"family": name}, Path())
    return replace(model, left_out=tuple(family.left_out_of(config)))


def _download_config(given: str) -> Path:
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    hub_id, _, revision = given.partition("@")
    outcome: queue.SimpleQueue[str | Exception] = queue.SimpleQueue()

    def fetch() -> None:
        try:
            # The cached copy wins, so that a sweep keeps its shape and resumes without a network.
            cached = try_to_load_from_cache(hub_id, "config.json", revision=revision or None)
            is_cached = isinstance(cached, str)
            outcome.put(str(cached if is_cached else hf_hub_download(hub_id, "config.json", revision=revision or None)))
        except Exception as error:
            outcome.put(error)

    # When the hub limits the rate, its client waits for as long as it is told to.
    threading.Thread(target=fetch, daemon=True).start()
    try:
        found = outcome.get(timeout=_HUB_WAIT_S)
    except queue.Empty:
        found = TimeoutError()
    if isinstance(found, str):
        return Path(found)
    raise InputError(f"{given} is no file, and the Hugging Face hub gave no config.json: {_hub_advice(found)}")


def _hub_advice(error: Exception) -> str:
    status = getattr(getattr(error.__cause__ or error, "response", None), "status_code", None)
    status = status or getattr(getattr(error, "response", None), "status_code", None)
    if isinstance(error, TimeoutError) or status == 429:
        return "it is slow, or limits the rate of requests; try again later, or give a file"
    if type(error).__name__ == "RevisionNotFoundError":
        return "the model has no such revision"
    if status in (401, 403, 404) or (isinstance(error, ValueError) and not isinstance(error, OSError)):
        return "check the name, export HF_TOKEN for a gated model, or give a file"
    return "it cannot be reached from here, or HF_HUB_OFFLINE is set; download the file elsewhere, and give its path"
