"""Guided search against a cluster that is simulated by a system other than the one it is told of."""

import re

import pytest
from support import native, scripted

from meshsweep import api
from meshsweep.errors import InputError
from meshsweep.plan.candidates import find_candidates
from meshsweep.predict.evidence import Evidence
from meshsweep.predict.prediction import as_trained, on_system, predict_rows, with_predictions
from meshsweep.search.guided import expected_gpu_hours
from meshsweep.search.recommendation import recommendations
from meshsweep.search.rounds import next_round
from meshsweep.spec.run import rates
from meshsweep.spec.settings.config import Config
from meshsweep.spec.settings.experiment import Experiment
from meshsweep.spec.settings.system import load_system
from meshsweep.spec.settings.validation import validate
from meshsweep.spec.tables.csv_files import read_own_csv, write_run_table

TRUTH = load_system(
    {"base": "h100-sxm", "tuning": {"slow_link_efficiency": 0.15, "host_tp_us": 5000, "reserved_gib": 12}}
)


def result_of(run):
    (row,) = predict_rows([run], TRUTH)
    if not row["predicted_fits"]:
        return run.to_row() | {
            "status": "oom",
            "cause": "device_oom",
            "attempts": 1,
            "gpu_hours": 0.02 * run.layout.gpus,
        }
    return (
        run.to_row()
        | rates(run, row["predicted_step_time_s"], None)
        | {"status": "completed", "attempts": 1, "gpu_hours": 0.03 * run.layout.gpus}
    )


def config_with(**settings):
    axes = {
        "gpus": [8, 64],
        "seq_len": 4096,
        "global_batch_size": 128,
        "tp": None,
        "pp": None,
        "micro_batch_size": None,
        "zero_stage": [0, 1],
    }
    experiment = native(**{"model": "llama-8B", "search": "guided"} | axes | settings)
    return validate(Config, {"system": "h100-sxm", "experiments": {"a": experiment}})


def searched(spread=0.0, **settings):
    config = config_with(**settings)
    candidates, results, rounds = find_candidates(config).runs, {}, []
    spreads = {"step_time_spread": spread}
    while chosen := next_round(config, candidates, results):
        rounds.append([run for run, row in chosen.items() if "status" not in row])
        results |= {run: row if "status" in row else result_of(run) | row | spreads for run, row in chosen.items()}
    return candidates, results, rounds


def test_it_finds_the_best_within_its_budget_and_skips_the_rest():
    candidates, results, rounds = searched(budget=6)
    assert set(candidates) <= set(results)
    assert {run.layout.gpus for run in rounds[0]} == {8}
    for gpus in (8, 64):
        own = [row for run, row in results.items() if run.layout.gpus == gpus and row["status"] != "skipped"]
        best = max(result_of(run).get("tok/s/gpu", 0) for run in candidates if run.layout.gpus == gpus)
        assert len(own) <= 6 < len(candidates) / 10
        assert max(row.get("tok/s/gpu", 0) for row in own) >= 0.98 * best
    assert searched(budget=6)[2] == rounds


def test_it_stops_when_nothing_is_likely_to_win_and_settles_a_tie_first():
    _, results, _ = searched(budget=1000, gpus=8, spread=0.2)
    made = [run for run, row in results.items() if row["status"] != "skipped"]
    assert len(made) < 25
    assert len([run for run in made if run.repeat]) >= 2


ONE_LAYOUT = {"gpus": 8, "tp": 1, "pp": 1, "zero_stage": 3, "fused_loss": True}


def confidences(config, results):
    rows = recommendations(config, results, Evidence.of(on_system(results, config.system).items()))
    return {row["system"]: row["confidence_pct"] for row in rows}


@pytest.mark.parametrize("size", [2, 16], ids=["after running out of memory", "where that is beyond doubt"])
def test_a_guided_search_falls_back_unless_told_not_to(size):
    settings = ONE_LAYOUT | {"micro_batch_size": size, "seq_len": 6144}
    (planned,), results, _ = searched(**settings)
    (row, *_) = (row for row in results.values() if row["status"] == "completed")
    assert row["fallback_of"] and row["micro_batch_size"] < size and row["global_batch_size"] == 128
    assert results[planned]["status"] == ("oom" if size == 2 else "skipped")
    assert list(searched(**settings, fallback=False)[1]) == [planned]


