"""Our models and counts, against the transformers library and torch's FLOP counter."""

import re
from dataclasses import replace

import pytest
import torch
import transformers
from torch.utils.flop_counter import FlopCounterMode

from meshsweep.spec.layout import Layout
from meshsweep.spec.models.counts import parameter_count, stage_layers
from meshsweep.spec.models.families import PRESETS
from meshsweep.spec.run import Run, rates
from meshsweep.spec.settings.model_source import find_model
from meshsweep.worker.data.sources import patches_of
from meshsweep.worker.models.positions import ROPE_THETA
from meshsweep.worker.models.transformer import Stretch, Transformer
from meshsweep.worker.parallel.weights import weights_of

SEQ_LEN, DECODER_SEQ_LEN = 150, 40
_SIZES = {"num_hidden_layers": 2, "hidden_size": 32, "num_attention_heads": 4, "intermediate_size": 48}
_LLAMA = _SIZES | {
    "num_key_value_heads": 2,
    "vocab_size": 99,
    "rms_norm_eps": 1e-5,
    "rope_parameters": {"rope_type": "default", "rope_theta": ROPE_THETA},
}
_EXPERTS = {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 24, "norm_topk_prob": True}
_DEEPSEEK = {"n_routed_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 24, "first_k_dense_replace": 1}
_DEEPSEEK |= {"q_lora_rank": 20, "kv_lora_rank": 12, "qk_nope_head_dim": 8, "qk_rope_head_dim": 4, "v_head_dim": 6}
# These change no cost: the order of the rotary pairs, a constant factor, and which experts may be chosen together.
_DEEPSEEK |= {
    "rope_interleave": False,
    "routed_scaling_factor": 1.0,
    "n_group": 1,
    "topk_group": 1,
    "num_key_value_heads": 4,
}
_T5 = {
    "num_layers": 2,
    "num_decoder_layers": 3,
    "d_model": 32,
    "num_heads": 4,
    "d_kv": 16,
    "d_ff": 48,
    "vocab_size": 99,
}
REFERENCES = {
    "llama": lambda: transformers.LlamaForCausalLM(transformers.LlamaConfig(**_LLAMA)),
    "llama-tied": lambda: transformers.LlamaForCausalLM(
        transformers.LlamaConfig(**_LLAMA, tie_word_embeddings=True, head_dim=16)
    ),
    "qwen3": lambda: transformers.Qwen3ForCausalLM(
        transformers.Qwen3Config(
            **_LLAMA,
            head_dim=16,
            attention_bias=True,
            use_sliding_window=True,
            sliding_window=9,
            layer_types=["sliding_attention", "full_attention"],
        )
    ),
    "mistral": lambda: transformers.MistralForCausalLM(transformers.MistralConfig(**_LLAMA, sliding_window=20)),
    "mixtral": lambda: transformers.MixtralForCausalLM(transformers.MixtralConfig(**_LLAMA)),
    "qwen2-moe": lambda: transformers.Qwen2MoeForCausalLM(
        transformers.Qwen2MoeConfig(**_LLAMA, **_EXPERTS, shared_expert_intermediate_size=40)
    ),
    "qwen3-moe": lambda: transformers.Qwen3MoeForCausalLM(transformers.Qwen3MoeConfig(**_LLAMA, **_EXPERTS)),
    "deepseek-v3": lambda: transformers.DeepseekV3ForCausalLM(transformers.DeepseekV3Config(**_LLAMA | _DEEPSEEK)),
    "gpt": lambda: transformers.GPT2LMHeadModel(
        transformers.GPT2Config(n_layer=2, n_embd=32, n_head=4, vocab_size=99, n_positions=160)
    ),
    "t5": lambda: transformers.T5ForConditionalGeneration(transformers.T5Config(**_T5)),
    "t5-gated": lambda: transformers.T5ForConditionalGeneration(
        transformers.T5Config(**_T5, feed_forward_proj="gated-gelu")
    ),
    "vit": lambda: transformers.ViTForImageClassification(
        transformers.ViTConfig(**_SIZES, image_size=48, patch_size=4, num_labels=7)
    ),
}
# From their names of parameters to ours, applied in this order.
_RENAMES = (
    (r"^(model|transformer|vit)\.", ""),
    (r"^(embed_tokens|wte|shared)\.", "embedding.tokens."),
    (r"^wpe\.|^embeddings\.position_embeddings$", "embedding.places."),
    (r"\.$", ".weight"),
    (r"^embeddings\.cls_token", "embedding.class_token"),
    (r"^embeddings\.patch_embeddings\.projection", "embedding.patches"),
    (r"^(norm|ln_f|layernorm|decoder\.final_layer_norm)\.", "head.norm."),
    (r"^(lm_head|classifier)\.", "head.logits."),
    (r"^encoder\.final_layer_norm", "encoder_norm"),
    (r"^(encoder|decoder)\.block\.0\.layer\.0\.SelfAttention\.relative_attention_bias", r"\1_bias.table"),
    (r"^decoder\.block\.(\d)", lambda match: f"decoder_layers.{int(match[1]) + 2}"),
    (r"^(h|encoder\.block|encoder\.layer)\.", "layers."),
    (r"^(decoder_layers\.\d)\.layer\.1\.layer_norm", r"\1.cross_norm"),
    (r"input_layernorm|ln_1|layernorm_before|layer\.0\.layer_norm", "attention_norm"),
    (r"post_attention_layernorm|ln_2|layernorm_after|layer\.\d\.layer_norm", "mlp_norm"),
    (r"layer\.1\.EncDecAttention", "cross_attention"),
    (r"self_attn|attn(?=\.)|layer\.0\.SelfAttention", "attention"),
    (r"layer\.\d\.DenseReluDense", "mlp"),
    (r"attention\.([qkvo])\.", r"attention.\1_proj."),
    (r"attention\.c_proj", "attention.o_proj"),
    (r"mlp\.(c_fc|wi|wi_1|fc1)\.", "mlp.up_proj."),
    (r"mlp\.wi_0", "mlp.gate_proj"),
    (r"mlp\.(c_proj|wo|fc2)\.", "mlp.down_proj."),
    (r"(o_proj|down_proj)\.bias", "out_bias"),
    (r"attention\.(\w+?)_(?:layer)?norm", r"attention.norms.\1_norm"),
    (r"_with_mqa", ""),
    (r"mlp\.gate\.", "mlp.router."),
    (r"shared_expert_gate", "shared_gate"),
    (r"shared_experts?\.", "shared."),
)


def their_weights(reference):
    weights = {}
    for name, tensor in reference.named_parameters():
        # GPT-2 stores its matrices transposed, and Q, K and V as one.
        tensor = tensor.detach().T if ".c_" in name and tensor.ndim == 2 else tensor.detach()
        for pattern, ours in _RENAMES:
            name = re.sub(pattern, ours, name)
        if name.endswith("gate_up_proj"):
            weights[name.replace("gate_up", "gate")], weights[name.replace("gate_up", "up")] = tensor.chunk(2, 1)
            continue
        parts = (
            zip(("q_proj", "k_proj", "v_proj"), tensor.chunk(3), strict=True)
            if "c_attn" in name or "c_attention" in name
            else [("", tensor)]
        )
        weights |= {re.sub("c_att(n|ention)", part, name): own for part, own in parts}
    return weights


def pair(name, folder, attention="flash"):
    """The run, their model, ours with their weights, and the inputs of each."""
    torch.manual_seed(0)
    reference = REFERENCES[name]().eval()
    reference.config.save_pretrained(folder)
    for parameter in reference.parameters():
        parameter.data.normal_(1.0 if parameter.ndim == 1 else 0.0, 0.15)
    shape = find_model(str(folder), folder).shape
    run = Run.from_row(
        vars(shape)
        | {
            "seq_len": None if name == "vit" else SEQ_LEN,
            "decoder_seq_len": DECODER_SEQ_LEN,
            "attention": attention,
            "routing": "natural",
        }
    )
    positions = torch.arange(run.seq_len)
    model = Transformer(run, Stretch.of(shape, range(shape.total_layers)), positions, positions, torch.float32)
    theirs = their_weights(reference)
    assert sorted(theirs) == sorted(weight.name for weight in weights_of(model))
    for weight in weights_of(model):
        weight.install(theirs[weight.name].flatten().clone())
    if name == "vit":
        images = torch.randn(2, 3, 48, 48)
        patches = torch.stack([patches_of(image, shape) for image in images])
        return run, reference, model, {"pixel_values": images}, [torch.nn.functional.pad(patches, (0, 0, 1, 0))]
    inputs = {"input_ids": torch.randint(99, (2, SEQ_LEN))} | (
        {"decoder_input_ids": torch.randint(99, (2, DECODER_SEQ_LEN))} if "t5" in name else {}
    )
    return run, reference, model, inputs, list(inputs.values())


@pytest.mark.parametrize("attention", ["flash", "plain"])
@pytest.mark.parametrize("name", REFERENCES)
def test_the_outputs_are_those_of_transformers(tmp_path, name, attention):
    run, reference, model, their_inputs, inputs = pair(name, tmp_path, attention)
    torch.testing.assert_close(model(*inputs), reference(**their_inputs).logits, atol=2e-4, rtol=2e-4)
    assert parameter_count(run.shape) == reference.num_parameters()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["llama", "llama-tied", "gpt", "t5", "t5-gated", "vit"])
