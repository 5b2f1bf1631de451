"""The systems that commands and programs hand in."""

import os
from collections.abc import Mapping
from typing import Any

from meshsweep.errors import InputError
from meshsweep.predict.machine import is_cpu, missing_for_time, require_figures
from meshsweep.spec.models.shape import Precision
from meshsweep.spec.settings.system import System, load_system

AnySystem = str | os.PathLike[str] | Mapping[str, Any] | System


def as_system(given: AnySystem) -> System:
    if isinstance(given, System):
        return given
    return load_system(given if isinstance(given, Mapping) else os.fspath(given))


def described_system(given: AnySystem) -> System:
    """The system. Raises InputError if it lacks the figures that a prediction needs."""
    system = as_system(given)
    require_figures(system)
    return system


def with_explicit_device(system: System) -> System:
    """The system with `cpu` or `cuda` as its device, in place of `auto`."""
    return system.model_copy(update={"device": "cpu" if is_cpu(system) else "cuda"})


def require_time_figures(system: System, precision: Precision) -> None:
    if missing := missing_for_time(system, precision):
        raise InputError(
            f"system {system.name} lacks {missing}; name a GPU's preset, a fitted system or a results folder"
        )
