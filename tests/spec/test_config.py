import json

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st
from support import ROOT, native

from meshsweep.errors import InputError
from meshsweep.launch.resolved import settle
from meshsweep.plan.candidates import find_candidates
from meshsweep.spec.models.families import PRESETS
from meshsweep.spec.settings.config import Config
from meshsweep.spec.settings.experiment import Experiment
from meshsweep.spec.settings.loading import load_config
from meshsweep.spec.settings.validation import validate

EXAMPLES = sorted((ROOT / "config" / "examples").glob("*.yaml"))


def planned(tmp_path, config):
    (tmp_path / "sweep.yaml").write_text(config if isinstance(config, str) else yaml.safe_dump(config))
    loaded = load_config([tmp_path / "sweep.yaml"])
    settled = settle(loaded, "local").config
    with loaded.blamed():
        return find_candidates(settled).runs


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"micro_batchsize": 1}, "experiments.a.micro_batchsize: unknown key; did you mean micro_batch_size?"),
        ({"tp": "two"}, "experiments.a.tp: expected a whole number"),
        ({"tp": 3, "gpus": 3}, "no valid layout: tp must divide the attention heads"),
        ({"model": "lama-tiny"}, "did you mean llama-tiny?"),
        ({"model": {"base": "gpt-tiny", "patch_size": 4}}, "patch_size means nothing to a gpt model"),
        ({"model": "vit-nano"}, "experiments.a.seq_len: means nothing"),
        ({"global_batch_size": None, "global_batch_tokens": "1M", "seq_len": 4096}, "1Mi is 2^20"),
        ({"gpus": {"min": 2}}, "experiments.a.gpus: the range has no end"),
        ({"steps": 1}, "experiments.a.steps: warm-up"),
        ({"trainer": "megatorn"}, "did you mean megatron?"),
        (
            {"trainer": "command", "trainer_options": {"command": "x {tpp}"}},
            "trainer_options.command: unknown placeholder",
        ),
        ({"budget": 3}, "experiments.a.budget: needs search: guided"),
        ({"limit": "5:6"}, "keeps none"),
        ({"earlier_results": "gone.csv"}, "gone.csv: no such file"),
        (
            {"seq_len": {"min": 1, "max": 9000, "step": 1}, "global_batch_size": [2, 4, 6, 8, 10, 12]},
            "more than 50,000 runs",
        ),
    ],
    ids=lambda value: "" if isinstance(value, str) else ",".join(value),
)
def test_a_bad_experiment_is_named_with_its_mend(tmp_path, settings, words):
    with pytest.raises(InputError) as error:
        planned(tmp_path, {"experiments": {"a": native(**settings)}})
    assert words in str(error.value)
    assert "sweep.yaml: " in str(error.value)


@pytest.mark.parametrize("name", ["../up", "a/b", "$(x)", ".hidden", "figures", "plan.csv"])
def test_a_name_must_be_safe_as_a_folder(tmp_path, name):
    with pytest.raises(InputError, match="folder"):
        planned(tmp_path, {"experiments": {name: native()}})


@pytest.mark.parametrize(
    ("cluster", "words"),
    [({"env": {"HF_TOKEN": "x"}}, "credential"), ({"partition": "a\nrm -rf"}, "not a name")],
    ids=str,
)
def test_bad_cluster_settings(tmp_path, cluster, words):
    with pytest.raises(InputError, match=words):
        planned(tmp_path, {"cluster": cluster, "experiments": {"a": native()}})


def test_a_key_given_twice_is_not_dropped_in_silence(tmp_path):
    with pytest.raises(InputError, match="line 3: a is given twice"):
        planned(tmp_path, "experiments:\n  a: {}\n  a: {}\n")


@pytest.mark.slow
def test_the_workflow_stops_at_a_bad_config_with_one_message(project):
    project.configure({"a": native(micro_batchsize=1)})
    done = project.run(code=2)
    assert done.stderr.splitlines()[-1].endswith("did you mean micro_batch_size?")
    assert "Traceback" not in done.stderr
    assert not project.results.exists()


def test_a_model_from_a_hugging_face_config(tmp_path):
    sizes = {"num_hidden_layers": 32, "hidden_size": 4096, "num_attention_heads": 32, "num_key_value_heads": 8}
    (tmp_path / "config.json").write_text(
        json.dumps(sizes | {"model_type": "llama", "intermediate_size": 14336, "vocab_size": 128256})
    )
    assert planned(tmp_path, {"experiments": {"a": native(model="config.json")}})[0].shape == PRESETS["llama-8B"]


@pytest.mark.slow
@pytest.mark.parametrize("path", [ROOT / "config" / "config.yaml", *EXAMPLES], ids=lambda path: path.name)
def test_every_example_plans_and_survives_being_saved(path):
    config = settle(load_config([path]), "local").config
    runs = find_candidates(config).runs
    assert runs or config.studies or config.layer_costs
    saved = yaml.safe_load(yaml.safe_dump(config.model_dump(mode="json", exclude_none=True), sort_keys=False))
    assert find_candidates(validate(Config, saved)).runs == runs


_ODD = st.recursive(
    st.none() | st.booleans() | st.integers(-2, 9) | st.floats() | st.text("1:aK- ", max_size=4),
    lambda inner: (
        st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["min", "max", "step", "x"]), inner, max_size=2)
    ),
    max_leaves=3,
)


@given(st.sampled_from(sorted(Config.model_json_schema()["$defs"]["Experiment"]["properties"])), _ODD)
def test_any_value_of_any_key_plans_or_gives_a_message(tmp_path_factory, key, value):
    try:
        assert planned(tmp_path_factory.mktemp("odd"), {"experiments": {"a": native(**{key: value})}})
    except InputError as error:
        assert "experiments.a" in str(error)


def test_a_shape_may_hold_every_shape_column_of_the_run_table(project):
    shape = {"base": "t5-tiny", "seq_len": 15, "decoder_seq_len": 9, "dtype": "bf16"}
    project.configure({"a": {"model": shape, "gpus": 1, "global_batch_size": 1, "decoder_seq_len": 7}})
    (row,) = project.table("plan", "--configfile", "sweep.yaml")
    assert (row["seq_len"], row["decoder_seq_len"], row["dtype"]) == ("15", "7", "bf16")


def test_run_names_a_config_that_snakemake_would_trip_over(project):
    (project.folder / "sweep.yaml").write_text("experiments:\n\ta: 1\n")
    assert "sweep.yaml: line 2" in project.run(code=2).stderr


_SMALL = {"model": "llama-tiny", "gpus": 2, "seq_len": 32, "global_batch_size": 8}


def test_a_range_from_zero_is_stored_as_it_was_given():
    experiment = validate(Experiment, _SMALL | {"zero_stage": {"min": 0, "max": 2}})
    assert experiment.model_dump(mode="json")["zero_stage"] == {"min": 0, "max": 2}


@pytest.mark.parametrize("key", ["verify", "profiler", "dry_run"])
@pytest.mark.parametrize("value", [True, False])
def test_a_switch_may_be_text_as_snakemake_gives_nested_values(key, value):
    assert validate(Experiment, _SMALL | {key: str(value).lower()}) == validate(Experiment, _SMALL | {key: value})
