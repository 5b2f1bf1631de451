"""The small examples, run as they are."""

import base64
import gzip
import importlib.util
import re

import pytest
from support import ROOT, require, thorough

from meshsweep.spec.tables.csv_files import read_own_csv

pytestmark = pytest.mark.slow


def run_example(project, name, *settings):
    config = ROOT / "config/examples" / f"{name}.yaml"
    project.meshsweep("run", "--configfile", config, "--config", "results=results", *settings)
    return (project.results / "report.html").read_text()


@pytest.mark.parametrize("degrees", [[1, 2], thorough([1, 2, 4])], ids=str)
def test_the_longest_sequence_grows_with_cp(project, degrees):
    page = run_example(project, "longest-sequence", f"experiments={{longest: {{cp: {degrees}}}}}")
    assert "Largest that fits" in page
    rows = read_own_csv(project.results / "longest/longest.csv", {"largest_that_fits": int})
    lengths = [row["largest_that_fits"] for row in rows]
    assert len(lengths) == len(degrees) and lengths == sorted(set(lengths))


@pytest.mark.thorough
def test_deepspeed_s_stages(project):
    require(importlib.util.find_spec("deepspeed"), "DeepSpeed is not installed")
    run_example(project, "deepspeed", "experiments={deepspeed: {zero_stage: [0, 3]}}")
    rows = project.summary()
    assert sorted(row["zero_stage"] for row in rows if row["tok/s/gpu"] > 0) == [0, 3]
    assert [row["loss"] for row in rows] == pytest.approx([rows[0]["loss"]] * 2, rel=1e-2)


@pytest.mark.thorough
def test_guided(project):
    assert 'id="search"' in run_example(project, "guided")
    statuses = [row["status"] for row in project.summary()]
    assert 1 <= len(statuses) - statuses.count("skipped") <= 4


@pytest.mark.thorough
def test_layer_costs(project):
    assert "Layer costs" in run_example(project, "layer-costs")
    points = read_own_csv(project.results / "layer_costs/t5/points.csv")
    assert {row["part"] for row in points if row["status"] == "completed"} == {
        "layer",
        "decoder",
        "embedding",
        "head",
        "optimizer",
    }
    assert {row["status"] for row in points} <= {"completed", "oom", "skipped"}


@pytest.mark.thorough
def test_what_if(project):
    assert "Predictions, not measurements" in run_example(project, "what-if")
    rows = read_own_csv(project.results / "studies/links/best.csv", {"days_to_train": float})
    days = [
        row["days_to_train"]
        for row in rows
        if (row["gpus"], row["strategy"], float(row["fast_domain"])) == ("4096", "1d", 8)
    ]
    assert days == sorted(days, reverse=True) and days[0] > days[-1]
    assert len(read_own_csv(project.results / "studies/links/layouts.csv", {})) == 10 * len(rows)


@pytest.mark.thorough
def test_nersc_s_study_on_a_coarse_grid(project):
    coarse = "{gpus: {min: 8192}, vary: {memory_gib: {count: 2}, memory_bandwidth_gbs: {count: 2}}}"
    page = run_example(project, "nersc-study", f"studies={{gpt3_1T: {coarse}, vit_era5: {coarse}}}")
    assert "for gpt3_1T on nersc-b200: sequence 2,048, batch 4,096" in page
    assert "for vit_era5 on nersc-b200: batch 4,096" in page


@pytest.mark.thorough
def test_experts(project):
    packed = re.search(r"H4sI[\w+/=]+", run_example(project, "experts"))[0]
    assert b"expert_imbalance" in gzip.decompress(base64.b64decode(packed))
    rows = sorted(project.summary(), key=lambda row: row["ep"])
    assert [(row["ep"], row["parity"]) for row in rows] == [(1, "reference"), (2, "match"), (4, "match")]
    assert rows[0]["peak_memory_gib"] > rows[1]["peak_memory_gib"] > rows[2]["peak_memory_gib"]
    assert all(row["expert_imbalance"] == pytest.approx(rows[0]["expert_imbalance"], rel=0.01) for row in rows)
    assert rows[0]["expert_imbalance"] > 1.05 and rows[2]["dispatch_ms"] > 0 and rows[2]["combine_ms"] > 0
    assert all(row["predicted_memory_gib"] == pytest.approx(row["peak_memory_gib"], rel=0.1) for row in rows)
