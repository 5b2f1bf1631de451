"""Sweeps on a real SLURM cluster, and the faults that clusters have."""

import json
import shutil
import signal
import sys

import pytest
from support import IS_FIRST_ATTEMPT, ROOT, native, require, scripted, wait_for

from meshsweep.spec.tables.csv_files import read_own_csv
from meshsweep.spec.tables.measurements import NETWORK_COLUMNS

pytestmark = pytest.mark.slow
QUICK = {"poll_s": 1}
STALL_ONCE = f"{IS_FIRST_ATTEMPT} && sleep 400"


@pytest.fixture(autouse=True)
def _on_slurm(project, cluster):
    project.env["SLURM_CONF"] = str(cluster.conf)


def queue(cluster, fields="%i"):
    return cluster.call("squeue", "--noheader", f"--format={fields}").stdout.split()


def record(folder, name="attempt.json"):
    return json.loads((folder / name).read_text())


def first_cause(folder):
    return record(folder / "attempts" / "1")["verdict"]["cause"]


def hosts(folder):
    return record(folder, "environment.json")["hosts"]


def test_real_training_across_nodes_and_again_by_hand(project, cluster):
    system = {"device": "cpu", "gpus_per_node": 2, "peak_tflops": 1}
    settings = QUICK | {
        "account": "bench",
        "qos": "high",
        "exclude": "n1",
        "constraint": "pretend",
        "unset_env": "NCCL_GONE",
    }
    project.configure(
        {"a": native(gpus=[1, 4], global_batch_size=8, verify=True)},
        system=system,
        cluster=settings,
        network_bench={"max_bytes": 4096},
    )
    project.env |= {"HF_TOKEN": "hf_verysecret", "NCCL_GONE": "1", "NCCL_KEPT": "1"}
    assert {row["result"] for row in project.table("doctor", "--configfile", "sweep.yaml", "--profile", "slurm")} == {
        "ok",
        "warning",
    }
    project.run(profile="slurm")
    small, large = project.summary()
    assert (small["parity"], large["parity"], large["nnodes"], large["rehearsal"]) == ("reference", "match", 2, True)
    job = cluster.call("scontrol", "show", "job", large["job_id"]).stdout
    assert all(words in job for words in ("NumNodes=2", "gres:gpu:2", "OverSubscribe=NO", "Account=bench", "QOS=high"))
    folder = project.folders()[1]
    assert sorted(hosts(folder)) == ["n2", "n3"]
    assert {"NCCL_KEPT", "NCCL_GONE"} & set(record(folder, "environment.json")["variables"]) == {"NCCL_KEPT"}
    network = read_own_csv(project.results / "network_bench/network_4_gpus.csv", NETWORK_COLUMNS)
    assert {(row["scope"], row["ranks"]) for row in network} == {("intra_node", 2), ("inter_node", 4)}
    assert not [path for path in project.folder.rglob("*") if path.is_file() and b"hf_verysecret" in path.read_bytes()]

    project.call("sbatch", "--wait", folder / "bench.slurm")
    assert (folder / "status.txt").read_text() == "completed\n"
    assert "step 3" in (folder / "attempts/1/log.out").read_text()
    project.measure(profile="slurm")
    again = project.summary()[1]
    assert (again["attempts"], again["loss"]) == (2, pytest.approx(large["loss"]))
    assert again["step_time_s"] != large["step_time_s"]


