"""Cost models, and dry runs."""

import itertools
import json
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from memory_cases import cases, errors_on_real_ranks, tracked
from ranks import on_ranks
from support import thorough, wait_for
from training import make_run

from meshsweep.costs.model import CostModel
from meshsweep.errors import InputError
from meshsweep.predict.prediction import predict_rows
from meshsweep.spec.layer_grid import POINT_COLUMNS, LayerGrid
from meshsweep.spec.layout import Layout
from meshsweep.spec.models.families import PRESETS
from meshsweep.spec.run import Run
from meshsweep.spec.settings.system import load_system
from meshsweep.spec.settings.targets import LayerCosts
from meshsweep.spec.settings.validation import validate
from meshsweep.spec.tables.csv_files import read_own_csv, write_run_table


def cost_ms(size, length):
    return 0.3 + 2e-3 * size * length + 4e-6 * size * length**2


@pytest.fixture
def model(tmp_path):
    points = [
        {
            "part": "layer",
            "tp": 1,
            "recompute": "none",
            "micro_batch_size": size,
            "seq_len": length,
            "decoder_seq_len": 0,
        }
        | ({"status": "oom"} if size * length > 4096 else {"status": "completed", "parameter_mib": 1.0})
        | (
            {}
            if size * length > 4096
            else dict.fromkeys(("forward_ms", "backward_ms", "stored_mib", "peak_mib"), cost_ms(size, length))
        )
        for size, length in itertools.product((1, 4, 16), (64, 256, 1024, 4096))
    ]
    about = {
        "shape": vars(PRESETS["llama-tiny"]),
        "dtype": "fp32",
        "attention": "flash",
        "tp_mode": "reduce_scatter",
        "fused_loss": False,
    }
    CostModel(about, points).save(tmp_path / "model.json")
    return CostModel.load(tmp_path / "model.json")


def test_interpolation_is_quadratic_in_the_sequence_and_not_spoiled_by_the_frontier(model):
    sizes, lengths = np.array([1, 3, 2, 3, 8, 1, 1]), np.array([600, 100, 1500, 2000, 4096, 32, 8192])
    costs = model.part("layer", sizes, lengths)
    frontier, outside = "at the out-of-memory frontier", "outside the measured range"
    assert costs.standing.tolist() == [*["measured range"] * 2, frontier, frontier, "out of memory", outside, outside]
    assert np.delete(costs.forward_ms, 4) == pytest.approx(np.delete(cost_ms(sizes, lengths), 4), rel=1e-6)
    assert np.isnan(costs.forward_ms[4])
    assert model.stage({"layer": 3}, 1, 600).stored_mib == pytest.approx(3 * cost_ms(1, 600))


def test_the_predictor_takes_measured_layers_where_they_apply(model):
    runs = [Run(PRESETS[name], Layout(), 600, "fp32") for name in ("llama-tiny", "llama-mini")]
    covered, other = predict_rows(runs, load_system({"device": "cpu"}), model.seconds)
    assert covered["predicted_step_time_s"] > 4 * 2 * cost_ms(1, 600) / 1e3
    assert other["predicted_step_time_s"] is None


def test_bad_queries_and_files(model, tmp_path):
    with pytest.raises(InputError, match="not measured at tp 2"):
        model.part("layer", 1, 64, tp=2)
    for text, words in (
        ("[1", "not a whole cost model"),
        ((tmp_path / "model.json").read_text().replace('version": 1', 'version": 2'), "newer"),
    ):
        (tmp_path / "bad.json").write_text(text)
        with pytest.raises(InputError, match=words):
            CostModel.load(tmp_path / "bad.json")


def test_groups_share_the_grid_evenly():
    grid = LayerGrid(
        Run(PRESETS["llama-8B"], Layout(dp=4), 1), (1, 2, 4, 8), (512, 1024, 2048, 4096), (), ("none", "full"), 3, 5, ""
    )
    shares = [grid.share_of(group) for group in range(4)]
    assert sorted(point for share in shares for point in share) == sorted(grid.points())
    tokens = [
        sum(point.micro_batch_size * point.seq_len for point in share if point.part != "embedding") for share in shares
    ]
    assert max(tokens) < 1.4 * min(tokens)


