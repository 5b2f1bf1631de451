"""Logs of runs with experts, latent attention, windows or FP8. FLOPs are counted by hand here."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from meshsweep.importing.sources import import_rows, raise_it
from meshsweep.spec.settings.system import System

SYSTEM = System(name="test", peak_tflops={"bf16": 1000, "fp8": 2000})
STEP_S = 8
# The latent widths and the router's arguments are printed for dense models too.
DENSE = {
    **{"num_layers": 32, "hidden_size": 4096, "ffn_hidden_size": 14336, "num_attention_heads": 32, "kv_channels": 128},
    **{"group_query_attention": True, "num_query_groups": 8, "padded_vocab_size": 32000, "seq_length": 4096},
    **{"swiglu": True, "untie_embeddings_and_output_weights": True, "bf16": True, "add_bias_linear": False},
    **{"data_parallel_size": 16, "tensor_model_parallel_size": 2, "micro_batch_size": 1, "global_batch_size": 256},
    **{"num_experts": None, "moe_router_topk": 2, "moe_layer_freq": 1, "moe_ffn_hidden_size": None},
    **{"expert_model_parallel_size": 1, "expert_tensor_parallel_size": 2, "mtp_num_layers": None},
    **{"multi_latent_attention": False, "q_lora_rank": None, "kv_lora_rank": 32, "qk_head_dim": 128},
    **{"qk_pos_emb_head_dim": 64, "v_head_dim": 128, "fp8": None, "fp8_recipe": "delayed", "window_size": None},
}
MIXTRAL = DENSE | {"num_experts": 8, "expert_model_parallel_size": 8, "expert_tensor_parallel_size": None}
DEEPSEEK = MIXTRAL | {
    **{"num_layers": 61, "hidden_size": 7168, "ffn_hidden_size": 18432, "num_attention_heads": 128},
    **{"group_query_attention": False, "padded_vocab_size": 129280, "data_parallel_size": 256},
    **{"multi_latent_attention": True, "q_lora_rank": 1536, "kv_lora_rank": 512, "qk_layernorm": True},
    **{"num_experts": 256, "moe_router_topk": 8, "moe_ffn_hidden_size": 2048, "moe_layer_freq": [0] * 3 + [1] * 58},
    **{"moe_shared_expert_intermediate_size": 2048, "fp8": "e4m3", "fp8_recipe": "blockwise"},
}
# DeepSeek-V2-Lite, whose published size is 15,706,484,224 parameters.
TITAN_DEEPSEEK = {
    **{"vocab_size": 102400, "dim": 2048, "inter_dim": 10944, "moe_inter_dim": 1408, "n_layers": 27},
    **{"n_dense_layers": 1, "n_heads": 16, "q_lora_rank": 0, "kv_lora_rank": 512, "qk_nope_head_dim": 128},
    **{"qk_rope_head_dim": 64, "v_head_dim": 128, "attn_mask_type": "causal"},
    "moe_args": {"num_experts": 64, "num_shared_experts": 2, "top_k": 6, "_debug_force_load_balance": True},
}
TITAN_LLAMA = (
    "Building llama3 8B with TransformerModelArgs(_enforced='A field.', dim=4096, n_layers=32, n_heads=32, "
    "n_kv_heads=8, vocab_size=128256, multiple_of=1024, ffn_dim_multiplier=1.3, norm_eps=1e-05)"
)
MESH = "Building device mesh with parallelism: pp=1, dp_replicate=1, dp_shard=8, cp=1, tp=2, ep={}, etp={}"


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    def imported(text):
        path = tmp_path_factory.getbasetemp() / "experts.log"
        path.write_text(text)
        (row,) = import_rows(path, SYSTEM, raise_it)
        return row

    return imported


def megatron(arguments, form="  {name} ........ {value}"):
    lines = [form.format(name=name, value=value, kind=type(value).__name__) for name, value in arguments.items()]
    step = " iteration {}/ 6 | elapsed time per iteration (ms): {}.0 | lm loss: 8.9E+00 |"
    return "\n".join([*lines, *(step.format(number, 1000 * STEP_S) for number in range(1, 7)), ""])


def titan(*lines):
    lines += ("Trainer is initialized with local batch size 2, global batch size 16, sequence length 4096",)
    step = "step: {:2}  loss:  8.9000  grad_norm:  1.5000  memory: 60.00GiB(75.00%)  tps: 5,000  tflops: 1  mfu: 1.00%"
    lines += (*map(step.format, range(1, 7)), "Training completed")
    return "".join(f"[titan] 2026-01-05 10:00:00,000 - root - INFO - {line}\n" for line in lines)


def mfu(weights, attention_widths, tokens_per_gpu_s, peak_tflops):
    """Six FLOPs for each weight that a token meets, and for each key that it sees times the heads' widths."""
    return pytest.approx(100 * 6 * (weights + attention_widths) * tokens_per_gpu_s / (peak_tflops * 1e12))