def test_a_sweep_survives_its_faults(project, cluster):
    experiments = {
        "time": scripted(STALL_ONCE),
        "memory": scripted(f"{sys.executable} -c 'import time; x = b\"x\" * 600_000_000; time.sleep(4)' || exit 1"),
        "cancelled": scripted("sleep 400"),
        "error": scripted(f"exec {sys.executable} -c '1 / 0'"),
        "device": scripted(
            "[ {micro_batch_size} = 1 ] || exec echo 'RuntimeError: CUDA error: out of memory'", micro_batch_size=2
        ),
        "rejected": scripted(gpus=16),
    }
    project.configure(experiments, cluster=QUICK | {"time_limit": 1, "host_memory_gib": 0.45, "partition": "short"})
    workflow = project.start("slurm")
    (folder,) = wait_for(lambda: project.running("cancelled"))
    cluster.call("scancel", wait_for(lambda: record(folder)["job_id"]))
    wait_for(lambda: (folder / "status.txt").read_text() == "fail\n")
    project.meshsweep("summarize")
    assert project.by_experiment()["time"]["status"] == "running"
    assert workflow.wait(300) == 0

    found = {(row["experiment"], row["status"], row.get("cause"), row["attempts"]) for row in project.summary()}
    assert found == {
        ("time", "completed", None, 2),
        ("memory", "completed", None, 2),
        ("cancelled", "fail", "cancelled", 1),
        ("error", "fail", "error", 1),
        ("device", "oom", "device_oom", 1),
        ("device", "completed", None, 1),
        ("rejected", "fail", "rejected", 1),
    }
    (timed,), (memory,) = project.folders("time"), project.folders("memory")
    assert (first_cause(timed), first_cause(memory)) == ("time_limit", "host_oom")
    assert (timed / "attempts/1/status.txt").read_text() == "timeout\n"
    assert "--time=2\n" in (timed / "bench.slurm").read_text()
    assert "--mem=922M" in (memory / "bench.slurm").read_text()
    assert "would never start it: Partition" in project.by_experiment()["rejected"]["evidence"]


def test_a_stopped_rank_is_a_hang_with_every_stack_in_the_log(project):
    system = {"device": "cpu", "gpus_per_node": 1, "peak_tflops": 1}
    project.configure({"a": native(gpus=2, steps=60)}, system=system, cluster=QUICK | {"hang_timeout_s": 4})
    workflow = project.start("slurm")
    (folder,) = wait_for(project.running)
    wait_for(lambda: "step 2 " in (folder / "log.out").read_text())
    pythons = [process for process in project.workers() if "python" in process.name()]
    next(process for process in pythons if process.parent() in pythons).send_signal(signal.SIGSTOP)
    assert workflow.wait(200) == 0
    assert (project.summary()[0]["status"], first_cause(folder)) == ("completed", "hang")
    log = (folder / "attempts/1/log.out").read_text().splitlines()
    assert all(any(line.startswith(f"[rank{rank}@") and "in measure" in line for line in log) for rank in (0, 1))


def test_a_node_that_goes_down_is_blamed_and_its_neighbour_is_not(project, cluster):
    project.configure({"a": scripted(STALL_ONCE, gpus=8)}, cluster=QUICK)
    workflow = project.start("slurm")
    (folder,) = wait_for(project.running)
    wait_for((folder / "environment.json").exists)
    healthy, doomed = hosts(folder)
    # Its slurmd lives, so a node that is only down comes back whenever that next registers.
    for state in ("drain", "down"):
        cluster.call("scontrol", "update", f"nodename={doomed}", f"state={state}", "reason=test")
    assert workflow.wait(200) == 0
    cluster.call("scontrol", "update", f"nodename={doomed}", "state=resume")
    assert (project.summary()[0]["status"], first_cause(folder)) == ("completed", "node_failure")
    assert healthy in hosts(folder)
    assert [row["node"] for row in read_own_csv(project.results / "node_faults.csv")] == [doomed]


def test_a_preempted_run_is_tried_again(project):
    project.configure({"a": scripted(STALL_ONCE, gpus=4)}, cluster=QUICK)
    workflow = project.start("slurm")
    (folder,) = wait_for(project.running)
    project.call("sbatch", "--partition=urgent", "--nodes=3", "--exclusive", "--output=/dev/null", "--wrap=true")
    assert workflow.wait(200) == 0
    assert (project.summary()[0]["status"], first_cause(folder)) == ("completed", "preempted")


