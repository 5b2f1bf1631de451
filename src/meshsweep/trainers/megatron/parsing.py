"""What Megatron-LM's parser makes of a command line: its defaults, and the values that follow from others."""

import re
from collections.abc import Mapping, Sequence

from meshsweep.spec.job import Training
from meshsweep.spec.run import Row, Run
from meshsweep.trainers.megatron.arguments import controlled_column, is_same_value, parsed
from meshsweep.trainers.megatron.columns import Arguments, columns_of
from meshsweep.trainers.megatron.flags import as_words, run_flags

# Flags by their names with underscores. One without a value has the empty text.
Given = Mapping[str, str]

# Only Megatron-DeepSpeed, BigCode's fork and releases before Megatron-Core have these.
_OF_FORKS = re.compile(
    r"deepspeed.*|zero_stage|checkpoint_activations|model_parallel_size|attention_head_type|glu_activation"
    r"|num_key_value_heads|num_attention_heads_kv|use_flash_attn_.*|no_pipeline_parallel|DDP_impl|use_rms_norm"
    r"|data_impl|checkpoint_num_layers|log_batch_size_to_tensorboard|pad_vocab_size_to"
)
_DEFAULTS = {
    **dict.fromkeys(("tensor_model_parallel_size", "pipeline_model_parallel_size", "context_parallel_size"), "1"),
    **{"num_query_groups": "1", "add_bias_linear": "True", "make_vocab_size_divisible_by": "128"},
    **{"moe_router_topk": "2", "moe_token_dispatcher_type": "allgather", "cp_comm_type": "p2p"},
    **{"kv_lora_rank": "32", "qk_head_dim": "128", "qk_pos_emb_head_dim": "64", "v_head_dim": "128"},
    **{"mamba_state_dim": "128", "mamba_head_dim": "64", "mamba_num_groups": "8"},
    **{"linear_num_key_heads": "16", "linear_num_value_heads": "32", "linear_conv_kernel_dim": "4"},
    **{"linear_key_head_dim": "128", "linear_value_head_dim": "128", "position_embedding_type": "learned_absolute"},
}
# From a flag to the argument that it sets, and to its value if the flag has none.
_OTHER_NAMES = {
    "model_parallel_size": ("tensor_model_parallel_size", ""),
    "encoder_num_layers": ("num_layers", ""),
    "encoder_seq_length": ("seq_length", ""),
    "ds_sequence_parallel_size": ("context_parallel_size", ""),
    "pad_vocab_size_to": ("padded_vocab_size", ""),
    "fp8_format": ("fp8", ""),
    "fp4_format": ("fp4", ""),
    "disable_bias_linear": ("add_bias_linear", "False"),
    "no_bias_linear": ("add_bias_linear", "False"),
    "no_fp8_wgrad": ("fp8_wgrad", "False"),
    "no_tie_embed_logits": ("untie_embeddings_and_output_weights", "True"),
    "recompute_activations": ("recompute_granularity", "selective"),
    "moe_layer_recompute": ("recompute_granularity", "selective"),
    "use_rotary_position_embeddings": ("position_embedding_type", "rope"),
    "torch_fsdp2_no_reshard_after_forward": ("torch_fsdp2_reshard_after_forward", "False"),
    **{f"use_flash_attn_{kind}": ("use_flash_attn", "True") for kind in ("v1", "v2", "triton", "builder")},
}
# The columns of the flags that the table of settings lacks, since we never write or refuse them.
_MORE_COLUMNS = {
    "zero_stage": r"zero_stage|deepspeed",
    "num_key_value_heads": r"num_key_value_heads|attention_head_type|num_attention_heads_kv|num_kv_heads",
    "attention": r"use_flash_attn_.*|transformer_impl",
    "family": r"glu_activation|use_rms_norm",
    "vocab_size": "pad_vocab_size_to|extra_vocab_size",
    "cp": "ds_sequence_parallel_size",
    "pp": "no_pipeline_parallel",
    "ep": "moe_expert_parallel_size",
    "num_experts_per_tok": "topk|expert_interval",
    "tie_word_embeddings": "no_tie_embed_logits",
    "global_batch_size": "gas",
    "mtp_layers": "mtp_num_layers",
    "optimizer": r"optimizer|exp_avg(_sq)?_dtype",
    "offload": r"optimizer_cpu_offload|optimizer_offload_fraction|cpu_optimizer|cpu_offloading_num_layers",
    "cuda_graphs": r"(enable|external)_cuda_graph|cuda_graph_impl",
    "ep_overlap": "overlap_moe_expert_parallel_comm",
    "recompute_modules": "recompute_modules",
    "layer_stack": r"hybrid_.*pattern|experimental_attention_variant|(linear|mamba|dsa)_.*|attention_output_gate",
}
# A user's value for these may differ from ours and still describe the run, so the resulting columns are compared.
_TOLD_BY_COLUMNS = frozenset(
    (
        *("max_position_embeddings", "num_query_groups", "group_query_attention", "use_flash_attn", "kv_channels"),
        *("attention_backend", "recompute_activations", "recompute_method", "recompute_num_layers", "cp_comm_type"),
        *("sequence_parallel", "expert_model_parallel_size", "expert_tensor_parallel_size", "overlap_param_gather"),
        *("encoder_num_layers", "encoder_seq_length", "moe_layer_freq", "moe_router_score_function", "fp8_recipe"),
        *("accumulate_allreduce_grads_in_fp32", "num_virtual_stages_per_pipeline_rank", "use_distributed_optimizer"),
    )
)
# The flags that change a column and take no value.
SWITCHES = re.compile(
    r"(use|no|disable|add|untie|account|enable|overlap|accumulate)_.*|recompute_activations|bf16|fp16|swiglu|deepspeed"
    r"|sequence_parallel|group_query_attention|checkpoint_activations|qk_layernorm|multi_latent_attention|quick_geglu"
    r"|tp_comm_overlap|grad_reduce_in_bf16|cross_entropy_loss_fusion|cpu_optimizer|optimizer_cpu_offload"
    r"|moe_(router_force_load_balancing|shared_expert_gate|enable_deepep|layer_recompute)|attention_output_gate"
    r"|external_cuda_graph|torch_fsdp2_no_reshard_after_forward|decrease_batch_size_if_needed"
)


