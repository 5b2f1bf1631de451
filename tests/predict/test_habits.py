"""Calibration learns a trainer's habits. The truth is a system with other habits, which it is not told of."""

import functools
from dataclasses import replace

import numpy as np
import pytest
import yaml
from support import native

from meshsweep.errors import InputError
from meshsweep.plan.candidates import find_candidates
from meshsweep.predict.calibration import as_yaml, calibrate
from meshsweep.predict.censored import posterior
from meshsweep.predict.evidence import Evidence
from meshsweep.predict.fitting import fit_system
from meshsweep.predict.habits import habits_of
from meshsweep.predict.prediction import predict_rows
from meshsweep.spec.settings.config import Config
from meshsweep.spec.settings.system import load_system
from meshsweep.spec.settings.validation import validate

A100 = load_system("a100-80gb")
LEAN = {"gradient_bytes": 2, "keeps_gathered": 0, "keeps_activation": 0, "buffers_micro_batches": 0}


@functools.cache
def runs_of(model, trainer="command"):
    axes = {"tp": None, "pp": [1, 2, 4, 8], "micro_batch_size": [1, 2, 4], "zero_stage": [0, 1]}
    experiment = native(model=model, gpus=32, seq_len=4096, global_batch_size=256, **axes)
    runs = find_candidates(validate(Config, {"system": "a100-80gb", "experiments": {"a": experiment}})).runs
    return [replace(run, trainer=trainer) for run in runs]


def measured(runs, habits, has_peaks=False):
    truth = load_system({"base": "a100-80gb", "habits": {runs[0].trainer: habits}})
    return [
        (
            run,
            {"status": "completed", "step_time_s": row["predicted_step_time_s"]}
            | ({"peak_memory_gib": row["predicted_memory_gib"]} if has_peaks else {})
            if row["predicted_fits"]
            else {"status": "oom"},
        )
        for run, row in zip(runs, predict_rows(runs, truth), strict=True)
    ]


def wrong_calls(results, system):
    rows = predict_rows([run for run, _ in results], system)
    return sum(
        found["predicted_fits"] != (row["status"] == "completed") for found, (_, row) in zip(rows, results, strict=True)
    )


def test_the_posterior_is_that_of_rejection_sampling():
    draw = np.random.default_rng(0)
    slopes, offsets, signs = draw.normal(size=(6, 3)), draw.normal(size=6) / 2, np.array([1, -1, 1, 1, -1, -1])
    samples = draw.normal(size=(1_000_000, 3))
    kept = samples[(signs * (offsets + samples @ slopes.T + draw.normal(0, 0.5, (len(samples), 6))) > 0).all(1)]
    found = posterior(slopes, offsets, signs, np.full(6, 0.5), np.zeros(6))
    assert len(kept) > 2000
    assert found.mean == pytest.approx(kept.mean(0), abs=0.05)
    assert found.covariance == pytest.approx(np.cov(kept.T), abs=0.05)


def test_peaks_show_the_habits_and_the_file_states_them(tmp_path):
    results = measured(runs_of("llama-8B"), LEAN | {"stage_split": "with_ends"}, has_peaks=True)
    (tmp_path / "ours.yaml").write_text(as_yaml(calibrate(A100, Evidence.of(results))))
    stated = yaml.safe_load((tmp_path / "ours.yaml").read_text())["habits"]["command"]
    assert (stated["gradient_bytes"], stated["keeps_gathered"], stated["stage_split"]) == (2, 0, "with_ends")
    other_model = measured(runs_of("qwen3-32B"), LEAN | {"stage_split": "with_ends"}, has_peaks=True)
    peaks_gib = {run: row["peak_memory_gib"] for run, row in other_model if row["status"] == "completed"}

    def worst_error(system):
        rows = predict_rows(list(peaks_gib), system)
        return max(
            abs(row["predicted_memory_gib"] / gib - 1) for row, gib in zip(rows, peaks_gib.values(), strict=True)
        )

    assert worst_error(load_system(str(tmp_path / "ours.yaml"))) < 0.02 < 0.1 < worst_error(A100)


