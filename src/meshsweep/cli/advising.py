"""The command that starts from a user's own job."""

import shlex
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from meshsweep.cli.output import Output, say, show, warn
from meshsweep.errors import InputError
from meshsweep.files import refuse_to_overwrite, write_atomic

if TYPE_CHECKING:
    from meshsweep.advice.advice import Advice
    from meshsweep.importing.jobs import Supplied

app = typer.Typer()

Gpus = Annotated[str | None, typer.Option(metavar="N", help="The job's GPUs, in place of what its files say.")]
Model = Annotated[
    str | None, typer.Option("--model", metavar="MODEL", help="Its model: a preset, a config.json or a hub id.")
]
Variables = Annotated[
    list[str] | None,
    typer.Option(
        "--var", metavar="NAME=VALUE", help="A variable of the script, or its argument as 1=VALUE. May be repeated."
    ),
]
Columns = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="COLUMN=VALUE", help="Any other column of the job. May be repeated."),
]
NewFile = Path | None


def _pairs(option: str, given: Sequence[str] | None) -> dict[str, str]:
    if bad := [pair for pair in given or () if "=" not in pair]:
        raise InputError(f"{option}: expected NAME=VALUE, not {bad[0]}")
    return {name.strip(): value for name, _, value in (pair.partition("=") for pair in given or ())}


def supplied_by(
    gpus: str | None, model: str | None, variables: list[str] | None, columns: list[str] | None
) -> "Supplied":
    from meshsweep.importing.jobs import Supplied

    return Supplied.of(gpus, model, _pairs("--var", variables), _pairs("--set", columns))


def _tell(advice: "Advice", has_tables: bool) -> None:
    from meshsweep.predict.reasons import what_limits
    from meshsweep.report import advice_text

    say("\n".join([advice_text.title(advice), *advice_text.verdict(advice)]))
    if has_tables:
        say("")
        show(parts := advice_text.where_it_goes(advice), list(parts[0]))
    else:
        say(what_limits(advice.case.run, advice.case.as_it_is))
    say(f"\n{advice_text.recommendation(advice)}".rstrip())
    if advice.steps:
        say("The changes in order, each with its gain over those before it:")
    for number, step in enumerate(advice.steps, 1):
        say(f"  {number}. {advice_text.gain(step.speed_ratio):>10}  {step.changes}")
    say("\n".join(advice_text.closing(advice)))


@app.command()
def advise(
    paths: Annotated[
        list[Path],
        typer.Argument(metavar="JOB...", help="A launch script or a config, and any log, traces or nccl-tests output."),
    ],
    system: Annotated[
        str,
        typer.Option("--system", metavar="SYSTEM", help="A preset, a system's file, a results folder or a run table."),
    ],
    gpus: Gpus = None,
    model: Model = None,
    var: Variables = None,
    columns: Columns = None,
    count: Annotated[int, typer.Option("-n", min=1, max=100, help="Layouts in the table, beside the job's.")] = 3,
    patch: Annotated[
        NewFile, typer.Option(metavar="FILE", help="Write a diff that gives the job the first layout.")
    ] = None,
    sweep: Annotated[
        NewFile, typer.Option(metavar="FILE", help="Write the guided sweep that would confirm it.")
    ] = None,
    report: Annotated[NewFile, typer.Option(metavar="FILE", help="Write the advice as an HTML page.")] = None,
    output: Output = None,
) -> None:
    """Say whether your own job fits, where its step goes, and what to change in it."""
    from meshsweep.advice.patch import diff
    from meshsweep.commands.advising import Consultation
    from meshsweep.commands.confirming import sweep_of_advice
    from meshsweep.commands.question import Site

    written = [path for path in (patch, sweep, report, output) if path]
    if len({path.resolve() for path in written}) < len(written):
        raise InputError("two outputs have the same name; give each its own")
    if sweep and sweep.exists():
        raise InputError(f"--sweep: {sweep} is taken; name a new file")
    site = Site.of(system, {})
    found = Consultation.of(paths, site, supplied_by(gpus, model, var, columns), count, warn)
    for path in written:
        refuse_to_overwrite(path, *paths, Path(system), *found.advice.case.job.files.paths)
    on_terminal = sys.stdout.isatty()
    if output or not on_terminal:
        show(*found.table(), output)
    _tell(found.advice, on_terminal)
    if report:
        from meshsweep.report.advice_page import write_advice_page

        write_advice_page(found.advice, report)
        say(f"Report: {report}")
    if patch:
        content, root = diff(found.patched())
        write_atomic(patch, content)
        has_returns = b"\r\n" in content
        elsewhere = f"-d {shlex.quote(str(root))} " * (root != Path.cwd().resolve())
        command = f"patch -p1 {'--binary ' * (has_returns)}{elsewhere}< {shlex.quote(str(patch))}"
        say(f"Wrote {patch}. Apply it with: {command}" if content else f"Wrote {patch}, which is empty.")
    if sweep:
        write_atomic(sweep, sweep_of_advice(found.advice, site, f"results-{sweep.stem}"))
        say(f"Wrote {sweep}. Check it, and start it with: meshsweep run --configfile {shlex.quote(str(sweep))}")
