"""The story of docs/advise.md: a slow job, its advice, and the patched job, under SLURM with the real Trainer."""

import shutil

import pytest
from support import ROOT, wait_for

from meshsweep import api
from meshsweep.logs.steps import read_steps


@pytest.mark.slow
def test_the_patched_job_is_faster_and_has_the_same_losses(project, cluster, tmp_path):
    shutil.copytree(ROOT / "config/examples/slow-job", project.folder, dirs_exist_ok=True)
    project.env["SLURM_CONF"] = str(cluster.conf)

    def submit():
        # SLURM would expand the %j in the name of the project's folder.
        job = project.call("sbatch", "--parsable", "-o", tmp_path / "job-%j.log", "job.sh").stdout.strip()
        wait_for(lambda: not cluster.call("squeue", "--noheader").stdout, 300)
        return tmp_path / f"job-{job}.log"

    before = submit()
    advice = project.meshsweep("advise", "job.sh", before, "--system", "cpu.yaml", "--patch", "faster.diff")
    assert "(CPU ranks)" in advice.stderr and "A step takes" in advice.stderr
    project.call("patch", "-p1", "-i", "faster.diff")
    after = submit()
    losses = [[step["loss"] for step in read_steps(log)] for log in (before, after)]
    assert len(losses[0]) == 40 and losses[0][-1] < 0.7 * losses[0][0]
    assert losses[1] == pytest.approx(losses[0], rel=2e-3)
    # The patched job issues a sixteenth of the operators, so no load on this machine turns the order round.
    assert api.load(after).step_time_s[0] < api.load(before).step_time_s[0]
