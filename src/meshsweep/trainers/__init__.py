"""The trainers, each with its vocabulary, rules, habits and log reader, and how one is found by its name."""

import functools
import importlib.metadata

from meshsweep.errors import InputError, suggestion
from meshsweep.trainers.base import Trainer

ENTRY_POINT_GROUP = "meshsweep.trainers"
BUILT_IN = {
    "native": "native:Native",
    "nanotron": "nanotron.adapter:Nanotron",
    "torchtitan": "torchtitan.adapter:Torchtitan",
    "megatron": "megatron.adapter:Megatron",
    "transformers": "transformers.adapter:Transformers",
    "command": "command:Command",
}


@functools.cache
def find_trainer(name: str) -> Trainer:
    if name in BUILT_IN:
        entry = importlib.metadata.EntryPoint(name, f"{__name__}.{BUILT_IN[name]}", ENTRY_POINT_GROUP)
    else:
        plugins = importlib.metadata.entry_points(group=ENTRY_POINT_GROUP)
        if name not in plugins.names:
            raise InputError(f"{name} is no trainer; {suggestion(name, [*BUILT_IN, *plugins.names])}")
        entry = plugins[name]
    trainer: Trainer = entry.load()()
    return trainer


@functools.cache
def trainer_or_default(name: str) -> Trainer:
    """A table may name a trainer that has no adapter, or whose plug-in is not installed here."""
    try:
        return find_trainer(name)
    except InputError:
        return Trainer()
