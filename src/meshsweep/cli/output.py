"""Tables go to standard output, and messages to standard error."""

import itertools
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from meshsweep.errors import InputError
from meshsweep.spec.run import Row

Output = Annotated[Path | None, typer.Option("--output", "-o", help="Write to this file.", show_default=False)]
_TERMINAL_ROWS = 2000
_BATCH_ROWS = 5000


def say(message: object) -> None:
    print(message, file=sys.stderr, flush=True)


def warn(message: object) -> None:
    say(f"meshsweep: warning: {message}")


class Batch:
    """A bad file is reported at once; the others are still read, and the command then exits 2."""

    def __init__(self) -> None:
        self.has_failed = False

    def fail(self, error: InputError) -> None:
        say(f"meshsweep: error: {error}")
        self.has_failed = True

    def show(self, rows: Sequence[Row], columns: Sequence[str], output: Path | None, brief: Sequence[str] = ()) -> None:
        """After a failure no output file is written, since a partial table would look complete."""
        if not (self.has_failed and output):
            show(rows, columns, output, brief)
        elif rows:
            say(f"{output} was not written. Without -o, the rows of the other files go to standard output.")

    def end(self) -> None:
        if self.has_failed:
            raise typer.Exit(2)


def show(rows: Iterable[Row], columns: Sequence[str], output: Path | None = None, brief: Sequence[str] = ()) -> None:
    """CSV when piped or written; on a terminal a readable table, of the `brief` columns if there are any."""
    from meshsweep.files import write_atomic
    from meshsweep.spec.tables.csv_files import to_csv

    if output:
        write_atomic(output, to_csv(rows, columns))
    elif sys.stdout.isatty():
        _show_on_terminal(list(itertools.islice(rows, _TERMINAL_ROWS + 1)), brief or columns)
    else:
        remaining, is_first = iter(rows), True
        while (batch := list(itertools.islice(remaining, _BATCH_ROWS))) or is_first:
            sys.stdout.write(to_csv(batch, columns, has_header=is_first))
            is_first = False


def terminal_table(rows: Sequence[Row], columns: Sequence[str]) -> Any:
    from rich.table import Column, Table
    from rich.text import Text

    from meshsweep.report.tables import table_of

    content = table_of(rows, columns)
    headers = [
        Column(Text(name), justify="right" if is_numeric else "left", overflow="fold")
        for name, is_numeric in zip(content.columns, content.is_numeric, strict=True)
    ]
    table = Table(*headers, box=None, pad_edge=False)
    for cells in content.cells:
        table.add_row(*(Text("".join(filter(str.isprintable, cell))) for cell in cells))
    return table


def _show_on_terminal(rows: Sequence[Row], columns: Sequence[str]) -> None:
    from rich.console import Console

    Console().print(terminal_table(rows[:_TERMINAL_ROWS], columns))
    if len(rows) > _TERMINAL_ROWS:
        say(f"Only the first {_TERMINAL_ROWS} rows are shown; pipe the output for all of them.")
