"""What keeps a prediction sound away from its evidence, and the switches of the vendors' recipes."""

from dataclasses import replace

import numpy as np
import pytest
import yaml
from test_predict import H100, run_of, terms

from meshsweep.predict.calibration import as_yaml, calibrate
from meshsweep.predict.evidence import Evidence
from meshsweep.predict.habits import with_habits
from meshsweep.predict.machine import Machine, tuning_of
from meshsweep.predict.network import exposed
from meshsweep.predict.prediction import predict, predict_rows
from meshsweep.spec.settings.system import load_system

SLOW_NETWORK = load_system({"base": "a100-80gb", "slow_link_gbs": 6.25})
EXPERTS = {"dp": 16, "ep": 16, "zero_stage": 1, "dispatcher": "deepep"}


def times_s(runs, system=H100):
    return predict(runs, system, {}).step_time_s


def test_the_exposed_part_of_a_transfer_is_its_mean_over_sites():
    machine = Machine.of(load_system({"base": "h100-sxm", "tuning": {"transfer_doubt": 0.5}}), "bf16")
    factors = np.random.default_rng(0).lognormal(-(0.5**2) / 2, 0.5, 200_000)
    for cover_s in (0, 0.5, 1, 2):
        assert exposed(machine, 1.0, cover_s) == pytest.approx(np.maximum(factors - cover_s, 0).mean(), abs=0.004)


def test_hybrid_sharding_keeps_its_speed_and_beats_full_sharding_at_scale():
    def step_s(dp, group):
        layout = {"zero_stage": 1, "zero_group_size": group, "batch_accumulation_per_replica": 4}
        return times_s([run_of(trainer="command", dp=dp, **layout)], SLOW_NETWORK)[0]

    assert step_s(512, 8) < 1.1 * step_s(64, 8)
    assert step_s(512, 8) < step_s(512, 0)


def test_thousands_of_gpus_wait_for_their_slowest():
    one_node, many = (terms(run_of(dp=dp, zero_stage=1)) for dp in (8, 8192))
    assert one_node["stragglers"] == 0
    assert many["stragglers"] > 0.03 * many["matmul"]


@pytest.mark.parametrize(("attention", "least"), [("plain", 1.3), ("flash", 1.15)])
def test_a_head_that_misses_the_tiles_is_slower_than_a_larger_one(attention, least):
    def for_each_element_s(head_dim):
        run = run_of(attention=attention)
        return terms(replace(run, shape=replace(run.shape, head_dim=head_dim)))["attention"] / head_dim

    assert for_each_element_s(108) > least * for_each_element_s(128)


def test_an_amd_gpu_gets_its_own_defaults_by_its_name():
    assert tuning_of(load_system("mi300x")).matmul_efficiency < 0.8 * tuning_of(H100).matmul_efficiency


def test_graphs_spare_the_host_and_cost_memory():
    plain, graphed = (terms(run_of("llama-1B", tp=8, cuda_graphs=on)) for on in (False, True))
    assert graphed["host"] < plain["host"] / 4
    assert graphed["activations"] > plain["activations"]


def test_ep_overlap_needs_a_second_micro_batch_and_an_empty_row_lies_between():
    def sending_s(**layout):
        return terms(run_of("qwen3-30B-A3B", **EXPERTS | layout))["expert_parallel"]

    assert sending_s(ep_overlap=True) < 0.8 * sending_s()
    alone = {"batch_accumulation_per_replica": 1}
    assert sending_s(ep_overlap=True, **alone) == sending_s(**alone)
    assert sending_s(dispatcher="", ep_overlap=True) < sending_s(dispatcher="") < sending_s(dispatcher="alltoall")


def test_more_recomputed_modules_keep_less_and_take_longer():
    choices = [{"recompute": "none"}, {"recompute_modules": "latent"}, {"recompute_modules": "latent_and_mlp"}]
    found = [terms(run_of("deepseek-v3", **{"recompute": "selective"} | EXPERTS | each)) for each in choices]
    assert (np.diff([each["activations"] for each in found]) < 0).all()
    assert (np.diff([each["recompute"] for each in found]) > 0).all()


def test_one_run_moves_the_prediction_of_its_model_and_keeps_a_wide_interval():
    measured, other = run_of(dp=8, zero_stage=1), run_of(dp=4, tp=2, zero_stage=1)
    fitted = calibrate(H100, Evidence([(measured, 1.2 * times_s([measured])[0])]))
    assert 1.08 < times_s([other], fitted)[0] / times_s([other])[0] < 1.2
    (row,) = predict_rows([other], fitted)
    assert row["predicted_step_time_high_s"] > 1.25 * row["predicted_step_time_s"]


def test_slow_experts_of_one_model_say_little_of_a_dense_one(tmp_path):
    sizes = [(ep, size) for ep in (8, 16) for size in (1, 2, 4)]
    measured = [run_of("qwen3-30B-A3B", **EXPERTS | {"ep": ep}, micro_batch_size=size) for ep, size in sizes]
    evidence = Evidence(list(zip(measured, (1.4 * times_s(measured)).tolist(), strict=True)))
    (tmp_path / "fitted.yaml").write_text(as_yaml(calibrate(H100, evidence)))
    fitted, dense = load_system(str(tmp_path / "fitted.yaml")), run_of(dp=8, zero_stage=1)
    assert times_s(measured, fitted) / times_s(measured) == pytest.approx([1.4] * 6, rel=0.03)
    assert times_s([dense], fitted)[0] / times_s([dense])[0] < 1.12
    widths = [
        row["predicted_step_time_high_s"] / row["predicted_step_time_low_s"]
        for row in predict_rows([measured[0], dense], fitted)
    ]
    assert widths[0] < 1.3 < widths[1]


def test_a_system_that_was_fitted_without_stragglers_gets_none():
    run = run_of(dp=512, zero_stage=1)
    stored = yaml.safe_load(as_yaml(calibrate(H100, Evidence([(run, times_s([run])[0])]))))
    assert terms(run, load_system(stored))["stragglers"] > 0
    del stored["tuning"]["straggler_share"]
    assert terms(run, load_system(stored))["stragglers"] == 0


def test_a_pipeline_in_a_mesh_hops_over_one_link_however_long_it_is():
    def hops_s(pp, topology):
        system = load_system({"base": "mi300x", "fast_topology": topology, "tuning": {"pipeline_hop_us": 1e-6}})
        return predict([run_of(pp=pp)], system, {}).terms_s["pipeline_transfer"][0]

    assert hops_s(8, "mesh") == pytest.approx(hops_s(2, "mesh"))
    assert hops_s(8, "mesh") == pytest.approx(7 * hops_s(8, "switch"), rel=1e-3)


@pytest.mark.parametrize(("dtype", "gradient_bytes"), [("bf16", 6), ("fp16", 2)])
def test_deepspeed_keeps_four_more_bytes_a_weight_in_bf16(dtype, gradient_bytes):
    run = replace(run_of(trainer="megatron", dp=8, zero_stage=1), dtype=dtype)
    found = predict([run], with_habits(H100, "megatron", deepspeed_zero1=1), {})
    assert found.memory_bytes["gradients"][0] == pytest.approx(gradient_bytes * run.to_row()["parameters"], rel=0.02)
