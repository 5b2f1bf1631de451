"""The layers and the ends of the library's model, as a stack."""

import re
from typing import Any

import torch

from meshsweep.spec.library.building import Built
from meshsweep.spec.library.parts import part_of
from meshsweep.spec.library.weights import ModuleWeights, is_norm, norms_in
from meshsweep.spec.models.block import Block
from meshsweep.spec.models.stack import Stack

# Some layers hold the pieces of a part directly.
_LOOSE = (r"fc[12]", r"router|experts", r"per_layer_(input_gate|projection)")
_TOWERS = re.compile(r"vision|visual|image|audio|multi_modal")
_POSITIONS = re.compile(r"(.*\.)?(wpe|embed_positions|positions?_embed\w*)\.weight")
_OF_HEAD = re.compile(r"(.*\.)?(hc_head\.hc_(fn|base|scale)|lm_head\.bias)")
_OF_LAYER_EMBEDDINGS = re.compile(r"(.*\.)?(embed_tokens_per_layer|per_layer_model_projection)\.weight")


def _modules_of_parts(layer: Any, place: str, config: Any, has_rotary: bool) -> list[ModuleWeights]:
    children = {name: each for name, each in layer.named_children() if list(each.parameters()) and not is_norm(each)}
    found, seen = [], set()
    for name, child in children.items():
        title = f"{place}.{name} ({type(child).__name__})"
        if re.search("cross|encoder", name):
            raise ValueError(f"{title} is not recognised: it attends to another sequence")
        if pattern := next((each for each in _LOOSE if re.fullmatch(each, name)), None):
            module, prefix = layer, rf"({pattern})\..*"
        else:
            # A module may only wrap the real one.
            inner = list(child.children())
            module = (
                inner[0]
                if len(inner) == 1 and list(inner[0].children()) and not list(child.parameters(False))
                else child
            )
            prefix = ".*"
        if not name.endswith("_hc") and (id(module), prefix) not in seen:
            seen.add((id(module), prefix))
            weights = {key: each for key, each in module.named_parameters() if re.fullmatch(prefix, key)}
            norms = {key: size for key, size in norms_in(module).items() if re.fullmatch(prefix, key)}
            found.append(ModuleWeights(title, module, config, config.hidden_size, weights, norms, has_rotary))
    return found


def _block(layer: Any, place: str, config: Any, kind: str, has_rotary: bool) -> Block:
    for name, _ in layer.named_parameters(recurse=False):
        raise ValueError(f"{place}.{name} ({type(layer).__name__}) is not recognised: no part has such a weight")
    modules = _modules_of_parts(layer, place, config, has_rotary)
    # The library may define the feed-forward first, but runs the mixer first.
    parts = tuple(sorted((part_of(each, kind) for each in modules), key=lambda part: not part.is_mixer))
    if not parts:
        raise ValueError(f"{place} ({type(layer).__name__}) is not recognised: it has no mixer and no feed-forward")
    norms = [size for name, size in norms_in(layer).items() if "." not in name]
    size, has_post_norms = max(norms, default=0), len(norms) >= 2 * len(parts)
    others = sum(norms) - size * len(parts) * (1 + has_post_norms) + sum(each.spare for each in modules)
    streams = config.hc_mult if any(name.endswith("_hc") for name, _ in layer.named_children()) else 1
    return Block(parts, size, has_post_norms, others, streams)


def _ends(built: Built, layers_name: str) -> tuple[int, int]:
    """The weights beside the embedding's table, and those beside the head's matrix."""
    model, counts = built.model, [0, 0]
    tables = [model.get_input_embeddings(), model.get_output_embeddings() if built.has_head else None]
    norms = norms_in(model)
    for name, weight in model.named_parameters():
        is_table = any(table is not None and weight is table.weight for table in tables)
        if (
            is_table
            or name.startswith(f"{layers_name}.")
            or _TOWERS.search(name)
            or _OF_LAYER_EMBEDDINGS.fullmatch(name)
        ):
            continue
        owner = name.rpartition(".")[0]
        if not (owner in norms or _POSITIONS.fullmatch(name) or _OF_HEAD.fullmatch(name)):
            kind = type(model.get_submodule(owner)).__name__
            raise ValueError(f"{name.removesuffix('.weight')} ({kind}) is not recognised: no part has such a weight")
        counts[not _POSITIONS.fullmatch(name)] += weight.numel()
    return counts[0], counts[1]


def text_parameters(built: Built) -> int:
    """The library's own count, without the towers for images and sound."""
    count = sum(weight.numel() for name, weight in built.model.named_parameters() if not _TOWERS.search(name))
    lacks_head = not (built.has_head or built.config.tie_word_embeddings)
    return int(count + lacks_head * built.model.get_input_embeddings().weight.numel())


def has_towers(built: Built) -> bool:
    return any(_TOWERS.search(name) for name, _ in built.model.named_parameters())


def stack_of_modules(built: Built) -> Stack:
    """Raises ValueError, with the name of the first module that is none of our parts."""
    config, modules = built.config, built.model.named_modules()
    lists = [
        (name, each) for name, each in modules if isinstance(each, torch.nn.ModuleList) and not _TOWERS.search(name)
    ]
    if not lists:
        raise ValueError("it has no list of layers")
    name, layers = max(lists, key=lambda pair: sum(weight.numel() for weight in pair[1].parameters()))
    if not hasattr(config, "hidden_size"):
        raise ValueError("it has no one hidden_size")
    kinds = getattr(config, "layer_types", None) or [""] * len(layers)
    blocks, has_rotary = (
        [],
        any("Rotary" in type(each).__name__ or hasattr(each, "rotary_dim") for each in built.model.modules()),
    )
    for index, (layer, kind) in enumerate(zip(layers, kinds, strict=False)):
        # Where the layers differ in their sizes, each has a config of its own.
        own = config.per_layer_config[index] if getattr(config, "is_heterogeneous", False) else config
        blocks.append(_block(layer, f"{name}.{index}", own, kind, has_rotary))
    return Stack(tuple(blocks), *_ends(built, name))
