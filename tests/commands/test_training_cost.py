import numpy as np
import pytest
from support import native

from meshsweep.errors import InputWarning
from meshsweep.launch.resolved import settle
from meshsweep.launch.tasks import Tasks
from meshsweep.plan.candidates import find_candidates
from meshsweep.predict.evidence import Evidence
from meshsweep.results.training_cost import checkpointing, training_cost
from meshsweep.results.words import closing_words
from meshsweep.search.conclusions import write_recommendations
from meshsweep.search.recommendation import RECOMMENDATION_COLUMNS
from meshsweep.spec.settings.config import Config
from meshsweep.spec.settings.loading import load_config
from meshsweep.spec.settings.system import PRESETS, load_system
from meshsweep.spec.settings.validation import validate
from meshsweep.spec.tables.csv_files import read_own_csv


def simulated_goodput(interval_s, mtbf_s, checkpoint_s, restart_s):
    lives_s = np.random.default_rng(0).exponential(mtbf_s, 400_000)
    return (np.maximum(lives_s - restart_s, 0) // (interval_s + checkpoint_s) * interval_s).sum() / lives_s.sum()


@pytest.mark.parametrize("figures", [(10_000, 60, 600), (3000, 900, 0), (1e6, 5, 100)])
def test_the_interval_is_the_best_in_a_simulation(figures):
    interval_s, goodput = checkpointing(*figures)
    assert simulated_goodput(interval_s, *figures) == pytest.approx(goodput, rel=0.003)
    assert max(simulated_goodput(interval_s * factor, *figures) for factor in (0.6, 1.6)) < simulated_goodput(
        interval_s, *figures
    )


def test_each_figure_needs_its_own_inputs():
    def cost(**keys):
        return training_cost(1000, 100, 864 * 10**8, load_system(keys))

    assert cost() == pytest.approx({"days_to_train": 10, "gpu_hours_to_train": 24_000})
    priced = cost(gpu_hour_price=2, gpu_power_w=500)
    assert (priced["cost_to_train"], priced["energy_mwh"]) == pytest.approx((48_000, 12))
    failing = cost(gpu_hour_price=2, gpu_mtbf_hours=1000, checkpoint_s=120)
    assert failing["cost_to_train"] == pytest.approx(failing["days_with_restarts"] * 24 * 100 * 2)
    assert failing["days_with_restarts"] > 10.5
    assert "cost_to_train" not in cost(gpu_hour_price=2, gpu_mtbf_hours=0.001, checkpoint_s=120)


def test_a_failure_rate_without_a_checkpoint_time_is_warned_of():
    with pytest.warns(InputWarning, match="has gpu_mtbf_hours, but no checkpoint_s"):
        assert "goodput" not in training_cost(1000, 100, 10**9, load_system({"gpu_mtbf_hours": 1000}))


def test_no_preset_has_a_price():
    assert {load_system(path.stem).gpu_hour_price for path in PRESETS.glob("*.yaml")} == {None}


def recommended(folder, figures, deadline_days=None, **measured):
    """On 8 and 64 GPUs, which take 80 and 9.6 days without restarts. Also gives the closing words."""
    experiment = {"model": "llama-8B", "gpus": [8, 64], "seq_len": 4096, "global_batch_size": 64, "tp": 2, "pp": 1}
    experiment |= {"micro_batch_size": 1, "train_tokens": 96 * 8 * 80 * 86400 * 100, "deadline_days": deadline_days}
    config = validate(Config, {"system": {"base": "h100-sxm"} | figures, "experiments": {"a": experiment}})
    done = {"status": "completed", "system": "h100-sxm", "device": "cuda"} | measured
    runs = {run.layout.gpus: run for run in find_candidates(config).runs}
    results = {
        runs[gpus]: runs[gpus].to_row() | done | {"tok/s/gpu": rate} for gpus, rate in ((8, 9600.0), (64, 10_000.0))
    }
    write_recommendations(folder / "recommendations.csv", config, results, Evidence.of([]))
    rows = read_own_csv(folder / "recommendations.csv", RECOMMENDATION_COLUMNS)
    return rows, closing_words(list(results.values()), folder / "report.html")


def test_the_deadline_and_the_cheapest_count_restarts(tmp_path):
    failures = {"gpu_mtbf_hours": 1000, "checkpoint_s": 600}
    for figures, cheapest, in_time in (({}, [False, True], [False, True]), (failures, [True, False], [False, False])):
        assert [row["is_cheapest"] for row in recommended(tmp_path, figures)[0]] == cheapest
        assert [row["meets_deadline"] for row in recommended(tmp_path, figures, 10)[0]] == in_time
    rows, words = recommended(tmp_path, {"gpu_mtbf_hours": 0.001, "checkpoint_s": 600}, 1000)
    assert not any(row["is_cheapest"] or row["meets_deadline"] for row in rows) and "would never end" in words


@pytest.mark.parametrize("elsewhere", [{"device": "cpu"}, {"system": "a100-80gb"}])
def test_money_and_energy_are_only_for_runs_on_the_system_s_own_gpus(tmp_path, elsewhere):
    assert "9.6 days to train; costs 29,500; 10.3 MWh\n" in recommended(tmp_path, {"gpu_hour_price": 2})[1]
    assert "9.6 days to train\n" in recommended(tmp_path, {"gpu_hour_price": 2}, **elsewhere)[1]


def test_the_figures_of_cost_change_no_job(project):
    def job_with(**figures):
        project.configure({"a": native()}, system={"device": "cpu", "gpus_per_node": 4, "peak_tflops": 1} | figures)
        setting = settle(load_config([project.folder / "sweep.yaml"]), "local")
        return (
            Tasks(setting.config, setting.tree, setting.formerly).training(find_candidates(setting.config).runs[0]).job
        )

    assert job_with() == job_with(gpu_hour_price=2, gpu_power_w=3, gpu_mtbf_hours=4, checkpoint_s=5, restart_s=6)