def test_confidence_is_certain_only_once_every_layout_is_measured_on_that_system():
    config = config_with(**ONE_LAYOUT, micro_batch_size=1, recompute=["none", "full"])
    slow, fast = sorted(find_candidates(config).runs, key=lambda run: result_of(run)["tok/s/gpu"])
    results = {run: result_of(run) | {"system": "h100-sxm"} for run in (slow, fast)}
    assert confidences(config, results) == {"h100-sxm": 100}
    results[fast]["system"] = "another"
    found = confidences(config, results)
    assert found["h100-sxm"] < 10 and found["another"] is None
    results = {fast: result_of(fast), slow: slow.to_row() | {"status": "skipped"}}
    assert confidences(config, results) == {None: 99}


def test_a_balanced_benchmark_is_recommended_only_if_its_training_fits_and_its_days_are_the_training_s():
    settings = {"model": "mixtral-8x7B", "gpus": 32, "tp": 1, "ep": 8, "zero_stage": 1, "micro_batch_size": 1}
    settings |= {"trainer": "megatron", "trainer_options": {"script": "/m.py"}, "search": "exhaustive"}
    config = config_with(**settings, pp=4, recompute=["none", "full"], train_tokens="1T")
    tight, roomy = find_candidates(config).runs
    results = {
        run: run.to_row() | rates(run, time_s, None) | {"status": "completed", "peak_memory_gib": peak_gib}
        for run, time_s, peak_gib in ((tight, 3.0, 74.0), (roomy, 4.0, 50.0))
    }

    def recommended():
        return recommendations(config, with_predictions(results, config.system), Evidence.of(results.items()))[0]

    row = recommended()
    assert row["run_name"] == roomy.name and row["tok/s/gpu"] == results[roomy]["tok/s/gpu"]
    forced, natural = (
        each["predicted_step_time_s"] for each in predict_rows([roomy, as_trained(roomy)], config.system)
    )
    assert natural > 1.03 * forced
    assert row["days_to_train"] == pytest.approx(1e12 / (128 * 4096) * 4.0 * natural / forced / 86400)
    results[tight]["peak_memory_gib"] = 55.0
    assert recommended()["run_name"] == tight.name


def test_a_budget_in_gpu_hours():
    _, results, _ = searched(budget={"gpu_hours": 3})
    assert 1 < sum(row.get("gpu_hours", 0) for row in results.values()) < 4
    assert any("budget ran out" in row.get("evidence", "") for row in results.values())


@pytest.mark.slow
def test_suggest_gives_untried_rows_and_ignores_the_candidates_results(project):
    candidates = searched(budget=1)[0]
    write_run_table(project.folder / "plain.csv", [run.to_row() for run in candidates])
    write_run_table(
        project.folder / "misleading.csv",
        [run.to_row() | {"status": "oom", "step_time_s": index} for index, run in enumerate(candidates)],
    )
    first = project.table("suggest", "plain.csv", "--system", "h100-sxm", "-n", 3)
    assert [row["gpus"] for row in first] == ["8"] * 3 + ["64"] * 3
    assert project.table("suggest", "misleading.csv", "--system", "h100-sxm", "-n", 3) == first
    names = {row["run_name"] for row in first}
    write_run_table(project.folder / "measured.csv", [result_of(run) for run in candidates if run.name in names])
    second = project.table("suggest", "plain.csv", "--measured", "measured.csv", "--system", "h100-sxm", "-n", 3)
    assert len({row["run_name"] for row in second} - names) == 6


def plan_of(**settings):
    experiment = {"model": "llama-70B", "gpus": 256, "seq_len": 8192, "global_batch_size": 512, "trainer": "megatron"}
    experiment |= {"trainer_options": {"script": "/m.py"}, "zero_stage": 1}
    return api.plan({"system": "h100-sxm", "experiments": {"a": experiment | settings}})


