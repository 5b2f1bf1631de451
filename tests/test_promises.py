"""What was written against a release, or stored by one, works today. scripts/pin_release.py records each release."""

import csv
import inspect
import json
import os
import pkgutil
import tarfile
from dataclasses import replace

import pytest
import surface
from support import ROOT, rows_in, scripted, thorough

from meshsweep.launch.resolved import settle
from meshsweep.launch.tasks import Tasks
from meshsweep.plan.candidates import find_candidates
from meshsweep.results.attempt import Attempt
from meshsweep.spec.settings.loading import load_config
from meshsweep.spec.status import Verdict
from meshsweep.spec.tables.columns import COLUMNS

RELEASES = sorted((ROOT / "tests" / "released").glob("[0-9]*"))
PLUGIN = ROOT / "tests" / "released" / "plugin"
# The predictor improves, and a corrected figure breaks no promise.
PREDICTED = ("predicted_", "confidence_pct", "gpu_hours_saved")
TABLES = ("global_summary.csv", "recommendations.csv", "longest/longest.csv", "*/*_GPUS/*_summary_results.csv")


@pytest.fixture(params=RELEASES, ids=lambda folder: folder.name)
def release(request):
    return request.param


@pytest.fixture
def promised(release):
    return json.loads((release / "surface.json").read_text())


@pytest.fixture
def stored(release, project):
    """A project in which the release has finished a sweep."""
    with tarfile.open(release / "project.tar.xz") as archive:
        archive.extractall(project.folder)
    project.env["PYTHONPATH"] = f"{PLUGIN}:{ROOT / 'src'}"
    return project


def accepts_every_call(old, new):
    def positional(parameters):
        return [name.strip("=") for name in parameters if not name.startswith("*")]

    old_names, new_names = ({name.strip("*=") for name in parameters} for parameters in (old, new))
    old_needed, new_needed = ({name.strip("*") for name in names if not name.endswith("=")} for names in (old, new))
    is_same_order = positional(new)[: len(positional(old))] == positional(old)
    return is_same_order and old_names <= new_names and new_needed <= old_needed


def test_the_check_of_arguments_sees_each_kind_of_break():
    assert accepts_every_call(["a", "b=", "*c="], ["a=", "b=", "d=", "*c="])
    for new in (["b=", "a="], ["a"], ["a", "b"], ["a", "b=", "c"], ["a", "*b="], ["x", "b="]):
        assert not accepts_every_call(["a", "b="], new)


def test_every_documented_name_is_there_and_takes_its_arguments(promised):
    broken = {}
    for name, old in promised.items():
        if ":" in name:
            try:
                value = pkgutil.resolve_name(name)
            except (ImportError, AttributeError) as error:
                broken[name] = error
                continue
            # The keys of a config section are checked below.
            is_section = inspect.isclass(value) and hasattr(value, "model_fields")
            if old is not None and not is_section and not accepts_every_call(old, surface.parameters_of(value)):
                broken[name] = surface.parameters_of(value)
    assert broken == {}


def test_flags_keys_and_columns(promised):
    assert set(promised["flags"]) <= set(surface.flags())
    defaults = surface.config_defaults()
    assert {key: defaults.get(key, "missing") for key in promised["config"]} == promised["config"]
    columns = [(name, kind.__name__) for name, kind in COLUMNS.items() if name in promised["columns"]]
    assert columns == list(promised["columns"].items())


@pytest.mark.slow
def test_rule_names(promised, project):
    listed = project.call("snakemake", "--list-rules", "--config", f"results={project.results}", cwd=ROOT).stdout
    assert set(promised["rules"]) <= {line.split()[0] for line in listed.splitlines() if line.strip()}


def test_run_names_and_job_hashes(release):
    assert json.loads((release / "jobs.json").read_text()).items() <= surface.job_hashes().items()


def values_in(results):
    """Every measured cell of the tables, by file, run and column."""
    values = {}
    for path in (path for pattern in TABLES for path in results.glob(pattern)):
        with path.open(newline="") as stream:
            for row in csv.DictReader(stream):
                place = (str(path.relative_to(results)), row["experiment"], row["run_name"])
                values |= {
                    (*place, name): cell for name, cell in row.items() if cell and not name.startswith(PREDICTED)
                }
    return values


