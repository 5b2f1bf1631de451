"""Jobs as steps on disjoint nodes of an allocation that the user already holds."""

import functools
import os
from collections.abc import Sequence
from dataclasses import replace

from meshsweep.errors import InputError
from meshsweep.results.attempt import Attempt
from meshsweep.schedulers import slurm_site
from meshsweep.schedulers.backend import Rejected, Seen, call
from meshsweep.schedulers.local import Local
from meshsweep.schedulers.script import Script
from meshsweep.schedulers.site import NodeLimits, Request
from meshsweep.schedulers.slurm_options import TASK_VARIABLES, gres_of, srun
from meshsweep.spec.settings.cluster import Cluster


class Allocation(Local):
    name = "salloc"

    def __init__(self, cluster: Cluster) -> None:
        super().__init__(cluster)
        self._job_id = os.environ.get("SLURM_JOB_ID", "")
        self._busy: dict[str, list[str]] = {}

    @functools.cached_property
    def _site(self) -> NodeLimits:
        nodes = slurm_site.hostnames(os.environ.get("SLURM_JOB_NODELIST", ""))
        if not nodes:
            raise InputError("this profile runs inside an allocation; start it from the shell that salloc opens")
        # A step gets whatever the allocation has on its nodes, so it asks for no CPUs or memory.
        return replace(slurm_site.find_site(self.cluster, nodes), cpus=0, memory_mib=0)

    def find_site(self) -> NodeLimits:
        return self._site

    def _free(self, request: Request) -> list[str]:
        taken = {node for nodes in self._busy.values() for node in nodes}
        return [node for node in request.nodes or self._site.nodes if node not in taken and node not in request.exclude]

    def has_room(self, request: Request, in_flight: int) -> bool:
        return not in_flight or (in_flight < self.cluster.max_jobs and len(self._free(request)) >= request.nnodes)

    def check(self, requests: Sequence[Request], script: Script | None = None) -> str:
        result = call(["squeue", "--noheader", "--format=%T", f"--jobs={self._job_id}"])
        if result.stdout.strip() != "RUNNING" and (not result.returncode or "Invalid job id" in result.stderr):
            raise InputError(f"allocation {self._job_id} has ended; run the same command in a new one to go on")
        return ""

    def submit(self, script: Script, request: Request, token: str) -> str:
        nodes = self._free(request)[: request.nnodes]
        if len(nodes) < request.nnodes:
            raise Rejected(f"the job needs {request.nnodes} nodes, but the allocation has {len(nodes)} to use")
        options = [f"--nodelist={','.join(nodes)}", "--whole", "--overlap", f"--time={request.time_limit_min}"]
        if request.gpus and (
            os.environ.get("SLURM_GPUS_PER_TASK") or "gpu" in os.environ.get("SLURM_TRES_PER_TASK", "")
        ):
            # Without it, a step inherits the allocation's GPUs for each task even where no variable says so.
            options.append(f"--gres={gres_of(script.cluster, request.gpus)}")
        self._start(script.text([], srun(script.cluster, request, *options), ["--lifeline"], TASK_VARIABLES), token)
        self._busy[token] = nodes
        return self._job_id

    def poll(self, attempts: Sequence[Attempt]) -> dict[str, Seen]:
        return {
            token: replace(job, ending=replace(job.ending, nodes=tuple(self._busy.pop(token)))) if job.ending else job
            for token, job in super().poll(attempts).items()
        }
