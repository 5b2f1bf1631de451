"""The `meshsweep` command. Each command imports what it needs, so that `--help` is quick."""

import atexit
import gc
import io
import os
import sys
import warnings
from typing import Any

import typer

import meshsweep
from meshsweep.cli import advising, answering, exporting, parsing, predicting, rehearsing, sweeps, tables, watching
from meshsweep.cli.guard import GuardedCommand
from meshsweep.cli.output import warn
from meshsweep.errors import InputError, InputWarning

app = typer.Typer(
    help=meshsweep.__doc__,
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)
for module in (answering, advising, sweeps, watching, tables, predicting, exporting, parsing, rehearsing):
    for command in module.app.registered_commands:
        if not (command.cls and issubclass(command.cls, GuardedCommand)):
            command.cls = GuardedCommand
    app.add_typer(module.app)


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"meshsweep {meshsweep.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: bool = typer.Option(False, "--version", callback=_show_version, help="Show the version."),
) -> None:
    pass


def main() -> None:
    # Large tables are millions of objects without cycles, which the collector would walk again and again.
    gc.set_threshold(500_000)
    atexit.register(gc.freeze)
    if isinstance(sys.stdout, io.TextIOWrapper):
        # Tables are UTF-8, whatever the locale.
        sys.stdout.reconfigure(encoding="utf-8")
    show_warning = warnings.showwarning

    def show_ours_in_one_line(message: Warning | str, *details: Any) -> None:
        warn(message) if isinstance(message, InputWarning) else show_warning(message, *details)

    warnings.showwarning = show_ours_in_one_line  # type: ignore[assignment]
    warnings.simplefilter("default", InputWarning)
    try:
        app(prog_name="meshsweep")
    except BrokenPipeError:
        os._exit(0)
    except InputError as error:
        print(f"meshsweep: error: {error}", file=sys.stderr)
        sys.exit(2)
    except OSError as error:
        print(f"meshsweep: error: {error.filename or ''}: {error.strerror}", file=sys.stderr)
        sys.exit(2)
