"""Stand-ins print the schedulers' own texts, for what one host cannot show. PBS's are those of OpenPBS 23.06."""

import http.server
import os
import shlex
import threading
import types

import pytest

from meshsweep.errors import InputError
from meshsweep.results.attempt import Attempt
from meshsweep.schedulers.backend import Closed, NotNow, OverLimit, Rejected, Unavailable
from meshsweep.schedulers.registry import open_backend
from meshsweep.schedulers.script import Script
from meshsweep.schedulers.site import Request
from meshsweep.spec.settings.cluster import Cluster
from meshsweep.sweep import internals

REQUEST = Request(nnodes=1, gpus=1, cpus=1, memory_mib=100, time_limit_min=1, is_exclusive=False, devices=1)
FINISHED = "qstat: 4.pbshost Job has finished, use -x or -H to obtain historical job information"


@pytest.fixture
def stand_in(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")

    def write(name, script):
        (tmp_path / name).write_text(f'#!/bin/sh\necho "{name} $*" >>{tmp_path}/calls\n{script}\n')
        (tmp_path / name).chmod(0o755)

    write("sacct", "exit 1")
    return write


def printing(out="", error="", code=0):
    return f"printf %s {shlex.quote(out)}; printf %s {shlex.quote(error)} >&2; exit {code}"


def submit(scheduler, folder):
    return open_backend(scheduler, Cluster()).submit(Script(folder, folder, Cluster(), []), REQUEST, "abc")


def poll(scheduler, job_id):
    return open_backend(scheduler, Cluster()).poll([Attempt("", token="abc", job_id=job_id)]).get("abc")


@pytest.mark.parametrize(
    ("command", "text", "kind"),
    [
        ("sbatch", "Unable to contact slurm controller (receive failure)", Unavailable),
        ("sbatch", "Unexpected message received", Unavailable),
        ("sbatch", "Unexpected missing socket error", Unavailable),
        ("sbatch", "Protocol authentication error", Unavailable),
        ("sbatch", "Connection timed out reading", Unavailable),
        ("sbatch", "Unable to contact slurm controller (connect failure)", NotNow),
        ("sbatch", "Required partition not available (inactive or drain)", Closed),
        ("sbatch", "Invalid account or account/partition combination specified", Rejected),
        ("qsub", "Request not allowed: Server shutting down", NotNow),
        ("qsub", "cannot connect to server pbshost (errno=15010)", NotNow),
        ("qsub", "Communication failure", Unavailable),
        ("qsub", "Queue is not enabled", Closed),
        ("qsub", "would exceed complex's per-user limit", OverLimit),
        ("qsub", "Unknown resource: foo", Rejected),
    ],
)
def test_the_kind_of_each_refusal(stand_in, tmp_path, command, text, kind):
    stand_in(command, printing(error=f"{command}: {text}\n", code=1))
    with pytest.raises((Unavailable, Rejected)) as refusal:
        submit("slurm" if command == "sbatch" else "pbs", tmp_path)
    assert refusal.type is kind


def test_a_job_is_polled_and_cancelled_on_its_own_cluster(stand_in, tmp_path):
    stand_in("sbatch", "echo '123;far'")
    stand_in("squeue", 'case "$*" in *--clusters=far*) echo "123|RUNNING|0:01|n1|None|msabc" ;; esac')
    stand_in("scancel", "")
    job = poll("slurm", submit("slurm", tmp_path))
    open_backend("slurm", Cluster()).cancel([job.job_id])
    assert not job.ending and (tmp_path / "calls").read_text().endswith("scancel --clusters=far 123\n")


@pytest.mark.parametrize(
    ("state", "reason", "runs_another", "outlook"),
    [
        ("REVOKED", "None", False, ""),
        ("PENDING", "Priority", False, ""),
        ("REQUEUE_HOLD", "JobHeldUser", False, "stuck"),
        ("PENDING", "launch failed requeued held", True, "stuck"),
        ("PENDING", "AssocGrpBillingMinutes", False, "blocked"),
        ("PENDING", "AssocGrpBillingMinutes", True, ""),
        ("PENDING", "AssocGrpBillingRunMinutes", False, ""),
        ("PENDING", "QOSMaxGRESPerUser", False, "blocked"),
        ("PENDING", "QOSMaxGRESPerUser", True, ""),
    ],
)
def test_whether_a_slurm_job_can_still_start(stand_in, state, reason, runs_another, outlook):
    stand_in("squeue", printing(f"7|{state}|0:00||{reason}|msabc\n" + "8|RUNNING|0:01|n1|None|other\n" * runs_another))
    stand_in("scontrol", "exit 1")
    job = poll("slurm", "7")
    assert not job.ending and "stuck" * job.is_stuck + "blocked" * job.is_blocked == outlook


@pytest.mark.parametrize(("nodes", "is_stuck"), [(3, False), (4, True)])
def test_a_job_that_waits_for_a_node_that_is_down_is_not_stuck(stand_in, nodes, is_stuck):
    stand_in("squeue", printing(f"9{nodes}|PENDING|0:00||PartitionNodeLimit|msabc\n"))
    job, partition = f"JobId=9 Partition=gpu NumNodes={nodes}-{nodes}", "MaxNodes=UNLIMITED MinNodes=0 TotalNodes=3"
    stand_in("scontrol", f'case "$*" in *job*) echo {job} ;; *) echo {partition} ;; esac')
    assert poll("slurm", f"9{nodes}").is_stuck == is_stuck


def record(state, comment, *more):
    fields = ["Job_Name = msabc", f"job_state = {state}", f"comment = {comment}", *more]
    return "Job Id: 4.pbshost\n" + "".join(f"    {field}\n" for field in fields) + "\n"


@pytest.mark.parametrize(
    ("comment", "code", "cause"),
    [
        ("exceeded \n\tresource walltime", -29, "time_limit"),
        ("terminate\n\td by root@pbshost", 0, "cancelled"),
        ("finished", 0, ""),
    ],
)
def test_how_a_pbs_job_ended_is_read_from_the_history(stand_in, comment, code, cause):
    past = record("F", f"Job run at Wed Dec 30 at 01:06 on (pbshost:ncpus=1) and {comment}", f"Exit_status = {code}")
    stand_in("qstat", f'case "$*" in *-x*) {printing(past)} ;; esac; {printing(error=FINISHED, code=35)}')
    assert poll("pbs", "4.pbshost").ending.cause == cause


@pytest.mark.parametrize("lost", [f"{FINISHED}\nqstat: cannot connect to server pbshost (errno=15010)\n", ""])
def test_a_pbs_server_that_is_lost_halfway_shows_no_job_gone(stand_in, lost):
    stand_in("qstat", printing(error=lost, code=255))
    with pytest.raises(Unavailable):
        poll("pbs", "5.pbshost")


@pytest.mark.parametrize(
    ("state", "comment", "is_stuck"),
    [
        ("H", "job held, too many failed attempts to run", True),
        ("Q", "Can Never Run: Insufficient amount of resource: ncpus (R: 99 A: 1\n\t6 T: 16)", True),
        ("H", "Job held by root on Wed Dec 30", False),
    ],
)
def test_a_pbs_job_that_cannot_start(stand_in, state, comment, is_stuck):
    stand_in("qstat", printing(record(state, comment)))
    job = poll("pbs", "4.pbshost")
    assert (job.is_stuck, job.reason) == (is_stuck, comment.replace("\n\t", "")) and (is_stuck or job.is_blocked)


def test_a_name_that_snakemake_has_lost_is_an_error():
    with pytest.raises(InputError, match=r"has no job_rate_limiter.*snakemake==9\.27"):
        internals.require_scheduler_internals(types.SimpleNamespace(job_selector=None))


class Hub(http.server.BaseHTTPRequestHandler):
    """It has the revision v1 of a/model, and limits the rate of requests for a/busy."""

    def do_HEAD(self):
        config = b'{"num_hidden_layers": 3, "hidden_size": 64, "num_attention_heads": 4, "intermediate_size": 8, '
        config += b'"vocab_size": 256}'
        self.send_response(429 if "busy" in self.path else 200 if "/resolve/v1/" in self.path else 404)
        headers = {"ETag": '"1"', "X-Repo-Commit": "a" * 40, "Content-Length": len(config), "Retry-After": 300}
        for name, value in (headers | ({} if "v1" in self.path else {"X-Error-Code": "RevisionNotFound"})).items():
            if "busy" not in self.path or name != "X-Error-Code":
                self.send_header(name, value)
        self.end_headers()
        self.wfile.write(config if self.command == "GET" else b"")

    do_GET = do_HEAD


@pytest.mark.slow
def test_a_hub_id_names_its_revision_and_each_failure_its_cause(project):
    def best(model, code):
        question = ("--gpus", 1, "--system", "h100-sxm", "--seq-len", 16, "--global-batch-size", 1)
        return project.meshsweep("best", model, *question, code=code)

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        project.env |= {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HOME": str(project.folder)}
        project.env |= {"HF_HUB_CACHE": str(project.folder / "hub"), "no_proxy": "127.0.0.1"}
        assert ",model," in best("a/model@v1", 0).stdout
        assert "no such revision" in best("a/model@v2", 2).stderr
        assert "limits the rate" in best("a/busy", 2).stderr
        hub.shutdown()
    project.env["HF_HUB_OFFLINE"] = "1"
    assert ",model," in best("a/model@v1", 0).stdout
    assert "cannot be reached" in best("a/other", 2).stderr
