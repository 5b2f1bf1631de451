"""How a run becomes a config file and a command, one file a trainer."""

import functools
import importlib.metadata

from meshsweep.errors import InputError, suggestion
from meshsweep.trainers.base import Trainer

ENTRY_POINT_GROUP = "meshsweep.trainers"
_BUILT_IN = {
    name: f"meshsweep.trainers.{name}:{name.title()}"
    for name in ("native", "nanotron", "megatron", "torchtitan", "command")
}


@functools.cache
def find_trainer(name: str) -> Trainer:
    if name in _BUILT_IN:
        entry = importlib.metadata.EntryPoint(name, _BUILT_IN[name], ENTRY_POINT_GROUP)
    else:
        plugins = importlib.metadata.entry_points(group=ENTRY_POINT_GROUP)
        if name not in plugins.names:
            raise InputError(f"{name} is no trainer; {suggestion(name, [*_BUILT_IN, *plugins.names])}")
        entry = plugins[name]
    trainer: Trainer = entry.load()()
    return trainer