@pytest.mark.parametrize("form", ["  {name} ........ {value}", "[rank-0/8][INFO]   {name:<40} : {value} ({kind})"])
def test_mixtral(read, form):
    row = read(megatron(MIXTRAL, form))
    layer = 2 * 4096 * (4096 + 1024) + 2 * 3 * 4096 * 14336 + 4096 * 8
    assert row["mfu"] == mfu(32 * layer + 4096 * 32000, 32 * 4096 * 2 * 4096, 256 * 4096 / 32 / STEP_S, 1000)
    assert (row["parameters"], row["ep"], row["expert_tp"], row["routing"]) == (46_702_792_704, 8, 2, "natural")
    assert not row.keys() & {"doubt", "kv_lora_rank"}


@pytest.mark.parametrize("pattern", [DEEPSEEK["moe_layer_freq"], "([0]*3+[1]*58)"])
def test_deepseek_v3_in_fp8(read, pattern):
    row = read(megatron(DEEPSEEK | {"moe_layer_freq": pattern}))
    attention = 1536 * (7168 + 128 * 192) + 512 * (7168 + 128 * 256) + 7168 * 64 + 128 * 128 * 7168
    weights = 61 * attention + 3 * 3 * 7168 * 18432 + 58 * 7168 * (9 * 3 * 2048 + 256) + 7168 * 129280
    assert row["mfu"] == mfu(weights, 61 * 4096 * 128 * (192 + 128), 256 * 4096 / 512 / STEP_S, 2000)
    assert (row["head_dim"], row["num_dense_layers"], row["fp8"]) == (192, 3, "blockwise")
    assert not row.keys() & {"doubt", "qk_norm"}


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (DENSE, {"expert_tp": 1, "routing": "balanced", "fp8": "none", "num_experts": None, "kv_lora_rank": None}),
        (DENSE | {"fp8": "hybrid", "tp_comm_overlap": True}, {"fp8": "tensorwise", "tp_overlap": True}),
        (DENSE | {"add_qkv_bias": True, "qk_layernorm": True}, {"qkv_bias": True, "qk_norm": True}),
        (DENSE | {"swiglu": False, "add_bias_linear": True, "add_qkv_bias": True}, {"peak_tflops": 1000}),
        (DENSE | {"window_size": (4095, 0)}, {"sliding_window": 4096, "sliding_window_layers": None}),
        (DENSE | {"window_size": (127, 0), "window_attn_skip_freq": 4}, {"sliding_window_layers": 24}),
        (DENSE | {"window_size": [127, 0], "window_attn_skip_freq": [1, 0] * 16}, {"sliding_window_layers": 16}),
        (DENSE | {"window_size": (-1, 0)}, {"sliding_window": None}),
        (DENSE | {"num_experts": [1], "topk": 1, "moe_token_dropping": True}, {"num_experts": None}),
        (MIXTRAL | {"moe_router_force_load_balancing": True}, {"routing": "balanced"}),
        (MIXTRAL | {"moe_token_dispatcher_type": "flex"}, {"dispatcher": "deepep"}),
        (MIXTRAL | {"moe_token_dispatcher_type": "allgather"}, {"dispatcher": "allgather"}),
        (MIXTRAL | {"swiglu": False, "quick_geglu": True, "softmax_type": "learnable"}, {"attention_sinks": True}),
        (
            DENSE | {"num_experts": [16], "topk": 1, "moe_expert_parallel_size": 4, "expert_interval": 1},
            {"num_experts": 16, "num_experts_per_tok": 1, "ep": 4, "expert_tp": 1},
        ),
    ],
)
def test_an_argument_is_a_column(read, arguments, expected):
    row = read(megatron(arguments))
    assert {name: row.get(name) for name in [*expected, "doubt"]} == expected | {"doubt": None}


@pytest.mark.parametrize(
    ("arguments", "words", "has_mfu"),
    [
        ({"experimental_attention_variant": "gdn2"}, "these kinds of layer", True),
        ({"moe_expert_capacity_factor": 1.0}, "dropping", True),
        ({"moe_layer_freq": 2}, "between", True),
        ({"fp8": "e4m3", "fp8_recipe": "custom"}, "recipe custom", True),
        ({"moe_layer_freq": [1, 1]}, "does not give", False),
        ({"moe_router_topk": None}, "does not give", False),
        ({"num_experts": [8, 16], "topk": 1}, "does not give", False),
        ({"moe_router_topk": 9}, "these sizes", False),
        ({"swiglu": False}, "gated", False),
    ],
)
def test_what_no_column_describes_is_a_doubt(read, arguments, words, has_mfu):
    row = read(megatron(MIXTRAL | arguments))
    assert words in row["doubt"] and ("mfu" in row) == has_mfu


