"""Small Hugging Face configs whose constants are all unusual, and what transformers computes with them."""

import json
import re
from dataclasses import replace

from meshsweep import api
from meshsweep.spec.layout import Layout
from meshsweep.spec.run import Run
from meshsweep.spec.settings.model_source import find_model
from meshsweep.spec.tables.csv_files import write_run_table

SEQ_LEN = 32
COMMON = {
    **{"num_hidden_layers": 4, "hidden_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2},
    **{"intermediate_size": 48, "vocab_size": 256, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2},
    **{"rope_theta": 777, "rms_norm_eps": 0.03, "initializer_range": 0.011},
}
LLAMA3 = {"rope_type": "llama3", "factor": 5.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA3 |= {"original_max_position_embeddings": 8192}
SHORT_LLAMA3 = LLAMA3 | {"original_max_position_embeddings": 48, "low_freq_factor": 1.5, "high_freq_factor": 3.0}
YARN = {"rope_type": "yarn", "factor": 7.0, "original_max_position_embeddings": 512}
DEEPSEEK_YARN = YARN | {"mscale": 0.8, "mscale_all_dim": 0.8}
WINDOW = {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 2}
EXPERTS = {"num_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 16}
DEEPSEEK = {
    **{"n_routed_experts": 16, "num_experts_per_tok": 4, "moe_intermediate_size": 16, "n_shared_experts": 2},
    **{"num_key_value_heads": 4, "q_lora_rank": 24, "kv_lora_rank": 16, "first_k_dense_replace": 1},
    **{"qk_nope_head_dim": 8, "qk_rope_head_dim": 8, "v_head_dim": 16, "routed_scaling_factor": 1.7},
    **{"n_group": 4, "topk_group": 2},
}
# A name begins with its model type.
MODELS = {
    "llama": {},
    # Only a large base has frequencies slow enough for a first context of 8192.
    "llama, scaled": {"rope_scaling": LLAMA3, "rope_theta": 31337},
    "llama, scaled early": {"rope_scaling": SHORT_LLAMA3},
    "llama, linear": {"rope_scaling": {"type": "linear", "factor": 3.0}},
    "llama, with biases": {"attention_bias": True, "mlp_bias": True, "head_dim": 8, "tie_word_embeddings": True},
    "llama, with GELU": {"hidden_act": "gelu"},
    "mistral": {"sliding_window": 5},
    "qwen2": WINDOW,
    "qwen3": {"head_dim": 32, "tie_word_embeddings": True},
    "qwen3, YaRN": {"head_dim": 16, "rope_scaling": YARN | {"beta_fast": 9.0, "attention_factor": 1.4}},
    "gemma2": {"head_dim": 16, "query_pre_attn_scalar": 9, "attn_logit_softcapping": 7.0},
    "gemma3_text": {"head_dim": 16, "rope_local_base_freq": 55},
    "olmo2": {},
    "phi3": {"partial_rotary_factor": 0.5},
    "granite": {"embedding_multiplier": 3.0, "residual_multiplier": 0.4, "attention_multiplier": 0.1}
    | {"logits_scaling": 5.0},
    "smollm3": {"no_rope_layers": [0, 1, 1, 0]},
    "mixtral": {"num_local_experts": 8, "num_experts_per_tok": 3},
    "qwen2_moe": EXPERTS | {"shared_expert_intermediate_size": 32, "decoder_sparse_step": 2},
    "qwen3_moe": EXPERTS | {"head_dim": 16, "norm_topk_prob": True},
    "qwen3_moe, unnormalized": EXPERTS | {"head_dim": 16, "norm_topk_prob": False},
    "qwen3_moe, dense late": EXPERTS | {"head_dim": 16, "norm_topk_prob": True, "mlp_only_layers": [2]},
    "deepseek_v2": DEEPSEEK | {"topk_method": "group_limited_greedy", "rope_scaling": DEEPSEEK_YARN},
    "deepseek_v2, lite": DEEPSEEK | {"q_lora_rank": None},
    "deepseek_v3": DEEPSEEK | {"rope_scaling": DEEPSEEK_YARN},
    "deepseek_v3, odd groups": DEEPSEEK | {"num_experts_per_tok": 3, "rope_scaling": YARN},
    "gpt_oss": {"num_local_experts": 8, "num_experts_per_tok": 3, "head_dim": 16, "sliding_window": 5}
    | {"swiglu_limit": 0.6, "rope_scaling": YARN | {"truncate": False, "beta_slow": 2.0}},
    "gpt2": {"n_layer": 2, "n_embd": 64, "n_head": 4, "n_positions": SEQ_LEN, "layer_norm_epsilon": 0.03},
}
FILLED = {"STEPS": 2, "LEARNING_RATE": 0.001, "WARMUP_STEPS": 1, "CHECKPOINT_STEPS": 2, "AUX_LOSS": 0.01}


def config_of(name):
    common = {"vocab_size": 256, "bos_token_id": 1, "eos_token_id": 2} if name == "gpt2" else COMMON
    return {"model_type": name.partition(",")[0], **common, **MODELS[name]}


def folder_for(name, parent):
    """It has only the config.json."""
    folder = parent / re.sub(r"\W+", "-", name)
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config_of(name)))
    return folder


def exported(folder, trainer, dtype="bf16", layout=None, **choices):
    """The folder of a job that was exported from nothing but a table with the model's row."""
    model, layout = find_model(str(folder), folder), replace(Layout(routing="natural"), **layout or {})
    run = Run(model.shape, layout.collapsed(model.shape), SEQ_LEN, dtype, trainer, constants=model.constants)
    write_run_table(folder / "row.csv", [run.to_row()])
    api.export(folder / "row.csv", 1, folder / "job", **choices)
    return folder / "job"


def fill_in(job, **values):
    for path in (path for path in job.iterdir() if path.is_file()):
        path.write_text(re.sub(r"FILL_IN_(\w+)", lambda mark: str(values.get(mark[1], mark[0])), path.read_text()))


def save_reference(folder):
    """Saves the model of transformers with random weights, and in `reference.pt` its logits for some tokens."""
    import torch
    import transformers

    torch.manual_seed(0)
    config = transformers.AutoConfig.from_pretrained(folder)
    options = {"attn_implementation": "eager", "experts_implementation": "eager"}
    model = transformers.AutoModelForCausalLM.from_config(config, **options).eval()
    with torch.no_grad():
        for name, weight in model.state_dict().items():
            weight.normal_(1 if re.search(r"(norm|ln_\w)\.weight", name) else 0, 0.15)
        tokens = torch.randint(256, (1, SEQ_LEN))
        reference = {"tokens": tokens, "logits": model(tokens).logits[0], "weights": model.state_dict()}
    torch.save(reference, folder / "reference.pt")
    model.save_pretrained(folder / "weights")
    return model
