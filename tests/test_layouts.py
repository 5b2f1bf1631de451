"""Every layout computes the losses and gradients of a single process."""

import functools
import itertools

import pytest
import torch
from ranks import on_ranks
from training import MODELS, make_run, train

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
    "tensor": {"none": {}, "sp": {"tp": 2}, "all_reduce": {"tp": 2, "tp_mode": "all_reduce"}},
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
    "recompute": {kind: {"recompute": kind} for kind in ("none", "selective", "full")},
    "attention": {kind: {"attention": kind} for kind in ("flash", "plain")},
    "loss": {"plain": {}, "fused": {"fused_loss": True}},
    "dtype": {dtype: {"dtype": dtype} for dtype in ("fp32", "bf16", "fp16")},
}
# Relative errors of a gradient, and of the loss and the gradient norm.
TOLERANCES = {"fp32": (2e-5, 1e-4), "fp16": (2e-2, 5e-3), "bf16": (1e-1, 3e-2)}


def run_of(choice):
    settings = {
        key: value
        for axis, name in zip(TECHNIQUES, choice, strict=True)
        for key, value in TECHNIQUES[axis][name].items()
    }
    return make_run(choice[0], micro_batch_size=4 // settings.get("dp", 1), **settings)


def is_valid(run):
    return not first_broken((*RULES, *native.RULES), run)


def covering_set():
    """Greedily, the cheapest runs that together hold every pair of techniques that can be combined."""
    runs = {choice: run_of(choice) for choice in itertools.product(*TECHNIQUES.values())}
    pairs = {
        choice: set(itertools.combinations(enumerate(choice), 2))
        for choice, run in runs.items()
        if (run.layout.gpus <= 8 or choice[2] == choice[4] == "none") and is_valid(run)
    }
    uncovered, chosen = set().union(*pairs.values()), []
    while uncovered:
        best = max(pairs, key=lambda choice: len(pairs[choice] & uncovered) / (8 + runs[choice].layout.gpus))
        uncovered -= pairs[best]
        chosen.append(best)
    return chosen


@functools.cache
def single_process(model, dtype):
    ((parts, history),) = on_ranks(1, train, make_run(model, dtype, micro_batch_size=1))
    return {name: values for name, _, _, values in parts}, history


def assert_as_single_process(model, run, device_type="cpu"):
    assert is_valid(run)
    expected, expected_history = single_process(model, run.dtype)
    of_gradients, of_history = TOLERANCES[run.dtype]
    largest = max(gradient.norm() for gradient in expected.values())
    seen = {name: torch.zeros(len(gradient), dtype=torch.bool) for name, gradient in expected.items()}
    for parts, history in on_ranks(run.layout.gpus, train, run, device_type=device_type):
        for name, size, places, values in parts:
            assert size == len(expected[name])
            allowed = of_gradients * max(expected[name].norm(), 0.01 * largest)
            assert (values - expected[name][places]).norm() <= allowed, name
            seen[name][places] = True
        assert sum(history, ()) == pytest.approx(sum(expected_history, ()), rel=of_history)
    assert all(mask.all() for mask in seen.values())


QUICK = [
    ("llama", {"dp": 2, "tp": 2, "pp": 2, "zero_stage": 1, "micro_batch_size": 2}),
    ("llama-tied", {"pp": 3, "micro_batch_size": 2}),
    ("llama", {"dp": 2, "tp": 2, "tp_mode": "all_reduce", "micro_batch_size": 2}),
    ("gpt", {"cp": 3, "cp_mode": "ring", "zero_stage": 3, "micro_batch_size": 4}),
    ("llama", {"cp": 4, "zero_stage": 2, "micro_batch_size": 4}),
    ("t5", {"pp": 2, "pp_schedule": "interleaved", "virtual_stages": 2, "micro_batch_size": 2}),
    ("vit", {"pp": 2, "tp": 2, "pp_schedule": "zero_bubble", "micro_batch_size": 2}),
]


@pytest.mark.parametrize(("model", "layout"), QUICK, ids=str)
def test_a_layout_gives_the_gradients_of_one_process(model, layout):
    assert_as_single_process(model, make_run(model, **layout))


@pytest.mark.slow
def test_every_pair_of_techniques(subtests):
    for choice in covering_set():
        with subtests.test(" ".join(choice)):
            assert_as_single_process(choice[0], run_of(choice))


@pytest.mark.slow
def test_dp_tp_pp_and_cp_together():
    layout = {"dp": 2, "tp": 2, "pp": 2, "cp": 2, "cp_mode": "ring", "zero_stage": 3, "micro_batch_size": 2}
    assert_as_single_process("llama-tied", make_run("llama-tied", **layout))


@pytest.mark.slow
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


@pytest.mark.cuda
@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize(
    "layout", [{}, {"dtype": "fp16"}, {"dtype": "fp32"}, {"compile": True}, *(own for _, own in QUICK)], ids=str
)
def test_on_gpus(model, layout):
    run = make_run(model, **{"dtype": "bf16"} | layout)
    if torch.cuda.device_count() < run.layout.gpus or not is_valid(run):
        pytest.skip(f"needs {run.layout.gpus} GPUs, and a model that suits the layout")
    assert_as_single_process(model, run, "cuda")
