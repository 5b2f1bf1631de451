"""Models that are read from the modules of transformers, against that library and torch's own counters."""

import json
import sys
from pathlib import Path

import pandas as pd
import pytest
from support import thorough

from meshsweep import api
from meshsweep.errors import InputError
from meshsweep.predict.layer_memory import LayerMemory
from meshsweep.predict.layers import kinds_of
from meshsweep.predict.runs import as_arrays
from meshsweep.spec.layout import Layout
from meshsweep.spec.library.reading import library_presets
from meshsweep.spec.models.blocks import blocks_of
from meshsweep.spec.models.counts import adapter_count, block_totals, flops_per_token, parameter_count
from meshsweep.spec.models.operations import AttentionKernel, Matmul, RankLoad, Scan
from meshsweep.spec.models.stages import SPLITTERS
from meshsweep.spec.run import Run
from meshsweep.spec.settings.model_source import find_model

OF_EACH_PART = ("nemotron_h", "qwen3_5_moe_text", "kimi_linear", "lfm3", "glm_moe_dsa", "deepseek_v4", "gemma4_text")
QUESTION = {"gpus": 8, "system": "h100-sxm", "seq_len": 4096, "global_batch_size": 64, "n": 1}


def read(config, folder):
    (folder / "config.json").write_text(json.dumps(config))
    return find_model(str(folder / "config.json"), folder)


def built(config, **options):
    import torch
    import transformers

    config = transformers.AutoConfig.for_model(**config)
    return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32, **options)


def text_count(model):
    towers = ("vision", "image", "audio", "multi_modal")
    return sum(each.numel() for name, each in model.named_parameters() if not any(map(name.count, towers)))


def operations_of(shape, tokens):
    load = RankLoad(tokens, tokens, tokens, tokens)
    return [each for block in blocks_of(shape) for part in block.operations(load) for each in part]


def row_of(model, **columns):
    found = find_model(model, Path())
    run = Run(found.shape, Layout(dp=8, zero_stage=3), 4096, "bf16", "megatron", constants=found.constants)
    return pd.DataFrame([run.to_row() | {"system": "h100-sxm"} | columns])


@pytest.mark.slow
@pytest.mark.parametrize("is_odd", [False, thorough(True)])
def test_a_hundred_types_are_read_and_none_is_miscounted(is_odd, tmp_path):
    import torch
    from tiny_configs import tiny_config
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    counts = {}
    for model_type in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        try:
            read(config := {"model_type": model_type}, tmp_path)
        except InputError:
            continue
        config = tiny_config(model_type) if is_odd else config
        with torch.device("meta"):
            counts[model_type] = parameter_count(read(config, tmp_path).shape) - text_count(built(config))
    assert len(counts) >= 100
    assert {name: difference for name, difference in counts.items() if difference} == {}


@pytest.mark.slow
@pytest.mark.parametrize(
    "model_type", [*OF_EACH_PART, "gpt_neo", "falcon", "afmoe", "dots3_note_text", "mimo_v2_flash"]
)
def test_flops_and_windows_are_those_of_the_library(model_type, tmp_path):
    import torch
    from tiny_configs import tiny_config
    from torch.utils.flop_counter import FlopCounterMode

    config = tiny_config(model_type)
    shape, model = (
        read(config, tmp_path).shape,
        built(config, attn_implementation="eager", experts_implementation="eager"),
    )
    assert parameter_count(shape) == text_count(model)
    with FlopCounterMode(display=False) as counter:
        model(torch.randint(200, (1, 16)), use_cache=False)
    counted, operations = (
        {str(name): count for name, count in counter.get_flop_counts()["Global"].items()},
        operations_of(shape, 16),
    )
    # The library's scans are plain PyTorch in padded chunks, and its mixing of streams counts as a product.
    if any(isinstance(each, Scan) and each.name != "index_scores" for each in operations):
        operations, counted = [each for each in operations if isinstance(each, Matmul)], {"linear": counted["aten.mm"]}
    ours = sum(each.flops for each in operations) + 2 * 16 * shape.hidden_size * shape.vocab_size
    assert ours == pytest.approx(sum(counted.values()), rel=0.04 if model_type == "deepseek_v4" else 2e-3)
    if model_type not in ("deepseek_v4", "gemma4_text"):
        scores = model.eval()(torch.randint(200, (1, 50)), use_cache=False, output_attentions=True).attentions
        windows = [each.window for each in operations_of(shape, 50) if isinstance(each, AttentionKernel)]
        assert [int((each[0, 0, -1] > 0).sum()) for each in scores if each is not None] == windows


