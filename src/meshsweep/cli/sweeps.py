"""Commands that set a sweep up and run it."""

import itertools
import os
import sys
from pathlib import Path
from typing import Annotated, NoReturn

import typer

from meshsweep.cli.output import Output, say, show, warn
from meshsweep.errors import InputError
from meshsweep.files import write_atomic
from meshsweep.launch.profiles import find_profile, workflow_folder
from meshsweep.spec.secrets import refuse_secrets

app = typer.Typer()
_PASS_ON = {"allow_extra_args": True, "ignore_unknown_options": True}
_SNAKEFILE = """\
# The workflow of the installed meshsweep, for plain `snakemake`. It follows an upgrade.
from meshsweep.launch.profiles import workflow_folder

workflow.include(workflow_folder() / "Snakefile", overwrite_default_target=True)
"""

ConfigFiles = Annotated[
    list[Path] | None, typer.Option("--configfile", help="By default, config/config.yaml.", show_default=False)
]
Profile = Annotated[
    str, typer.Option(help="Where the sweep is to run: local, slurm, salloc or pbs, or that profile's path.")
]


def _values_of(option: str, arguments: list[str]) -> list[str]:
    values, is_its_turn = [], False
    for argument in arguments:
        name, _, value = argument.partition("=")
        if argument.startswith("-"):
            is_its_turn = name in (option, f"{option}s")
            values += [value] if is_its_turn and value else []
            is_its_turn &= not value
        elif is_its_turn:
            values.append(argument)
    return values


def _snakemake(arguments: list[str]) -> NoReturn:
    from meshsweep.spec.settings.yaml_file import read_mapping

    # Snakemake reads them first, with a traceback for a bad one, and runs the code in one that asks it to.
    for path in _values_of("--configfile", arguments):
        if "__use_yte__" in read_mapping(Path(path)):
            raise InputError(f"{path}: __use_yte__: unknown key; remove it")
    # Snakemake logs its command line.
    refuse_secrets({"the command line": arguments})
    for index, (before, word) in enumerate(itertools.pairwise(["", *arguments])):
        if before == "--profile" or word.startswith("--profile="):
            option, equals, name = word.partition("=") if before != "--profile" else ("", "", word)
            arguments[index] = f"{option}{equals}{find_profile(name)}"
    snakefile = ["--snakefile", str(workflow_folder() / "Snakefile")]
    os.execv(sys.executable, [sys.executable, "-m", "meshsweep.sweep.brief", *snakefile, *arguments])


@app.command()
def init(folder: Annotated[Path, typer.Argument(metavar="[DIR]")] = Path()) -> None:
    """Write a config, examples, profiles and a Snakefile. Files that exist are kept."""
    source = workflow_folder()
    files = [path for name in ("config", "profiles") for path in sorted((source / name).rglob("*")) if path.is_file()]
    contents = {path.relative_to(source): path.read_bytes() for path in files if path.parent.name != "__pycache__"}
    for name, content in (contents | {Path("Snakefile"): _SNAKEFILE.encode()}).items():
        if (folder / name).exists():
            say(f"kept {folder / name}")
        else:
            write_atomic(folder / name, content)
    say(f"The config is {folder / 'config/config.yaml'}. In {folder.absolute()}, start it with: meshsweep run")


@app.command(context_settings=_PASS_ON, options_metavar="[SNAKEMAKE ARGUMENTS]")
def run(context: typer.Context) -> None:
    """Run the workflow, such as: meshsweep run --configfile sweep.yaml --profile profiles/slurm

    A terminal shows a live display, and a pipe gets a line for each job that ends. --full-output shows Snakemake's
    own messages instead, and -h lists its options.
    """
    _snakemake(context.args)


@app.command()
def plan(
    configfile: ConfigFiles = None,
    profile: Profile = "local",
    left_out: Annotated[bool, typer.Option("--left-out", help="List what is left out, with the reasons.")] = False,
    output: Output = None,
    scripts: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR", help="Write every job's script and config here; nothing is submitted.", show_default=False
        ),
    ] = None,
) -> None:
    """Show the runs of a config, what is left out and why, and the GPU-hours."""
    from meshsweep.commands.planning import Plan
    from meshsweep.spec.settings.loading import load_config
    from meshsweep.spec.tables.columns import BRIEF_PLAN

    found = Plan.of(load_config(configfile or []), profile)
    written = found.write_scripts(scripts) if scripts else 0
    show(*found.table(left_out), output, [*BRIEF_PLAN[:-1], "reason"] if left_out else BRIEF_PLAN)
    say(found.words())
    if scripts:
        say(f"Wrote the scripts of {written:,} jobs to {scripts}.")
    for gap in found.warnings:
        warn(gap)


@app.command(context_settings=_PASS_ON, options_metavar="[RESULTS] [OPTIONS] [SNAKEMAKE ARGUMENTS]")
def retry(
    context: typer.Context,
    status: Annotated[list[str] | None, typer.Option(help="Such as fail or timeout.", show_default=False)] = None,
    cause: Annotated[list[str] | None, typer.Option(help="Such as node_failure.", show_default=False)] = None,
) -> None:
    """Run failed jobs again, and refresh the summaries.

    By default, every failure but running out of device memory. The sweep's own config and scheduler are used, unless
    --configfile or --profile says otherwise.
    """
    from meshsweep.results.tree import Tree
    from meshsweep.spec.settings.loading import DEFAULT_CONFIG, load_config

    arguments = list(context.args)
    results = Path(arguments.pop(0)) if arguments and not arguments[0].startswith("-") else None
    options = {argument.partition("=")[0] for argument in arguments}
    overrides = [f"retry={','.join([*(status or []), *(cause or [])]) or 'failed'}"]
    if results:
        overrides.append(f"results={results}")
    if options & {"--configfile", "--configfiles"}:
        tree = Tree(results or load_config([*map(Path, _values_of("--configfile", arguments))]).config.results_folder)
    else:
        tree = Tree(results or (load_config([]).config.results_folder if DEFAULT_CONFIG.exists() else Path("results")))
        tree.read_config()
        say(f"Using {tree.config}, the config as it was planned. For one that you have changed, add --configfile.")
        arguments += ["--configfile", str(tree.config)]
        overrides += [] if results else [f"results={tree.root}"]
    scheduler = tree.read_state().get("scheduler", "local")
    if scheduler != "local" and "--profile" not in options:
        arguments += ["--profile", scheduler]
    if "--config" in arguments:
        place = arguments.index("--config") + 1
        _snakemake([*arguments[:place], *overrides, *arguments[place:]])
    _snakemake([*arguments, "--config", *overrides])


@app.command()
def doctor(
    configfile: ConfigFiles = None,
    profile: Profile = "local",
    wait: Annotated[
        float, typer.Option(min=1, help="Seconds to wait for the one-GPU job that probes the worker.")
    ] = 180,
    selftest: Annotated[
        bool,
        typer.Option("--selftest", help="Also submit the worker's self-test, which takes some minutes on one GPU."),
    ] = False,
) -> None:
    """Check the config, the scheduler and the worker before a first sweep. Exits 1 on a problem."""
    from meshsweep.commands.doctor import CHECK_COLUMNS, examine

    if selftest:
        say("The self-test takes some minutes once its job has started.")
    rows = list(examine(configfile or [], profile, wait, selftest))
    show(rows, CHECK_COLUMNS)
    raise typer.Exit(int(any(row["result"] == "problem" for row in rows)))