def test_the_flops_are_those_that_torch_counts_for_transformers(tmp_path, name):
    run, reference, _, their_inputs, _ = pair(name, tmp_path)
    reference.set_attn_implementation("eager")
    with FlopCounterMode(display=False) as counter, torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        reference(**their_inputs).logits.sum().backward()
    # Their rotary angles are a small matrix product too.
    assert 2 * run.seq_len * run.flops_per_token() == pytest.approx(counter.get_total_flops(), rel=1e-4)


@pytest.mark.parametrize(
    ("preset", "count"),
    [
        ("llama-8B", 8_030_261_248),
        ("llama-70B", 70_553_706_496),
        ("llama-405B", 405_853_388_800),
        ("gpt2", 124_439_808),
        ("t5-small", 60_506_624),
        ("vit-base", 86_567_656),
    ],
)
def test_published_parameter_counts(preset, count):
    assert parameter_count(PRESETS[preset]) == count


def test_nanotron_s_published_rate():
    run = Run(PRESETS["playbook-1B"], Layout(), 4096)
    row = rates(run, 4096 / 40_149.94, peak_tflops=989.4)
    assert row["model_tflops"] == pytest.approx(388.0, abs=0.05)
    assert row["mfu_causal"] < row["mfu"] == pytest.approx(39.2, abs=0.05)


def test_stages_are_balanced_with_the_output_head():
    shape = PRESETS["playbook-1B"]
    assert list(map(len, stage_layers(shape, 4096, 4))) == [5, 5, 5, 1]
    assert list(map(len, stage_layers(replace(shape, vocab_size=16), 4096, 4))) == [4, 4, 4, 4]
    assert Run.from_row(vars(PRESETS["vit_era5"])).seq_len == 64_800
