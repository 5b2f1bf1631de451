"""Jobs in the queue of PBS Pro, started with mpiexec."""

import re
import shlex
from collections.abc import Sequence

from meshsweep.launch.schedulers.backend import (
    Backend,
    NotNow,
    OverLimit,
    Rejected,
    Seen,
    Unavailable,
    call,
    complaint,
    job_name,
    token_of,
)
from meshsweep.launch.schedulers.options import unwanted_names, with_site_options
from meshsweep.launch.script import TOKEN_VARIABLE, Script
from meshsweep.launch.site import Request, Site
from meshsweep.results.attempt import Attempt
from meshsweep.results.judge import Ending
from meshsweep.spec.settings.values import split_options

BATCH_FILE = "bench.pbs"

_REFUSALS = {
    re.compile(r"would exceed.*limit|Maximum number of jobs"): OverLimit,
    re.compile(r"timed out"): Unavailable,
    re.compile(r"cannot connect|Connection refused"): NotNow,
}
_FORGOTTEN = re.compile(r"Unknown Job Id|Job has finished|Invalid job id", re.IGNORECASE)
# PBS says why it killed a job on the script's own standard error, which it holds back until the job has ended.
SPOOL_FILE = "pbs.out"


class Pbs(Backend):
    name = "pbs"
    has_queue = True

    def find_site(self) -> Site:
        return Site()

    def batch_files(self, script: Script, request: Request) -> dict[str, str]:
        cluster = script.cluster
        chunk = {"ncpus": request.cpus, "mpiprocs": 1, "ngpus": request.gpus}
        select = [f"{name}={count}" for name, count in chunk.items() if count]
        select += [f"mem={request.memory_mib}mb"] if request.memory_mib else []
        select = [part for part in select if part.partition("=")[0] not in cluster.omit_options]
        select += [cluster.constraint] if cluster.constraint else []
        chunks = [["1", f"host={node}"] for node in request.nodes] or [[str(request.nnodes)]]
        hours, minutes = divmod(request.time_limit_min, 60)
        options = [
            "-N meshsweep",
            f"-l select={'+'.join(':'.join(place + select) for place in chunks)}",
            f"-l place=scatter{':excl' if request.is_exclusive else ''}",
            f"-l walltime={hours:02}:{minutes:02}:00",
            *([f"-q {cluster.partition}"] if cluster.partition else []),
            *([f"-A {cluster.account}"] if cluster.account else []),
            *("-j oe", f"-o {shlex.quote(str(script.folder.absolute() / SPOOL_FILE))}", "-r n", "-V"),
        ]
        options = with_site_options(options, cluster.submit_options, cluster.omit_options, request)
        mpiexec = [
            "mpiexec",
            "-n",
            str(request.nnodes),
            *with_site_options([], split_options(cluster.launch_options), (), request),
        ]
        return {BATCH_FILE: script.text([f"#PBS {option}" for option in options], mpiexec)}

    def submit(self, script: Script, request: Request, token: str) -> str:
        exported = (
            ["-v", f"{TOKEN_VARIABLE}={token}"] if "V" in unwanted_names((), script.cluster.omit_options) else ["-V"]
        )
        command = ["qsub", "-N", job_name(token), *exported, BATCH_FILE]
        result = call(command, {TOKEN_VARIABLE: token}, script.folder)
        if result.returncode:
            kind = next((kind for pattern, kind in _REFUSALS.items() if pattern.search(result.stderr)), Rejected)
            raise kind(complaint(result))
        return result.stdout.strip().rpartition("\n")[2]

    def poll(self, attempts: Sequence[Attempt]) -> dict[str, Seen]:
        job_ids = [attempt.job_id for attempt in attempts]
        # A submission that was cut short is known only by its name, which takes a list of all jobs.
        result = call(["qstat", "-f", *(job_ids if all(job_ids) else [])])
        if result.returncode and not _FORGOTTEN.search(result.stderr) and result.stderr.strip():
            raise Unavailable(complaint(result))
        tokens = {attempt.job_id: attempt.token for attempt in attempts}
        seen = {}
        for record in re.split(r"^Job Id:\s*", result.stdout, flags=re.MULTILINE)[1:]:
            job_id = record.split()[0]
            fields = dict(re.findall(r"^\s+(\S+) = (.*)$", record, re.MULTILINE))
            state, comment, name = (fields.get(key, "") for key in ("job_state", "comment", "Job_Name"))
            is_waiting = state in ("Q", "H", "W")
            ending = Ending() if state in ("F", "C", "X") else None
            job = Seen(job_id, is_waiting, comment, is_waiting and "Can Never Run" in comment, ending)
            seen[tokens.get(job_id, "") if name == "meshsweep" else token_of(name)] = job
        return seen

    def cancel(self, job_ids: Sequence[str]) -> None:
        if job_ids:
            call(["qdel", *job_ids])