def test_a_node_that_keeps_failing_is_excluded(project):
    broken = "if [ $SLURMD_NODENAME = n1 ]; then echo 'RuntimeError: CUDA error: uncorrectable ECC error encountered'; exit 1; fi"
    project.configure({"a": scripted(broken, micro_batch_size=[1, 2, 4, 8])}, cluster=QUICK | {"max_jobs": 1})
    project.measure(profile="slurm")
    assert [(row["status"], row["attempts"]) for row in project.summary()] == [("completed", 2)] * 2 + [
        ("completed", 1)
    ] * 2
    assert "--exclude=n1\n" in (project.folders()[-1] / "bench.slurm").read_text()


def test_a_wrong_account_stops_the_workflow_at_once(project):
    project.configure({"a": scripted()}, cluster={"account": "nobody"})
    assert "Invalid account" in project.run(profile="slurm", code=2).stderr.splitlines()[-1]
    assert not project.folders()


def test_a_killed_workflow_adopts_its_jobs(project, cluster):
    gate = "echo >>{run_dir}/starts; while [ {micro_batch_size} != 1 ] && [ ! -e open ]; do sleep 0.2; done"
    project.configure({"a": scripted(gate, micro_batch_size=[1, 2, 4, 8])}, cluster=QUICK | {"max_jobs": 2})
    workflow = project.start("slurm")
    wait_for(lambda: len(list(project.results.glob("a/*/*/starts"))) == 3)
    workflow.kill()
    workflow.wait()
    before = queue(cluster)
    cluster.call("scancel", "--signal=KILL", "--full", before[0])
    wait_for(lambda: len(queue(cluster)) == 1)
    assert "No workflow is running" in project.meshsweep("status").stderr
    assert len(project.running()) == 1
    workflow = project.start("slurm")
    wait_for(lambda: len(list(project.results.glob("a/*/*/starts"))) == 4)
    (project.folder / "open").touch()
    assert workflow.wait(200) == 0
    assert sorted(row["status"] for row in project.summary()) == ["completed"] * 3 + ["fail"]
    assert [(folder / "starts").read_text() for folder in project.folders()] == ["\n"] * 4
    assert set(before) < {row["job_id"] for row in project.summary()}


def test_cancel_ends_the_sweep_s_jobs_and_no_others(project, cluster):
    other = project.call("sbatch", "--parsable", "--output=/dev/null", "--wrap=sleep 400").stdout.strip()
    project.configure({"a": scripted(STALL_ONCE, micro_batch_size=[1, 2])}, cluster=QUICK)
    workflow = project.start("slurm")
    wait_for(lambda: len(project.running()) == 2)
    assert "Cancelled 2 jobs" in project.meshsweep("cancel").stderr
    assert workflow.wait(60) != 0
    assert queue(cluster) == [other]
    project.meshsweep("retry")
    assert [(row["status"], bool(row["job_id"])) for row in project.summary()] == [("completed", True)] * 2


def test_runs_as_steps_of_an_allocation(project, cluster):
    alone = (
        "mkdir busy-$SLURMD_NODENAME || exit 1; ls -d busy-* | wc -l >>overlap; sleep 3; rmdir busy-$SLURMD_NODENAME"
    )
    project.configure(
        {
            "a": scripted(alone, micro_batch_size=[1, 2, 4]),
            "b": scripted(gpus=8),
            "large": scripted(gpus=12, global_batch_size=12),
        }
    )
    profile = ROOT / "profiles" / "salloc"
    project.call(
        "salloc",
        "--nodes=2",
        "--exclusive",
        "--gres=gpu:4",
        "meshsweep",
        "run",
        "--configfile",
        "sweep.yaml",
        "--profile",
        profile,
    )
    assert [row.get("cause", row["status"]) for row in project.summary()] == ["completed"] * 4 + ["rejected"]
    assert len({row["job_id"] for row in project.summary()[:4]}) == 1
    assert "2" in (project.folder / "overlap").read_text().split()


