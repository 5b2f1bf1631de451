"""`meshsweep best`, the value `all` and the key `all_axes`. The reference is a plan of every combination."""

import csv
import io
import re
from dataclasses import replace

import pytest
import yaml
from support import scripted

from meshsweep import api
from meshsweep.commands import answering
from meshsweep.commands.question import Question, Site
from meshsweep.errors import InputError
from meshsweep.plan.candidates import find_candidates
from meshsweep.predict.prediction import predict_rows
from meshsweep.report.answer_text import layouts_table
from meshsweep.results.words import layout_words
from meshsweep.search.best import best_layouts
from meshsweep.search.rounds import next_round
from meshsweep.spec.layout import AXES
from meshsweep.spec.run import rates
from meshsweep.spec.settings.config import Config
from meshsweep.spec.settings.loading import load_config
from meshsweep.spec.settings.validation import validate

SIZES = {"gpus": 16, "seq_len": 8192, "global_batch_size": 32}
MEGATRON = {"trainer": "megatron", "trainer_options": {"script": "/m.py"}}
QUESTION = ("llama-8B", "--gpus", 16, "--system", "h100-sxm", "--seq-len", "8Ki", "--global-batch-tokens", "256Ki")


def config_of(system="h100-sxm", **settings):
    return {"system": system, "experiments": {"a": {"model": "llama-8B"} | SIZES | MEGATRON | settings}}


def planned(**settings):
    return api.plan(config_of(**settings))


@pytest.mark.parametrize("model", ["llama-8B", "qwen3-30B-A3B"])
@pytest.mark.filterwarnings("ignore::meshsweep.errors.InputWarning")
@pytest.mark.slow
def test_nothing_in_a_wide_plan_is_faster_and_plan_accepts_each_row(model):
    found = api.best(model, system="h100-sxm", n=4, **SIZES)
    wide = dict.fromkeys(("cp", "zero_stage", "recompute", "ep"), "all") | {"fused_loss": True, "tp_overlap": True}
    wide["routing"] = "natural"
    every = api.predict(planned(model=model, cp_mode="ring", micro_batch_size=[1, 2], **wide), system="h100-sxm")
    speeds = found["predicted_tok/s/gpu"]
    assert speeds[0] >= every[every.predicted_fit_chance >= 0.9]["predicted_tok/s/gpu"].max()
    assert list(speeds) == sorted(speeds, reverse=True) and len(found) == 4
    assert (found.predicted_fit_chance >= 0.9).all() and found.grad_dtype.isna().all()
    assert set(found.fp8) == {"none"} and set(found.origin) == {"predicted"}
    assert list(api.predict(found)["predicted_tok/s/gpu"]) == pytest.approx(list(speeds))
    for row in found.to_dict("records"):
        axes = {name: row[name] for name in AXES if isinstance(row[name], int | str)}
        assert list(planned(model=model, **axes).run_name) == [row["run_name"]]


TUTORIAL = {"gpus": 32, "system": "h100-sxm", "seq_len": 4096, "global_batch_tokens": "2Mi"}


@pytest.mark.slow
def test_what_is_ranked_is_exported_and_the_sweep_tries_a_riskier_layout_too(project):
    options = [f"--{name.replace('_', '-')}={value}" for name, value in TUTORIAL.items()]
    said = project.meshsweep("best", "qwen3-30B-A3B", *options, "-o", "best.csv", "--sweep", "confirm.yaml").stderr
    first = api.load(project.folder / "best.csv").iloc[0]
    assert first.routing == "natural"
    notes = api.export(project.folder / "best.csv", 1, project.folder / "job").notes
    assert f"{first['predicted_tok/s/gpu']:,.0f} tok/s/GPU and a {first.predicted_fit_chance:.0%} chance" in notes[0]
    assert "bf16" not in (project.folder / "job/megatron.sh").read_text().replace("--bf16", "")

    config = load_config([project.folder / "confirm.yaml"]).config
    runs = list(next_round(config, find_candidates(config).runs, {}))
    safe, risky = predict_rows(runs, config.system)
    gain, chance, words = re.search(r"predicted (\S+) faster, with a (\S+) chance of fitting: (.*)\.", said).groups()
    assert runs[0].name == first.run_name and layout_words(runs[1].to_row()) == words
    assert gain == f"{risky['predicted_tok/s/gpu'] / safe['predicted_tok/s/gpu'] - 1:.1%}" and float(gain[:-1]) > 2
    assert chance == f"{risky['predicted_fit_chance']:.0%}" and 0.5 <= risky["predicted_fit_chance"] < 0.9

    promised = float(re.search(r"bf16 would be (\S+)% faster.* add --axis grad_dtype=bf16", said)[1])
    with_bf16 = api.best("qwen3-30B-A3B", **TUTORIAL, axes={"grad_dtype": "bf16"})["predicted_tok/s/gpu"][0]
    assert 100 * (with_bf16 / first["predicted_tok/s/gpu"] - 1) == pytest.approx(promised, abs=1)


