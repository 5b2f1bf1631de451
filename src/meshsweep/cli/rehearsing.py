"""Commands for the SLURM cluster that runs on this machine."""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from meshsweep.cli.output import say

app = typer.Typer(name="cluster", help="A three-node SLURM on this machine, to rehearse a sweep.", no_args_is_help=True)

Folder = Annotated[Path, typer.Argument(help="For the cluster's settings, state and logs.")]


@app.command()
def start(
    folder: Folder = Path("slurm-cluster"),
    accounting: Annotated[bool, typer.Option(help="With an accounting database.")] = True,
) -> None:
    """Start it, and print the line that points SLURM's commands at it: eval "$(meshsweep cluster start)"."""
    from meshsweep.rehearsal.cluster import RehearsalCluster

    cluster = RehearsalCluster(folder)
    cluster.start(accounting)
    print(f"export SLURM_CONF={shlex.quote(str(cluster.conf))}")
    say("Three nodes are up. Their GPUs are pretend ones, so use system.device: cpu.")


@app.command()
def stop(folder: Folder = Path("slurm-cluster")) -> None:
    """Cancel its jobs and stop it."""
    from meshsweep.rehearsal.cluster import RehearsalCluster

    RehearsalCluster(folder).stop()
