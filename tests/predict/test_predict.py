from dataclasses import replace

import numpy as np
import pytest
from support import native

from meshsweep import api
from meshsweep.errors import InputError
from meshsweep.plan.candidates import find_candidates
from meshsweep.predict.calibration import as_yaml, calibrate
from meshsweep.predict.evidence import Evidence
from meshsweep.predict.prediction import predict, predict_rows
from meshsweep.spec.layout import Layout
from meshsweep.spec.models.families import PRESETS
from meshsweep.spec.run import Run
from meshsweep.spec.settings.config import Config
from meshsweep.spec.settings.study import Study
from meshsweep.spec.settings.system import load_system
from meshsweep.spec.settings.validation import validate
from meshsweep.spec.tables.csv_files import write_run_table
from meshsweep.studies.search import best_layouts
from meshsweep.table.run_table import read_run_table, runs_of

H100 = load_system("h100-sxm")


def run_of(model="llama-8B", trainer="megatron", **layout):
    return Run(PRESETS[model], Layout(**{"batch_accumulation_per_replica": 8} | layout), 4096, trainer=trainer)


def terms(run, system=H100):
    found = predict([run], system, {})
    return {name: float(values[0]) for name, values in (found.terms_s | found.memory_bytes).items()}


def many_runs():
    settings = native(
        model=["llama-1B", "llama-8B"],
        gpus=[8, 32],
        seq_len=4096,
        global_batch_size=64,
        tp=None,
        pp=[1, 2, 4],
        micro_batch_size=[1, 2],
    )
    return find_candidates(validate(Config, {"system": "h100-sxm", "experiments": {"a": settings}})).runs


def test_the_bubble_of_each_schedule():
    def bubble(**layout):
        # Without an output head to speak of, the stages are even.
        run = replace(run_of(pp=4, **layout), shape=replace(PRESETS["llama-8B"], vocab_size=8))
        own = terms(run)
        return own["pipeline_bubble"] / sum(
            own[name] for name in ("matmul", "attention", "elementwise", "host", "pipeline_transfer")
        )

    assert [bubble(), bubble(pp_schedule="gpipe")] == pytest.approx([3 / 8] * 2, rel=0.03)
    assert bubble(pp_schedule="interleaved", virtual_stages=2) == pytest.approx(3 / 16, rel=0.03)
    assert bubble(pp_schedule="zero_bubble") == pytest.approx(1 / 8, rel=0.03)


def test_the_bytes_a_parameter_under_each_stage_of_zero():
    for stage, expected in enumerate((18, 6 + 12 / 8, 2 + 16 / 8, 16 / 8)):
        found = predict([run_of(dp=8, zero_stage=stage, trainer="native")], H100, {}).memory_bytes
        assert (found["weights"] + found["gradients"] + found["optimizer"])[0] / 8_030_261_248 == pytest.approx(
            expected
        )


def test_an_axis_that_leaves_the_fast_domain_pays_for_it():
    wide = H100.model_copy(update={"fast_domain": 16})
    assert (
        terms(run_of("playbook-8B", tp=16))["tensor_parallel"]
        > 1.1 * terms(run_of("playbook-8B", tp=16), wide)["tensor_parallel"]
    )
    assert terms(run_of(tp=8, dp=2))["tensor_parallel"] == terms(run_of(tp=8, dp=2), wide)["tensor_parallel"]


def test_a_prediction_does_not_depend_on_its_neighbours():
    runs = [run_of(tp=2), Run.from_row(vars(PRESETS["t5-base"]) | {"seq_len": 512, "pp": 2, "dtype": "fp32"})]
    runs += [
        Run.from_row(vars(PRESETS["vit-huge"]) | {"cp": 4, "cp_mode": "ring", "trainer": "other"}),
        run_of("gpt2", attention="plain"),
    ]
    together = predict_rows(runs * 3000, H100)[-4:]
    assert together == [pytest.approx(predict_rows([run], H100)[0]) for run in runs]
    assert all(
        0 < row["predicted_step_time_low_s"] < row["predicted_step_time_s"] < row["predicted_step_time_high_s"]
        for row in together
    )


def test_calibration_finds_a_slower_cluster_despite_outliers(tmp_path):
    truth = load_system(
        {"base": "h100-sxm", "tuning": {"matmul_efficiency": 0.55, "slow_link_efficiency": 0.3, "host_layer_us": 4000}}
    )
    runs, draw = many_runs(), np.random.default_rng(0)
    true_s = np.array([row["predicted_step_time_s"] for row in predict_rows(runs, truth)])
    measured_s = true_s * draw.normal(1, 0.01, len(runs)) * np.where(draw.random(len(runs)) < 0.15, 5, 1)
    (tmp_path / "fitted.yaml").write_text(
        as_yaml(calibrate(H100, Evidence(list(zip(runs, measured_s.tolist(), strict=True))[::2])))
    )
    rows = predict_rows(runs[1::2], load_system(str(tmp_path / "fitted.yaml")))
    assert np.median(np.abs([row["predicted_step_time_s"] for row in rows] / true_s[1::2] - 1)) < 0.02
    with pytest.raises(InputError, match="no completed run"):
        calibrate(H100, Evidence([]))


def test_the_network_bench_alone_calibrates_the_links():
    rows = [
        {"collective": "all_reduce", "ranks": 8, "nnodes": 1, "bytes": 2**n, "time_us": 50 + 1.75 * 2**n / 150e3}
        for n in range(20, 31)
    ]
    assert calibrate(H100, Evidence.of([], rows)).tuning.fast_link_efficiency == pytest.approx(150 / 450, rel=0.05)


