"""Logs of the transformers Trainer and its relatives, and a row's parameters against its log's."""

import json
import os
import re
import subprocess
import sys

import pytest
from support import TESTS

from meshsweep.importing.logs import read_log
from meshsweep.logs.steps import read_steps
from meshsweep.logs.verdict import read_verdict

CASES = TESTS / "cases"
TRAINING = """
import json, sys, time, torch, transformers
class Model(torch.nn.Linear):
    def forward(self, x, labels):
        time.sleep(0.03 if self.training else 0.1)
        return {"loss": (super().forward(x) - labels).square().mean()}
data = [{"x": torch.ones(2) * index / 50, "labels": torch.ones(1)} for index in range(50)]
arguments = transformers.TrainingArguments(
    "out", max_steps=40, logging_steps=5, eval_strategy="steps", eval_steps=20, save_strategy="no", use_cpu=True,
    disable_tqdm=False,
)
trainer = transformers.Trainer(Model(2, 1), arguments, train_dataset=data, eval_dataset=data[:24])
trainer.train()
json.dump([entry for entry in trainer.state.log_history if "loss" in entry], open("history.json", "w"))
"""


def log_with(folder, text):
    (folder / "job.log").write_text(text)
    return folder / "job.log"


def bar(step, elapsed_s, rate="9.00s/it", total=100):
    return f"\r {step}%|##  | {step}/{total} [{elapsed_s // 60:02}:{elapsed_s % 60:02}<01:00, {rate}]"


def metrics(step):
    return f"{{'loss': '{100 - step}', 'grad_norm': '1.5', 'learning_rate': '1e-05', 'epoch': '{step / 100}'}}\n"


@pytest.mark.slow
def test_the_real_trainer_s_log_gives_its_own_history(tmp_path):
    with (tmp_path / "job.log").open("w") as log:
        environment = os.environ | {"PYTHONUNBUFFERED": "1"}
        subprocess.run(
            [sys.executable, "-c", TRAINING], cwd=tmp_path, env=environment, stdout=log, stderr=log, check=True
        )
    history, rows = json.loads((tmp_path / "history.json").read_text()), list(read_steps(tmp_path / "job.log"))
    assert [row["step"] for row in rows] == [entry["step"] for entry in history]
    assert [row["loss"] for row in rows] == pytest.approx([entry["loss"] for entry in history], rel=1e-3)
    assert rows[-1]["step_time_s"] >= 0.03
    assert read_verdict(tmp_path / "job.log").status == "completed"


@pytest.mark.parametrize("is_buffered", [False, True])
def test_a_slow_start_and_an_evaluation_s_bar_change_no_step(tmp_path, is_buffered):
    text, late = "", ""
    for step in range(1, 26):
        text += bar(step, 60 + 4 * step)
        if step % 5 == 0:
            text += ("" if is_buffered else metrics(step)) + bar(step, 60 + 4 * step)
            text += bar(1, 0, total=3) + bar(3, 0, total=3)
            late += metrics(step) * is_buffered
    rows = list(read_steps(log_with(tmp_path, text + late)))
    assert [(row["step"], row["loss"]) for row in rows] == [(step, 100 - step) for step in (5, 10, 15, 20, 25)]
    assert [row.get("step_time_s") for row in rows] == [None, 4, 4, 4, 4]


def test_without_its_bar_a_trainer_s_line_has_no_step_and_no_time(tmp_path):
    rows = list(read_steps(log_with(tmp_path, metrics(10) + metrics(20) + metrics(10))))
    assert [(row.get("step"), row.get("step_time_s"), row["run"]) for row in rows] == [
        (None, None, run) for run in (1, 1, 2)
    ]


@pytest.mark.parametrize("speed", ["'train_speed(s/it)': {mean_s}", "'train_speed(iter/s)': {rate}"])
def test_swift_s_mean_since_the_start_becomes_the_time_of_the_last_steps(tmp_path, speed):
    line = (
        "{{'loss': 2.0, 'epoch': 0.1, 'global_step/max_steps': '{step}/9', 'elapsed_time': '1m {s}s', " + speed + "}}\n"
    )
    times_s = {step: 60 + 1.25 * step for step in (1, 2, 4)}
    text = "".join(line.format(step=n, s=int(s - 60), mean_s=s / n, rate=n / s) for n, s in times_s.items())
    assert [row.get("step_time_s") for row in read_steps(log_with(tmp_path, text))] == [None, 1.25, 1.25]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("[launch.py:351:main] Process 1 exits successfully.\nValueError: on the other rank", "error"),
        (
            "[launch.py:351:main] Process 1 exits successfully.\n*** JOB 1 ON a CANCELLED AT 2026 DUE TO TIME LIMIT",
            "time_limit",
        ),
        (
            "ray.exceptions.RayTaskError(OutOfMemoryError): ray::f()\ntorch.OutOfMemoryError: CUDA out of memory.",
            "device_oom",
        ),
        (
            "".join(f"{task}: RuntimeError: No CUDA GPUs are available\n" for task in range(8))
            + "srun: error: a: tasks 0-7: Exited with exit code 1",
            "error",
        ),
        ("[userbuffers.cu:kernel:99] [3] Allreduce reduce-scatter: SM 4 [1]: expecting 7 got 6", "collective_timeout"),
    ],
)
def test_what_resembles_another_ending(tmp_path, text, cause):
    assert read_verdict(log_with(tmp_path, text + "\n")).cause == cause


@pytest.mark.parametrize(
    "line",
    [
        " > number of parameters on (tensor, pipeline) model parallel rank (0, 0): {count}",
        "RANK=0 STAGE=0 STAGE_PARAMS=1 (0.0M) TOTAL_PARAMS=2 (0.0M) UNIQUE_PARAMS={count} (1.0M)",
        " > total params: {count:,}",
    ],
)
@pytest.mark.parametrize(("count", "is_doubted"), [(161_400_000, False), (184_900_000, True)])
def test_a_row_with_other_parameters_than_its_log_is_doubted(tmp_path, line, count, is_doubted):
    text = (CASES / "import_megatron_multiquery.log").read_text() + line.format(count=count) + "\n"
    assert ("parameters" in read_log(log_with(tmp_path, text)).get("doubt", "")) == is_doubted


@pytest.mark.parametrize("name", ["bigscience-2021-megds-3d-64gpu.out", "primus-2025-rocm-8gpu.log"])
def test_a_real_log_is_doubted_only_once_its_arguments_lie(tmp_path, data, name):
    text = (data / "logs" / name).read_text(errors="replace")
    assert "doubt" not in read_log(log_with(tmp_path, text))
    wider = re.sub(r"( ffn_hidden_size[ .:]+)\d+", r"\g<1>40000", text)
    assert "parameters" in read_log(log_with(tmp_path, wider))["doubt"]
