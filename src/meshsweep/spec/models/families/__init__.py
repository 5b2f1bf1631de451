"""Model families. Each file here holds one, as `FAMILY`, and is found by itself."""

import functools
import importlib
import pkgutil
from collections.abc import Mapping
from dataclasses import fields
from typing import Any

from meshsweep.errors import suggestion
from meshsweep.spec.models.anatomy import Anatomy, Family
from meshsweep.spec.models.shape import LLAMA_OPTIONS, Shape
from meshsweep.spec.models.stack import stack_in
from meshsweep.spec.records import from_plain

FAMILIES: dict[str, Family] = {
    module.name: importlib.import_module(f"{__name__}.{module.name}").FAMILY
    for module in pkgutil.iter_modules(__path__)
}
PRESETS = {name: shape for family in FAMILIES.values() for name, shape in family.presets.items()}

_BESIDE_A_STACK = ("sigmoid_router", "mtp_layers", "layer_stack")
_OPTIONAL = {column for family in FAMILIES.values() for column in family.own_columns}


@functools.cache
def columns_of(family: str) -> tuple[str, ...]:
    return tuple(f.name for f in fields(Shape) if f.name not in _OPTIONAL or f.name in FAMILIES[family].own_columns)


@functools.cache
def anatomy_of(shape: Shape) -> Anatomy:
    return FAMILIES[shape.family].anatomy(shape)


def _summary_of_stack(values: Mapping[str, Any]) -> dict[str, Any]:
    stack = stack_in(values["layer_stack"], values["hidden_size"])
    own = stack.columns()
    for name in (name for name in (*own, *LLAMA_OPTIONS) if name not in _BESIDE_A_STACK):
        if values.get(name) and values[name] != own.get(name):
            raise ValueError(f"{name} is {values[name]}, but layer_stack gives {own.get(name) or 'none'}")
    return own | {"layer_stack": stack.text}


def make_shape(given: Mapping[str, Any]) -> Shape:
    """From shape columns, of which the other families' sizes are ignored. Raises ValueError."""
    name = given.get("family") or "llama"
    if name not in FAMILIES:
        raise ValueError(f"{name} is no family; {suggestion(name, FAMILIES)}")
    family = FAMILIES[name]
    values = {**family.defaults, **{key: given[key] for key in columns_of(name) if given.get(key) is not None}}
    if family.has_decoder:
        values.setdefault("num_decoder_layers", values.get("num_hidden_layers"))
    if values.get("layer_stack") and values.get("hidden_size"):
        values |= _summary_of_stack(values)
    if missing := [f.name for f in fields(Shape)[:5] if not values.get(f.name)]:
        raise ValueError(f"{missing[0]} is missing")
    shape = from_plain(Shape, values)
    if anatomy_of(shape).positions == "rotary" and shape.rotary_dim % 2 and not shape.layer_stack:
        column = "qk_rope_head_dim" if shape.kv_lora_rank else "head_dim"
        raise ValueError(f"rotary embeddings need an even {column}, not {shape.rotary_dim}")
    if name != "llama" and (foreign := [column for column in LLAMA_OPTIONS if given.get(column)]):
        raise ValueError(f"{foreign[0]} needs family llama")
    return shape
