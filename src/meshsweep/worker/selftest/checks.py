"""Every check, by its name. What a sweep needs most comes first, in case the job is cut short."""

from collections.abc import Callable
from functools import partial

from torch.nn.attention import SDPBackend

from meshsweep.spec.job import Placement
from meshsweep.worker.selftest import jobs, numerics
from meshsweep.worker.selftest.support import MODELS

_KERNELS = {"cuDNN": SDPBackend.CUDNN_ATTENTION, "flash": SDPBackend.FLASH_ATTENTION}

CHECKS: dict[str, Callable[[Placement], str]] = {
    "device": jobs.versions,
    "collectives of one rank": jobs.collectives_of_one_rank,
    "adding up gradients": numerics.accumulation,
    **{
        f"{model} in {dtype}": partial(numerics.gradients, model, dtype=dtype)
        for model in MODELS
        for dtype in ("bf16", "fp16")
    },
    "llama in fp32": partial(numerics.gradients, "llama", dtype="fp32"),
    "experts in fp32": partial(numerics.gradients, "windowed experts", dtype="fp32", routing="natural"),
    "fused loss, selective recompute": partial(numerics.gradients, "llama", fused_loss=True, recompute="selective"),
    "plain attention, full recompute": partial(numerics.gradients, "gpt", attention="plain", recompute="full"),
    "optimizer": numerics.optimizer,
    **{f"attention with {name}": partial(numerics.attention, kernel) for name, kernel in _KERNELS.items()},
    "attention with efficient": partial(numerics.attention, SDPBackend.EFFICIENT_ATTENTION),
    **{f"ring with {name}": partial(numerics.ring, kernel) for name, kernel in _KERNELS.items()},
    "attention in a window": numerics.window,
    "grouped multiplies": numerics.grouped_multiplies,
    **{f"FP8, {recipe}": partial(numerics.fp8, recipe) for recipe in ("tensorwise", "rowwise")},
    "profiler and trace": jobs.profiler,
    "out of memory": jobs.out_of_memory,
    "matmul bench": jobs.matmul_bench,
    "layer bench": jobs.layer_bench,
    "flight recorder": jobs.flight_record,
    "trial of tp and ZeRO 1": partial(jobs.trial, dp=2, tp=2, tp_overlap=True, zero_stage=1, fused_loss=True),
    "trial of 1F1B and ZeRO 2": partial(jobs.trial, dp=2, pp=2, zero_stage=2),
    "trial of zero bubble and ZeRO 3": partial(
        jobs.trial, dp=2, pp=2, pp_schedule="zero_bubble", virtual_stages=2, zero_stage=3
    ),
    "trial of Ulysses in a ring": partial(jobs.trial, cp=4, cp_mode="hybrid", ulysses_degree=2),
    "trial of experts": partial(jobs.trial, dp=4, ep=2, expert_tp=2, num_experts=4, num_experts_per_tok=2),
    "compile": partial(numerics.gradients, "llama", compile=True, recompute="full"),
    "compile with FP8": partial(numerics.fp8, "rowwise", compile=True),
}
