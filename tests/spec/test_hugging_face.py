"""Today's Hugging Face configs, against the transformers library's own models."""

import json
from dataclasses import replace

import pytest
import torch
import transformers
import yaml
from odd_models import MODELS, folder_for
from torch.utils.flop_counter import FlopCounterMode

from meshsweep.errors import InputError
from meshsweep.launch.tasks import Tasks
from meshsweep.plan.candidates import find_candidates
from meshsweep.results.tree import Tree
from meshsweep.spec.job import read_run
from meshsweep.spec.models.counts import active_parameter_count, flops_per_token, parameter_count
from meshsweep.spec.models.families import PRESETS, columns_of
from meshsweep.spec.settings.config import Config
from meshsweep.spec.settings.model_source import find_model
from meshsweep.spec.settings.validation import validate
from meshsweep.spec.tables.csv_files import write_run_table
from meshsweep.table.source import Source

ODD = {"num_hidden_layers": 7, "hidden_size": 60, "num_attention_heads": 6, "num_key_value_heads": 2}
ODD |= {"intermediate_size": 52, "vocab_size": 101, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_WINDOW = {"use_sliding_window": True, "sliding_window": 24, "max_window_layers": 4}
_EXPERTS = {"num_experts": 5, "num_experts_per_tok": 3, "moe_intermediate_size": 22}
_DEEPSEEK = {"n_routed_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 22, "num_key_value_heads": 6}
_DEEPSEEK |= {
    "kv_lora_rank": 18,
    "qk_nope_head_dim": 10,
    "qk_rope_head_dim": 6,
    "v_head_dim": 12,
    "n_group": 1,
    "topk_group": 1,
}
# What each type has besides the odd sizes.
TYPES = {
    "llama": {"attention_bias": True, "mlp_bias": True, "head_dim": 14},
    "mistral": {"sliding_window": 24},
    "qwen2": _WINDOW | {"tie_word_embeddings": True},
    "qwen3": _WINDOW | {"head_dim": 14, "attention_bias": True},
    "gemma2": {"head_dim": 14, "sliding_window": 24},
    "gemma3_text": {"head_dim": 14, "sliding_window_pattern": 3, "tie_word_embeddings": False},
    "olmo2": {},
    "phi3": {"sliding_window": 24},
    "granite": {"mlp_bias": True},
    "smollm3": {"use_sliding_window": True, "sliding_window": 24, "no_rope_layer_interval": 3},
    "mixtral": {"num_local_experts": 5, "num_experts_per_tok": 3},
    "qwen2_moe": _EXPERTS | _WINDOW | {"shared_expert_intermediate_size": 34, "decoder_sparse_step": 2},
    "qwen3_moe": _EXPERTS | {"mlp_only_layers": [0, 3], "head_dim": 14},
    "deepseek_v2": _DEEPSEEK | {"q_lora_rank": None, "first_k_dense_replace": 1},
    "deepseek_v3": _DEEPSEEK | {"q_lora_rank": 20, "n_shared_experts": 3, "attention_bias": True},
    "gpt_oss": {"num_local_experts": 5, "num_experts_per_tok": 3, "head_dim": 14},
}


def read(folder, **config):
    (folder / "config.json").write_text(json.dumps(config))
    return find_model(str(folder), folder)


def theirs(folder, kind=transformers.AutoModelForCausalLM, device="meta", **options):
    with torch.device(device):
        return kind.from_config(transformers.AutoConfig.from_pretrained(folder), **options)


@pytest.mark.parametrize("name", TYPES)
def test_parameters_and_windows_are_those_of_transformers(tmp_path, name):
    # transformers has no default for this key, and so no model to run without it.
    defaults = {"num_experts_per_tok": 6} if name == "deepseek_v2" else {}
    for keys in (defaults, ODD | TYPES[name]):
        shape, model = read(tmp_path, model_type=name, **keys).shape, theirs(tmp_path)
        assert parameter_count(shape) == model.num_parameters()
        window = getattr(model.config, "sliding_window", None) or 0
        types = getattr(model.config, "layer_types", None) or ["sliding_attention"] * shape.num_hidden_layers
        constants = find_model(str(tmp_path), tmp_path).constants
        windows = [shape.sliding_window * flag for flag in constants.is_windowed(shape)]
        assert windows == [window * ("sliding" in kind) for kind in types]
        assert constants.has_experts(shape) == [hasattr(layer.mlp, "experts") for layer in model.model.layers]
        rope = model.config.rope_parameters.get("full_attention", model.config.rope_parameters)
        assert (constants.rope_theta, constants.norm_eps) == (rope["rope_theta"], model.config.rms_norm_eps)
        assert (constants.rope_scaling.rope_type if constants.rope_scaling else "default") == rope["rope_type"]
        # As transformers writes it, with every key.
        model.config.save_pretrained(tmp_path)
        assert find_model(str(tmp_path), tmp_path).shape == shape
        assert find_model(str(tmp_path), tmp_path).constants == constants


@pytest.mark.slow
@pytest.mark.parametrize("name", TYPES)
def test_flops_are_those_that_torch_counts(tmp_path, name):
    shape = read(tmp_path, model_type=name, **ODD | TYPES[name]).shape
    model = theirs(tmp_path, device="cpu", attn_implementation="eager", experts_implementation="eager")
    with FlopCounterMode(display=False) as counter:
        model(torch.randint(101, (2, 20))).logits.sum().backward()
    assert 40 * flops_per_token(shape, 20) == pytest.approx(counter.get_total_flops(), rel=1e-4)


@pytest.mark.parametrize("name", ["qwen3-30B-A3B", "deepseek-v3", "gpt-oss-20B", "llama-3.1-8B", "mixtral-8x7B"])
def test_a_preset_is_its_publisher_s_model(data, name):
    assert replace(find_model(f"{name.lower()}.json", data / "models"), name=name) == find_model(name, data)


@pytest.mark.parametrize("name", MODELS)
def test_constants_come_back_whole_from_a_table_and_a_stored_config_and_change_no_hash(tmp_path, name):
    def first_task(model):
        given = {"model": model, "gpus": 1, "seq_len": 8, "global_batch_size": 1}
        config = validate(Config, {"system": "h100-sxm", "experiments": {"e": given}})
        stored = Config.stored(yaml.safe_load(yaml.safe_dump(config.to_stored())))
        return Tasks(stored, Tree(tmp_path)).training(find_candidates(stored).runs[0])

    model = find_model(str(folder_for(name, tmp_path)), tmp_path)
    task = first_task(str(folder_for(name, tmp_path)))
    write_run_table(tmp_path / "runs.csv", [task.job.training.run.to_row()])
    (tmp_path / "job.yaml").write_text(task.job.to_yaml())
    for run in (Source(tmp_path / "runs.csv").planned()[1][0], read_run(tmp_path / "job.yaml")):
        assert run.constants == model.constants and not run.constants.missing_for(run.shape)
    plain = first_task({column: getattr(model.shape, column) or None for column in columns_of(model.shape.family)})
    assert (plain.folder, plain.job.key, plain.job.training.run.constants.text) == (task.folder, task.job.key, None)


def test_a_window_bounds_the_flops_of_attention():
    windowed = PRESETS["mistral-tiny"]
    assert flops_per_token(windowed, 4096) == flops_per_token(windowed, 16) > flops_per_token(windowed, 8)
    visible = torch.ones(40, 40).tril().triu(-15).sum().item()
    masked_flops = 40 * (flops_per_token(windowed, 40) - flops_per_token(windowed, 40, causal=True))
    # The diagonal counts half, as it does without a window.
    assert masked_flops == pytest.approx(4 * 12 * 64 * (40 * 16 - (visible - 16 / 2)))


@pytest.mark.parametrize(
    ("config", "kind"),
    [
        ({"model_type": "vit", "num_labels": 21843}, transformers.AutoModelForImageClassification),
        ({"model_type": "vit"}, transformers.AutoModelForImageClassification),
        ({"model_type": "mt5"}, transformers.AutoModelForSeq2SeqLM),
        ({"model_type": "t5"}, transformers.AutoModelForSeq2SeqLM),
        ({"model_type": "gpt2"}, transformers.AutoModelForCausalLM),
    ],
)
def test_the_other_families_take_their_defaults_too(tmp_path, config, kind):
    assert parameter_count(read(tmp_path, **config).shape) == theirs(tmp_path, kind).num_parameters()


def test_a_multimodal_config_gives_its_language_model_and_says_so(tmp_path):
    text = {"hidden_size": 2560, "intermediate_size": 10240, "num_hidden_layers": 34, "sliding_window": 1024}
    model = read(tmp_path, model_type="gemma3", text_config=text)
    whole = theirs(tmp_path, transformers.AutoModelForImageTextToText)
    assert parameter_count(model.shape) == whole.model.language_model.num_parameters()
    assert not read(tmp_path, model_type="gemma3", tie_word_embeddings=False).shape.tie_word_embeddings
    assert (model.shape.sliding_window_layers, model.left_out) == (29, ("the vision tower",))


@pytest.mark.parametrize(
    ("preset", "billions", "active_billions"),
    [
        ("qwen3-8B", 8.19, 8.19),
        ("qwen3-32B", 32.76, 32.76),
        ("qwen3-30B-A3B", 30.53, 3.35),
        ("qwen3-235B-A22B", 235.09, 22.19),
        ("mixtral-8x7B", 46.70, 12.88),
        ("mixtral-8x22B", 140.62, 39.15),
        ("deepseek-v3", 671.03, 37.55),
        # Their makers leave the embedding out of the active ones, and say 3.6 and 5.1.
        ("gpt-oss-20B", 20.91, 4.19),
        ("gpt-oss-120B", 116.83, 5.71),
    ],
)
def test_the_presets_have_their_known_sizes(preset, billions, active_billions):
    counts = parameter_count(PRESETS[preset]), active_parameter_count(PRESETS[preset])
    assert [count / 1e9 for count in counts] == pytest.approx([billions, active_billions], abs=0.01)


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"model_type": "llama", "num_local_experts": 8}, "num_local_experts"),
        ({"model_type": "qwen3", "num_experts": 8}, "num_experts"),
        ({"model_type": "llama", "num_experts_per_tok": 2}, "num_experts_per_tok"),
        ({"model_type": "t5", "num_experts": 8}, "num_experts"),
        ({"model_type": "deepseek_v2"}, "num_experts_per_tok is missing"),
        ({"model_type": "mixtral", "num_experts_per_tok": 9}, "from 1 to num_experts"),
        ({"model_type": "gemma2", "num_hidden_layers": "many"}, "num_hidden_layers must be a whole number"),
        ({"n_embd": 768}, "model_type and num_hidden_layers are missing"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_not_modelled_is_refused_by_name(tmp_path, config, words):
    with pytest.raises(InputError, match=words):
        read(tmp_path, **config)


def test_a_count_may_be_written_with_a_point_or_as_text(tmp_path):
    shapes = {read(tmp_path, model_type="gpt_oss", num_hidden_layers=layers).shape for layers in (36, 36.0, "36")}
    assert shapes == {PRESETS["gpt-oss-120B"]}


def test_a_mistral_may_name_its_windowed_layers(tmp_path):
    types = ["full_attention", *["sliding_attention"] * 3] * 8
    assert read(tmp_path, model_type="mistral", layer_types=types).shape.sliding_window_layers == 24
