"""The tables and systems that commands and programs hand in."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from meshsweep.predict.machine import require_figures
from meshsweep.spec.run import Row, Run
from meshsweep.spec.settings.system import System, load_system
from meshsweep.table.run_table import fill_in, read_run_table, runs_of
from meshsweep.table.spreadsheet import Sheet

AnySystem = str | os.PathLike[str] | Mapping[str, Any] | System
Warn = Callable[[str], None]


@dataclass(frozen=True)
class Source:
    """A run table in a file, or in `text`. The path then only names it in messages."""

    path: Path
    text: str | None = None

    def read(self, ignoring_results: bool = False) -> Sheet:
        return read_run_table(self.path, ignoring_results, self.text)

    def planned(self) -> tuple[Sheet, list[Run | None]]:
        """Its result columns stay text. A row that describes no run gives None."""
        sheet = self.read(ignoring_results=True)
        return sheet, runs_of(sheet)

    def measured(self, warn: Warn, candidates: Sequence[Row] = ()) -> list[tuple[Run, Row]]:
        """Columns of the model that it lacks are taken from `candidates`."""
        sheet = self.read()
        fill_in(sheet, candidates)
        runs = runs_of(sheet) if sheet.rows else []
        warn_of_problems(sheet, warn)
        return [(run, row) for run, row in zip(runs, sheet.rows, strict=True) if run]


def warn_of_problems(sheet: Sheet, warn: Warn) -> None:
    if sheet.problems:
        first = min(sheet.problems)
        warn(f"{sheet.error(first, sheet.problems[first])} ({len(sheet.problems)} rows are left out)")


def as_system(given: AnySystem) -> System:
    if isinstance(given, System):
        return given
    return load_system(given if isinstance(given, Mapping) else os.fspath(given))


def described_system(given: AnySystem) -> System:
    """One that has the figures that a prediction needs."""
    system = as_system(given)
    require_figures(system)
    return system
