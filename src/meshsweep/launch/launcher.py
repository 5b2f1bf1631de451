"""Preparing a job's folder for an attempt, and submitting it."""

import time
import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import meshsweep
from meshsweep.files import write_atomic
from meshsweep.launch.bundle import bundle_path, write_bundle
from meshsweep.results.attempt import CONFIG_FILE, EVENTS_FILE, Attempt, archive, write_attempt
from meshsweep.schedulers.backend import Backend
from meshsweep.schedulers.options import unwanted_names
from meshsweep.schedulers.script import BATCH_FILE, Script
from meshsweep.schedulers.site import NodeLimits, Request, request_for
from meshsweep.schedulers.slurm import batch_script
from meshsweep.spec.job import Hardware, Job, Program
from meshsweep.spec.settings.cluster import Cluster
from meshsweep.spec.status import Verdict

_PREDICTION_MIB = 2000


@dataclass(frozen=True)
class Task:
    """A job together with its run folder."""

    folder: Path
    job: Job
    estimate_s: float
    # `program` and `harvest` are called only when needed, so that planning many runs stays quick.
    program: Callable[[], Program | None] = lambda: None
    # Turns the log of a completed job into its measurements, or else says what is missing from it.
    harvest: Callable[[], Verdict | None] = lambda: None
    nodes: tuple[str, ...] = ()  # if given, the job must run on exactly these
    hardware: Hardware | None = None
    former_key: str = ""  # the job's key under 0.1.0, if that release read the config differently
    trial: "Task | None" = None  # a trial on one device, which may show that this run cannot fit
    earlier_key: str = ""  # the job's key from before a credential was taken out of the config

    def is_measured_by(self, attempt: Attempt) -> bool:
        """Whether the attempt was made with this job's settings. One under `former_key` counts unless it failed."""
        has_result = not attempt.verdict or attempt.verdict.status in ("completed", "oom", "skipped")
        is_same = attempt.key in (self.job.key, self.earlier_key or self.job.key)
        return is_same or (attempt.key == self.former_key and has_result and not attempt.version)

    @staticmethod
    def read(folder: Path, nodes: Sequence[str] = ()) -> "Task":
        """The job that was last staged in this folder."""
        return Task(folder, Job.read(folder / CONFIG_FILE), 0.0, nodes=tuple(nodes))

    def note(self, event: str) -> None:
        with (self.folder / EVENTS_FILE).open("a", encoding="utf-8") as events:
            events.write(f"{time.strftime('%Y-%m-%d %H:%M:%S')} {event}\n")


class Launcher:
    def __init__(
        self,
        backend: Backend,
        site: NodeLimits,
        ranks_per_node: int,
        bundle_folder: Path,
        cluster_of: Callable[[Task], Cluster] | None = None,
    ) -> None:
        """`cluster_of` gives a job other settings than the backend's, such as another partition."""
        self.backend = backend
        self.site = site
        self._ranks_per_node = ranks_per_node
        self._bundle_folder = bundle_folder
        self._cluster_of = cluster_of or (lambda task: backend.cluster)
        self._sites = {backend.cluster.partition: site}

    def _backend_of(self, task: Task) -> Backend:
        return type(self.backend)(self._cluster_of(task))

    def site_of(self, task: Task) -> NodeLimits:
        partition = self._cluster_of(task).partition
        if partition not in self._sites:
            self._sites[partition] = self._backend_of(task).find_site()
        return self._sites[partition]

    def check(self, task: Task, requests: Sequence[Request]) -> str:
        """As `Backend.check`, with the script that this task would be submitted with."""
        return self._backend_of(task).check(requests, self.inputs(task, requests[0])[0])

    def hardware_of(self, task: Task) -> Hardware | None:
        partition = self._cluster_of(task).partition if self.backend.has_queue else None
        return task.hardware and replace(task.hardware, partition=partition or "")

    def request(self, task: Task, attempt: Attempt, excluded: Sequence[str] = ()) -> Request:
        cluster, site = self._cluster_of(task), self.site_of(task)
        request = request_for(task.job.placement, attempt, task.estimate_s, cluster, site, self._ranks_per_node)
        request = replace(request, results=self._bundle_folder.absolute().parent)
        if "mem" in unwanted_names(cluster.submit_options, cluster.omit_options):
            # The site sets or omits the memory option, so no figure is recorded for a retry to double.
            request = replace(request, memory_mib=0)
        if task.job.prediction:
            return replace(
                request,
                gpus=0,
                devices=0,
                cpus=1,
                memory_mib=attempt.host_memory_mib or _PREDICTION_MIB,
                is_exclusive=False,
                is_timed=False,
            )
        if task.nodes:
            return replace(request, nodes=task.nodes, segment=0)
        # If too few nodes would be left, fewer are excluded: trying a bad node is better than waiting for ever.
        for unwanted in ({*excluded, *attempt.avoid}, set(excluded)):
            if len(set(site.nodes) - unwanted) >= request.nnodes:
                return replace(request, exclude=tuple(sorted(unwanted & set(site.nodes))))
        return request

    def stage(self, task: Task, attempt: Attempt) -> Attempt:
        """Archives the folder's earlier attempt, which must have ended."""
        task.folder.mkdir(parents=True, exist_ok=True)
        attempt = replace(attempt, number=archive(task.folder))
        write_attempt(task.folder, attempt, "init")
        self._write_inputs(task, self.request(task, attempt))
        return attempt

    def submit(self, task: Task, attempt: Attempt, request: Request) -> Attempt:
        script = self._write_inputs(task, request)
        # The token is on disk before the job exists, so a workflow that is killed here finds the job again.
        attempt = replace(
            attempt,
            token=uuid.uuid4().hex[:12],
            scheduler=self.backend.name,
            submitted_at=time.time(),
            time_limit_min=request.time_limit_min,
            host_memory_mib=request.memory_mib,
            hardware=self.hardware_of(task),
            version=meshsweep.__version__,
        )
        write_attempt(task.folder, attempt, "pending")
        attempt = replace(attempt, job_id=self.backend.submit(script, request, attempt.token))
        write_attempt(task.folder, attempt)
        return attempt

    def inputs(self, task: Task, request: Request) -> tuple[Script, dict[str, str]]:
        """The job's script, and the text of every file that it starts from. Nothing is written."""
        program = task.program()
        files = {CONFIG_FILE: replace(task.job, program=program).to_yaml(), **(program.files if program else {})}
        bundle = bundle_path(self._bundle_folder)
        script = Script(task.folder, bundle, self._cluster_of(task), [*files], self.site.shares_hosts)
        script = replace(script, inputs=[*files, BATCH_FILE, *self.backend.batch_files(script, request)])
        return script, files | {BATCH_FILE: batch_script(script, request), **self.backend.batch_files(script, request)}

    def _write_inputs(self, task: Task, request: Request) -> Script:
        write_bundle(self._bundle_folder)
        script, files = self.inputs(task, request)
        for name, text in files.items():
            write_atomic(task.folder / name, text)
        return script
