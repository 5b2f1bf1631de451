"""The manual's plug-in, installed and run as its reader would."""

import re

import pytest
from support import ROOT

SCRIPT = """
import os, sys
for step in range(1, int(sys.argv[-1]) + 1) if os.environ["RANK"] == "0" else ():
    print("step", step, "took", int(sys.argv[2]) / 10)
"""


@pytest.mark.slow
def test_the_plug_in_of_the_manual_measures_runs_and_has_its_habits(project):
    manual, record = (ROOT / "docs/trainers.md").read_text(), project.folder / "mine-1.dist-info"
    record.mkdir()
    (record / "METADATA").write_text("Name: mine\nVersion: 1\n")
    (record / "entry_points.txt").write_text("[meshsweep.trainers]\nmine = mine:Mine\n")
    (project.folder / "mine.py").write_text(re.search(r"```python\n(.*?)```", manual, re.DOTALL)[1])
    (project.folder / "train.py").write_text(SCRIPT)
    project.env["PYTHONPATH"] = str(project.folder)
    sizes = {"model": "llama-tiny", "gpus": 2, "seq_len": 16, "global_batch_size": 4, "steps": 4, "dtype": "bf16"}
    trainer = {"trainer": "mine", "trainer_options": {"script": str(project.folder / "train.py")}}
    project.configure({"a": sizes | trainer | {"zero_stage": [0, 1]}})
    project.measure()
    assert [(row["micro_batch_size"], row["step_time_s"]) for row in project.summary()] == [(1, 0.1), (2, 0.2)]
    terms = {row["term"]: row["value"] for row in project.table("explain", "results/plan.csv", "--system", "h200")}
    assert terms["gradients"] == terms["weights"]