def test_a_cluster_without_accounting(project, start_cluster):
    project.env["SLURM_CONF"] = str(start_cluster(has_accounting=False).conf)
    project.configure(
        {"a": scripted(), "b": scripted("exit 3")}, cluster=QUICK, system={"device": "cpu", "peak_tflops": 1}
    )
    project.measure(profile="slurm")
    assert [row["status"] for row in project.summary()] == ["completed", "fail"]


def test_a_new_cluster_leaves_another_database_s_temporary_tables(start_cluster, tmp_path, monkeypatch):
    table = tmp_path / "#sql-temptable-1daf-1-6.MAD"
    table.touch()
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    start_cluster()
    assert table.exists()


def test_pbs_as_far_as_slurm_s_wrappers_go(project):
    require(shutil.which("qsub"), "qsub is not installed: apt-get install slurm-wlm-torque")
    # Debian names the wrapper for mpiexec otherwise.
    (project.folder / "mpiexec").write_text('#!/bin/sh\nexec mpiexec.slurm "$@"\n')
    (project.folder / "mpiexec").chmod(0o755)
    project.env["PATH"] = f"{project.folder}:{project.env['PATH']}"
    project.configure(
        {"a": scripted(), "b": scripted("exit 3")},
        cluster=QUICK | {"partition": "gpu"},
        results=str(project.folder.parent / "plain"),
    )
    project.results = project.folder.parent / "plain"
    project.measure(profile="pbs")
    assert [row["status"] for row in project.summary()] == ["completed", "fail"]
    assert "#PBS -q gpu" in (project.folders()[0] / "bench.pbs").read_text()


def test_the_health_check_names_a_node_that_is_really_slow(project):
    # On n2 the ranks are stopped nine tenths of the time, once they have started.
    (project.folder / "slowed").write_text(
        '[ $SLURMD_NODENAME = n2 ] || exec "$@"\n'
        '"$@" & worker=$!\n'
        "until [ -e environment.json ] || ! kill -0 $worker; do sleep 0.01; done\n"
        "ranks=$(cat /proc/$worker/task/*/children)\n"
        "while kill -STOP $ranks; do sleep 0.03; kill -CONT $ranks; sleep 0.001; done 2>/dev/null\n"
        "wait $worker\n"
    )
    settings = QUICK | {"max_jobs": 1, "prefix": f'bash "{project.folder}/slowed"'}
    sections = {"system": {"device": "cpu", "gpus_per_node": 1, "peak_tflops": 1}, "health": {"tolerance": 0.6}}
    project.configure({}, cluster=settings, **sections)
    assert "n2, device 0: matmul slow" in project.run("health", profile="slurm").stdout
    assert (project.results / "health/exclude.txt").read_text() == "n2\n"
    project.configure({}, cluster=settings | {"exclude_file": "results/health/exclude.txt"}, **sections)
    project.run("health", profile="slurm")
    assert (project.results / "health/exclude.txt").read_text() == "n2\n"
    project.configure({"a": scripted()}, cluster=QUICK | {"exclude_file": "results/health/exclude.txt"})
    project.measure(profile="slurm")
    assert "--exclude=n2\n" in (project.folders()[0] / "bench.slurm").read_text()


def test_layer_costs_and_studies_as_slurm_jobs(project):
    layers = {"model": "vit-nano", "micro_batch_size": 1, "seq_len": 17, "iterations": 2}
    study = {"model": "llama-8B", "system": "h100-sxm", "seq_len": 4096, "global_batch_size": 64, "gpus": 16}
    project.configure({}, cluster=QUICK, layer_costs={"vit": layers}, studies={"llama": study})
    project.run(profile="slurm")
    assert {row["status"] for row in read_own_csv(project.results / "layer_costs/vit/points.csv")} == {"completed"}
    assert len(read_own_csv(project.results / "studies/llama/best.csv")) == 3
    assert "--gres" not in (project.results / "studies/llama/whole/bench.slurm").read_text()
