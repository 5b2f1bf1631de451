"""The command that turns a row into a job for a real training."""

import shlex
from pathlib import Path
from typing import Annotated, Any

import typer

from meshsweep.cli.output import say
from meshsweep.errors import InputError

app = typer.Typer()


def _option(help_text: str, *names: str, metavar: str | None = None) -> Any:
    return typer.Option(*names, help=help_text, metavar=metavar, show_default=False)


def _trainer_options(words: list[str]) -> dict[str, str]:
    if wrong := [word for word in words if "=" not in word]:
        raise InputError(f"--option: expected KEY=VALUE, not {wrong[0]}")
    return {key: value for key, _, value in (word.partition("=") for word in words)}


@app.command()
def export(
    table: Annotated[Path, typer.Argument(metavar="RUNS.csv", help="A run table, or a results folder.")],
    run: Annotated[str, _option("A run_name, or a row's number from 1.", metavar="NAME")],
    output: Annotated[Path | None, _option("The folder to write.", "--output", "-o", metavar="DIR")] = None,
    flags: Annotated[bool, _option("Only print the layout, as the trainer spells it.", "--flags")] = False,
    trainer: Annotated[str | None, _option("Export the layout for this trainer, and not the row's.")] = None,
    config: Annotated[Path | None, _option("A config with your cluster and trainer_options.", metavar="FILE")] = None,
    experiment: Annotated[str | None, _option("The config's experiment, if several would do.")] = None,
    option: Annotated[
        list[str] | None, _option("One of trainer_options. May be repeated.", metavar="KEY=VALUE")
    ] = None,
    system: Annotated[str | None, _option("A preset or a YAML file. By default, the config's or the row's.")] = None,
    scheduler: Annotated[str | None, _option("slurm or pbs. By default, the sweep's, or slurm.")] = None,
    steps: Annotated[int | None, _option("Of the training. By default, from train_tokens or your base config.")] = None,
    time_limit: Annotated[str | None, _option("Of the job: minutes, 48h or 2-00:00:00.")] = None,
    model: Annotated[
        str | None, _option("A preset, config.json or hub id, for a row that does not know its model's constants.")
    ] = None,
    weights: Annotated[
        str | None,
        _option("A checkpoint to start from, as the job sees it. For transformers, also a hub id.", metavar="DIR"),
    ] = None,
    anyway: Annotated[bool, _option("Write a job that is unlikely to fit.", "--anyway")] = False,
    force: Annotated[bool, _option("Overwrite files that you have edited.", "--force")] = False,
) -> None:
    """Write a row's trainer config and job script for a real training. They run without meshsweep."""
    from meshsweep.commands import exporting
    from meshsweep.table.source import Source

    if flags == bool(output):
        raise InputError("give either -o DIR, for the job's files, or --flags")
    choices = exporting.Choices(
        trainer,
        config,
        experiment,
        _trainer_options(option or []),
        system,
        scheduler,
        steps,
        time_limit,
        model,
        weights,
        anyway,
    )
    if not output:
        print(exporting.layout_flags(Source(table), run, choices))
        return
    done = exporting.export(Source(table), run, output, choices, force)
    say(f"{done.title}\nWrote {', '.join(done.files)} to {output}.")
    for note in done.notes:
        say(f"Note: {note}")
    if done.blanks:
        say("The job does not start until these are filled in:")
    for blank in done.blanks:
        say(f"  {output / blank.file}:{blank.line}: {blank.mark}  {blank.hint}".rstrip())
    say(f"Submit it with: cd {shlex.quote(str(output))} && {done.submit}")