def starts_in(results):
    # A study is a prediction, which an upgrade makes again.
    return {path: path.read_text() for path in results.rglob("exit.txt") if "studies" not in path.parts}


@pytest.mark.slow
@pytest.mark.parametrize("has_file_times", [True, thorough(False)], ids=["in place", "copied"])
def test_an_upgrade_measures_nothing_and_keeps_every_value(stored, has_file_times):
    if not has_file_times:
        for index, path in enumerate(sorted(stored.results.rglob("*"))):
            os.utime(path, (1e9 + index, 1e9 + index))
    values, starts = values_in(stored.results), starts_in(stored.results)
    assert len(starts) > 15 and len(values) > 1000
    stored.run()
    assert starts_in(stored.results) == starts
    assert values.items() - values_in(stored.results).items() == set()
    assert "Nothing to be done" in stored.run().stderr


@pytest.mark.slow
def test_the_commands_open_a_stored_folder(stored):
    values, runs = values_in(stored.results), len(stored.summary())
    assert sum(int(row["runs"]) for row in stored.table("status")) == runs
    assert len(stored.table("import", "results")) == runs
    assert stored.table("compare", "results/global_summary.csv", "results") == []
    stored.meshsweep("summarize")
    assert values.items() - values_in(stored.results).items() == set()


def test_a_run_whose_variables_the_first_release_misread_is_not_repeated(project):
    """0.1.0 made 0 of OFF, and hashed that."""

    def task_for(text):
        project.configure({"a": scripted()})
        with (project.folder / "sweep.yaml").open("a") as config:
            config.write(f"cluster: {{env: {{LEVEL: {text}}}}}\n")
        setting = settle(load_config([project.folder / "sweep.yaml"]), "local")
        tasks = Tasks(setting.config, setting.tree, setting.formerly)
        return tasks.training(find_candidates(setting.config).runs[0])

    task, old_key = task_for("OFF"), task_for("'0'").job.key
    completed = Attempt(old_key, verdict=Verdict("completed"))
    assert task.job.key != old_key and task.is_measured_by(completed)
    assert not task.is_measured_by(replace(completed, verdict=Verdict.failure("error", "")))
    assert not task.is_measured_by(replace(completed, version="0.2.0"))


@pytest.mark.slow
def test_stored_system_and_cost_model_files(stored):
    query = ("results/layer_costs/tiny/cost_model.json", "-b", "1", "-b", "2", "-s", "16", "-s", "24")
    costs = stored.table("cost", *query)
    for row, old in zip(costs, rows_in((stored.folder / "costs.csv").read_text()), strict=True):
        assert row.keys() == old.keys()
        for column, text in old.items():
            if column.endswith(("_ms", "_mib")):
                # NumPy's last digit differs from one CPU to another.
                assert float(row[column]) == pytest.approx(float(text), rel=1e-12)
            else:
                assert row[column] == text
    predicted = stored.table("predict", "results/global_summary.csv", "--system", "results/fitted_system.yaml")
    one_rank = [(row, old) for row, old in zip(predicted, stored.summary(), strict=True) if old["gpus"] == 1]
    assert len(one_rank) > 10
    for row, old in one_rank:
        assert float(row["predicted_step_time_s"]) == pytest.approx(old["predicted_step_time_s"], rel=0.05)


@pytest.mark.slow
def test_a_plug_in_of_the_release_measures_new_runs(project):
    project.env["PYTHONPATH"] = f"{PLUGIN}:{ROOT / 'src'}"
    sizes = {"model": "gpt-tiny", "gpus": 2, "tp": 1, "seq_len": 16, "global_batch_size": 8, "micro_batch_size": [1, 4]}
    project.configure({"a": sizes | {"trainer": "toy", "trainer_options": {"step_ms": 300}}})
    project.measure()
    assert [(row["pp"], row["step_time_s"]) for row in project.summary()] == [(1, 0.301), (1, 0.304)]
