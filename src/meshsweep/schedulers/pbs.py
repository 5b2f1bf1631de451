"""Jobs in the queue of PBS Pro, started with mpiexec."""

import re
import shlex
from collections.abc import Sequence

from meshsweep.results.attempt import Attempt
from meshsweep.results.judge import Ending
from meshsweep.schedulers.backend import (
    Backend,
    Closed,
    NotNow,
    OverLimit,
    Seen,
    Unavailable,
    call,
    complaint,
    job_name,
    refusal,
    token_of,
)
from meshsweep.schedulers.options import unwanted_names, with_site_options
from meshsweep.schedulers.script import TOKEN_VARIABLE, Script
from meshsweep.schedulers.site import NodeLimits, Request
from meshsweep.schedulers.slurm_site import seconds
from meshsweep.spec.settings.values import split_options

BATCH_FILE = "bench.pbs"

_REFUSALS: dict[type[Unavailable], str] = {
    OverLimit: r"would exceed.*limit|Maximum number of jobs",
    Unavailable: r"timed out|Communication failure|End of File|protocol error|Connection reset",
    NotNow: r"cannot connect|Connection refused|shutting down|No free connections|connection table full",
    Closed: r"Queue is not enabled",
}
# A job that PBS itself has ended has a negative Exit_status.
_CAUSE_OF_EXIT = {
    **dict.fromkeys(("-28", "-29"), "time_limit"),
    **dict.fromkeys(("-26", "-27"), "host_oom"),
    **dict.fromkeys(("-3", "-4", "-14", "-20", "-30"), "node_failure"),
}
_FORGOTTEN = re.compile(r"Unknown Job Id|Job has finished|Invalid job id", re.IGNORECASE)
_CODES_OF_LOST_JOBS = (35, 153)
# PBS says why it killed a job on the script's own standard error, which it holds back until the job has ended.
SPOOL_FILE = "pbs.out"


class Pbs(Backend):
    name = "pbs"
    has_queue = True

    def find_site(self) -> NodeLimits:
        return NodeLimits()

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
            raise refusal(result, _REFUSALS)
        return result.stdout.strip().rpartition("\n")[2]

    def poll(self, attempts: Sequence[Attempt]) -> dict[str, Seen]:
        tokens = {attempt.job_id: attempt.token for attempt in attempts}
        # A submission that was cut short is known only by its name, which takes a list of all jobs.
        listing, complaints = _qstat(*(tokens if all(tokens) else ()))
        # Only a server that keeps a history says this, and -x fails on any other.
        if finished := re.findall(r"(\S+) Job has finished", complaints):
            listing += _qstat("-x", *finished)[0]
        seen = {}
        for record in re.split(r"^Job Id:\s*", listing, flags=re.MULTILINE)[1:]:
            job_id, fields = record.split()[0], _fields(record)
            name = fields.get("Job_Name", "")
            seen[tokens.get(job_id, "") if name == "meshsweep" else token_of(name)] = _seen(job_id, fields)
        return seen

    def cancel(self, job_ids: Sequence[str]) -> None:
        if job_ids:
            call(["qdel", *job_ids])


def _qstat(*arguments: str) -> tuple[str, str]:
    """qstat's stdout and stderr. Raises Unavailable if it failed for any reason other than jobs that are gone."""
    result = call(["qstat", "-f", *arguments])
    lines = result.stderr.strip().splitlines()
    is_about_jobs = all(map(_FORGOTTEN.search, lines)) if lines else result.returncode in _CODES_OF_LOST_JOBS
    if result.returncode and not is_about_jobs:
        raise Unavailable(complaint(result) or f"qstat exited with code {result.returncode}")
    return result.stdout, result.stderr


def _fields(record: str) -> dict[str, str]:
    # PBS indents a field with spaces, and its further lines with a tab. SLURM's qstat indents a field with a tab.
    unwrapped = record.replace("\n\t", "") if "\n    " in record else record
    return dict(reversed(re.findall(r"^\s+(\S+) = (.*)$", unwrapped, re.MULTILINE)))


def _seen(job_id: str, fields: dict[str, str]) -> Seen:
    state, comment = fields.get("job_state", ""), fields.get("comment", "")
    if state in ("F", "C", "X"):
        cause = "cancelled" if "terminated by" in comment else _CAUSE_OF_EXIT.get(fields.get("Exit_status", ""), "")
        elapsed_s = seconds(fields.get("resources_used.walltime", "")) or None
        return Seen(job_id, ending=Ending(cause, f"PBS job {job_id}: {comment}" if cause else "", (), elapsed_s))
    if state == "H":
        return Seen(
            job_id, True, comment or "it is held", comment.startswith("job held"), is_blocked="depend" not in fields
        )
    is_waiting = state in ("Q", "W")
    return Seen(job_id, is_waiting, comment, is_waiting and "Can Never Run" in comment, is_elsewhere=state == "M")
