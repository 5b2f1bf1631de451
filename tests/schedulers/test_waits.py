"""Whether a waiting SLURM job is given up."""

from meshsweep.schedulers.slurm_waits import outlook


def test_a_job_is_not_given_up_because_the_controller_gave_no_answer(tmp_path, monkeypatch):
    def is_stuck(script):
        (tmp_path / "scontrol").write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / "scontrol").chmod(0o755)
        return outlook("4711", "", "PENDING", "PartitionNodeLimit", False)[0]

    monkeypatch.setenv("PATH", str(tmp_path))
    assert not is_stuck("exit 1")
    assert not is_stuck('[ "$3" = job ] && echo NumNodes=8 Partition=gpu')
    assert is_stuck("echo NumNodes=8 Partition=gpu TotalNodes=4")