def test_where_only_risky_layouts_fit_it_says_how_to_see_them():
    axes = {"tp": 1, "pp": 1, "cp": 1, "micro_batch_size": 1, "zero_stage": 1, "recompute": "full", "fused_loss": True}
    question = {"gpus": 8, "seq_len": 4096, "global_batch_size": 8, "axes": axes | {"zero_group_size": 8}}
    question["axes"] |= {"offload": "none", "recompute_layers": 32}
    needed_gib = 79.15 - api.best("llama-8B", system="h100-sxm", **question).predicted_headroom_gib[0]
    question["system"] = {"base": "h100-sxm", "memory_gib": 1.03 * needed_gib}
    with pytest.raises(InputError, match=r"is 90% likely to fit.*add --min-fit-chance 0\.5"):
        api.best("llama-8B", **question)
    assert 0.5 < api.best("llama-8B", **question, min_fit_chance=0.5).predicted_fit_chance[0] < 0.9


@pytest.mark.slow
def test_batches_stand_side_by_side_and_no_repeated_option_is_dropped(project):
    question = (*QUESTION, "--axis", "tp=2", "--axis", "pp=1", "-n", 1)
    done = project.meshsweep("best", *question, "--global-batch-tokens", "8Mi")
    small, large = csv.DictReader(io.StringIO(done.stdout))
    assert (small["global_batch_size"], large["global_batch_size"]) == ("32", "1024")
    assert float(large["speed_ratio"]) > 1 and "(batch 1,024)" in done.stderr
    found = api.best("llama-8B", system="h100-sxm", n=1, **SIZES | {"global_batch_size": [32, 1024]}, axes={"tp": 2})
    assert list(found.global_batch_size) == [32, 1024]
    assert (
        "--trainer is given twice"
        in project.meshsweep("best", *question, *["--trainer=a", "--trainer=b"], code=2).stderr
    )


def test_people_are_shown_the_mfu_of_megatron_s_convention():
    question = Question("llama-8B", [64], [Site.of("h100-sxm", {})], "1Mi", None, 1, axes={"tp": 8, "pp": 1})
    (row,) = answering.answer(question, print)[0].rows(1)
    # Megatron counts the matrices, and half of the two products of attention.
    flops = 6 * (row["parameters"] - 128256 * 4096) + 6 * 32 * 4096 * 2**20
    assert row["predicted_mfu_causal"] == pytest.approx(row["predicted_tok/s/gpu"] * flops / 989.4e10, rel=1e-4)
    assert row["predicted_mfu"] > 1.9 * row["predicted_mfu_causal"]
    assert layouts_table([row])[0][0]["causal MFU"] == f"{row['predicted_mfu_causal']:.1f}%"


def test_a_run_under_forced_balance_informs_the_answer_for_a_real_router():
    axes = {"tp": 1, "pp": 4, "cp": 1, "ep": 8, "zero_stage": 1, "micro_batch_size": 1, "pp_schedule": "1f1b"}
    question = Question("mixtral-8x7B", [64], [Site.of("h100-sxm", {})], 4096, None, 256, axes=axes)
    (found,) = answering.answer(question, print)
    run, row = found.ranking[0]
    forced = run.with_layout(replace(run.layout, routing="balanced"))
    time_s = predict_rows([forced], found.space.system)[0]["predicted_step_time_s"] / 2
    result = forced.to_row() | rates(forced, time_s, None) | {"status": "completed"}
    first, informed = best_layouts(found.space, {forced: result}).ranking[0]
    assert first == run and informed["origin"] == "predicted from a run under forced balance"
    assert informed["predicted_tok/s/gpu"] == pytest.approx(2 * row["predicted_tok/s/gpu"])
    failed = forced.to_row() | {"status": "oom", "cause": "device_oom"}
    assert run not in dict(best_layouts(found.space, {forced: failed}).ranking)