@pytest.mark.slow
@pytest.mark.parametrize("model_type", [*OF_EACH_PART, "llama4_text"])
def test_each_layer_keeps_about_what_autograd_saves(model_type, tmp_path):
    import torch
    from tiny_configs import tiny_config

    config = tiny_config(model_type, global_head_dim=32, qk_nope_head_dim=16)
    shape, model = read(config, tmp_path).shape, built(config)
    weights, saved, place = {each.untyped_storage().data_ptr() for each in model.parameters()}, {}, [None]
    for index, layer in enumerate(model.model.layers):
        layer.register_forward_pre_hook(lambda *_, index=index: place.append(index))
        layer.register_forward_hook(lambda *_: place.append(None))

    def note(tensor):
        saved.setdefault(tensor.untyped_storage().data_ptr(), (place[-1], tensor))
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        model(torch.randint(200, (2, 256)), use_cache=False)
    layout = Layout(micro_batch_size=2, attention="plain" if model_type == "deepseek_v4" else "flash")
    memory = LayerMemory(as_arrays([Run(shape, layout, 256, "fp32", "transformers")]), is_cpu=True)
    for kind, block in kinds_of(shape).items():
        index = max(index for index, each in enumerate(blocks_of(shape)) if each == block)
        own = (tensor for address, (at, tensor) in saved.items() if at == index and address not in weights)
        assert memory.layer(kind).kept == pytest.approx(sum(each.untyped_storage().nbytes() for each in own), rel=0.2)


@pytest.mark.slow
def test_the_presets_are_what_the_library_gives_today(tmp_path):
    for name in library_presets():
        preset = find_model(name, Path())
        found = read(json.loads(preset.constants.library_config), tmp_path)
        assert (found.shape, found.constants) == (preset.shape, preset.constants), "run scripts/add_preset.py"


@pytest.mark.slow
def test_the_publishers_configs_have_their_published_sizes(data):
    billions = {"deepseek-v4-flash": 284, "glm-5": 744, "kimi-k2": 1026, "minimax-m2.5": 229, "gemma-4-26b-a4b": 25}
    models = {path.stem: find_model(str(path), Path()) for path in (data / "models").glob("*.json")}
    assert {name: round(parameter_count(models[name].shape) / 1e9) for name in billions} == billions
    for name in ("kimi-k2", "nemotron-3-nano", "qwen3.5-27b"):
        assert (models[name].shape, models[name].constants) == (
            find_model(name, Path()).shape,
            find_model(name, Path()).constants,
        )
    assert "only the text model" in models["qwen3-vl-8b"].left_out[0]
    table = api.predict(data / "sites" / "hybrids.csv")
    assert table.predicted_step_time_s.notna().all()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"model_type": "jamba"}, r"layers.0.mamba \(JambaMambaMixer\) is not recognised: it is Mamba-1"),
        ({"model_type": "diffllama"}, "DiffLlamaAttention.* no part has its lambda_q1"),
        ({"model_type": "hrm_text"}, "repeats layers"),
        ({"model_type": "mine", "auto_map": {"AutoConfig": "mine.Config"}}, "own code is never run"),
        ({"model_type": "qwen3_next", "num_hidden_layers": 5000}, "the limit is 1,000 layers"),
    ],
)
def test_a_refusal_names_its_cause(config, cause, tmp_path):
    with pytest.raises(InputError, match=cause):
        read(config, tmp_path)


@pytest.mark.slow
def test_a_base_from_the_library_is_read_again_with_the_changes():
    model = find_model({"base": "qwen3.5-27B", "num_hidden_layers": 8, "mtp_layers": 1}, Path())
    assert blocks_of(model.shape) == blocks_of(find_model("qwen3.5-27B", Path()).shape)[:8]
    assert json.loads(model.constants.library_config)["num_hidden_layers"] == 8


