"""Predictions for experts, latent and windowed attention, FP8 and the newer axes."""

from dataclasses import replace

import pytest

from meshsweep import api
from meshsweep.costs.model import CostModel
from meshsweep.errors import InputError, InputWarning
from meshsweep.predict.explanation import list_operations
from meshsweep.predict.prediction import predict, predict_rows
from meshsweep.predict.recomputation import has_modules, repeated_by_name
from meshsweep.predict.runs import as_arrays
from meshsweep.spec.models.blocks import named_blocks
from meshsweep.spec.models.families import PRESETS
from meshsweep.spec.run import Run
from meshsweep.spec.settings.study import Study
from meshsweep.spec.settings.system import load_system
from meshsweep.spec.settings.validation import validate
from meshsweep.spec.tables.csv_files import write_run_table
from meshsweep.studies.layouts import layouts_of
from meshsweep.studies.search import best_layouts

H100 = load_system("h100-sxm")


def run_of(model, **columns):
    return Run.from_row(vars(PRESETS[model]) | {"seq_len": 4096, "trainer": "megatron", "zero_stage": 1} | columns)


def terms(run, system=H100):
    found = predict([run], system, {})
    return {name: float(values[0]) for name, values in (found.terms_s | found.memory_bytes).items()}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "layout"),
    [
        ("qwen3-30B-A3B", {"dp": 4, "tp": 2, "ep": 4, "expert_tp": 2, "zero_stage": 3, "recompute": "selective"}),
        ("deepseek-v3", {"dp": 64, "ep": 64}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_memory_is_that_of_a_dry_run(model, layout):
    from meshsweep.worker.dry.ranks import dry_run

    run = run_of(model, num_hidden_layers=4, trainer="native", **layout)
    assert predict_rows([run], H100)[0]["predicted_memory_gib"] == pytest.approx(
        dry_run(run)["dry_run_memory_gib"], rel=0.05
    )


def test_the_published_runs_are_predicted_each_on_its_own_system(data):
    with pytest.warns(InputWarning, match="nothing is known of the trainer command"):
        rows = api.predict(data / "published/moe.csv")
    assert (rows.predicted_system == rows.system).all() and rows.system.nunique() > 4
    measured = rows[rows.peak_memory_gib.notna()]
    assert list(measured.predicted_memory_gib) == pytest.approx(list(measured.peak_memory_gib), rel=0.02)
    assert (rows.predicted_fits == (rows.status == "completed")).mean() > 0.9


@pytest.mark.slow
def test_the_output_names_its_system_and_a_measurement_keeps_its_own(project):
    row = run_of("llama-1B").to_row()
    rows = [row | {"system": "b200"}, row | {"system": "b200", "step_time_s": 1.0}, row | {"system": "ours"}]
    write_run_table(project.folder / "runs.csv", [*rows, row | {"system": "theirs"}, row])
    (project.folder / "ours.yaml").write_text("base: a100-80gb\n")
    given = project.table("predict", "runs.csv", "--system", "h200")
    assert [row["system"] for row in given] == ["h200", "b200", "h200", "h200", "h200"]
    assert {row["predicted_system"] for row in given} == {"h200"}
    own = project.table("predict", "runs.csv")
    assert [row["predicted_system"] for row in own] == ["b200", "b200", "ours", "", ""]
    assert "theirs is no preset" in own[3]["predicted_reason"] and "give --system" in own[4]["predicted_reason"]
    assert float(own[0]["predicted_tok/s/gpu"]) == pytest.approx(4096 / float(own[0]["predicted_step_time_s"]))
    write_run_table(project.folder / "bare.csv", [row])
    assert "give --system" in project.meshsweep("predict", "bare.csv", code=2).stderr


def test_the_dispatch_pays_for_leaving_the_fast_domain():
    within, across = (run_of("deepseek-v3", dp=64, pp=4, ep=ep) for ep in (8, 64))
    assert terms(across)["expert_parallel"] > 3 * terms(within)["expert_parallel"] > 0
    rack = load_system("gb200")
    assert terms(across, rack)["expert_parallel"] < 2 * terms(within, rack)["expert_parallel"]
    merged, gathered = (across.with_layout(replace(across.layout, dispatcher=name)) for name in ("deepep", "alltoall"))
    assert terms(merged)["expert_parallel"] < terms(gathered)["expert_parallel"]


def test_a_window_saves_the_pairs_that_it_hides():
    whole, windowed = (terms(run_of("llama-8B", seq_len=2**17, sliding_window=width)) for width in (0, 2**15))
    pairs = sum(min(position + 1, 2**15) for position in range(2**17)) / (2**17 * (2**17 + 1) / 2)
    assert windowed["attention"] / whole["attention"] == pytest.approx(pairs, rel=0.02)


def test_fp8_needs_a_peak_and_is_held_to_it():
    plain, fp8 = predict_rows([run_of("llama-70B", tp=8, fp8=recipe) for recipe in ("none", "tensorwise")], H100)
    speedup = fp8["predicted_tok/s/gpu"] / plain["predicted_tok/s/gpu"]
    assert 1.1 < speedup < 2 and fp8["predicted_mfu"] == pytest.approx(plain["predicted_mfu"] * speedup / 2, rel=1e-3)
    (row,) = predict_rows([run_of("llama-8B", fp8="tensorwise")], load_system("a100-80gb"))
    assert row["predicted_step_time_s"] is None and "peak_tflops.fp8" in row["predicted_reason"]


def test_bf16_gradients_are_half_as_large_only_where_the_trainer_sums_in_them():
    for trainer, ratio in (("megatron", 0.5), ("torchtitan", 1)):
        plain, half = (terms(run_of("llama-8B", dp=64, trainer=trainer, grad_dtype=dtype)) for dtype in ("", "bf16"))
        assert half["gradients"] == plain["gradients"] * ratio and half["data_parallel"] < plain["data_parallel"]


def test_each_trainer_has_its_own_selective():
    def kept(model, trainer):
        plain, selective = (terms(run_of(model, trainer=trainer, recompute=kind)) for kind in ("none", "selective"))
        return selective["activations"] / plain["activations"]

    assert kept("llama-8B", "torchtitan") < kept("llama-8B", "native") < kept("llama-8B", "megatron") == 1
    assert kept("deepseek-v3", "megatron") < 0.7


def test_a_study_searches_the_newer_axes():
    sizes = {"model": "qwen3-30B-A3B", "seq_len": 4096, "global_batch_size": 64, "strategies": ["1d", "2d"]}
    study = validate(Study, sizes | {"grad_dtype": ["fp32", "bf16"], "dispatcher": ["alltoall", "deepep"]})
    rows = list(best_layouts(study, H100, [{}], 32))
    assert {row["strategy"] for row in rows} == {"1d"} and rows[0]["ep"] > 1 and rows[0]["dispatcher"] == "deepep"
    axes = {name: rows[0][name] for name in ("dp", "tp", "pp", "micro_batch_size", "ep", "dispatcher", "grad_dtype")}
    (row,) = predict_rows([run_of("qwen3-30B-A3B", global_batch_size=64, fused_loss=True, **axes)], H100)
    assert rows[0]["predicted_step_time_s"] == pytest.approx(row["predicted_step_time_s"], rel=1e-3)
    with pytest.raises(InputError, match="fp8: this GPU has no FP8"):
        list(best_layouts(validate(Study, sizes | {"fp8": "tensorwise", "system": "a100-80gb"}), H100, [{}], 32))


def test_the_listed_operations_add_up_to_the_prediction():
    run = run_of("deepseek-v3", tp=2, dp=4, ep=8, recompute="selective")
    rows = list_operations(run, H100)
    repeated = {row["operation"] for row in rows if row["recomputed_share"]}
    assert repeated == {"norm", "q_expansion", "kv_expansion", "rotary_expansion", "expert_activation"}
    attention_ms = sum(
        row["layers"] * (row["forward_ms"] + row["backward_ms"]) for row in rows if row["operation"] == "attention"
    )
    assert attention_ms / 1e3 == pytest.approx(terms(run)["attention"])


def test_measured_layers_serve_a_deeper_model_with_experts_and_windows():
    shape, times_ms = PRESETS["gpt-oss-tiny"], {"layer": 3, "expert_layer": 5}
    assert set(named_blocks(shape)) == set(times_ms)
    sizes = {"tp": 1, "recompute": "none", "micro_batch_size": 1, "seq_len": 4096, "decoder_seq_len": 0}
    figures = {"status": "completed", "stored_mib": 1, "peak_mib": 1, "parameter_mib": 1}
    points = [sizes | figures | {"part": part, "forward_ms": ms, "backward_ms": ms} for part, ms in times_ms.items()]
    about = {"shape": vars(shape), "dtype": "bf16", "attention": "flash"}
    runs = [
        run_of("gpt-oss-tiny", trainer="native", num_hidden_layers=8, sliding_window_layers=6, dp=2, ep=ep)
        for ep in (1, 2)
    ]
    found = predict(runs, H100, CostModel(about, points).seconds(runs)).terms_s["measured_layers"]
    assert list(found) == pytest.approx([2 * (6 * 3 + 2 * 5) / 1e3, 0])


def test_the_peak_of_a_middle_stage_is_found_without_other_rows():
    layout = {"dp": 8, "batch_accumulation_per_replica": 32, "recompute": "full", "trainer": "native"}
    run = run_of("gpt-oss-tiny", pp=4, seq_len=32768, **layout)
    others = [run_of("gpt-oss-20B", pp=pp, seq_len=32768, **layout) for pp in (4, 8, 12)]
    alone, together = (predict(runs, H100, {}).used_bytes[0] for runs in ([run], [run, *others]))
    assert alone == together


def test_megatron_repeats_norms_only_in_a_model_with_experts():
    latent = {"q_lora_rank": 1536, "kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64}
    dense = run_of("llama-8B", num_key_value_heads=32, v_head_dim=128, recompute="selective", **latent)
    for run, is_repeated in ((dense, False), (run_of("deepseek-v3", recompute="selective"), True)):
        runs = as_arrays([run], H100)
        operations = runs.operations(False)
        part = next(iter(operations.values()))[0]
        assert part[0].name == "norm"
        assert bool(repeated_by_name(part, runs, has_modules(runs, operations))[0]) == is_repeated


def test_a_window_fetches_only_the_keys_that_it_reaches():
    def sent_s(**window):
        return terms(run_of("llama-8B", trainer="native", cp=32, cp_mode="ring", seq_len=131072, **window))[
            "context_parallel"
        ]

    # A rank's two pieces each need one other rank's 4,096 tokens, of the 31 ranks that a whole ring passes.
    assert sent_s(sliding_window=4096) < sent_s() / 5


def test_a_trainer_without_experts_lends_a_study_only_its_habits():
    given = {"model": "mixtral-tiny", "trainer": "nanotron", "seq_len": 512, "global_batch_size": 32}
    layouts = layouts_of(validate(Study, given | {"system": "h100-sxm"}), 16, "1d", 8, H100)
    assert {layout.ep for layout in layouts.choices} > {1, 2}