@pytest.mark.slow
def test_a_grid_that_is_killed_resumes_and_stops_at_the_frontier(project):
    def rows():
        return [
            row
            for file in project.results.glob("layer_costs/gpt/rows_*/*.csv")
            for row in read_own_csv(file, POINT_COLUMNS)
        ]

    grid = {"model": "gpt-tiny", "micro_batch_size": [1, 8, 16, 64], "seq_len": [16, 128], "timed_s": 0.1}
    project.configure({}, system={"device": "cpu", "memory_gib": 0.009}, layer_costs={"gpt": grid})
    workflow = project.start()
    wait_for(lambda: len(rows()) > 8)
    workflow.kill()
    project.run("layer_costs")
    assert set(Counter(tuple(row.values())[:6] for row in rows() if row["status"] == "completed").values()) == {1}
    model = json.loads((project.results / "layer_costs/gpt/cost_model.json").read_text())
    assert model["about"]["jobs"]["tp1"]["wall_s"] > 0
    points = read_own_csv(project.results / "layer_costs/gpt/points.csv", POINT_COLUMNS)
    long = [(row["status"], row.get("layers")) for row in points if (row["part"], row["seq_len"]) == ("layer", 128)]
    # Points late in the grid fit only if the earlier ones have freed all their memory.
    assert long == [("completed", 3), ("completed", 1), ("oom", None), ("skipped", None)]
    (row,) = project.table("cost", "results/layer_costs/gpt/cost_model.json", "-b", 2, "-s", 64, "--layers", 2)
    # GPT keeps 16 tensors of the hidden size for each token.
    assert float(row["stored_mib"]) == pytest.approx(2 * 16 * 2 * 64 * 64 * 4 / 2**20, rel=0.02)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "layout"),
    [
        ("llama", {"tp": 2, "dp": 2, "zero_stage": 1}),
        ("llama-tied", {"dp": 2, "zero_stage": 3}),
        thorough("llama", {"pp": 2, "dp": 2, "zero_stage": 2}),
        thorough("gpt", {"cp": 4, "cp_mode": "hybrid", "micro_batch_size": 2}),
        thorough("vit", {"pp": 2, "pp_schedule": "gpipe"}),
        ("deepseek", {"dp": 4, "ep": 2, "zero_stage": 1, "fp8": "rowwise", "micro_batch_size": 2}),
    ],
    ids=str,
)
def test_a_dry_run_equals_a_real_one(project, name, layout):
    # A dry run takes the experts' loads to be equal, as they are when this many tokens take them in turn.
    run = replace(make_run(name, **layout), **{"seq_len": 24} if name == "deepseek" else {})
    write_run_table(project.folder / "runs.csv", [run.to_row()])
    (row,) = project.table("dry-run", "runs.csv")
    ranks = on_ranks(run.layout.gpus, tracked, run)
    real = ranks[int(row["dry_run_rank"])]
    assert float(row["dry_run_memory_gib"]) * 2**30 == pytest.approx(
        max(sum(rank.memory_bytes.values()) for rank in ranks), rel=0.01
    )
    assert int(row["dry_run_flops"]) == real.flops
    calls = {
        f"{count} x {kind} of {size} bytes on {members} ranks"
        for (kind, members, size), count in real.collectives.items()
    }
    assert set(row["dry_run_collectives"].split("; ")) == calls


@pytest.mark.slow
@pytest.mark.thorough
def test_the_memory_model_agrees_with_dry_runs_of_large_models(project):
    layouts = {
        "llama-8B": Layout(dp=8, tp=2, zero_stage=1, batch_accumulation_per_replica=8),
        "llama-70B": Layout(dp=8, tp=8, zero_stage=1),
    }
    runs = [Run(PRESETS[name], layout, 8192) for name, layout in layouts.items()]
    write_run_table(
        project.folder / "runs.csv", [*(run.to_row() for run in runs), runs[0].with_layout(Layout(tp=3)).to_row()]
    )
    *rows, invalid = project.table("dry-run", "runs.csv")
    predicted = [row["predicted_memory_gib"] for row in predict_rows(runs, load_system("h100-sxm"))]
    assert predicted == pytest.approx([float(row["dry_run_memory_gib"]) for row in rows], rel=0.05)
    assert "tp must divide" in invalid["dry_run_error"]


@pytest.mark.slow
def test_the_memory_model_agrees_with_real_ranks():
    runs = cases(16, seed=1)
    errors = errors_on_real_ranks(runs)
    assert errors.mean() < 0.03


def test_a_model_whose_layers_the_built_in_trainer_lacks_is_refused_before_any_job():
    with pytest.raises(InputError, match="built-in trainer cannot"):
        validate(LayerCosts, {"model": "nemotron-h-tiny", "micro_batch_size": 1, "seq_len": 64})
