"""A run table that a command or a program hands in."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from meshsweep.spec.run import Row, Run
from meshsweep.spec.tables.columns import COLUMNS, RESULT
from meshsweep.table.run_table import checked_run_table, fill_in, read_run_table, runs_of
from meshsweep.table.spreadsheet import Sheet, sheet_of_frame

Warn = Callable[[str], None]


@dataclass(frozen=True, eq=False)
class Source:
    """A run table in a file, or in a DataFrame. The path then only names it in messages."""

    path: Path
    frame: pd.DataFrame | None = None
    keeps_every_row: bool = False  # even a frame's blank ones, so that results go back to the caller by position

    @property
    def is_folder(self) -> bool:
        return self.frame is None and self.path.is_dir()

    def read(self, ignoring_results: bool = False) -> Sheet:
        if self.frame is None:
            return read_run_table(self.path, ignoring_results)
        passed_on = RESULT if ignoring_results else ()
        sheet = sheet_of_frame(self.path, self.frame, COLUMNS, passed_on, self.keeps_every_row)
        return checked_run_table(sheet, ignoring_results)

    def planned(self) -> tuple[Sheet, list[Run | None]]:
        """The sheet, with its result columns as text, and each row's run, or None if it describes none."""
        sheet = self.read(ignoring_results=True)
        return sheet, runs_of(sheet)

    def measured(self, warn: Warn, candidates: Sequence[Row] = ()) -> list[tuple[Run, Row]]:
        """The valid rows with their runs. Missing columns of the model are taken from `candidates`."""
        sheet = self.read()
        fill_in(sheet, candidates)
        runs = runs_of(sheet) if sheet.rows else []
        warn_of_problems(sheet, warn)
        return [(run, row) for run, row in zip(runs, sheet.rows, strict=True) if run]


def warn_of_problems(sheet: Sheet, warn: Warn) -> None:
    if sheet.problems:
        first = min(sheet.problems)
        warn(f"{sheet.error(first, sheet.problems[first])} ({len(sheet.problems)} rows are left out)")
