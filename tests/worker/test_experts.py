"""Experts and FP8: routing, planning, and what is said where nothing can be predicted."""

import pytest
import torch
from ranks import on_ranks
from support import native
from training import fingerprinted, make_run, reducing_experts_as_if_dense, sending_all_to_two_experts

from meshsweep import api
from meshsweep.errors import InputError, InputWarning
from meshsweep.plan.fallback import smaller
from meshsweep.results.parity import disagreement, first_differing_layer
from meshsweep.spec.layout import Layout
from meshsweep.spec.models.families import PRESETS
from meshsweep.spec.run import Run
from meshsweep.spec.settings.system import load_system
from meshsweep.spec.tables.csv_files import read_own_csv
from meshsweep.table.run_table import completed
from meshsweep.worker.models.experts import AUXILIARY_LOSS_WEIGHT, MixtureOfExperts
from meshsweep.worker.parallel.fp8 import Fp8


@pytest.mark.slow
def test_experts_reduced_over_the_wrong_group_are_caught_and_located():
    ((steps, layers),) = on_ranks(1, fingerprinted, make_run("mixtral", micro_batch_size=4))
    run = make_run("mixtral", dp=4, ep=2, micro_batch_size=2)
    sound_steps, sound_layers = on_ranks(4, fingerprinted, run)[0]
    assert disagreement(sound_steps, steps, "fp32") < 1 and first_differing_layer(sound_layers, layers, "fp32") == ""
    faulty_steps, faulty_layers = on_ranks(4, reducing_experts_as_if_dense, run)[0]
    assert disagreement(faulty_steps, steps, "fp32") > 1
    assert first_differing_layer(faulty_layers, layers, "fp32").startswith("gradient of layers.3.mlp.experts.")


@pytest.mark.slow
def test_no_token_is_dropped_and_a_rank_may_get_none():
    ((alone, _),) = on_ranks(1, sending_all_to_two_experts, make_run("mixtral", routing="natural"))
    expected = {name: values for name, _, _, values in alone}
    for parts, loads in on_ranks(4, sending_all_to_two_experts, make_run("mixtral", routing="natural", dp=4, ep=4)):
        assert sorted(loads[0].tolist()) == [0, 0, 8 * 23, 8 * 23]
        for name, _, places, values in parts:
            torch.testing.assert_close(values, expected[name][places], rtol=1e-3, atol=1e-6)


def test_the_router_gets_the_gradient_of_the_auxiliary_loss():
    torch.manual_seed(0)
    mixture, x = MixtureOfExperts(PRESETS["mixtral-tiny"], 20, None), torch.randn(3, 20, 64)
    for weight in mixture.experts.parameters():
        weight.data.zero_()
    (found,) = torch.autograd.grad(mixture(x).sum(), mixture.router.weight)
    shares = mixture.router(x).softmax(2)
    choices = torch.nn.functional.one_hot(shares.topk(2).indices, 8).float().mean((1, 2))
    (wanted,) = torch.autograd.grad(AUXILIARY_LOSS_WEIGHT * 8 * (choices * shares.mean(1)).sum(), mixture.router.weight)
    torch.testing.assert_close(found, wanted)


def test_balanced_routing_gives_every_expert_the_same_load():
    mixture = MixtureOfExperts(PRESETS["mixtral-tiny"], 20, torch.arange(20))
    mixture(torch.randn(3, 20, 64))
    assert mixture.load_e.tolist() == [15] * 8


def test_fp8_rounds_and_rowwise_scales_save_small_rows():
    torch.manual_seed(0)
    x, matrix = torch.randn(2, 40) * torch.tensor([[1.0], [1e-6]]), torch.randn(40, 32)

    def errors(is_rowwise):
        return (Fp8(is_rowwise, False).times(matrix, False)(x) - x @ matrix).norm(dim=1) / (x @ matrix).norm(dim=1)

    assert errors(True).min() > 0.01 and errors(True).max() < 0.06 and errors(False)[0] < 0.06 < 0.5 < errors(False)[1]


