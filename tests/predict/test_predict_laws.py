"""Laws that hold for every prediction, on random runs and systems."""

import random

import numpy as np
import pytest

from meshsweep.predict.prediction import predict, why_unpredictable
from meshsweep.spec.models.families import PRESETS
from meshsweep.spec.run import Run
from meshsweep.spec.settings.system import load_system

MODELS = ("llama-1B", "llama-8B", "llama-70B", "gpt3-6.7B", "t5-large", "vit-large")
MODELS += ("mixtral-8x7B", "deepseek-v3", "gpt-oss-20B", "qwen3-30B-A3B")
SYSTEMS = [load_system(name) for name in ("a100-40gb", "h100-sxm", "gh200", "b200", "mi300x")]
CHOICES = {
    "trainer": ("native", "megatron", "nanotron", "torchtitan", "command"),
    "dtype": ("bf16", "fp32"),
    "seq_len": (512, 4096, 32768),
    "dp": (1, 2, 8, 64),
    "tp": (1, 2, 8, 16),
    "pp": (1, 2, 4, 8),
    "cp": (1, 1, 2, 8),
    "micro_batch_size": (1, 4),
    "batch_accumulation_per_replica": (1, 8, 64),
    "zero_stage": (0, 1, 2, 3),
    "zero_group_size": (0, 0, 2),
    "tp_mode": ("reduce_scatter", "all_reduce"),
    "cp_mode": ("ulysses", "ring", "hybrid"),
    "pp_schedule": ("1f1b", "gpipe", "interleaved", "zero_bubble"),
    "virtual_stages": (1, 2),
    "recompute": ("none", "selective", "full"),
    "attention": ("flash", "plain"),
    "fused_loss": (False, True),
    "compile": (False, True),
    "tp_overlap": (False, True),
    "ep": (1, 1, 1, 2, 8, 32),
    "expert_tp": (1, 1, 1, 2),
    "routing": ("balanced", "natural"),
    "fp8": ("none", "none", "tensorwise", "blockwise"),
    "grad_dtype": ("", "bf16"),
    "dispatcher": ("", "alltoall", "allgather", "deepep"),
    "cuda_graphs": (False, True),
    "ep_overlap": (False, True),
    "recompute_modules": ("", "latent", "experts", "mlp"),
}
HARDWARE = ("peak_tflops", "memory_bandwidth_gbs", "fast_link_gbs", "slow_link_gbs", "memory_gib")


def run_of(model, **columns):
    return Run.from_row(vars(PRESETS[model]) | columns)


def random_runs(count):
    draw = random.Random(0)
    drawn = (
        run_of(draw.choice(MODELS), **{name: draw.choice(values) for name, values in CHOICES.items()})
        for _ in range(count)
    )
    return [run for run in drawn if not why_unpredictable(run)]


def terms_of(runs, system):
    found = predict(runs, system, {})
    return found.terms_s | found.memory_bytes


LLAMA_70B = {"model": "llama-70B", "seq_len": 8192, "dp": 8, "tp": 8, "pp": 4, "batch_accumulation_per_replica": 16}
RUNS = [run_of(**LLAMA_70B, zero_stage=1, trainer="megatron"), *random_runs(4000)]
on_every_system = pytest.mark.parametrize("system", SYSTEMS, ids=lambda system: system.name)


@on_every_system
def test_no_term_is_negative(system):
    # A quantity that all rows share is a Python number and not an array, which is another path through the code.
    for runs in (RUNS, *([run] for run in RUNS[:40])):
        terms = terms_of(runs, system)
        assert [name for name, values in terms.items() if not ((values >= 0) & np.isfinite(values)).all()] == []


def test_a_prediction_does_not_depend_on_the_rows_beside_it():
    together = terms_of(RUNS, SYSTEMS[1])
    for start, count in enumerate([1] * 200 + [2] * 100):
        alone = terms_of(RUNS[start : start + count], SYSTEMS[1])
        expected = {name: values[start] for name, values in together.items()}
        assert {name: values[0] for name, values in alone.items()} == pytest.approx(expected, rel=1e-9), RUNS[start]


@on_every_system
@pytest.mark.parametrize("figure", HARDWARE)
def test_faster_hardware_is_never_slower(system, figure):
    times_s, value = [], getattr(system, figure)
    for factor in (1, 1.2, 4):
        better = {dtype: peak * factor for dtype, peak in value.items()} if figure == "peak_tflops" else value * factor
        times_s.append(predict(RUNS, system.model_copy(update={figure: better}), {}).step_time_s)
    assert (np.diff(np.log(times_s), axis=0) < 1e-9).all()