def test_fp8_only_when_asked_for_and_an_axis_can_be_narrowed():
    (row,) = api.best(
        "llama-8B", system="h100-sxm", n=1, fp8=True, axes={"tp": 4, "zero_stage": [0]}, **SIZES
    ).itertuples()
    assert (row.tp, row.zero_stage) == (4, 0) and row.fp8 != "none"


@pytest.mark.slow
def test_the_command_compares_systems_and_gives_costs(project):
    costs = ("--train-tokens", "1T", "--gpu-hour-price", 2, "--gpu-hour-price", 5)
    done = project.meshsweep("best", *QUESTION, "--system", "b200", "-n", 1, *costs)
    old, new = csv.DictReader(io.StringIO(done.stdout))
    ratio = float(new["predicted_tok/s/gpu"]) / float(old["predicted_tok/s/gpu"])
    assert float(new["speed_ratio"]) == pytest.approx(ratio, rel=1e-3) and f"b200 {ratio:.2f}" in done.stderr
    assert float(new["cost_to_train"]) == pytest.approx(5e12 / float(new["predicted_tok/s/gpu"]) / 3600, rel=1e-3)
    assert "ms a step: " in done.stderr and "Predictions from defaults" in done.stderr


@pytest.mark.slow
def test_its_sweep_holds_the_answer(project):
    rows = project.table("best", *QUESTION, "--sweep", "confirm.yaml")
    assert yaml.safe_load((project.folder / "confirm.yaml").read_text())["experiments"]["best"]["search"] == "guided"
    assert {row["run_name"] for row in rows} <= set(api.plan(project.folder / "confirm.yaml").run_name)


def test_its_rows_can_be_exported(tmp_path):
    found = api.best("llama-8B", system="h100-sxm", n=2, axes={"tp": 2}, **SIZES)
    exported = api.export(found, 2, tmp_path, steps=100)
    flags = (tmp_path / "megatron.sh").read_text()
    assert "--tensor-model-parallel-size 2" in flags and f"--micro-batch-size {found.micro_batch_size[1]}" in flags
    assert "--train-iters 100" in flags and "FILL_IN_DATA_PREFIX" in {blank.mark for blank in exported.blanks}


@pytest.mark.slow
def test_when_nothing_fits_it_gives_the_smallest_count_that_does():
    sizes = {"system": "a100-40gb", "seq_len": 2048, "global_batch_size": 64}
    with pytest.raises(InputError, match="smallest count that fits") as caught:
        api.best("llama-8B", gpus=1, **sizes)
    count = int(re.search(r"fits is (\d+) GPUs", str(caught.value))[1])
    assert "trainer: transformers would fit here with offload" in str(caught.value)
    assert "lora_rank: 16 (trainer: transformers), which changes what is learned" in str(caught.value)
    with pytest.warns(UserWarning, match=f"on {count - 1} x"):
        assert set(api.best("llama-8B", gpus=[count - 1, count], **sizes).gpus) == {count}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"global_batch_tokens": "4M"}, "did you mean 4Mi"),
        ({"seq_len": "128K"}, "a seq_len of 128Ki"),
        ({"global_batch_tokens": 100_001}, "nearest that it divides is 98304"),
        ({"axes": {"zero": 1}}, "zero is no axis"),
        ({"axes": {"tp": 3}}, "megatron has no valid layout"),
        ({"axes": {"ep": 2}}, "need a model with experts"),
        ({"global_batch_tokens": None}, "the global batch is missing"),
        ({"system": "local"}, "name a GPU's preset"),
        ({"trainer": "megatrn"}, "megatron"),
        ({"gpus": 0}, "gpus"),
        ({"gpus": "all"}, "gpus"),
        ({"n": 0}, "n: "),
    ],
)
def test_a_bad_question_names_its_cause(changes, message):
    with pytest.raises(InputError, match=message):
        api.best(
            "llama-8B", **{"system": "h100-sxm", "gpus": 4, "seq_len": 8192, "global_batch_tokens": "4Mi"} | changes
        )