def test_twins_are_never_both_offered():
    offered = api.suggest(plan_of(recompute=["none", "selective"]), system="h100-sxm", n=8)
    assert list(offered.recompute) == ["none"] * 8


@pytest.mark.slow
def test_where_nothing_fits_it_names_what_would(project):
    plan_of(seq_len="256Ki", global_batch_size=32, tp=8).to_csv(project.folder / "long.csv", index=False)
    message = project.meshsweep("suggest", "long.csv", "--system", "h100-sxm", code=2).stderr
    axis, value = re.search(r"fits on 256 GPUs: .* it would fit with (\w+): (\w+)$", message).groups()
    helped = plan_of(seq_len="256Ki", global_batch_size=32, tp=8, **{axis: value})
    assert api.predict(helped, system="h100-sxm").predicted_fits.any()
    with pytest.raises(InputError, match="it would fit with offload: optimizer"):
        api.suggest(plan_of(gpus=8), system="h100-sxm")
    _, results, rounds = searched(gpus=1)
    assert rounds == [[]] and all("it would fit on" in row["evidence"] for row in results.values())


def test_a_plan_costs_what_its_budget_allows():
    whole, guided = plan_of(), plan_of(search="guided", budget=4)
    assert len(guided) == len(whole) > 100
    assert guided.attrs["gpu_hours"] == pytest.approx(
        4 * plan_of(tp=8, pp=1, micro_batch_size=1).attrs["gpu_hours"], rel=0.05
    )
    assert plan_of(search="guided", budget={"gpu_hours": 50}).attrs["gpu_hours"] == 50


def test_a_trial_makes_a_layout_that_may_well_not_fit_cheap_to_try():
    def cost_of_a_long_shot(**settings):
        experiment = validate(Experiment, native(model="llama-70B", gpus=256, **settings))
        run = searched(budget=1, gpus=64)[0][0]
        return expected_gpu_hours(experiment, TRUTH, run, 1.0, 0.1) / expected_gpu_hours(
            experiment, TRUTH, run, 1.0, 1.0
        )

    assert cost_of_a_long_shot(dry_run="device") < 0.15 < 0.8 < cost_of_a_long_shot()


@pytest.mark.slow
def test_in_the_workflow_it_goes_on_when_its_budget_grows(project):
    def search(budget):
        answer = {"train_tokens": "1B", "deadline_days": 100}
        project.configure({"a": scripted(gpus=[1, 2], micro_batch_size=None, search="guided", budget=budget, **answer)})
        project.run()
        return {row["run_name"]: row["attempts"] for row in project.summary() if row["status"] == "completed"}

    first = search(1)
    assert len(first) == 2
    assert all(row["predicted_step_time_s"] > 0 for row in project.summary() if row["status"] == "skipped")
    assert "Nothing to be done" in project.run().stderr
    assert search(3).items() > first.items()
    rows = read_own_csv(
        project.results / "recommendations.csv", {"days_to_train": float, "tok/s/gpu": float, "gpus": int}
    )
    assert [row["days_to_train"] for row in rows] == pytest.approx(
        [1e9 / row["tok/s/gpu"] / row["gpus"] / 86400 for row in rows]
    )
    assert [row["is_cheapest"] for row in rows].count("True") == 1
    assert all((project.results / row["config"]).exists() for row in rows)
    assert 'id="search"' in (project.results / "report.html").read_text()


@pytest.mark.slow
def test_a_dry_run_s_objection_does_not_end_the_search(project):
    experiment = native(seq_len=64, global_batch_size=16, micro_batch_size=[4, 8], recompute=["none", "full"])
    experiment |= {"search": "guided", "budget": {"runs": 2, "runs_per_round": 1}, "dry_run": True}
    project.configure({"a": experiment}, system={"device": "cpu", "memory_gib": 0.01478, "peak_tflops": 1})
    project.run()
    assert len({row["run_name"] for row in project.summary() if not row.get("repeat")}) == 4
