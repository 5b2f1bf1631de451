"""Every layout computes the losses and gradients of a single process."""

import functools
import itertools
import random

import pytest
from layout_cases import QUICK, assert_as_single_process, flips_routes
from support import thorough
from training import MODELS, make_run

from meshsweep.plan.validity import RULES
from meshsweep.spec.rules import first_broken
from meshsweep.trainers import native

TECHNIQUES = {
    "model": {name: {} for name in MODELS},
    "data": {
        "none": {},
        **{f"zero{stage}": {"dp": 2, "zero_stage": stage} for stage in range(4)},
        "hybrid1": {"dp": 4, "zero_stage": 1, "zero_group_size": 2},
        "hybrid3": {"dp": 4, "zero_stage": 3, "zero_group_size": 2},
    },
    "tensor": {
        "none": {},
        "sp": {"tp": 2},
        "all_reduce": {"tp": 2, "tp_mode": "all_reduce"},
        "sp_overlap": {"tp": 2, "tp_overlap": True},
        "all_reduce_overlap": {"tp": 2, "tp_mode": "all_reduce", "tp_overlap": True},
    },
    "context": {
        "none": {},
        "ulysses": {"cp": 2},
        "separate": {"cp": 2, "packed_qkv": False},
        "ring": {"cp": 2, "cp_mode": "ring"},
        "hybrid": {"cp": 4, "cp_mode": "hybrid", "ulysses_degree": 2},
    },
    "pipeline": {
        "none": {},
        **{schedule: {"pp": 2, "pp_schedule": schedule} for schedule in ("1f1b", "gpipe", "zero_bubble")},
        "interleaved": {"pp": 2, "pp_schedule": "interleaved", "virtual_stages": 2},
    },
    "recompute": {kind: {"recompute": kind} for kind in ("none", "selective", "full")}
    | {"one layer": {"recompute": "full", "recompute_layers": 1}},
    "attention": {kind: {"attention": kind} for kind in ("flash", "plain")},
    "loss": {"plain": {}, "fused": {"fused_loss": True}},
    "experts": {
        "none": {},
        "ep": {"ep": 2},
        "expert_tp": {"expert_tp": 2},
        "both": {"ep": 2, "expert_tp": 2},
    },
    "routing": {kind: {"routing": kind} for kind in ("balanced", "natural")},
    "fp8": {kind: {"fp8": kind} for kind in ("none", "tensorwise", "rowwise")},
    "dtype": {dtype: {"dtype": dtype} for dtype in ("fp32", "bf16", "fp16")},
}


def run_of(choice):
    settings = {
        key: value
        for axis, name in zip(TECHNIQUES, choice, strict=True)
        for key, value in TECHNIQUES[axis][name].items()
    }
    return make_run(choice[0], micro_batch_size=4 // settings.get("dp", 1), **settings)


def is_valid(run):
    return not first_broken((*RULES, *native.RULES), run)


def pairs_shown_by(choice, run):
    """A run whose tolerance is wide counts only for the pairs that make it wide."""
    pairs = set(itertools.combinations(enumerate(choice), 2))
    if run.layout.fp8 != "none":
        return {pair for pair in pairs if run.layout.fp8 in dict(pair).values()}
    return {pair for pair in pairs if {*dict(pair).values()} == {"natural", run.dtype}} if flips_routes(run) else pairs


@functools.cache
def covering_set():
    """Greedily, the cheapest runs that together hold every pair of techniques that can be combined."""
    draw, plain = random.Random(0), tuple(next(iter(names)) for names in TECHNIQUES.values())
    named = [(axis, name) for axis, names in enumerate(TECHNIQUES.values()) for name in names]
    # Each pair on an otherwise plain run shows whether it can be combined. Random runs hold many pairs at once.
    choices = [tuple((dict(enumerate(plain)) | dict(pair)).values()) for pair in itertools.combinations(named, 2)]
    choices += [tuple(draw.choice(list(names)) for names in TECHNIQUES.values()) for _ in range(40_000)]
    runs = {choice: run_of(choice) for choice in choices}
    pairs = {
        choice: pairs_shown_by(choice, run)
        for choice, run in runs.items()
        if (run.layout.gpus <= 8 or choice[2] == choice[4] == "none") and is_valid(run)
    }
    uncovered, chosen = set().union(*pairs.values()), []
    while uncovered:
        best = max(pairs, key=lambda choice: len(pairs[choice] & uncovered) / (8 + runs[choice].layout.gpus))
        uncovered -= pairs[best]
        chosen.append(best)
    return chosen


@pytest.mark.parametrize(("model", "layout"), QUICK, ids=str)
def test_a_layout_gives_the_gradients_of_one_process(model, layout):
    run = make_run(model, **layout)
    assert is_valid(run)
    assert_as_single_process(model, run)


@pytest.mark.slow
@pytest.mark.parametrize("sixth", [0, *map(thorough, range(1, 6))])
def test_every_pair_of_techniques(subtests, sixth):
    for choice in sorted(covering_set())[sixth::6]:
        with subtests.test(" ".join(choice)):
            assert_as_single_process(choice[0], run_of(choice))


@pytest.mark.slow
def test_dp_tp_pp_and_cp_together():
    layout = {"dp": 2, "tp": 2, "pp": 2, "cp": 2, "cp_mode": "ring", "zero_stage": 3, "micro_batch_size": 2}
    assert_as_single_process("llama-tied", make_run("llama-tied", **layout))


@pytest.mark.slow
@pytest.mark.thorough
@pytest.mark.parametrize(
    ("model", "layout"),
    [
        ("llama", {"tp": 2, "dp": 2, "zero_stage": 3, "recompute": "full", "fused_loss": True}),
        ("gpt", {"cp": 2, "pp": 2, "recompute": "selective"}),
    ],
    ids=str,
)
def test_compiled_layouts(model, layout):
    assert_as_single_process(model, make_run(model, compile=True, micro_batch_size=4 // layout.get("dp", 1), **layout))
