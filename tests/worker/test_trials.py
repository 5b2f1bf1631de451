"""Trials: the worst ranks of a layout on one device, beside the real run on all of them."""

import subprocess
import sys

import pytest
from support import native, thorough
from training import make_run

from meshsweep.spec.job import Job, Placement, Training
from meshsweep.spec.tables.csv_files import read_own_csv, write_run_table
from meshsweep.spec.tables.measurements import STEP_COLUMNS, STEPS_FILE

pytestmark = pytest.mark.slow


def real_run(folder, run, memory_gib=None):
    """The peak of its worst rank, or the log of its failure."""
    job = Job(Placement("cpu", run.layout.gpus, memory_gib=memory_gib), Training(run, 3, 2))
    (folder / "config.yaml").write_text(job.to_yaml())
    command = [sys.executable, "-m", "meshsweep.worker", folder / "config.yaml"]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        return done.stdout + done.stderr
    return max(step["peak_memory_gib"] for step in read_own_csv(folder / STEPS_FILE, STEP_COLUMNS))


def trial(project, run, **system):
    write_run_table(project.folder / "runs.csv", [run.to_row()])
    (project.folder / "system.yaml").write_text(str({"device": "cpu"} | system))
    (row,) = project.table("dry-run", "runs.csv", "--on-device", "--system", "system.yaml")
    return row


@pytest.mark.parametrize(
    ("model", "layout"),
    [
        thorough("llama", {"tp": 2, "dp": 2, "zero_stage": 1, "tp_overlap": True, "dtype": "fp16"}),
        ("llama-tied", {"pp": 2, "dp": 2, "zero_stage": 3, "pp_schedule": "zero_bubble"}),
        thorough("gpt", {"cp": 4, "cp_mode": "hybrid", "ulysses_degree": 2, "zero_stage": 2, "micro_batch_size": 4}),
        ("mixtral", {"tp": 2, "cp": 2, "cp_mode": "ring", "ep": 2, "expert_tp": 2, "micro_batch_size": 4}),
    ],
    ids=str,
)
def test_a_trial_has_the_memory_of_the_real_run(project, model, layout):
    run = make_run(model, **layout)
    row = trial(project, run)
    # A time is given only if every gradient was finite.
    assert (row["dry_run_fits"], row["dry_run_error"]) == ("True", "") and float(row["dry_run_compute_s"]) > 0
    assert float(row["dry_run_memory_gib"]) == pytest.approx(real_run(project.folder, run), rel=0.02)
    assert not row.get("step_time_s")


def test_a_trial_is_out_of_memory_when_the_real_run_is(project):
    run = make_run("llama", pp=2, micro_batch_size=2)
    peak_gib = real_run(project.folder, run)
    assert "out of memory" in real_run(project.folder, run, 0.98 * peak_gib)
    too_small = trial(project, run, memory_gib=0.98 * peak_gib)
    assert too_small["dry_run_fits"] == "False" and "out of memory" in too_small["dry_run_error"]
    assert trial(project, run, memory_gib=1.02 * peak_gib)["dry_run_fits"] == "True"


def test_a_trial_for_gpus_is_not_made_on_a_cpu(project):
    write_run_table(project.folder / "runs.csv", [make_run("llama", tp=2).to_row()])
    project.env["CUDA_VISIBLE_DEVICES"] = ""
    assert (
        "on a GPU node"
        in project.meshsweep("dry-run", "runs.csv", "--on-device", "--system", "h100-sxm", code=2).stderr
    )


def test_an_experiment_tries_each_run_on_one_gpu_before_it_queues(project, cluster):
    project.env["SLURM_CONF"] = str(cluster.conf)
    sizes = {"gpus": 2, "seq_len": 128, "global_batch_size": 16, "micro_batch_size": 8}
    system = {"device": "cpu", "gpus_per_node": 4, "peak_tflops": 1, "memory_gib": 0.016}
    project.configure({"a": native(dry_run="device", **sizes)}, system=system, cluster={"poll_s": 1})
    project.run(profile="slurm")
    fallback, too_large = sorted(project.summary(), key=lambda row: row["micro_batch_size"])
    assert (too_large["status"], too_large["dry_run_fits"], too_large.get("job_id")) == ("skipped", False, None)
    assert too_large["gpu_hours"] > 0 and "step_time_s" not in too_large
    assert (fallback["status"], fallback["fallback_of"]) == ("completed", too_large["run_name"])
    assert fallback["dry_run_memory_gib"] == pytest.approx(fallback["peak_memory_gib"], rel=0.02)
    scripts = [path.read_text() for path in project.results.glob("a/trials/*/bench.slurm")]
    assert len(scripts) == 2 and all("gpu:1\n" in script for script in scripts)
    assert "Nothing to be done" in project.run(profile="slurm").stderr
