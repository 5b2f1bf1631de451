"""LoRA and the ways to save memory, in answers, predictions and fallbacks."""

from dataclasses import replace

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from meshsweep import api
from meshsweep.plan.fallback import fallbacks
from meshsweep.predict.prediction import host_need_gib, predict_rows
from meshsweep.spec.layout import Layout
from meshsweep.spec.models.constants import UNKNOWN
from meshsweep.spec.models.families import PRESETS
from meshsweep.spec.run import Run, contest_of
from meshsweep.spec.settings.system import load_system
from meshsweep.trainers.transformers.model import library_config

H100 = load_system("h100-sxm")


def run_of(trainer="transformers", seq_len=8192, model="llama-8B", **axes):
    return Run(PRESETS[model], replace(Layout(dp=8, zero_stage=3), **axes), seq_len, "bf16", trainer)


def predicted(system=H100, **changes):
    return predict_rows([run_of(**changes)], system)[0]


def test_70b_is_fine_tuned_on_one_node_with_the_fewest_layers_recomputed():
    table = api.best("llama-70B", gpus=8, system="h100-sxm", seq_len=4096, global_batch_size=32, lora_rank=16, n=1)
    (layers,) = table.recompute_layers
    assert (table.trainer[0], table.lora_rank[0]) == ("transformers", 16)
    fewer = api.predict(table.assign(recompute_layers=layers - 1), system="h100-sxm")
    assert fewer.predicted_fit_chance[0] < 0.9 <= table.predicted_fit_chance[0]


@pytest.mark.parametrize(
    "axes",
    [
        {"lora_rank": 8},
        {"optimizer": "adamw_8bit"},
        {"master_weights": False},
        {"document_len": 1024},
    ],
)
def test_runs_that_learn_differently_do_not_compete(axes):
    assert contest_of(run_of(**axes)) != contest_of(run_of()) == contest_of(run_of(offload="all", recompute="full"))
    assert contest_of(run_of(**axes).to_row()) != contest_of(run_of().to_row())


def test_each_recomputed_layer_trades_memory_for_time():
    rows = [predicted(), *(predicted(recompute="full", recompute_layers=count) for count in (8, 16, 0))]
    times_s, sizes = ([row[name] for row in rows] for name in ("predicted_step_time_s", "predicted_memory_gib"))
    assert times_s == sorted(set(times_s)) and sizes == sorted(set(sizes), reverse=True)


def test_offloading_needs_the_host_s_link_and_its_memory():
    usual, offloaded = predicted(), predicted(offload="optimizer")
    slow = predicted(load_system({"base": "h100-sxm", "host_link_gbs": 4}), offload="optimizer")
    assert usual["predicted_step_time_s"] < offloaded["predicted_step_time_s"] < slow["predicted_step_time_s"]
    # Master weights, two moments and a gradient, each in fp32.
    assert offloaded["predicted_host_memory_gib"] == pytest.approx(8.03e9 * 16 / 2**30, rel=0.01)
    assert host_need_gib(run_of(offload="optimizer"), H100) > offloaded["predicted_host_memory_gib"]
    assert not predicted(load_system({"base": "h100-sxm", "host_memory_gib": 64}), offload="optimizer")[
        "predicted_fits"
    ]


def test_short_documents_cost_what_short_samples_do():
    packed, short = run_of(seq_len=131072, document_len=4096), run_of(seq_len=4096)
    assert packed.flops_per_token(causal=True) == short.flops_per_token(causal=True)


def test_the_fallback_also_tries_recomputing_only_some_layers():
    origin = run_of("megatron", seq_len=16384, zero_stage=3)
    found = fallbacks({origin: {"cause": "device_oom"}}, (), H100)
    assert [run.layout.recompute for run in found] == ["full", "full"]
    assert [0 < run.layout.recompute_layers < 32 for run in found] == [False, True]


@pytest.mark.slow
def test_lora_s_flops_are_those_of_torch_s_counter(tmp_path):
    import transformers
    from test_transformers import with_adapters

    run = run_of(model="llama-tiny", seq_len=32, lora_rank=4)
    config = transformers.AutoConfig.for_model(**library_config(run.shape, UNKNOWN))
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    # The row counts the first layer like the others, which pass gradients to their inputs.
    model.enable_input_require_grads()
    model, tokens = with_adapters(model, run, tmp_path), torch.zeros(1, 32, dtype=int)
    with FlopCounterMode(display=False) as counter:
        model(tokens, labels=tokens).loss.backward()
    assert counter.get_total_flops() == pytest.approx(32 * run.flops_per_token(), rel=1e-3)
