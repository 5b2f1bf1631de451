"""Commands that read logs and traces."""

from pathlib import Path
from typing import Annotated

import typer

from meshsweep.cli.output import Batch, Output, show, warn
from meshsweep.errors import InputError

app = typer.Typer(name="parse", help="Read logs and traces, from any trainer or cluster.", no_args_is_help=True)

Logs = Annotated[list[Path], typer.Argument(metavar="LOG...", help="Plain or gzipped.")]


@app.command()
def verdict(logs: Logs, output: Output = None) -> None:
    """How each job ended, judged by its first real failure."""
    from meshsweep.logs.verdict import read_verdict

    batch, rows = Batch(), []
    for log in logs:
        try:
            rows.append({"file": str(log), **vars(read_verdict(log))})
        except InputError as error:
            batch.fail(error)
    batch.show(rows, ["file", "status", "cause", "evidence"], output)
    batch.end()


@app.command()
def trace(
    paths: Annotated[list[Path], typer.Argument(metavar="PATH...", help="Traces or folders of them.")],
    output: Output = None,
) -> None:
    """Where each rank's time went, from PyTorch profiler traces."""
    from meshsweep.spec.tables.measurements import TRACE_COLUMNS, trace_columns_for
    from meshsweep.traces.ranks import read_ranks, trace_files

    batch, files = Batch(), []
    for path in paths:
        found = trace_files(path)
        files += found
        if not found:
            batch.fail(InputError(f"{path}: the folder holds no .json or .json.gz file"))
    rows = read_ranks(files, warn, batch.fail)
    brief = [*list(TRACE_COLUMNS)[:9], "dispatch_us", "combine_us", "straggler", "device"]
    batch.show(rows, trace_columns_for(rows, TRACE_COLUMNS), output, trace_columns_for(rows, brief))
    batch.end()


@app.command()
def steps(log: Annotated[Path, typer.Argument(help="Plain or gzipped.")], output: Output = None) -> None:
    """One row a training step, from the log of any trainer that meshsweep knows, such as Megatron-LM."""
    from meshsweep.logs.steps import STEP_LOG_COLUMNS, read_steps

    show(read_steps(log), STEP_LOG_COLUMNS, output)


@app.command()
def network(logs: Logs, output: Output = None) -> None:
    """Time and bandwidth by message size, from the output of nccl-tests or rccl-tests."""
    from meshsweep.logs.nccl_tests import read_network
    from meshsweep.spec.tables.measurements import NETWORK_COLUMNS

    batch, rows = Batch(), []
    for log in logs:
        try:
            rows += [row | {"source": str(log)} for row in read_network(log)]
        except InputError as error:
            batch.fail(error)
    batch.show(rows, list(NETWORK_COLUMNS), output)
    batch.end()