@settings(max_examples=60, deadline=None)
@given(
    st.dictionaries(
        st.sampled_from([name for name in DEEPSEEK if name != "num_experts"] + ["window_attn_skip_freq"]),
        st.sampled_from([None, 0, 1, 3, -1, 10**11, True, "x", [], [0, 1], (5, 0), "[0]*9999"]),
        max_size=4,
    )
)
def test_no_odd_value_makes_experts_pass_for_dense(read, odd):
    row = read(megatron(DEEPSEEK | odd))
    assert row.get("num_experts") == 256 or ("experts" in row["doubt"] and "mfu" not in row)


def test_torchtitan_with_experts(read):
    model = f"Building deepseek_v3 16Bwith {json.dumps(TITAN_DEEPSEEK, indent=2)}"
    row = read(titan(MESH.format(4, 2), model, "Model deepseek_v3 16B size: 15,706,484,224 total parameters"))
    attention = 2048 * 16 * 192 + 2048 * (512 + 64) + 512 * 16 * 256 + 16 * 128 * 2048
    weights = 27 * attention + 3 * 2048 * 10944 + 26 * 2048 * (8 * 3 * 1408 + 64) + 2048 * 102400
    assert row["mfu"] == mfu(weights, 27 * 4096 * 16 * (192 + 128), 5000, 1000)
    assert (row["ep"], row["expert_tp"], row["routing"], row.get("doubt")) == (4, 2, "balanced", None)
    assert "only some" in read(titan(MESH.format(4, 1), model, "Float8 training active with recipe rowwise"))["doubt"]
    row = read(titan(MESH.format(4, 2), model, "Model deepseek_v3 16B size: 16,706,484,224 total parameters"))
    assert "parameter count" in row["doubt"] and "mfu" not in row


@pytest.mark.parametrize(
    ("line", "recipe"),
    [
        ("Float8 tensorwise scaled training active", "tensorwise"),
        ("Float8 training active with recipe rowwise", "rowwise"),
        ("MX training active with recipe mxfp8_cublas", "mxfp8"),
        ("Failed to swap to Float8Linear because float8 is only supported on SM89 or later", "none"),
    ],
)
def test_torchtitan_in_fp8(read, line, recipe):
    size = "Model llama3 8B size: 8,030,261,248 total parameters"
    earlier = titan(MESH.format(8, 1), "Converted Linear layers to MXFP8Linear").replace("10:00", "09:00")
    row = read(earlier + titan(MESH.format(1, 1), TITAN_LLAMA, line, size, "Async TP is enabled"))
    weights = 32 * (2 * 4096 * (4096 + 1024) + 3 * 4096 * 14336) + 4096 * 128256
    assert row["mfu"] == mfu(weights, 32 * 4096 * 2 * 4096, 5000, 1000 if recipe == "none" else 2000)
    assert (row["fp8"], row["tp_overlap"], row.get("doubt")) == (recipe, True, None)


@pytest.mark.parametrize(
    ("lines", "ep"),
    [
        ([MESH.format(8, 1), "Building qwen3 30B-A3B"], 8),
        ([MESH.format(1, 1), "Total parameter count: dense 1,000, sparse 29,000, active 3,000"], 1),
        (["Building 3-D device mesh with ['dp_shard_mod_ep', 'dp_shard_in_ep', 'cp'], [2, 4, 2]"], 8),
    ],
)
def test_torchtitan_s_experts_without_their_shape(read, lines, ep):
    row = read(titan(*lines))
    assert "does not give" in row["doubt"] and "mfu" not in row and row["ep"] == ep


@pytest.mark.parametrize(
    ("arguments", "cp_mode", "ulysses_degree"),
    [
        ({}, "ring", None),
        ({"cp_comm_type": ["p2p"]}, "ring", None),
        ({"cp_comm_type": ["a2a"]}, "ulysses", None),
        ({"cp_comm_type": ["a2a+p2p"], "hierarchical_context_parallel_sizes": [2, 4]}, "hybrid", 2),
    ],
)
def test_megatron_s_kind_of_context_parallelism(read, arguments, cp_mode, ulysses_degree):
    row = read(megatron(DENSE | {"context_parallel_size": 8} | arguments))
    assert (row["cp_mode"], row.get("ulysses_degree"), row.get("doubt")) == (cp_mode, ulysses_degree, None)


@pytest.mark.parametrize("kinds", [["allgather"], ["p2p", "a2a"]])
def test_context_parallelism_that_no_cp_mode_describes(read, kinds):
    assert "context parallelism" in read(megatron(DENSE | {"context_parallel_size": 2, "cp_comm_type": kinds}))["doubt"]


@pytest.mark.parametrize(
    ("arguments", "grad_dtype"),
    [
        ({"accumulate_allreduce_grads_in_fp32": True}, None),
        ({"grad_reduce_in_bf16": True}, "bf16"),
        ({"bf16": False, "fp16": True, "accumulate_allreduce_grads_in_fp32": True}, "fp32"),
    ],
)
def test_megatron_s_gradients_that_are_not_of_its_default_type(read, arguments, grad_dtype):
    assert read(megatron(DENSE | arguments)).get("grad_dtype") == grad_dtype
