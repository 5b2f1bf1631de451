"""The buyer's question in `best`."""

import pytest

from meshsweep import api
from meshsweep.errors import InputError

NARROW = {"pp": 1, "cp": 1, "tp": 1, "recompute": "none", "zero_stage": 1}
SYSTEMS = [{"base": "a100-80gb", "gpu_hour_price": 1.0}, {"base": "h100-sxm", "gpu_hour_price": 4.0}]


def ask(system=SYSTEMS, gpus="8-32", **keys):
    keys = {"global_batch_size": 256, "train_tokens": "100B", "axes": NARROW} | keys
    return api.best("llama-1B", gpus=gpus, system=system, seq_len=2048, n=1, **keys)


@pytest.mark.slow
def test_the_cheapest_that_meets_a_deadline_is_named():
    table = ask(deadline_days=2)
    assert list(table.gpus) == [8, 16, 32] * 2
    assert list(table.meets_goal) == list(table.days_to_train <= 2) and 0 < table.meets_goal.sum() < 6
    (chosen,) = table[table.is_cheapest].itertuples()
    assert chosen.cost_to_train == table[table.meets_goal].cost_to_train.min() > table.cost_to_train.min()
    assert table.attrs["remarks"][0].startswith(
        f"The cheapest that is done in 2 days is {chosen.gpus} x {chosen.system}"
    )
    assert (
        ask(budget=10).attrs["remarks"][0].startswith("There is none that is done within a budget of 10. The cheapest")
    )


@pytest.mark.parametrize(
    ("keys", "words"),
    [({"deadline_days": 2, "train_tokens": None}, "--train-tokens"), ({"budget": 9, "system": "h100-sxm"}, "price")],
)
def test_a_goal_without_its_figures_is_refused(keys, words):
    with pytest.raises(InputError, match=words):
        ask(**keys)


@pytest.mark.slow
def test_a_much_more_efficient_size_nearby_is_pointed_out():
    assert not ask("h100-sxm", 8).attrs["remarks"]
    (remark,) = ask("h100-sxm", 128, global_batch_size=128).attrs["remarks"]
    assert "with a batch of 256, which changes what is learned" in remark and "on 64 GPUs" in remark


@pytest.mark.slow
def test_a_run_table_is_a_system_fitted_to_its_rows(tmp_path):
    plain = ask("h100-sxm", 8)
    measured = plain.filter(regex="^(?!predicted|rank|origin)").assign(step_time_s=plain.predicted_step_time_s * 1.2)
    measured.to_csv(tmp_path / "runs.csv", index=False)
    assert ask(tmp_path / "runs.csv", 16).predicted_step_time_s[0] > 1.07 * ask("h100-sxm", 16).predicted_step_time_s[0]
    measured.drop(columns="system").to_csv(tmp_path / "runs.csv", index=False)
    with pytest.raises(InputError, match="column system"):
        ask(tmp_path / "runs.csv", 16)
