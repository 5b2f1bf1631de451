"""The report's figures as files, in a folder that may hold the user's own."""

import shutil
from collections.abc import Iterable, Sequence
from pathlib import Path

from meshsweep.errors import InputError
from meshsweep.files import write_atomic
from meshsweep.spec.settings.config import Config

WIDTH_IN, DPI = 9.6, 110
_OF_ANY_SWEEP = (
    *("throughput_and_memory", "memory_frontier", "training_trade", "best_mfu", "scaling", "axis_effects"),
    *("step_breakdown", "predicted_and_measured", "network"),
)


def figure_names(config: Config) -> list[str]:
    """The figures that the report of this config may have."""
    return [
        *_OF_ANY_SWEEP,
        *(f"longest_{name}" for name, experiment in config.experiments.items() if experiment.longest),
        *(f"layer_costs_{name}" for name in config.layer_costs),
        *(f"study_{name}_{kind}" for name in config.studies for kind in ("scaling", "heat_map")),
    ]


def _is_ours(path: Path) -> bool:
    """A PNG header with our width and matplotlib's mark, which an image editor replaces."""
    if not path.is_file():
        return False
    with path.open("rb") as stream:
        header = stream.read(128)
    return int.from_bytes(header[16:20]) == round(WIDTH_IN * DPI) and b"Software\0Matplotlib" in header


def refuse_other_figures(folder: Path, names: Iterable[str]) -> None:
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder}: this is a file, and the figures need a folder of that name; move it")
    for path in (folder / f"{name}.png" for name in names):
        if path.exists() and not _is_ours(path):
            raise InputError(f"{path}: meshsweep did not draw this, and needs the name for a figure; move the file")


def write_figures(folder: Path, pictures: Sequence[tuple[str, bytes]]) -> None:
    refuse_other_figures(folder, (name for name, _ in pictures))
    folder.mkdir(parents=True, exist_ok=True)
    for name, png in pictures:
        write_atomic(folder / f"{name}.png", png)


def _own_figures(folder: Path, config: Config) -> list[Path]:
    """The figures that we drew. A copy under another name counts as the user's."""
    return [path for name in figure_names(config) if _is_ours(path := folder / f"{name}.png")]


def remove_own_figures(folder: Path, config: Config) -> None:
    for path in _own_figures(folder, config):
        path.unlink()


def copy_own_figures(folder: Path, config: Config, target: Path) -> None:
    target.mkdir(parents=True, exist_ok=True)
    for path in _own_figures(folder, config):
        shutil.copyfile(path, target / path.name)
