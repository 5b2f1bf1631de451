"""Commands for a sweep that is running, or has run."""

import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from meshsweep.cli.output import say, show
from meshsweep.errors import InputError, suggestion

if TYPE_CHECKING:
    from meshsweep.display.progress import Progress
    from meshsweep.results.tree import Tree

app = typer.Typer()
_STATUS_LINES = 100
_FOLLOW_EVERY_S = 5

Results = Annotated[Path, typer.Argument(help="The sweep's results folder.")]


@app.command()
def status(
    results: Results = Path("results"),
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Keep it up to date until the sweep ends.")] = False,
    logs: Annotated[str, typer.Option(metavar="STATUS", help="List the logs of this status or cause.")] = "",
) -> None:
    """Show counts by status, cause and GPU count, the jobs in flight, the best so far and parity mismatches."""
    from meshsweep.display.overview import printable
    from meshsweep.display.progress import COUNT_COLUMNS, look_at
    from meshsweep.results.tree import Tree
    from meshsweep.spec.status import STATUS_OF_CAUSE, STATUSES

    if logs and logs not in (known := [*STATUSES, *STATUS_OF_CAUSE]):
        raise InputError(f"--logs: {logs} is no status or cause; {suggestion(logs, known)}")
    tree = Tree(results)
    progress = look_at(tree)
    if logs:
        print(*progress.logs(logs), sep="\n", end="\n" if progress.logs(logs) else "")
        return
    if follow and sys.stdout.isatty():
        progress = _follow_on_terminal(tree, progress)
    while follow and progress.is_going:
        say(progress.words())
        time.sleep(_FOLLOW_EVERY_S)
        progress = look_at(tree)
    show(progress.counts(), COUNT_COLUMNS)
    overview = progress.overview(tree)
    if sys.stdout.isatty():
        from rich.console import Console

        from meshsweep.display.drawing import draw

        Console().print("", draw(overview, _STATUS_LINES))
        lines = progress.remarks()
    else:
        lines = [*progress.words().splitlines(), *overview.lines()]
    for line in lines:
        say(printable(line))


def _follow_on_terminal(tree: "Tree", progress: "Progress") -> "Progress":
    from rich.live import Live

    from meshsweep.display.drawing import draw
    from meshsweep.display.progress import look_at

    with Live(auto_refresh=False, transient=True) as live:
        live.console.show_cursor()
        while progress.is_going:
            began = time.monotonic()
            live.update(draw(progress.overview(tree), live.console.height - 1), refresh=True)
            # A large sweep is many files on a shared file system.
            time.sleep(max(_FOLLOW_EVERY_S, 10 * (time.monotonic() - began)))
            progress = look_at(tree)
    return progress


@app.command()
def summarize(
    results: Results = Path("results"),
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="Another folder to write them to.", show_default=False)
    ] = None,
) -> None:
    """Write the summaries and the report of a sweep as it stands, also while it runs."""
    from meshsweep.commands.summarizing import summarize_now

    say(summarize_now(results, output))


@app.command()
def cancel(results: Results = Path("results")) -> None:
    """Stop a sweep's workflow and cancel its jobs, and no others."""
    from meshsweep.launch import control
    from meshsweep.results.tree import Tree

    say(f"Cancelled {control.cancel(Tree(results))} jobs. The command that started the sweep goes on from here.")


@app.command()
def wandb(
    results: Results = Path("results"),
    project: str = "meshsweep",
    entity: Annotated[str | None, typer.Option(help="A user or a team.", show_default=False)] = None,
    offline: Annotated[
        bool, typer.Option("--offline", help="Only write them, for 'wandb sync' to send later.")
    ] = False,
) -> None:
    """Send a sweep's runs to Weights & Biases. Nothing else ever does."""
    from meshsweep.report.weights_and_biases import send
    from meshsweep.results.tree import Tree

    say(f"{'Wrote' if offline else 'Sent'} {send(Tree(results), project, entity, offline, say)} runs.")