def column_of(key: str) -> str:
    """The column that a flag of Megatron-LM or of a fork changes, if there is one."""
    own = (column for column, pattern in _MORE_COLUMNS.items() if re.fullmatch(pattern, key))
    return next(own, "") or controlled_column(key.replace("_", "-"))


def is_fork(names: Sequence[str] | Given) -> bool:
    return any(map(_OF_FORKS.fullmatch, names))


def _stages(given: Arguments) -> int:
    """The number of pipeline stages over all ranks, or 0 if the flags do not say how to cut them."""
    if given.is_set("pipeline_model_parallel_layout"):
        layout = given["pipeline_model_parallel_layout"]
        groups = re.findall(r"\(([^()]*)\)\*(\d{1,4})", layout)
        return 1 + layout.count("|") + sum(group.count("|") * (int(times) - 1) for group, times in groups)
    if "|" in given.get("hybrid_layer_pattern", ""):
        return 1 + given["hybrid_layer_pattern"].count("|")
    if each := given.count("num_layers_per_virtual_pipeline_stage"):
        ends = sum(given.is_on(f"account_for_{end}_in_pipeline_split") for end in ("embedding", "loss"))
        return ((given.count("num_layers") or 0) + ends) // each
    return (given.count("num_virtual_stages_per_pipeline_rank") or 0) * (
        given.count("pipeline_model_parallel_size") or 1
    )


def _sizes(given: Arguments, gpus: int | None) -> dict[str, object]:
    hidden, tp = given.count("hidden_size") or 0, given.count("tensor_model_parallel_size") or 1
    pp, cp = given.count("pipeline_model_parallel_size") or 1, given.count("context_parallel_size") or 1
    dp, size = (gpus or 0) // (tp * pp * cp), given.count("vocab_size") or 0
    size += bool(size) * (given.count("extra_vocab_size") or 0)
    multiple = (given.count("make_vocab_size_divisible_by") or 1) * tp
    width = given.count("ffn_hidden_size") or (8 * hidden // 3 // 64 * 64 if given.is_on("swiglu") else 4 * hidden)
    pattern = given.get("hybrid_layer_pattern", "").partition("/")[0].replace("|", "")
    return {
        "num_layers": len(pattern),
        "ffn_hidden_size": width,
        "moe_ffn_hidden_size": width,
        "padded_vocab_size": size + -size % multiple,
        "data_parallel_size": dp,
        "global_batch_size": 0 if "batch_size" in given else dp * (given.count("micro_batch_size") or 0),
        "virtual_pipeline_model_parallel_size": _stages(given) // pp if pp > 1 else 0,
    }


def arguments_of(flags: Given, gpus: int | None) -> Arguments:
    given = Arguments(_DEFAULTS | {name: value or "True" for name, value in flags.items()})
    for name in flags.keys() & _OTHER_NAMES.keys():
        given[_OTHER_NAMES[name][0]] = _OTHER_NAMES[name][1] or flags[name]
    given |= {name: str(size) for name, size in _sizes(given, gpus).items() if size and name not in given}
    has_kernels = given.is_on("bf16", "fp16") and not is_fork(flags) and given.get("transformer_impl") != "local"
    given.setdefault("attention_backend", "auto" if has_kernels else "unfused")
    given |= {"cp_comm_type": "a2a"} if "ds_sequence_parallel_size" in flags else {}
    # Megatron-DeepSpeed takes a list of expert counts.
    given |= {"num_experts": f"[{flags['num_experts']}]"} if is_fork(flags) and "num_experts" in flags else {}
    return Arguments({"topk": "1", "expert_interval": "2"} | given) if is_fork(flags) else given


def _given(words: Sequence[str]) -> dict[str, str]:
    return {argument.name.replace("-", "_"): " ".join(argument.values) for argument in parsed(words)}


def contradictions(words: Sequence[str], run: Run) -> list[tuple[str, str]]:
    """Each of a user's flags that the run's row controls and that says something else, with that column."""
    ours = _given([word for line in as_words(run_flags(Training(run, steps=1, warmup_steps=1))) for word in line])
    ours["padded_vocab_size"] = str(run.shape.vocab_size)
    theirs, found = _given(words), []

    def columns(flags: Given) -> Row:
        return columns_of(arguments_of(flags, run.layout.gpus))

    usual = columns(ours)
    for name, value in theirs.items():
        flag = name.replace("_", "-")
        if not (column := controlled_column(flag)) or is_same_value([value], [ours.get(name, "-")]):
            continue
        if column == "vocab_size" and name != "padded_vocab_size":
            alone = {key: each for key, each in ours.items() if "vocab" not in key}
            size = {"vocab_size": ours["padded_vocab_size"]} | {k: each for k, each in theirs.items() if "vocab" in k}
            agrees = columns(alone | size).get(column) == usual[column] and not re.match("no_|disable_", name)
        else:
            agrees = name in _TOLD_BY_COLUMNS and columns(ours | {name: value}) == usual
        found += [] if agrees else [(flag, column)]
    return found
