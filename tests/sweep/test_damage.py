"""A results folder that is damaged, copied, read-only or on a full disk."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support import ROOT, require, scripted, thorough, wait_for

from meshsweep.rehearsal.cluster import missing_programs

pytestmark = pytest.mark.slow
GATE = "while [ ! -e open ]; do sleep 0.1; done"


def measured(project):
    return [(row["run_name"], row["status"], row.get("step_time_s"), row["attempts"]) for row in project.summary()]


def require_mount(*arguments):
    require(not subprocess.run(["mount", *arguments], capture_output=True).returncode, "mounting needs root")


@pytest.fixture
def small_disk(project):
    project.results.mkdir()
    require_mount("-t", "tmpfs", "-o", "size=16m", "tmpfs", project.results)
    yield project.results
    project.end_processes()
    subprocess.run(["umount", "--lazy", project.results], check=True)


def test_damaged_files_are_rebuilt_or_named_and_nothing_is_measured_again(project):
    project.configure({"a": scripted(micro_batch_size=[1, 2, 4])})
    project.run()
    whole, folder = measured(project), project.folders()[0]
    plan = (project.results / "plan.csv").read_text()

    (project.results / "plan.csv").write_text("".join(plan.splitlines(True)[:2]))
    (project.results / ".workflow/state.json").write_text("")
    (folder / "attempt.json").write_text("{}")
    assert sum(int(row["runs"]) for row in project.table("status")) == 3
    project.meshsweep("summarize")
    assert measured(project) == whole

    (project.results / "sweep.yaml").write_text("")
    (message,) = project.meshsweep("summarize", code=2).stderr.splitlines()
    assert "sweep.yaml: the file is damaged" in message
    (project.results / "plan.csv").write_text(plan[:-40])
    project.run()
    assert measured(project) == whole
    assert (project.results / "plan.csv").read_text() == plan

    for name in ("attempt.json", "verdict.json"):
        (folder / name).write_text("{}")
    assert f"{folder.name}/attempt.json: the file is damaged" in project.meshsweep("status", code=2).stderr


def test_a_read_only_folder_is_summarized_elsewhere(project):
    project.configure({"a": scripted()})
    project.run()
    require_mount("--bind", "-o", "ro", project.results, project.results)
    try:
        assert [row["status"] for row in project.table("status")] == ["completed"]
        project.env["TMPDIR"] = str(project.folder)
        assert "cannot be written" in project.meshsweep("summarize").stderr
        project.meshsweep("summarize", "-o", "elsewhere")
    finally:
        subprocess.run(["umount", project.results], check=True)
    (unnamed,) = project.folder.glob("meshsweep-*/report.html")
    assert unnamed.read_text() and (project.folder / "elsewhere/a/1_GPUS/1_GPUS_summary_results.csv").exists()


def test_a_copy_of_a_running_sweep_loses_no_run_and_harms_none(project, cluster):
    project.env["SLURM_CONF"] = str(cluster.conf)
    project.configure({"a": scripted(GATE, micro_batch_size=[1, 2])}, cluster={"poll_s": 0.5})
    workflow = project.start("slurm")
    wait_for(lambda: len(project.running()) == 2)
    copy = project.folder / "copy"
    subprocess.run(["cp", "-a", project.results, copy], check=True)
    assert "Cancelled 0 jobs" in project.meshsweep("cancel", copy).stderr
    (project.folder / "open").touch()
    assert workflow.wait(120) == 0
    original = measured(project)
    assert [status for _, status, *_ in original] == ["completed"] * 2

    shutil.copytree(copy, project.folder / "laptop", symlinks=True)
    with_slurm, project.env["PATH"] = project.env["PATH"], str(Path(sys.executable).parent)
    assert {row["status"] for row in project.table("status", "laptop")} == {"running"}
    assert "2 running" in project.meshsweep("summarize", "laptop").stderr

    project.env["PATH"], project.results = with_slurm, copy
    project.measure("--config", "results=copy", profile="slurm")
    assert measured(project) == original


@pytest.mark.parametrize("profile", [thorough(None), "slurm"], ids=["local", "slurm"])
def test_a_full_disk_stops_submissions_and_spoils_no_row(project, small_disk, profile, request):
    if profile:
        # A cluster that was started before the mount would not see it.
        project.env["SLURM_CONF"] = str(request.getfixturevalue("start_cluster")(has_accounting=False).conf)
    # More than the rest of the log's last page, so that this output is lost.
    chatty = f"touch ready; {GATE}; seq 3000; touch written"
    project.configure({"a": scripted(chatty, micro_batch_size=[1, 2, 4])}, cluster={"poll_s": 0.5, "max_jobs": 1})
    workflow = project.start(profile)
    wait_for((project.folder / "ready").exists)
    with pytest.raises(OSError, match="No space left"):
        (small_disk / "filler").write_bytes(bytes(32 * 2**20))
    (project.folder / "open").touch()
    wait_for(lambda: "Nothing is submitted until there is room" in (project.folder / "workflow.log").read_text())
    assert len(list(small_disk.glob("a/*/*/exit.txt"))) == 1
    (small_disk / "filler").unlink()
    assert workflow.wait(120) == 0
    assert [row[1:] for row in measured(project)] == [
        ("completed", 0.15, 2),
        ("completed", 0.25, 1),
        ("completed", 0.45, 1),
    ]
    assert "disk_full" in (project.folders()[0] / "attempts/1/attempt.json").read_text()


@pytest.mark.thorough
def test_a_small_chaos_benchmark_leaves_every_row_true(project):
    require(not missing_programs() and os.geteuid() == 0, "it needs SLURM, and root for a disk that can be filled")
    done = project.call(sys.executable, ROOT / "benchmarks/chaos.py", "--runs", 60, "--pause-s", 4, "--faults", 7)
    assert done.stdout.count(" met") == 4, done.stdout