@pytest.mark.slow
def test_with_a_results_folder_it_prefers_what_was_measured(project):
    experiment = scripted(gpus=2, micro_batch_size=None)
    project.configure({"a": experiment})
    project.run()
    measured = max(project.summary(), key=lambda row: row["tok/s/gpu"])
    sizes = {name: measured[name] for name in SIZES}
    found = api.best(experiment["model"], system=project.results, n=50, **sizes)
    own = found[found.status == "completed"]
    assert set(found.trainer) == {"command"} and set(own.origin) == {"CPU ranks"}
    assert len(own) == len(project.summary()) and own["tok/s/gpu"].iloc[0] == pytest.approx(measured["tok/s/gpu"])
    ahead = found[found["rank"] < own["rank"].iloc[0]]
    assert (ahead.predicted_step_time_high_s < measured["step_time_s"]).all()
    # However short the shortlist, what was measured stays in the sweep and is not run again.
    project.configure(
        {
            "a": experiment
            | {
                "all_axes": True,
                "shortlist": 1,
            }
        }
    )
    project.run()
    assert set(own.run_name) <= {row["run_name"] for row in project.summary() if row["attempts"] == 1}


@pytest.mark.parametrize("result", [{"status": "skipped", "dry_run_fits": False}, {"status": "timeout"}])
@pytest.mark.slow
def test_a_layout_that_was_ruled_out_is_not_offered(result):
    (answer,) = answering.answer(Question("llama-8B", [4], [Site.of("h100-sxm", {})], 4096, "64Ki"), print)
    run, row = answer.ranking[0]
    assert run not in dict(best_layouts(answer.space, {run: row | result}).ranking)


@pytest.mark.parametrize(
    ("axis", "others", "values"),
    [
        ("zero_stage", {}, {0, 1, 2, 3}),
        ("cp", {}, {1, 2, 4, 8, 16}),
        ("recompute", {}, {"none", "selective", "full"}),
        ("compile", {}, {False}),
        ("fp8", {"system": "a100-80gb"}, {"none"}),
        ("ep", {"model": "mixtral-8x7B"}, {1, 2, 4, 8}),
        ("tp", {}, {1, 2, 4, 8}),
        ("tp", {"system": "gb200"}, {1, 2, 4, 8, 16}),
        ("micro_batch_size", {"global_batch_size": 96}, {1, 2, 3, 6}),
        ("virtual_stages", {"pp": 8, "pp_schedule": ["1f1b", "interleaved"]}, {1, 2, 3, 4}),
    ],
)
def test_all_is_every_valid_value(axis, others, values):
    settings = {"tp": 1, "pp": 1, "micro_batch_size": 1, "cp_mode": "ring"} | others | {axis: "all"}
    assert set(planned(**settings)[axis]) == values


def test_all_axes_keeps_what_is_given_and_survives_being_stored():
    config = config_of(all_axes=True, shortlist=30, recompute="full", tp=[2, 4])
    runs = api.plan(config)
    assert len(runs) == 30 and set(runs.recompute) == {"full"} and set(runs.tp) == {2, 4} and set(runs.fp8) == {"none"}
    assert runs.zero_stage.nunique() > 1 and runs.tp_overlap.any()
    loaded = validate(Config, config)
    assert Config.stored(loaded.to_stored()).experiments == loaded.experiments


def test_all_axes_at_its_limits():
    assert set(
        planned(all_axes=True, gpus=8, global_batch_size=24, dp=8, batch_accumulation_per_replica=1).micro_batch_size
    ) == {3}
    assert set(planned(all_axes=True, tp={"min": 16}, tp_within_node=False).tp) == {16}
    with pytest.raises(InputError, match=r"system\.memory_gib"):
        planned(all_axes=True, system={"device": "cuda", "gpus_per_node": 8})


def test_plan_names_the_closed_axes_that_matter(project):
    config = config_of()
    config["experiments"]["long"] = config["experiments"]["a"] | {"seq_len": "256Ki"}
    (project.folder / "sweep.yaml").write_text(yaml.safe_dump(config))
    words = project.meshsweep("plan", "--configfile", "sweep.yaml").stderr
    assert re.search(r"experiments.long: no layout .* it would fit with", words)
    gain, values = re.search(r"experiments.a: .* predicted (\d+)% faster with (.*);", words).groups()

    def fastest(**axes):
        rows = api.predict(planned(**axes), system="h100-sxm")
        return rows[rows.predicted_fits]["predicted_tok/s/gpu"].max()

    assert 100 * (fastest(**yaml.safe_load(f"{{{values}}}")) / fastest() - 1) >= int(gain) - 0.5
