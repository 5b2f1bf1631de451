"""The one process on each node: it starts that node's ranks and watches them from outside."""

import argparse
import gc
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from meshsweep.spec.job import Job
from meshsweep.spec.measurements import FINISHED_MARK
from meshsweep.worker.processes import Rank, start_rank
from meshsweep.worker.rendezvous import Rendezvous
from meshsweep.worker.watch import Watch

# Where srun, Cray's PALS, MPICH and Open MPI put the index of a task.
_NODE_INDEX_VARIABLES = ("PALS_RANKID", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "SLURM_PROCID")


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m meshsweep.worker", description=__doc__)
    parser.add_argument("config", type=Path, help="a job's config.yaml; results are written beside it")
    parser.add_argument("--attempt", default="by-hand", help="a name that the nodes of one attempt share")
    parser.add_argument("--all-nodes", action="store_true", help="start the ranks of every node on this host")
    parser.add_argument("--lifeline", action="store_true", help="stop when standard input closes")
    arguments = parser.parse_args(argv)

    job = Job.read(arguments.config)
    os.chdir(arguments.config.absolute().parent)
    nodes = 1 if arguments.all_nodes else job.placement.nnodes
    node = _node_index() if nodes > 1 else 0
    # An exception would leave ranks running, so the watch also takes care of that.
    with Rendezvous(arguments.attempt, node, nodes) as rendezvous, Watch(job, rendezvous, arguments.lifeline) as watch:
        shared_env = rendezvous.meet(job.startup_timeout_s)
        _prepare(job, shared_env)
        per_node = job.placement.gpus // nodes
        for local_rank in range(per_node):
            watch.add(_start(job, shared_env, node, local_rank, per_node))
        exit_code = watch.run()
    if exit_code == 0 and node == 0:
        print(FINISHED_MARK, flush=True)
    # Nothing is left to clean up, and unloading torch takes half a second.
    sys.stdout.flush()
    os._exit(exit_code)


def _node_index() -> int:
    for name in _NODE_INDEX_VARIABLES:
        if name in os.environ:
            return int(os.environ[name])
    sys.exit("meshsweep: error: this job spans nodes; start it with srun or mpiexec, or add --all-nodes")


def _prepare(job: Job, shared_env: dict[str, str]) -> None:
    for name in job.unset_env:
        os.environ.pop(name, None)
    if shared_env["MASTER_ADDR"] == "127.0.0.1" and sys.platform == "linux":
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    if job.placement.device == "cpu":
        os.environ["OMP_NUM_THREADS"] = os.environ["MKL_NUM_THREADS"] = str(job.placement.threads)
    os.environ.update(job.env)
    if job.placement.device == "cpu":
        # Forked ranks share one import of torch. GPU ranks import it themselves: CUDA does not survive a fork.
        # Collecting garbage while a million objects are made would add a quarter to that import.
        gc.disable()
        from meshsweep.worker.rank import task_of

        task_of(job)
        gc.freeze()
        gc.enable()


def _start(job: Job, shared_env: dict[str, str], node: int, local_rank: int, per_node: int) -> Rank:
    rank = node * per_node + local_rank
    env = shared_env | {
        "RANK": str(rank),
        "WORLD_SIZE": str(job.placement.gpus),
        "LOCAL_RANK": str(local_rank),
        "LOCAL_WORLD_SIZE": str(per_node),
    }

    def work() -> None:
        from meshsweep.worker.rank import run_rank

        run_rank(job)

    return start_rank(rank, env, work)