def plan(system="h100-sxm", **experiment):
    sizes = {"gpus": 8, "seq_len": 4096, "global_batch_size": 8, "micro_batch_size": 1, "tp": 1, "pp": 1}
    return api.plan({"system": system, "experiments": {"a": sizes | experiment}})


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"model": "llama-8B", "ep": 2}, "need a model with experts"),
        ({"model": "mixtral-8x7B", "ep": 3}, "ep must divide the experts"),
        ({"model": "mixtral-8x7B", "ep": 4, "expert_tp": 2, "pp": 2}, "ep x expert_tp x pp must divide"),
        ({"model": "mixtral-8x7B", "tp": 2, "tp_mode": "all_reduce"}, "experts need tp_mode reduce_scatter"),
        (
            {"model": "mixtral-8x7B", "trainer": "nanotron", "trainer_options": {"script": "train.py"}},
            "nanotron adapter cannot give a model num_experts",
        ),
        ({"model": "llama-8B", "fp8": "rowwise", "system": "a100-80gb"}, "this GPU has no FP8"),
        ({"model": "llama-8B", "fp8": "mxfp8"}, "this GPU has no MXFP8"),
        ({"model": "llama-8B", "fp8": "mxfp8", "system": "b200"}, "needs fp8 none or tensorwise or rowwise"),
        ({"model": "llama-tiny", "fp8": "rowwise", "tp": 2}, "multiple of 16"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_work_is_left_out_with_its_reason(settings, reason):
    with pytest.raises(InputError, match=reason):
        plan(**settings)


def test_a_plan_has_the_new_columns_and_says_what_is_not_timed():
    with pytest.warns(InputWarning, match="deepseek-v3 is timed without multi-token prediction"):
        runs = plan(
            model=["deepseek-v3", "qwen3-8B"], ep=[1, 8], routing=["balanced", "natural"], fp8=["none", "rowwise"]
        )
    assert runs.groupby("model").size().to_dict() == {"deepseek-v3": 8, "qwen3-8B": 2}
    assert set(runs.active_parameters // 10**9) == {37, 8} and set(runs.parameters // 10**9) == {671, 8}


def test_zero_is_planned_where_it_shards_only_the_experts():
    runs = plan(model="mixtral-8x7B", tp=8, ep=[1, 8], zero_stage=[0, 1])
    assert sorted(zip(runs.ep, runs.zero_stage, strict=True)) == [(1, 0), (1, 1), (8, 0)]


def test_experts_under_another_name_are_refused():
    runs = plan(model="mixtral-8x7B")
    with pytest.raises(InputError, match="num_local_experts is not read"):
        api.predict(runs.rename(columns={"num_experts": "num_local_experts"}), system="h100-sxm")


def test_the_last_fallback_spreads_the_experts():
    run, tried = Run(PRESETS["mixtral-8x7B"], Layout(dp=12, micro_batch_size=2), 4096), []
    while run := smaller(run):
        tried.append((run.layout.micro_batch_size, run.layout.recompute, run.layout.ep))
    assert tried == [(1, "none", 1), (1, "full", 1), (1, "full", 2), (1, "full", 4)]


def test_an_fp8_run_is_held_to_the_fp8_peak():
    run = Run(PRESETS["llama-8B"], Layout(), 4096)
    rows = [run.to_row() | {"fp8": fp8, "step_time_s": 0.5} for fp8 in ("none", "rowwise")]
    plain, fp8 = (completed(row, load_system("h100-sxm")) for row in rows)
    assert fp8["mfu"] == pytest.approx(plain["mfu"] / 2, rel=1e-3)
    assert "mfu" not in completed(rows[1], load_system("a100-80gb"))


@pytest.mark.slow
def test_each_kind_of_layer_has_its_costs_and_fp8_is_checked_against_the_plain_run(project):
    grid = {"model": "deepseek-tiny", "tp": 2, "micro_batch_size": 1, "seq_len": 32, "timed_s": 0.02, "layers": 2}
    experiments = {"a": native(model="gpt-oss-tiny", seq_len=32, fp8=["none", "tensorwise"], verify="layers")}
    project.configure(experiments, layer_costs={"a": grid})
    assert "without its attention sinks" in project.run().stderr
    plain, fp8 = sorted(project.summary(), key=lambda row: row["fp8"])
    assert (plain["parity"], fp8["parity"], fp8["expert_imbalance"]) == ("reference", "match", 1)
    assert plain["mfu"] > 0 and "mfu" not in fp8 and fp8["loss"] != plain["loss"]
    points = {row["part"]: row for row in read_own_csv(project.results / "layer_costs/a/points.csv")}
    assert {row["status"] for row in points.values()} == {"completed"}
    # A rank has four of eight experts and half of the shared one, or else half of a dense layer, all in fp32.
    more_mib = 3 * 64 * (4 * 32 + 16 - 88) * 4 / 2**20 + 8 * 64 * 4 / 2**20
    assert float(points["layer"]["parameter_mib"]) - float(points["dense_layer"]["parameter_mib"]) == pytest.approx(
        more_mib
    )
    (row,) = project.table(
        "cost", "results/layer_costs/a/cost_model.json", "-b", 1, "-s", 32, "--tp", 2, "--part", "dense_layer"
    )
    assert row["parameter_mib"] == points["dense_layer"]["parameter_mib"]