@pytest.mark.slow
def test_predict_goes_on_past_a_bad_row_and_reads_no_results(project):
    rows = [
        run_of(tp=2).to_row() | {"step_time_s": "n/a?", "note": "mine"},
        run_of(tp=3).to_row(),
        run_of().to_row() | {"hidden_size": None},
    ]
    write_run_table(project.folder / "runs.csv", rows)
    good, uneven, blank = project.table("predict", "runs.csv", "--system", "h100-sxm")
    assert (good["note"], good["step_time_s"], good["predicted_fits"]) == ("mine", "n/a?", "False")
    assert (uneven["predicted_step_time_s"], uneven["predicted_reason"]) == ("", "tp must divide the attention heads")
    assert blank["predicted_reason"] == "hidden_size is missing"
    explained = {
        (row["quantity"], row["term"]): float(row["value"])
        for row in project.table("explain", "runs.csv", "--system", "h100-sxm")
    }
    assert explained["step_time", "total"] == pytest.approx(float(good["predicted_step_time_s"]))
    assert explained["memory", "total"] == pytest.approx(float(good["predicted_memory_gib"]))

    (project.folder / "bare.yaml").write_text("device: cuda\npeak_tflops: 100\n")
    assert (
        "memory_bandwidth_gbs is missing"
        in project.meshsweep("predict", "runs.csv", "--system", "bare.yaml", code=2).stderr
    )
    (project.folder / "short.csv").write_text("dp,tp\n1,2\n")
    assert (
        "num_hidden_layers is missing" in project.meshsweep("predict", "short.csv", "--system", "b200", code=2).stderr
    )


def test_a_study_finds_what_the_predictor_finds_row_by_row():
    study = validate(
        Study,
        {
            "model": "llama-8B",
            "seq_len": 4096,
            "global_batch_size": 16,
            "strategies": "1d",
            "vary": {"memory_gib": [8, 80]},
        },
    )
    nothing, *rows = best_layouts(study, H100, study.points(), 8)
    assert "rank" not in nothing
    layouts = [
        (dp, tp, 8 // dp // tp, size)
        for dp in (1, 2, 4, 8)
        for tp in (1, 2, 4, 8)
        for size in (1, 2, 4, 8, 16)
        if dp * tp <= 8 and dp * size <= 16
    ]
    runs = [
        run_of(
            dp=dp,
            tp=tp,
            pp=pp,
            micro_batch_size=size,
            batch_accumulation_per_replica=16 // dp // size,
            zero_stage=1,
            fused_loss=True,
        )
        for dp, tp, pp, size in layouts
    ]
    expected = sorted(row["predicted_step_time_s"] for row in predict_rows(runs, H100) if row["predicted_fits"])[:10]
    assert [row["predicted_step_time_s"] for row in rows] == pytest.approx(expected, rel=1e-4)


@pytest.mark.slow
def test_accuracy_on_a_real_model_that_was_not_fitted(data):
    sheet = read_run_table(data / "runs/playbook-h100.csv")
    fitted, tested = [], []
    for run, row in zip(runs_of(sheet), sheet.rows, strict=True):
        (tested if run.model == "playbook-8B" else fitted).append((run, row))
    predictions = predict_rows([run for run, _ in tested], calibrate(H100, Evidence.of(fitted)))
    rows = [row | predicted for (_, row), predicted in zip(tested, predictions, strict=True)]
    errors = [abs(row["predicted_step_time_s"] / row["step_time_s"] - 1) for row in rows if row.get("mfu", 0) >= 20]
    assert len(errors) > 50
    assert np.median(errors) < 0.10
    assert np.mean([row["predicted_fits"] == (row["status"] == "completed") for row in rows]) > 0.98


@pytest.mark.slow
def test_calibrate_and_predict_as_commands(project, data):
    """It fits the three smaller models, and predicts the largest."""
    header, *lines = (data / "runs/selene-a100.csv").read_text().splitlines()
    (project.folder / "smaller.csv").write_text("\n".join([header, *lines[:6]]))
    (project.folder / "largest.csv").write_text("\n".join([header, *lines[6:]]))
    project.meshsweep("calibrate", "smaller.csv", "--system", "a100-80gb", "-o", "fitted.yaml")
    rows = project.table("predict", "largest.csv", "--system", "fitted.yaml")
    assert len(rows) == 2 and rows[0]["model"] not in (project.folder / "smaller.csv").read_text()
    assert [float(row["predicted_step_time_s"]) for row in rows] == pytest.approx(
        [float(row["step_time_s"]) for row in rows], rel=0.06
    )


@pytest.mark.parametrize(("trainer", "stages"), [("megatron", [1, 3]), ("nanotron", [1]), ("torchtitan", [3])])
@pytest.mark.slow
def test_a_study_recommends_only_what_plan_accepts(trainer, stages):
    sizes = {"model": "llama-405B", "gpus": 2048, "seq_len": 8192, "global_batch_size": 512, "trainer": trainer}
    axes = {"zero_stage": stages, "pp_schedule": ["1f1b", "interleaved"], "recompute": ["none", "selective", "full"]}
    rows = list(best_layouts(validate(Study, sizes | axes | {"strategies": "2d-seqp", "keep": 20}), H100, [{}], 2048))
    assert len(rows) == 20
    options = {"checkout" if trainer == "torchtitan" else "script": "/opt/trainer"}
    for row in rows:
        layout = {name: row[name] for name in ("tp", "pp", "micro_batch_size", "virtual_stages", *axes)}
        experiment = sizes | layout | {"cp": row["tp2"], "cp_mode": "ring", "trainer_options": options}
        assert len(api.plan({"system": "h100-sxm", "experiments": {"a": experiment}})) == 1
