"""What the checks share."""

import datetime
import os
import subprocess
import sys
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

import meshsweep
from meshsweep.spec.job import Job, Placement
from meshsweep.spec.models.families import PRESETS
from meshsweep.spec.run import Run
from meshsweep.worker.devices.device import Device, open_device

JOB_LOG = Path("log.out")
# Heads of 64 and a sequence of 128 get the same kernels as a real model.
_SIZES = {"num_hidden_layers": 2, "hidden_size": 256, "num_attention_heads": 4, "head_dim": 64}
_TEXT = _SIZES | {"intermediate_size": 512, "vocab_size": 512, "seq_len": 128}
MODELS: dict[str, dict[str, Any]] = {
    "llama": vars(PRESETS["llama-tiny"]) | _TEXT | {"num_key_value_heads": 2},
    "gpt": vars(PRESETS["gpt-tiny"]) | _TEXT | {"num_key_value_heads": 4},
    # Gated, since rounding flips some ReLUs and so would call for a loose tolerance.
    "t5": vars(PRESETS["t5-tiny"])
    | _TEXT
    | {"num_key_value_heads": 4, "num_decoder_layers": 2, "decoder_seq_len": 64, "gated_ffn": True},
    "vit": vars(PRESETS["vit-nano"]) | _SIZES | {"num_key_value_heads": 4, "patch_size": 4},
}
_EXPERTS = {"num_key_value_heads": 2, "moe_intermediate_size": 128, "shared_expert_intermediate_size": 128}
MODELS |= {
    "windowed experts": vars(PRESETS["qwen3-moe-tiny"]) | _TEXT | _EXPERTS | {"sliding_window": 48},
    "latent experts": vars(PRESETS["deepseek-tiny"])
    | _TEXT
    | _EXPERTS
    | {"q_lora_rank": 128, "kv_lora_rank": 128, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128},
}


class Skipped(Exception):
    """The check does not apply to this device."""


def require(holds: object, otherwise: str) -> None:
    if not holds:
        raise AssertionError(otherwise)


def small_run(model: str, **columns: Any) -> Run:
    run = Run.from_row(MODELS[model] | {"dtype": "bf16", "batch_accumulation_per_replica": 2} | columns)
    return replace(run, nnodes=1)


def largest_error(pairs: Iterable[tuple[str, torch.Tensor, torch.Tensor]], allowed: float) -> str:
    """The worst error among named pairs of a result and its reference, each relative to the reference's norm."""
    found = [(name, result.detach().cpu().double(), wanted.detach().cpu().double()) for name, result, wanted in pairs]
    # A gradient that is zero in theory, such as that of the keys' bias, holds only rounding errors.
    least_norm = 0.01 * max(float(wanted.norm()) for *_, wanted in found)
    errors = {
        name: float((result - wanted).norm().nan_to_num(1e9)) / max(float(wanted.norm()), least_norm)
        for name, result, wanted in found
    }
    worst = max(errors, key=errors.__getitem__)
    require(errors[worst] <= allowed, f"{worst} is {errors[worst]:.1e} off, and {allowed:.0e} is allowed")
    return f"{errors[worst]:.1e} off at most ({allowed:.0e} allowed)"


def one_rank(placement: Placement) -> Device:
    """Opens the device in a real process group of one rank, which on a GPU is NCCL's."""
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    device = open_device(placement, 0)
    device.join_ranks(
        datetime.timedelta(seconds=60), init_method=Path("store").absolute().as_uri(), rank=0, world_size=1
    )
    return device


def run_job(job: Job, must_succeed: bool = True) -> None:
    """Runs a job in the current folder, through the same entry point as a sweep's jobs."""
    Path("config.yaml").write_text(job.to_yaml())
    paths = filter(None, [str(Path(meshsweep.__file__).parents[1]), os.environ.get("PYTHONPATH")])
    with JOB_LOG.open("w") as log:
        command = [sys.executable, "-m", "meshsweep.worker", "config.yaml"]
        code = subprocess.call(command, stdout=log, stderr=log, env=os.environ | {"PYTHONPATH": os.pathsep.join(paths)})
    print(JOB_LOG.read_text(errors="replace"), flush=True)
    require(bool(code) != must_succeed, f"the worker ended with code {code}")
