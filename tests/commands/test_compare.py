"""Comparing predictions, and two systems. tests/table/test_tables.py compares measurements."""

import pandas as pd
import pytest
from support import rows_in

from meshsweep import api
from meshsweep.commands import comparing
from meshsweep.errors import InputError
from meshsweep.table.source import Source

SYSTEMS = ["a100-40gb", "h100-sxm"]


@pytest.fixture
def layouts():
    """Of Llama 8B. At tp 1 it needs more than 40 GiB."""
    shape = {"num_hidden_layers": 32, "hidden_size": 4096, "num_attention_heads": 32, "num_key_value_heads": 8}
    shape |= {"intermediate_size": 14336, "vocab_size": 128256, "seq_len": 2048, "model": "8B", "trainer": "megatron"}
    sizes = {"gpus": 32, "micro_batch_size": 1, "global_batch_size": 256, "zero_stage": 1}
    return pd.DataFrame([shape | sizes | {"tp": tp} for tp in (1, 4, 8)])


def test_every_way_to_name_two_systems_gives_the_ratio_of_their_predictions(layouts):
    old, new = (api.predict(layouts, system=system) for system in SYSTEMS)
    measured = {"status": "completed", "tok/s/gpu": 1000.0}
    slow, fast = old["predicted_tok/s/gpu"], new["predicted_tok/s/gpu"]
    for found in (
        api.compare(old, new),
        api.compare(layouts, system=SYSTEMS),
        api.compare(pd.concat([old, new])),
        api.compare(old.assign(**measured), new.assign(**measured)),
    ):
        assert list(found.change) == ["best", "mended", "faster", "faster"]
        assert found.ratio[0] == pytest.approx(fast[0] / slow[1])
        assert sorted(found.ratio[2:]) == pytest.approx(sorted((fast / slow)[1:]))
        assert {*found.old_status, *found.new_status} == {"predicted", "predicted oom"}
        assert set(zip(found.old_system, found.new_system, strict=True)) == {tuple(SYSTEMS)}


def test_tables_that_share_no_layout_still_have_their_best_compared(layouts):
    found = api.compare(api.predict(layouts[1:], system=SYSTEMS[0]), api.predict(layouts[:1], system=SYSTEMS[1]))
    (best,) = found.itertuples()
    assert best.old_layout.startswith("dp 8, tp 4") and best.layout.startswith("dp 32, micro")


def test_a_measurement_beside_a_prediction_is_no_regression(layouts, tmp_path):
    api.predict(layouts, system="h100-sxm").to_csv(tmp_path / "old.csv", index=False)
    layouts.assign(**{"tok/s/gpu": 10.0}).to_csv(tmp_path / "new.csv", index=False)
    found = comparing.compare(Source(tmp_path / "old.csv"), Source(tmp_path / "new.csv"), warn=print)
    assert {(row["old_status"], row["new_status"]) for row in found.changes} == {("predicted", "completed")}
    assert [row["change"] for row in found.changes].count("slower") == 3 and not found.regressions


def test_a_sweep_that_measured_nothing_does_not_pass_on_its_predictions(layouts):
    predicted = api.predict(layouts, system="h100-sxm")
    with pytest.raises(InputError, match="share no measured run"):
        api.compare(predicted.assign(**{"tok/s/gpu": 10.0}), predicted.assign(status="init"))


@pytest.mark.parametrize(("tables", "systems"), [(1, 0), (1, 1), (2, 2)])
def test_it_takes_two_of_one_thing(layouts, tables, systems):
    with pytest.raises(InputError, match="give two tables, or one table and two systems"):
        api.compare(*[layouts] * tables, system=SYSTEMS[:systems])


@pytest.mark.slow
def test_the_command_passes_on_a_slower_prediction(project, layouts):
    layouts.to_csv(project.folder / "runs.csv", index=False)
    done = project.meshsweep("compare", "runs.csv", "--system", SYSTEMS[1], "--system", SYSTEMS[0])
    best, *others = rows_in(done.stdout)
    assert [row["change"] for row in others] == ["broken", "slower", "slower"]
    assert f"{float(best['ratio']):.2f} times as fast" in done.stderr and "not measurements" in done.stderr