@pytest.mark.parametrize("trainer", ["command", "nanotron"])
def test_verdicts_alone_correct_memory_downwards(trainer):
    habits = LEAN | {"memory_scale": 0.85}
    fitted, tested = (measured(runs_of(model, trainer), habits) for model in ("llama-8B", "qwen3-32B"))
    assert wrong_calls(tested, fit_system(A100, Evidence.of(fitted)).system) <= wrong_calls(tested, A100) / 3


def test_a_completed_run_is_proof_that_it_fits():
    runs = runs_of("llama-8B", "megatron")
    run, row = next(
        pair for pair in zip(runs, predict_rows(runs, A100), strict=True) if pair[1]["predicted_memory_gib"] > 130
    )
    evidence = Evidence([(run, row["predicted_step_time_s"])])
    assert predict_rows([run], fit_system(A100, evidence).system)[0]["predicted_fits"]


def test_trials_are_evidence_but_a_dry_run_speaks_only_of_the_built_in_trainer():
    results = [pair for pair in measured(runs_of("llama-8B"), LEAN, has_peaks=True) if "step_time_s" in pair[1]]
    trials = [(run, {"dry_run_fits": True, "dry_run_memory_gib": row["peak_memory_gib"]}) for run, row in results]
    assert habits_of("command", fit_system(A100, Evidence.of(trials)).system).gradient_bytes == 2
    by_command = [(run, row | {"dry_run_rank": "0"}) for run, row in trials]
    assert list(fit_system(A100, Evidence.of(by_command)).system.habits) == ["native"]


def test_the_chance_of_fitting_is_calibrated():
    """Over trainers whose memory is off by as much as the doubt says."""
    runs, draw = runs_of("llama-8B", "megatron"), np.random.default_rng(0)
    chances = np.array([row["predicted_fit_chance"] for row in predict_rows(runs, A100)])
    scales = np.exp(habits_of("megatron").memory_doubt * draw.standard_t(4, 100))
    fitted = np.mean(
        [["step_time_s" in row for _, row in measured(runs, {"memory_scale": float(s)})] for s in scales], 0
    )
    assert ((chances > 0.1) & (chances < 0.9)).sum() >= 5
    assert fitted == pytest.approx(chances, abs=0.12)


def test_a_habit_that_a_user_sets_is_checked_and_inherited(tmp_path):
    (tmp_path / "base.yaml").write_text("base: h200\nhabits: {mine: {gradient_bytes: 2}}\n")
    habits = habits_of(
        "mine", load_system({"base": str(tmp_path / "base.yaml"), "habits": {"mine": {"qkv_copies": 1}}})
    )
    assert (habits.gradient_bytes, habits.qkv_copies) == (2, 1)
    for given, message in (
        ({"gradient_byte": 2}, "did you mean gradient_bytes"),
        ({"gradient_bytes": 1}, "habits.mine"),
    ):
        with pytest.raises(InputError, match=message):
            load_system({"base": "h200", "habits": {"mine": given}})


def test_a_system_fitted_before_habits_were_learned_gets_no_fitted_defaults():
    stored = load_system({"base": "h100-sxm", "calibration": {"runs": 20}})
    assert habits_of("nanotron", stored) == habits_of("nanotron") != habits_of("nanotron", A100)


def test_cpu_ranks_are_fitted_with_the_cores_that_they_share():
    experiment = native(gpus=[1, 2, 4], micro_batch_size=None)
    runs = find_candidates(validate(Config, {"system": {"device": "cpu"}, "experiments": {"a": experiment}})).runs
    times_s = [(run, 0.1 * max(1, run.layout.gpus / 2) / run.layout.gpus) for run in runs]
    fitted = calibrate(load_system({"device": "cpu"}), Evidence(times_s))
    predicted_s = [row["predicted_step_time_s"] for row in predict_rows(runs, fitted)]
    assert predicted_s == pytest.approx([time_s for _, time_s in times_s], rel=0.3)
