"""Jobs in SLURM's queue."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from meshsweep.errors import InputError
from meshsweep.results.attempt import LOG_FILE, Attempt
from meshsweep.results.judge import Ending
from meshsweep.schedulers import slurm_site
from meshsweep.schedulers.backend import (
    Backend,
    Closed,
    NotNow,
    OverLimit,
    Rejected,
    Seen,
    Unavailable,
    call,
    complaint,
    job_name,
    refusal,
    token_of,
)
from meshsweep.schedulers.script import BATCH_FILE, Script
from meshsweep.schedulers.site import NodeLimits, Request
from meshsweep.schedulers.slurm_options import (
    TASK_VARIABLES,
    chosen_clusters,
    overruling_variables,
    sbatch_options,
    srun,
)
from meshsweep.schedulers.slurm_waits import WAITING_STATES, outlook

_CAUSE_OF_END_STATE = {
    "COMPLETED": "",
    "FAILED": "",
    "TIMEOUT": "time_limit",
    "DEADLINE": "time_limit",
    "OUT_OF_MEMORY": "host_oom",
    "NODE_FAIL": "node_failure",
    "BOOT_FAIL": "node_failure",
    "PREEMPTED": "preempted",
    "CANCELLED": "cancelled",
}
_REFUSALS: dict[type[Unavailable], str] = {
    # At some sites these also stand for a spent allocation or a missing account.
    OverLimit: r"(?:Max|Grp)Submit(?:Job)?s?(?:Per[A-Za-z]+|Limit)",
    # The request may have been sent, and the job may have arrived all the same.
    Unavailable: r"Socket timed out|Zero Bytes|Communication connection failure|(?:send|receive|shutdown) failure"
    r"|Unexpected m(?:essage|issing socket)|Protocol authentication|timed out (?:read|writ)ing|Connection reset"
    r"|Insane message|Header lengths|Broken pipe|Connection forced closed|delayed socket error",
    NotNow: r"Unable to con(?:tact|nect)|temporarily un|Connection (?:refused|rejected|timed out)|Rate limit exceeded"
    r"|Required node not available|standby mode|MaxJobCount limit reached|job queue full|is shutting down",
    Closed: r"Required partition not available|Partition in DOWN|presently disabled|I/O error writing script"
    r"|authentication credential|maintenance reservation|submissions? (?:is |are )?disabled",
}


def _header(script: Script, request: Request) -> list[str]:
    folder = re.sub(r'(["\\])', r"\\\1", str(script.folder.absolute()))
    log = f"{folder.replace('%', '%%')}/{LOG_FILE}"
    options = ["--job-name=meshsweep", f'--chdir="{folder}"', f'--output="{log}"', "--open-mode=append"]
    # The workflow retries by itself, and keeps each attempt.
    return sbatch_options(script.cluster, request, [*options, "--no-requeue", "--export=ALL"])


def batch_script(script: Script, request: Request) -> str:
    header = [f"#SBATCH {option}" for option in _header(script, request)]
    return script.text(header, srun(script.cluster, request), unset=TASK_VARIABLES)


def _sbatch(script: Script, request: Request, *arguments: str, text: str | None = None) -> str:
    """Gives what sbatch printed, or raises the kind of its refusal."""
    hidden = overruling_variables(_header(script, request), script.cluster.omit_options)
    result = call(["sbatch", *arguments], hidden=hidden, stdin=text)
    if result.returncode:
        raise refusal(result, _REFUSALS)
    return result.stdout


class Slurm(Backend):
    name = "slurm"
    has_queue = True

    def find_site(self) -> NodeLimits:
        return slurm_site.find_site(self.cluster)

    def broken_nodes(self, nodes: Sequence[str]) -> list[str]:
        return slurm_site.broken_nodes(nodes)

    def check(self, requests: Sequence[Request], script: Script | None = None) -> str:
        script, refusals = script or Script(Path(), Path(), self.cluster, []), []
        for request in list(dict.fromkeys(requests))[:8]:
            try:
                _sbatch(script, request, "--test-only", text=batch_script(script, request))
            except Unavailable as error:
                return str(error)
            except Rejected as error:
                refusals.append(str(error))
            else:
                return ""
        if refusals:
            raise InputError(f"cluster: no job can be submitted. SLURM says: {refusals[0]}")
        return ""

    def submit(self, script: Script, request: Request, token: str) -> str:
        # The token is an argument, since a site may keep the environment from a job.
        path = script.folder.absolute() / BATCH_FILE
        printed = _sbatch(script, request, "--parsable", f"--job-name={job_name(token)}", str(path), token)
        # With --clusters the id is `123;name`, and every later command needs that name.
        job_id = re.search(r"^\d+(?:;\S+)?$", printed, re.MULTILINE)
        return job_id[0] if job_id else ""

    def poll(self, attempts: Sequence[Attempt]) -> dict[str, Seen]:
        by_cluster: dict[str, list[Attempt]] = {}
        for attempt in attempts:
            cluster = attempt.job_id.partition(";")[2] or chosen_clusters(self.cluster)
            by_cluster.setdefault(cluster, []).append(attempt)
        return {token: job for cluster, own in by_cluster.items() for token, job in _poll(cluster, own).items()}

    def cancel(self, job_ids: Sequence[str]) -> None:
        jobs = [job_id.partition(";") for job_id in job_ids]
        for cluster in {cluster for _, _, cluster in jobs}:
            call(["scancel", *_on(cluster), *(number for number, _, its in jobs if its == cluster)])


def _on(cluster: str) -> list[str]:
    return [f"--clusters={cluster}"] if cluster else []


def _poll(cluster: str, attempts: Sequence[Attempt]) -> dict[str, Seen]:
    mine = ["--all", "--noheader", "--states=all", f"--user={os.getuid()}"]
    result = call(["squeue", *_on(cluster), *mine, "--format=%i|%T|%M|%N|%r|%j"])
    if result.returncode:
        raise Unavailable(complaint(result))
    # A script that was submitted by hand is known by its id alone.
    tokens = {attempt.job_id.partition(";")[0]: attempt.token for attempt in attempts}
    seen = _parse(result.stdout, tokens, cluster)
    if forgotten := [number for number, token in tokens.items() if number and token not in seen]:
        # Fails where there is no accounting database; the log alone is judged then.
        fields = [
            "--noheader",
            "--parsable2",
            "--allocations",
            "--format=JobIDRaw,State,Elapsed,NodeList,Reason,JobName",
        ]
        past = call(["sacct", *_on(cluster), *fields, f"--jobs={','.join(forgotten)}"])
        seen = {token: job for token, job in _parse(past.stdout, tokens, cluster).items() if job.ending} | seen
    return seen


def _parse(listing: str, tokens: dict[str, str], cluster: str) -> dict[str, Seen]:
    seen: dict[str, Seen] = {}
    is_user_running = bool(re.search(r"^[^|]*\|(?:RUNNING|COMPLETING|CONFIGURING|SUSPENDED)\|", listing, re.MULTILINE))
    for line in listing.splitlines():
        # Several clusters are listed one after another.
        cluster = line.removeprefix("CLUSTER: ").strip() if line.startswith("CLUSTER: ") else cluster
        if line.count("|") < 5:
            continue
        number, state, elapsed, nodes, reason, name = line.split("|", 5)
        state, job_id = state.partition(" ")[0], f"{number};{cluster}" if cluster else number
        token = tokens.get(number, "") if name == "meshsweep" else token_of(name)
        if state == "REVOKED":
            # In a federation, a sibling cluster has started it.
            seen.setdefault(token, Seen(job_id, is_elsewhere=True))
        elif state in _CAUSE_OF_END_STATE:
            hosts = () if nodes.startswith("None") else slurm_site.hostnames(nodes)
            words, elapsed_s = f"SLURM job {job_id}: {state}", slurm_site.seconds(elapsed)
            seen[token] = Seen(
                job_id, ending=Ending(_CAUSE_OF_END_STATE[state], words, hosts, elapsed_s, state == "FAILED")
            )
        elif state in WAITING_STATES and token in tokens.values():
            is_stuck, is_blocked = outlook(number, cluster, state, reason, is_user_running)
            reason = reason if state == "PENDING" else f"{state} ({reason})"
            seen[token] = Seen(job_id, True, reason, is_stuck, is_blocked=is_blocked)
        else:
            seen[token] = Seen(job_id, state in WAITING_STATES, reason)
    return seen
