"""The decisions of the launcher that would take minutes to cause on a cluster."""

from dataclasses import replace

import pytest

from meshsweep.launch.node_faults import NodeFaults, blame
from meshsweep.launch.retries import next_attempt
from meshsweep.results.attempt import Attempt
from meshsweep.results.judge import Ending, judge
from meshsweep.schedulers.site import NodeLimits
from meshsweep.schedulers.slurm_site import hostnames, seconds
from meshsweep.spec.status import STATUS_OF_CAUSE, Verdict


def attempts_until_given_up(cause, site, retries=9):
    attempt, made = Attempt("key", time_limit_min=20, host_memory_mib=1000), []
    while attempt:
        made.append(attempt)
        attempt = next_attempt(replace(attempt, verdict=Verdict.failure(cause, "")), (), site, retries, can_grow=True)
    return made


def test_time_and_memory_grow_up_to_the_partition_s_limit():
    site = NodeLimits(time_limit_min=60, memory_mib=3000)
    assert [attempt.time_limit_min for attempt in attempts_until_given_up("time_limit", site)] == [20, 40, 60]
    assert [attempt.host_memory_mib for attempt in attempts_until_given_up("host_oom", site)] == [1000, 2000, 3000]


def test_only_what_another_attempt_could_mend_is_retried():
    counts = {cause: len(attempts_until_given_up(cause, NodeLimits(), retries=2)) for cause in STATUS_OF_CAUSE}
    assert {cause for cause, count in counts.items() if count == 1} == {"device_oom", "cancelled", "rejected", "error"}
    assert set(counts.values()) == {1, 3}


@pytest.mark.parametrize(
    ("log", "code", "ending", "cause"),
    [
        ("", None, Ending("host_oom", "OUT_OF_MEMORY"), "host_oom"),
        ("slurmstepd: error: Exceeded job memory limit\n", 143, Ending("cancelled", "CANCELLED"), "host_oom"),
        ("Watchdog caught collective operation timeout\n", 1, Ending("node_failure", "NODE_FAIL"), "node_failure"),
        ("torch.OutOfMemoryError: CUDA out of memory.\n", 143, Ending("time_limit", "TIMEOUT"), "device_oom"),
        ("loading\n", None, Ending(), "node_failure"),
        ("loading\n", 7, Ending(), "error"),
        ("ImportError: caught and harmless\n", 0, Ending(), ""),
    ],
)
def test_the_log_the_exit_code_and_the_scheduler_together(tmp_path, log, code, ending, cause):
    (tmp_path / "log.out").write_text(log)
    (tmp_path / "exit.txt").write_text("started_at=1\n" + ("" if code is None else f"code={code}\n"))
    assert judge(tmp_path, ending).cause == cause


def test_a_run_that_fails_on_every_node_blames_none_of_them(tmp_path):
    faults, verdict = (
        NodeFaults(tmp_path / "faults.csv"),
        Verdict.failure("device_error", "[rank5@b] illegal memory access"),
    )
    assert blame(verdict, ["a", "b"], lambda nodes: []) == ("b",)
    assert blame(Verdict.failure("network_error", "[rank5@b] Connection closed"), ["a", "b"], lambda nodes: []) == ()
    for job, node in (("buggy", "a"), ("buggy", "b"), ("other", "a"), ("other", "b"), ("one", "c"), ("two", "c")):
        faults.add([node], verdict, job)
    assert NodeFaults(tmp_path / "faults.csv").excluded() == ["c"]


def test_slurm_s_notations():
    assert hostnames("n[08-10,12],gpu-[1-2]x,login") == ("n08", "n09", "n10", "n12", "gpu-1x", "gpu-2x", "login")
    assert [seconds(text) for text in ("1-02:03:04", "05:06", "UNLIMITED")] == [93784, 306, 0]
