"""The systems that commands and programs hand in."""

import os
from collections.abc import Mapping
from typing import Any

from meshsweep.predict.machine import require_figures
from meshsweep.spec.settings.system import System, load_system

AnySystem = str | os.PathLike[str] | Mapping[str, Any] | System


def as_system(given: AnySystem) -> System:
    if isinstance(given, System):
        return given
    return load_system(given if isinstance(given, Mapping) else os.fspath(given))


def described_system(given: AnySystem) -> System:
    """One that has the figures that a prediction needs."""
    system = as_system(given)
    require_figures(system)
    return system