@pytest.mark.parametrize("name", library_presets())
def test_a_row_describes_its_model_fully(name):
    table = api.predict(row_of(name, ep=8 if find_model(name, Path()).shape.num_experts else 1))
    row = {column: value for column, value in table.iloc[0].items() if not pd.isna(value)}
    assert (Run.from_row(row).shape, row["predicted_step_time_s"] > 0) == (find_model(name, Path()).shape, True)


@pytest.mark.parametrize(
    ("columns", "cause"),
    [
        ({"num_experts": 64}, "num_experts is 64, but layer_stack gives 128"),
        ({"layer_stack": "[1"}, "layer_stack: Expecting"),
        ({"layer_stack": '{"order":"a","blocks":{"a":{"parts":[{"kind":"mamba"}]}}}'}, "did you mean mamba2"),
        ({"layer_stack": '{"order":"a","blocks":{"a":{"parts":[{"kind":"feed_forward","width":0}]}}}'}, "width cannot"),
        ({"model_config": "absent.json", "constants": None}, "absent.json: no such file"),
    ],
)
def test_a_row_that_contradicts_itself_says_so(columns, cause):
    with pytest.warns(UserWarning, match=cause):
        api.predict(row_of("nemotron-3-nano", **columns))


@pytest.mark.slow
def test_a_preset_is_answered_without_torch(project):
    question = [
        "best",
        "qwen3.5-27B",
        "--gpus",
        "16",
        "--system",
        "h100-sxm",
        "--seq-len",
        "4096",
        "--global-batch-size",
        "64",
    ]
    imports = project.call(sys.executable, "-X", "importtime", "-m", "meshsweep", *question).stderr
    assert "with megatron" in imports and " torch\n" not in imports


def test_a_pipeline_balances_uneven_layers_by_their_cost():
    shape = find_model("nemotron-3-nano", Path()).shape
    stages = SPLITTERS["megatron"](shape, 8192, 4, 0)
    costs = [sum(block_totals(blocks_of(shape)[index], 8192).flops for index in stage) for stage in stages]
    assert len(stages[-1]) < len(stages[0]) and max(costs) < 1.1 * costs[1]


def test_a_depth_costs_a_layer_and_a_pass_through_the_head_and_is_no_parameter():
    usual, deeper = (find_model({"base": "llama-8B", "mtp_layers": depths}, Path()).shape for depths in (0, 1))
    more = block_totals(blocks_of(usual)[0], 4096).flops / 4096 + 6 * 4096 * (2 * 4096 + usual.vocab_size)
    assert flops_per_token(deeper, 4096) - flops_per_token(usual, 4096) == pytest.approx(more)
    assert parameter_count(deeper) == parameter_count(usual)


def test_best_takes_a_shape_from_a_file_and_exports_its_depths(tmp_path):
    (tmp_path / "ours.yaml").write_text("base: llama-8B\nnum_hidden_layers: 8\n")
    table = api.best(tmp_path / "ours.yaml", **QUESTION, axes={"mtp_layers": 1, "pp": 2, "tp": 1, "cp": 1})
    assert (table.model[0], table.num_hidden_layers[0], table.mtp_layers[0]) == ("ours", 8, 1)
    api.export(table, run=1, output=tmp_path / "job")
    command = "".join(path.read_text() for path in (tmp_path / "job").iterdir())
    assert "--mtp-num-layers 1" in command and "mL" in command


@pytest.mark.slow
@pytest.mark.parametrize("model_type", ["nemotron_h", "afmoe", "glm_moe_dsa", "deepseek_v3", "gpt_neox"])
def test_lora_has_the_adapters_that_are_predicted(model_type, tmp_path):
    from test_transformers import with_adapters
    from tiny_configs import tiny_config

    config = tiny_config(model_type)
    for targets in ("all", "attention"):
        run = Run(read(config, tmp_path).shape, Layout(lora_rank=4, lora_targets=targets), 16, "bf16", "transformers")
        trained = with_adapters(built(config), run, tmp_path).get_nb_trainable_parameters()[0]
        assert trained == adapter_count(run.shape, run.layout.mode)
