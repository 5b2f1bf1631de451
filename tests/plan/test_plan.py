import itertools
from dataclasses import replace

from hypothesis import given
from hypothesis import strategies as st
from support import native

from meshsweep.errors import InputError
from meshsweep.health.jobs import pairings
from meshsweep.plan.candidates import find_candidates
from meshsweep.plan.enumeration import combinations
from meshsweep.plan.longest import limits
from meshsweep.plan.pruning import MemoryProofs
from meshsweep.search.rounds import next_round
from meshsweep.spec.layout import Layout
from meshsweep.spec.models.families import PRESETS
from meshsweep.spec.run import Run
from meshsweep.spec.settings.config import Config
from meshsweep.spec.settings.validation import validate
from meshsweep.trainers.native import Native


def config_of(**settings):
    return validate(Config, {"system": {"device": "cpu", "gpus_per_node": 4}, "experiments": {"a": native(**settings)}})


def replayed(config, fits):
    """Every run of every round, with what it was told about itself."""
    candidates, results = find_candidates(config).runs, {}
    while chosen := next_round(config, candidates, results):
        for run, row in chosen.items():
            results[run] = row | ({"status": "completed"} if fits(run) else {"status": "oom", "cause": "device_oom"})
    return results


@given(st.sampled_from([1, 2, 3, 4, 8, 12, 16]), st.integers(1, 48))
def test_planning_agrees_with_brute_force(gpus, batch):
    expected = {
        (dp, tp, pp, size, batch // dp // size)
        for dp, tp, pp, size in itertools.product(range(1, 17), (1, 2), range(1, 5), (1, 2, 4, 8, 16, 32))
        if dp * tp * pp == gpus and batch % (dp * size) == 0 and batch // dp // size >= pp
    }
    try:
        runs = find_candidates(
            config_of(gpus=gpus, global_batch_size=batch, tp=None, pp=None, micro_batch_size=None)
        ).runs
    except InputError:
        runs = []
    assert sorted(
        tuple(
            vars(run.layout)[axis] for axis in ("dp", "tp", "pp", "micro_batch_size", "batch_accumulation_per_replica")
        )
        for run in runs
    ) == sorted(expected)
    assert all(Run.from_row(run.to_row()) == run for run in runs)


def test_settings_that_cannot_matter_collapse_and_every_other_has_a_reason():
    found = find_candidates(
        config_of(gpus=[1, 2], tp=[1, 2], zero_stage=[0, 1], tp_mode=["reduce_scatter", "all_reduce"])
    )
    assert [run.layout.gpus for run in found.runs] == [1, 2, 2, 2, 2]
    assert len({run.name for run in found.runs}) == 5
    assert dict(found.reasons) == {
        "the same as another run: a setting cannot matter here": 7,
        "tp x pp x cp must divide the GPU count": 1,
    }


def test_a_name_depends_on_the_run_alone():
    run = Run(PRESETS["llama-tiny"], Layout(dp=2, micro_batch_size=4, batch_accumulation_per_replica=2), 64, "fp32")
    # Stored results are found by this name, so it must never change.
    assert run.name == "dp-2_tp-1_pp-1_mbz-4_bapr-2_28c5ff"
    assert replace(run, experiment="other", nnodes=2).name == run.name
    assert len({run.name, replace(run, seq_len=32).name, replace(run, dtype="bf16").name}) == 3


def test_slices_add_up_to_the_plan():
    whole, *parts = (
        find_candidates(config_of(gpus=[1, 2, 4], tp=None, pp=None, limit=limit)).runs
        for limit in (None, 2, "2:4", "4:")
    )
    assert [run for part in parts for run in part] == whole


def test_a_fallback_halves_the_micro_batch_and_then_recomputes():
    results = replayed(
        config_of(global_batch_size=4, micro_batch_size=4), fits=lambda run: run.layout.recompute == "full"
    )
    assert [(run.layout.micro_batch_size, run.layout.recompute) for run in results] == [
        (4, "none"),
        (2, "none"),
        (1, "none"),
        (1, "full"),
    ]
    assert {run.layout.global_batch_size for run in results} == {4}
    assert [row.get("fallback_of") for row in results.values()] == [None, *(run.name for run in list(results)[:-1])]


def test_a_fallback_that_is_planned_already_is_not_added():
    results = replayed(config_of(micro_batch_size=[2, 4]), fits=lambda run: run.layout.micro_batch_size < 4)
    assert len(results) == 2


def test_only_a_larger_micro_batch_of_the_same_layout_is_hopeless():
    failed, proofs = (
        Run(PRESETS["llama-tiny"], Layout(pp=2, micro_batch_size=2, batch_accumulation_per_replica=4), 64),
        MemoryProofs(),
    )
    proofs.add(failed)

    def is_hopeless(**changes):
        return bool(proofs.against(failed.with_layout(replace(failed.layout, **changes))))

    assert is_hopeless(micro_batch_size=4, batch_accumulation_per_replica=2)
    assert not is_hopeless(micro_batch_size=1, batch_accumulation_per_replica=8)
    assert not is_hopeless(micro_batch_size=4, batch_accumulation_per_replica=2, recompute="full")
    assert not is_hopeless(micro_batch_size=3, batch_accumulation_per_replica=1)


@given(st.integers(8, 5000))
def test_the_longest_sequence_is_found_from_above_and_from_below(limit):
    config = config_of(seq_len=256, longest={"step": 8})
    results = replayed(config, fits=lambda run: run.seq_len <= limit)
    (row,) = limits(config.experiments["a"], results)
    assert (row["largest_that_fits"], row["smallest_that_does_not"]) == (limit // 8 * 8, limit // 8 * 8 + 8)
    assert len(results) <= 16


def test_the_largest_image_and_micro_batch():
    for settings, fits, expected in (
        (
            {"model": "vit-nano", "seq_len": None, "longest": {"axis": "image_size", "step": 1}},
            lambda run: run.seq_len < 150,
            96,
        ),
        ({"longest": {"axis": "micro_batch_size", "step": 1}}, lambda run: run.layout.micro_batch_size <= 11, 11),
        ({"longest": {"max": 100}}, lambda run: True, 100),
    ):
        config = config_of(**settings)
        assert limits(config.experiments["a"], replayed(config, fits))[0]["largest_that_fits"] == expected


@given(st.integers(2, 600))
def test_pairs_of_nodes_take_a_logarithmic_number_of_rounds(count):
    nodes = [f"n{index}" for index in range(count)]
    rounds = pairings(nodes)
    assert len(rounds) <= max(3, count.bit_length())
    assert all(len({node for pair in pairs for node in pair}) == 2 * len(pairs) for pairs in rounds)
    pairs = [pair for pairs in rounds for pair in pairs]
    assert len(set(pairs)) == len(pairs)
    assert all(sum(node in pair for pair in pairs) >= min(2, count - 1) for node in nodes[:: max(1, count // 20)])


def test_a_gpu_count_without_any_layout_is_named(project):
    project.configure({"a": native(gpus=[1, 4])})
    warning = project.meshsweep("plan", "--configfile", "sweep.yaml").stderr.splitlines()[-1]
    assert "llama-tiny has no valid layout on 4 GPUs: the micro-batch must divide" in warning


def test_a_second_name_for_a_shape_and_a_start_over_the_longest_have_reasons():
    twin = {"name": "twin", "num_hidden_layers": 4, "hidden_size": 64, "intermediate_size": 176, "vocab_size": 512}
    twin |= {"num_attention_heads": 4, "num_key_value_heads": 2}
    config = config_of(model=["llama-tiny", twin], seq_len=[32, 256], longest={"max": 128})
    found = list(combinations("a", config.experiments["a"], config.system))
    assert [(run.model, run.seq_len) for run in found if isinstance(run, Run)] == [("llama-tiny", 32)]
    assert {left.reason for left in found if not isinstance(left, Run)} == {
        "the same shape as llama-tiny",
        "the first size is over longest.max",
    }


def test_an_axis_that_a_trainer_does_not_declare_stays_at_its_default(monkeypatch):
    config = validate(Config, {"system": "h100-sxm", "experiments": {"a": native(compile=[False, True])}})
    assert [run.layout.compile for run in find_candidates(config).runs] == [False, True]
    monkeypatch.setattr(Native, "axes", Native.axes - {"compile"})
    found = find_candidates(config)
    assert [run.layout.compile for run in found.runs] == [False]
    assert found.reasons == [("native needs compile False", 1)]
