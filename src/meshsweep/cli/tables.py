"""Commands that make, show and compare run tables."""

from pathlib import Path
from typing import Annotated

import typer

from meshsweep.cli.advising import Columns, Gpus, Model, Variables, supplied_by
from meshsweep.cli.output import Batch, Output, say, show, warn
from meshsweep.errors import InputError
from meshsweep.files import refuse_to_overwrite

app = typer.Typer()

OptionalSystem = Annotated[
    str | None,
    typer.Option(help="The preset or file that describes where they ran, for MFU and headroom.", show_default=False),
]


def _say_left_out(path: Path, why: str) -> None:
    warn(f"{path} is left out: {why}")


@app.command("import")
def import_(
    paths: Annotated[
        list[Path],
        typer.Argument(
            metavar="PATH...", help="Tables, results trees, logs, folders of logs, or a job's script or config."
        ),
    ],
    system: OptionalSystem = None,
    gpus: Gpus = None,
    model: Model = None,
    var: Variables = None,
    columns: Columns = None,
    output: Output = None,
) -> None:
    """Make a run table of older results, of logs, or of a job's launch script or config."""
    from meshsweep.importing.jobs import is_job
    from meshsweep.importing.sources import import_rows
    from meshsweep.results.words import status_counts
    from meshsweep.spec.settings.system import load_system
    from meshsweep.spec.tables.columns import BRIEF_RESULT
    from meshsweep.spec.tables.csv_files import run_table_columns, versioned

    batch, described = Batch(), load_system(system) if system else None
    supplied, jobs = supplied_by(gpus, model, var, columns), [str(path) for path in paths if is_job(path)]
    if (gpus or model or var or columns) and not jobs:
        raise InputError("--gpus, --model, --var and --set complete a job's script or config, and none is given")
    refuse_to_overwrite(output, *map(Path, jobs))
    rows = [row for path in paths for row in import_rows(path, described, batch.fail, _say_left_out, supplied)]
    for row in (row for row in rows if row.get("doubt") and row.get("source") in jobs):
        warn(f"{row['source']}: {row['doubt']}")
    if rows:
        doubtful = sum("doubt" in row for row in rows)
        batch.show(versioned(rows), run_table_columns(rows), output, BRIEF_RESULT)
        say(
            f"{len(rows)} runs: {status_counts(rows)}."
            + (f" {doubtful} are doubtful; see the column doubt." if doubtful else "")
        )
    batch.end()


@app.command()
def report(
    table: Annotated[Path, typer.Argument(metavar="RUNS.csv", help="A run table.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="The page to write.")] = Path("report.html"),
    system: OptionalSystem = None,
    figures: Annotated[
        Path | None, typer.Option(help="A folder to save the figures in as well.", show_default=False)
    ] = None,
    train_tokens: Annotated[
        str | None,
        typer.Option(metavar="COUNT", help="Such as 15T, for the days and the cost of a training.", show_default=False),
    ] = None,
) -> None:
    """Write the HTML report of any run table, measured or predicted."""
    from meshsweep import api

    say(f"Report: {api.report(table, output, system=system, figures=figures, train_tokens=train_tokens)}")


@app.command()
def compare(
    old: Annotated[Path, typer.Argument(help="A results folder or a run table.")],
    new: Annotated[Path | None, typer.Argument(help="Another.", show_default=False)] = None,
    output: Output = None,
    system: Annotated[
        list[str] | None, typer.Option(help="Give two, to predict one table on both.", show_default=False)
    ] = None,
) -> None:
    """List what got slower, faster or broken beyond noise, or compare two systems. Exits 1 on a measured regression."""
    from meshsweep.commands import comparing
    from meshsweep.results.comparison import COMPARISON_COLUMNS
    from meshsweep.table.source import Source

    found = comparing.compare(Source(old), Source(new) if new else None, systems=system or (), warn=warn)
    figures = ("old_status", "new_status", "ratio") if found.has_predictions else ("change_pct", "noise_pct", "cause")
    show(found.changes, COMPARISON_COLUMNS, output, ("change", "model", "gpus", "layout", *figures))
    say(found.words)
    raise typer.Exit(1 if found.regressions else 0)
