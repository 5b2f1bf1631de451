"""No row is false: what cannot be trusted fails or says so, and a measurement keeps its hardware."""

import math
import time

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st
from support import PATTERN, scripted

from meshsweep import api
from meshsweep.logs.timing import summarize_steps
from meshsweep.spec.tables.csv_files import read_own_csv

WITH_LOSS = PATTERN + r" loss (?P<loss>\S+)"
SYSTEM = {"device": "cpu", "gpus_per_node": 4}


def logging(times_s, steps=None, loss="1", numbers=None):
    """An experiment whose one run prints these steps and exits 0."""
    numbers = numbers or range(1, len(times_s) + 1)
    lines = (f"echo step {step} took {time_s} loss {loss}" for step, time_s in zip(numbers, times_s, strict=True))
    return scripted(trainer_options={"command": "; ".join(lines), "pattern": WITH_LOSS}, steps=steps or len(times_s))


@given(st.lists(st.floats(), min_size=1, max_size=8), st.floats())
def test_a_summary_of_steps_is_sound_or_doubted(times_s, loss):
    row = summarize_steps([{"phase": "timed", "step_time_s": time_s, "loss": loss} for time_s in times_s])
    is_sound = all(0 < time_s < math.inf for time_s in times_s) and math.isfinite(loss)
    assert is_sound == bool(row and "doubt" not in row)


@pytest.mark.slow
def test_an_unsound_run_is_never_recommended_fitted_or_reused(project):
    experiments = {
        "whole": logging([0.5] * 4),
        "every tenth": logging([0.5] * 4, steps=40, numbers=[10, 20, 30, 40]),
        "cut short": logging([0.01] * 5, steps=40),
        "with a gap": logging([0.01] * 4, steps=6, numbers=[1, 2, 3, 6]),
        "one infinite": logging([0.01, 0.01, "inf", 0.01]),
        "one negative": logging([0.01, 0.01, -1, 0.01]),
        "diverged": logging([0.01] * 4, loss="nan"),
        "too fast": logging([1e-9] * 4),
        "all infinite": logging(["inf"] * 4),
    }
    project.configure(experiments)
    assert "Left out, since" in project.run().stdout
    rows = project.by_experiment()
    assert rows.pop("all infinite")["status"] == "fail"
    assert {name: row.get("doubt") for name, row in rows.items()} == {
        "whole": None,
        "every tenth": None,
        "cut short": "it logged 5 of its 40 steps",
        "with a gap": "it logged 4 of its 6 steps",
        "one infinite": "a step's time is not finite and positive",
        "one negative": "a step's time is not finite and positive",
        "diverged": "the loss is not finite",
        "too fast": "its MFU is above 100%",
    }
    recommended = read_own_csv(project.results / "recommendations.csv")
    assert {row["experiment"] for row in recommended if row.get("run_name")} == {"whole", "every tenth"}

    table = api.load(project.results)
    table[table["doubt"].notna()].to_csv(project.folder / "doubted.csv", index=False)
    assert "completed" in project.meshsweep("calibrate", "doubted.csv", "--system", "local", code=2).stderr
    project.configure({"a": logging([0.5] * 4) | {"earlier_results": "doubted.csv"}}, results="next")
    project.measure()
    (again,) = read_own_csv(project.folder / "next/global_summary.csv")
    assert (again["step_time_s"], again.get("imported")) == (0.5, None)


@pytest.mark.slow
def test_a_row_keeps_the_system_and_the_peak_that_it_was_measured_with(project):
    began = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
    project.configure({"a": scripted()}, system=SYSTEM | {"name": "old", "peak_tflops": 1})
    assert "mix hardware" not in project.run().stdout
    (before,) = project.summary()
    assert before["hosts"] and before["started_at"] >= began

    project.configure({"a": scripted(micro_batch_size=[1, 2])}, system=SYSTEM | {"name": "new", "peak_tflops": 4})
    assert "mix hardware: the systems new and old" in project.run().stdout
    assert "mix hardware" in (project.results / "report.html").read_text()
    for remake in (lambda: None, lambda: project.run("--forceall"), lambda: project.meshsweep("summarize")):
        remake()
        old, new = project.summary()
        assert [(row["system"], row["peak_tflops"]) for row in (old, new)] == [("old", 1), ("new", 4)]
        assert (old["mfu"], old["started_at"]) == (before["mfu"], before["started_at"])


@pytest.mark.slow
def test_text_reaches_the_job_as_it_was_typed(project):
    typed = {"A": "OFF", "B": "12.10", "C": "007", "D": "1e3", "E": "true", "F": "2026-01-02", "G": "1:30", "H": "0x1F"}
    project.configure({"a": scripted("echo got " + " ".join(f"${name}" for name in typed))})
    variables = ", ".join(f"{name}: {text}" for name, text in typed.items())
    with (project.folder / "sweep.yaml").open("a") as config:
        config.write(f"cluster: {{account: 0123, env: {{{variables}}}}}\n")
    project.measure()
    (folder,) = project.folders()
    assert f"got {' '.join(typed.values())}\n" in (folder / "log.out").read_text()
    assert "#SBATCH --account=0123\n" in (folder / "bench.slurm").read_text()
    assert yaml.safe_load((project.results / "sweep.yaml").read_text())["cluster"]["env"] == typed
