"""Another trainer's trial, on a pretend GPU."""

import os
import subprocess
import sys

import pytest
from training import make_run

from meshsweep.launch import trainer_trials
from meshsweep.results.outcome import read_trial
from meshsweep.spec.job import Placement, Program, Training
from meshsweep.trainers.base import PYTHON, Trainer

TORCH = """
import os, weakref

uint8, live = None, weakref.WeakSet()

class empty:
    def __init__(self, size, dtype, device):
        self.gib = size / 2**30
        live.add(self)
        if sum(tensor.gib for tensor in live) > float(os.environ["CAPACITY_GIB"]):
            raise MemoryError("CUDA out of memory")
"""
TRAIN = """
import sys, torch

assert __name__ == "__main__" and sys.argv[1:] == ["--flag"]
weights = torch.empty(10 * 2**30, None, "cuda")
print("holds", sum(tensor.gib for tensor in torch.live))
"""


class Stub(Trainer):
    start = ""

    def trial_program(self, training, placement, rank):
        return Program(f"exec {PYTHON} {self.start} --flag", "rank", "holds", {"train.py": TRAIN, "torch.py": TORCH})

    def read_steps(self, log, training):
        gib = float(log.read_text().split()[-1])
        return [{"step": 2, "step_time_s": 1.0, "peak_memory_gib": gib, "reserved_gib": gib + 1}]


@pytest.mark.parametrize("start", ["-m train", "train.py"])
@pytest.mark.parametrize(
    ("kind", "capacity_gib", "fits"), [("cuda", 11.5, True), ("cuda", 11, False), ("cpu", 10, True)]
)
def test_room_for_nccl_decides_what_fits_and_is_in_no_figure(start, kind, capacity_gib, fits, tmp_path, monkeypatch):
    monkeypatch.setattr(trainer_trials, "find_trainer", lambda name: Stub())
    monkeypatch.setattr(Stub, "start", start)
    # Three communicators: the world's, tp's and dp's.
    training = Training(make_run("llama", tp=2, dp=2), 2, 1)
    command = trainer_trials.program(training, Placement(kind, 4)).command
    env = {"PATH": os.environ["PATH"], "MESHSWEEP_PYTHON": sys.executable, "CAPACITY_GIB": str(capacity_gib)}
    done = subprocess.run(["bash", "-c", command], cwd=tmp_path, env=env, capture_output=True, text=True)
    assert (done.returncode == 0, "out of memory" not in done.stdout) == (fits, fits), done.stdout
    if fits:
        trainer_trials.harvest(tmp_path, training)
        row = read_trial(tmp_path)
        assert (row["dry_run_memory_gib"], row["dry_run_reserved_gib"]) == (10, 11)
