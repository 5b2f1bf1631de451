"""Comparing a layout with a single process."""

import functools

import pytest
import torch
from ranks import on_ranks
from training import make_run, train

# Relative errors of a gradient, and of the loss and the gradient norm.
TOLERANCES = {"fp32": (2e-5, 1e-4), "fp16": (2e-2, 5e-3), "bf16": (1e-1, 3e-2), "fp8": (3e-1, 5e-2)}


def flips_routes(run):
    """Rounding sends a token or two to another expert, which is a tenth of that expert's tokens here."""
    return run.layout.routing == "natural" and run.precision != "fp32"


@functools.cache
def single_process(model, dtype, routing, fp8):
    ((parts, history),) = on_ranks(1, train, make_run(model, dtype, micro_batch_size=1, routing=routing, fp8=fp8))
    return {name: values for name, _, _, values in parts}, history


def assert_as_single_process(model, run, device_type="cpu"):
    expected, expected_history = single_process(model, run.dtype, run.layout.routing, run.layout.fp8)
    of_gradients, of_history = TOLERANCES[run.precision]
    # In half precision, rounding flips some of T5's ReLUs.
    of_gradients *= 2 if model == "t5" and run.dtype != "fp32" else 1
    if flips_routes(run):
        # No tighter bound holds in half precision. The fp32 cases, which flip nothing, check natural routing closely.
        of_gradients, of_history = TOLERANCES["fp8"]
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
    ("llama", {"tp": 2, "dp": 2, "zero_stage": 3, "tp_overlap": True, "fused_loss": True, "micro_batch_size": 2}),
    ("llama-tied", {"pp": 4, "pp_schedule": "zero_bubble", "recompute": "selective", "micro_batch_size": 2}),
    ("mixtral", {"dp": 2, "tp": 2, "ep": 2, "zero_stage": 3, "routing": "natural", "micro_batch_size": 2}),
    (
        "deepseek",
        {"cp": 2, "tp": 2, "cp_mode": "ring", "ep": 2, "expert_tp": 2, "routing": "natural", "micro_batch_size": 4},
    ),
    ("mixtral", {"tp": 2, "zero_stage": 3, "micro_batch_size": 4}),
    ("qwen", {"cp": 2, "tp": 2, "cp_mode": "ring", "tp_mode": "all_reduce", "micro_batch_size": 4}),
    ("latent", {"tp": 2, "fp8": "rowwise", "micro_batch_size": 4}),
]
