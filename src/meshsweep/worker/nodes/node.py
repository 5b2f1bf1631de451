"""The one process on each node: it starts that node's ranks and watches them from outside."""

import argparse
import contextlib
import gc
import os
import resource
import signal
import sys
from collections.abc import Sequence
from pathlib import Path

from meshsweep.spec.job import Job
from meshsweep.spec.tables.measurements import FINISHED_MARK
from meshsweep.worker.nodes import cores, environment, flight_recorder
from meshsweep.worker.nodes.processes import Rank, keep_threads_from_preempting, start_rank
from meshsweep.worker.nodes.rendezvous import Rendezvous, torch_variables
from meshsweep.worker.nodes.watch import INTERRUPTED_CODE, Watch

# Where Cray's PALS, Open MPI, MPICH and srun put the index of a task.
_NODE_INDEX_VARIABLES = ("PALS_RANKID", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "SLURM_PROCID")


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m meshsweep.worker", description=__doc__)
    parser.add_argument("config", type=Path, help="a job's config.yaml; results are written beside it")
    parser.add_argument("--attempt", default="", help="the token that the nodes of one attempt share")
    parser.add_argument("--all-nodes", action="store_true", help="start the ranks of every node on this host")
    parser.add_argument("--lifeline", action="store_true", help="stop when standard input closes")
    parser.add_argument("--master-addr", default="", help="where ranks meet; may hold {host} or {short_host}")
    parser.add_argument("--bind-cores", action="store_true", help="bind each GPU rank to its GPU's NUMA node")
    arguments = parser.parse_args(argv)

    job = Job.read(arguments.config)
    os.chdir(arguments.config.absolute().parent)
    nodes = 1 if arguments.all_nodes else job.placement.nnodes
    node = _node_index() if nodes > 1 else 0
    per_node = job.placement.gpus // nodes
    is_cpu = job.placement.device == "cpu"
    # On its exit the watch kills the ranks, so that an exception leaves none running.
    with (
        # Another program may run in a container of its own, where torch would fail to make the pipe.
        contextlib.nullcontext() if is_cpu or job.program else flight_recorder.listening(),
        Rendezvous(arguments.attempt, node, nodes) as rendezvous,
        Watch(job, rendezvous, arguments.lifeline) as watch,
    ):
        if not is_cpu:
            cores.undo_launcher_binding()
        device_name = "" if not job.program else environment.cpu_name() if is_cpu else environment.gpu_name()
        places = rendezvous.meet(environment.place(device_name), job.startup_timeout_s)
        _set_variables(job, torch_variables(places, node, per_node, arguments.master_addr))
        if is_cpu:
            keep_threads_from_preempting()
        if job.program and node == 0:
            ranks = [place for place in places for _ in range(per_node)]
            environment.record_environment(job, ranks, environment.installed_versions())
        elif is_cpu and not (job.program or job.trial):
            _import_for_ranks(job)
        if job.program and job.program.per == "node":
            # The program's own launcher decides what a rank is.
            del os.environ["WORLD_SIZE"], os.environ["LOCAL_WORLD_SIZE"]
            watch.add(start_rank(node * per_node, {}, lambda: _work(job)))
        else:
            near_gpus = cores.cores_near_gpus() if arguments.bind_cores and not is_cpu else []
            if arguments.bind_cores and not is_cpu and len(near_gpus) < per_node:
                print("meshsweep: warning: the cores near each GPU are unknown, so no rank is bound", flush=True)
                near_gpus = []
            for local_rank in range(per_node):
                near = near_gpus[local_rank] if near_gpus else set()
                watch.add(_start(job, node * per_node + local_rank, local_rank, near, arguments.attempt))
        exit_code = watch.run()
        if exit_code not in (0, INTERRUPTED_CODE):
            watch.wait_for_other_nodes()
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


def _set_variables(job: Job, for_torch: dict[str, str]) -> None:
    if job.placement.device == "cuda" and (job.training or job.trial or job.layers) and not job.program:
        os.environ.update(environment.allocator_default([*os.environ, *job.env, *job.unset_env]))
    for name in job.unset_env:
        os.environ.pop(name, None)
    if for_torch["MASTER_ADDR"] == "127.0.0.1" and sys.platform == "linux":
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    if job.placement.device == "cpu":
        os.environ["OMP_NUM_THREADS"] = os.environ["MKL_NUM_THREADS"] = str(job.placement.threads)
    elif job.program:
        # As torchrun does.
        os.environ.setdefault("OMP_NUM_THREADS", "1")
    ours = {
        "MESHSWEEP_PYTHON": sys.executable,
        "MESHSWEEP_RUN_DIR": str(Path.cwd()),
    }
    ours |= {"PYTHONUNBUFFERED": "1", "PYTHONFAULTHANDLER": "1"}
    os.environ.update(for_torch | ours | environment.configured_variables(job))


def _import_for_ranks(job: Job) -> None:
    """Forked CPU ranks share one import of torch. GPU ranks import it themselves: CUDA does not survive a fork."""
    # Collecting garbage while a million objects are made would add a quarter to the import.
    gc.disable()
    from meshsweep.worker.nodes.rank import task_of

    task_of(job)
    gc.freeze()
    gc.enable()


def _start(job: Job, rank: int, local_rank: int, near_cores: set[int], attempt: str) -> Rank:
    def bind_and_work() -> None:
        if near_cores:
            cores.bind_to(near_cores)
        _work(job)

    # Lightning takes the run's id as the sign of torchrun. Without it, it gives every rank of a node SLURM_PROCID.
    variables = {"RANK": str(rank), "LOCAL_RANK": str(local_rank), "TORCHELASTIC_RUN_ID": attempt or "none"}
    return start_rank(rank, variables, bind_and_work)


def _work(job: Job) -> None:
    if job.program:
        # Python's own settings would outlive the exec.
        for number in (signal.SIGINT, signal.SIGPIPE):
            signal.signal(number, signal.SIG_DFL)
        # The signal that asks for its stack must not leave a core dump the size of the model.
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        os.execvp("bash", ["bash", "-c", job.program.command])
    from meshsweep.worker.nodes.rank import run_rank

    run_rank(job)
