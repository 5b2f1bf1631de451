"""meshsweep.api, against the commands."""

import io
import re

import pandas as pd
import pytest
from support import ROOT, native

from meshsweep import api
from meshsweep.errors import InputError, InputWarning

EXPERIMENT = native(model="llama-8B", gpus=8, seq_len=4096, global_batch_size=32, tp=None, pp=[1, 2], zero_stage=1)
CONFIG = {"system": "h100-sxm", "experiments": {"a": EXPERIMENT | {"micro_batch_size": [1, 2]}}}


@pytest.fixture(scope="module")
def measured():
    """On a cluster that is a fifth slower than its datasheet."""
    runs = api.predict(api.plan(CONFIG), system="h100-sxm")
    return runs.filter(regex="^(?!predicted)").assign(status="completed", step_time_s=runs.predicted_step_time_s * 1.2)


def printed(project, *command):
    return pd.read_csv(io.StringIO(project.meshsweep(*command).stdout))


@pytest.mark.slow
def test_plan_and_predict_give_what_the_commands_print(project):
    project.configure(CONFIG["experiments"], system="h100-sxm")
    project.meshsweep("plan", "--configfile", "sweep.yaml", "-o", "plan.csv")
    expected = printed(project, "predict", "plan.csv", "--system", "b200")
    for table in (api.plan(project.folder / "sweep.yaml"), api.plan(CONFIG), project.folder / "plan.csv"):
        found = api.predict(table, system="b200")
        assert list(found.columns) == list(expected.columns)
        assert found.predicted_step_time_s.tolist() == pytest.approx(expected.predicted_step_time_s.tolist())
        assert (found.tp.dtype, found.predicted_fits.dtype) == ("Int64", "boolean")
    assert api.plan(CONFIG, system="gh200").nnodes.unique().tolist() == [2]
    assert "tp x pp x cp must divide the GPU count" in set(api.plan(CONFIG, left_out=True).reason)


def test_a_dataframe_keeps_its_index_and_its_other_columns(measured):
    mine = measured.iloc[[4, 1, 1]].assign(note=["total", None, "=1+1"], experiment="Total")
    mine.loc[4, "tp"] = 3
    with pytest.warns(InputWarning, match="1 of 3 rows lack a prediction"):
        found = api.predict(mine, system={"base": "h100-sxm", "memory_gib": 1})
    pd.testing.assert_frame_equal(found[mine.columns], mine)
    assert found.predicted_fits.tolist() == [pd.NA, False, False]


def test_an_axis_may_be_in_the_index_or_in_capitals(measured):
    expected = api.predict(measured, system="h100-sxm").predicted_memory_gib.tolist()
    assert api.predict(measured.set_index(["tp", "pp"]), system="h100-sxm").predicted_memory_gib.tolist() == expected
    assert "TP" in api.suggest(measured.rename(columns={"tp": "TP"}), system="h100-sxm")


def test_a_frame_counts_its_rows_as_its_file_does(measured, tmp_path):
    """Without blank rows, and without a header that is repeated."""
    header = pd.DataFrame([measured.columns], columns=measured.columns)
    messy = pd.concat([measured.reindex([0, -1]), header, measured.iloc[1:]], ignore_index=True)
    assert api.compare(measured, messy).empty
    with pytest.raises(InputError, match=f"there are {len(measured)}$"):
        api.export(messy, len(messy), tmp_path, trainer="megatron")


def test_calibrate_then_suggest(measured):
    fitted = api.calibrate(measured.iloc[::2], system="h100-sxm")
    held_out = api.predict(measured.iloc[1::2], system=fitted)
    assert (held_out.predicted_step_time_s / held_out.step_time_s - 1).abs().median() < 0.03
    chosen = api.suggest(measured, system="h100-sxm", measured=measured.iloc[::2], n=2)
    assert [index % 2 for index in chosen.index] == [1, 1]
    assert "step_time_s" not in chosen


def test_load_compare_and_report(measured, tmp_path):
    measured.to_csv(tmp_path / "runs.csv", index=False)
    loaded = api.load(tmp_path / "runs.csv", system="h100-sxm")
    assert loaded["tok/s/gpu"].tolist() == pytest.approx((32 * 4096 / 8 / measured.step_time_s).tolist())
    assert loaded.mfu.between(5, 70).all() and loaded.imported.isna().all()
    slower = measured.copy()
    slower.loc[3, "step_time_s"] *= 2
    (change,) = api.compare(tmp_path / "runs.csv", slower).itertuples()
    assert (change.change, change.run_name, change.change_pct) == ("slower", measured.run_name[3], pytest.approx(-50))
    page = api.report(loaded, tmp_path / "page.html").read_text()
    assert loaded.run_name[loaded.mfu.idxmax()] in page.partition('id="why"')[0]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda runs: api.plan({"experiments": {"a": native(tpp=1)}}), "experiments.a.tpp: unknown key"),
        (lambda runs: api.plan("nowhere.yaml"), "nowhere.yaml: cannot be read"),
        (lambda runs: api.load("nowhere"), "nowhere: cannot be read"),
        (lambda runs: api.predict(runs.drop(columns="hidden_size"), system="b200"), "hidden_size is missing"),
        (lambda runs: api.predict(runs, system="h1000"), "h1000 is no preset"),
        (lambda runs: api.predict([1], system="b200"), "expected a DataFrame or a path"),
        (lambda runs: api.calibrate(runs.assign(status="oom"), system="h100-sxm"), "no completed run"),
        (lambda runs: api.compare(runs, runs.assign(seq_len=8)), "share no measured run"),
        (lambda runs: api.report(runs.assign(status="done")), "line 2: status: done is unknown"),
    ],
)
def test_bad_input_raises_an_input_error(measured, call, message):
    with pytest.raises(InputError, match=message):
        call(measured)


@pytest.mark.slow
def test_a_results_folder_loads_as_its_summary(demo):
    pd.testing.assert_frame_equal(
        api.load(demo.results), api.load(demo.results / "global_summary.csv"), check_exact=False
    )


@pytest.mark.slow
def test_the_manual_s_example_runs(demo, monkeypatch):
    monkeypatch.chdir(demo.folder)
    names = {}
    exec(re.search(r"```python\n(.*?)```", (ROOT / "docs/python.md").read_text(), re.DOTALL)[1], names)
    assert names["fastest"].predicted_fits.all() and len(names["top"]) == 5 and len(names["next_runs"]) == 2
