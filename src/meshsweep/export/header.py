"""What an exported job asks of its scheduler, and the command that starts a task on each node."""

import itertools
import math
import re
import shlex
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from meshsweep.schedulers import pbs
from meshsweep.schedulers.options import names_in, with_site_options
from meshsweep.schedulers.script import Script
from meshsweep.schedulers.site import Request
from meshsweep.schedulers.slurm_options import sbatch_options, srun
from meshsweep.spec.job import Placement
from meshsweep.spec.settings.cluster import Cluster
from meshsweep.spec.settings.values import split_options
from meshsweep.trainers import blanks

# For a job that shares its node. The scheduler's own default is one core for all its ranks.
_CORES_PER_GPU = 4
# Stands for the job's folder, which the script finds when it runs. No option can hold this character.
_FOLDER = "\0"


class Header(NamedTuple):
    lines: list[str]
    launcher: str


def request_of(
    placement: Placement, cluster: Cluster, node_size: int | None, minutes: int | None, folder: Path
) -> Request:
    """The scheduler is not asked about its nodes, since a job may be exported far from its cluster."""
    ranks, is_cpu = placement.gpus_per_node, placement.device == "cpu"
    is_exclusive = placement.nnodes > 1 or ranks == node_size
    cores = cluster.cpus_per_gpu or (0 if is_exclusive else placement.threads if is_cpu else _CORES_PER_GPU)
    gets_all_memory = is_exclusive and not cluster.host_memory_gib
    return Request(
        nnodes=placement.nnodes,
        gpus=0 if is_cpu else ranks,
        cpus=ranks * cores,
        memory_mib=math.ceil(max(cluster.host_memory_gib or 0, 0 if gets_all_memory else placement.host_gib) * 1024),
        time_limit_min=minutes or 0,
        is_exclusive=is_exclusive,
        devices=ranks,
        results=folder.absolute(),
        segment=placement.segment,
    )


def _quoted(word: str) -> str:
    return '"$job_dir"'.join(shlex.quote(part) if part else "" for part in word.split(_FOLDER)) or "''"


def _pbs_options(name: str, cluster: Cluster, request: Request) -> list[str]:
    omitted = ("N", "o", "r", *(() if request.time_limit_min else ("walltime",)), *cluster.omit_options)
    theirs = with_site_options([f"-N {name}"], cluster.submit_options, cluster.omit_options, request)
    cluster = cluster.model_copy(update={"omit_options": omitted, "submit_options": theirs})
    script = pbs.Pbs(cluster).batch_files(Script(Path(), Path(), cluster, []), request)[pbs.BATCH_FILE]
    return list(itertools.takewhile(lambda line: line.startswith("#PBS "), script.splitlines()[1:]))


def header_of(scheduler: str, model: str, cluster: Cluster, request: Request) -> Header:
    name = f"train-{re.sub(r'[^A-Za-z0-9_.]+', '-', model)[:40]}".rstrip("-")
    # A time limit among the site's options is dropped, since it was chosen for benchmarks.
    kept = [option for option in cluster.submit_options if names_in(option) not in ({"time"}, {"walltime"})]
    cluster, on_nodes = cluster.model_copy(update={"submit_options": kept}), replace(request, results=Path(_FOLDER))
    if scheduler == "pbs":
        lines, example = _pbs_options(name, cluster, request), "#PBS -l walltime=48:00:00"
        launcher = [
            "mpiexec",
            "-n",
            str(request.nnodes),
            *with_site_options([], split_options(cluster.launch_options), (), on_nodes),
        ]
    else:
        all_memory = ["--mem=0"] if request.is_exclusive and not request.memory_mib else []
        options = sbatch_options(cluster, request, [f"--job-name={name}", "--open-mode=append", *all_memory])
        lines, example = [f"#SBATCH {option}" for option in options], "#SBATCH --time=2-00:00:00"
        launcher = srun(cluster, on_nodes)
    if not request.time_limit_min:
        # The mark goes in a comment: inside the option, the scheduler would only say that the time is invalid.
        lines.append(f"# {blanks.TIME_LIMIT}: replace this line with one such as {example}")
    return Header(lines, " ".join(map(_quoted, launcher)))
