"""A run's columns from the parsed arguments of Megatron-LM or one of its forks."""

import re
import typing
from typing import NamedTuple

from meshsweep.logs.undescribed import (
    INTERLEAVED_EXPERTS,
    PARTLY_FP8,
    UNKNOWN_EXPERTS,
    shape_if_described,
    undescribed,
)
from meshsweep.spec.layout import Dispatcher
from meshsweep.spec.run import Row
from meshsweep.trainers.megatron.flags import KERNELS, MODULES, usual_modules
from meshsweep.trainers.megatron.settings import logged_counts
from meshsweep.trainers.megatron.stacks import SIZES, stack_from

_MOST_LAYERS = 10_000
_STAGE_OF_SHARDING = {"no_shard": 0, "optim": 1, "optim_grads": 2, "optim_grads_params": 3}
# Delayed scaling also has one scale a tensor.
_FP8_RECIPES = {"delayed": "tensorwise", **{name: name for name in ("tensorwise", "blockwise", "mxfp8")}}
_CP_MODES = {"p2p": "ring", "a2a": "ulysses", "a2a+p2p": "hybrid"}
_COUNTS = logged_counts("always") | {
    "kv_channels": "head_dim",
    "padded_vocab_size": "vocab_size",
    "data_parallel_size": "dp",
    "virtual_pipeline_model_parallel_size": "virtual_stages",
    "num_key_value_heads": "num_key_value_heads",
}
# The names of Megatron 1.1, and of the forks that began there.
_EARLY_COUNTS = {
    "model_parallel_size": "tp",
    "pipe_parallel_size": "pp",
    "batch_size": "micro_batch_size",
    "train_batch_size": "global_batch_size",
}


class Arguments(dict[str, str]):
    """Each argument as Megatron prints it."""

    def count(self, name: str) -> int | None:
        return int(self[name]) if re.fullmatch(r"\d{1,12}", self.get(name, "")) else None

    def counts(self, columns: dict[str, str]) -> Row:
        return {column: self.count(name) for name, column in columns.items() if self.count(name)}

    def numbers(self, name: str) -> list[int]:
        return [int(number) for number in re.findall(r"-?\d{1,12}", self.get(name, ""))]

    def is_on(self, *names: str) -> bool:
        return any(self.get(name) == "True" for name in names)

    def is_set(self, *names: str) -> bool:
        return any(self.get(name, "None") not in ("None", "False", "0") for name in names)

    def layer_pattern(self, name: str, layers: int) -> list[bool] | None:
        """Reads a 0 or 1 for each layer, from a list or from `([0]*3+[1]*58)`, which Primus may print as written."""
        pattern: list[bool] = []
        for term in self.get(name, "").strip("()").split("+"):
            if not (match := re.fullmatch(r"\[([01](?:, ?[01])*)\](?:\*(\d{1,4}))?", term)):
                return None
            pattern += [entry.strip() == "1" for entry in match[1].split(",")] * int(match[2] or 1)
        return pattern if len(pattern) == layers else None


class _Reading(NamedTuple):
    columns: Row
    doubts: dict[str, object]


def _expert_layers(given: Arguments, layers: int) -> list[bool] | None:
    """Megatron's period begins with a layer of experts, and DeepSpeed's ends with one."""
    if given.is_set("moe_layer_freq"):
        period = given.count("moe_layer_freq")
        if not period:
            return given.layer_pattern("moe_layer_freq", layers)
        return [index % period == 0 for index in range(layers)]
    period = given.count("expert_interval") or 1
    return [(index + 1) % period == 0 for index in range(layers)]


def _dispatcher(given: Arguments) -> Row:
    kind = given.get("moe_token_dispatcher_type")
    # Before there was a choice, the flex dispatcher was DeepEP.
    kind = given.get("moe_flex_dispatcher_backend", "deepep") if kind == "flex" else kind
    return {"dispatcher": kind} if kind in typing.get_args(Dispatcher) else {}


def _experts(given: Arguments, layers: int, tp: int) -> _Reading:
    # Megatron-DeepSpeed prints a list, which is [1] for a dense model.
    is_deepspeed = given.get("num_experts", "").startswith("[")
    sizes = set(given.numbers("num_experts"))
    top_k = given.count("topk" if is_deepspeed else "moe_router_topk")
    ep = given.count("moe_expert_parallel_size" if is_deepspeed else "expert_model_parallel_size") or 1
    has_one_expert = sizes == {1} and top_k == 1 and not is_deepspeed
    if max(sizes, default=0) <= 1 and not has_one_expert:
        has_others = any(size > 1 for name in ("num_experts_switch", "ds_num_experts") for size in given.numbers(name))
        return _Reading({}, {UNKNOWN_EXPERTS: has_others or (ep > 1 and not is_deepspeed)})
    expert_tp = given.count("expert_tensor_parallel_size") or tp
    if is_deepspeed and not given.is_on("enable_expert_tensor_parallelism"):
        expert_tp = 1
    if given.is_on("moe_extended_tp"):
        ep, expert_tp = 1, ep * tp
    routing = "balanced" if given.is_on("moe_router_force_load_balancing") else "natural"
    columns = {"num_experts": max(sizes), "ep": ep, "expert_tp": expert_tp, "routing": routing}
    columns |= _dispatcher(given)
    doubts: dict[str, object] = {
        "token dropping": given.is_set("moe_expert_capacity_factor", "moe_token_dropping"),
        "a router that is forced out of balance": given.is_set("moe_router_force_biased"),
    }
    pattern = _expert_layers(given, layers)
    # Some forks size their experts with arguments of their own.
    is_unlike = given.is_set("moe_intermediate_size", "first_k_dense_replace", "n_shared_experts")
    if not pattern or len(sizes) > 1 or is_unlike or given.get("mlp_type") == "residual":
        # Without num_experts_per_tok the row gives no FLOPs, which would be wrong.
        return _Reading(columns, doubts | {UNKNOWN_EXPERTS: True})
    columns = given.counts(logged_counts("experts")) | columns
    columns |= {
        "num_experts_per_tok": top_k,
        "shared_expert_gate": "shared_expert_intermediate_size" in columns and given.is_on("moe_shared_expert_gate"),
        "num_dense_layers": pattern.count(False),
        "sigmoid_router": given.get("moe_router_score_function") == "sigmoid",
    }
    return _Reading(columns, doubts | {UNKNOWN_EXPERTS: not top_k, INTERLEAVED_EXPERTS: pattern != sorted(pattern)})


def _window(given: Arguments, layers: int) -> _Reading:
    before = next(iter(given.numbers("window_size")), -1)
    windowed = layers
    if given.is_on("use_sink_attention") and (primus_window := given.count("sink_sliding_window")):
        before, windowed = primus_window, (layers + 1) // 2 if given.is_on("sink_window_even_layers_only") else layers
    elif before < 0:
        return _Reading({}, {})
    elif period := given.count("window_attn_skip_freq"):
        windowed = layers - layers // period
    elif given.is_set("window_attn_skip_freq"):
        if not (pattern := given.layer_pattern("window_attn_skip_freq", layers)):
            return _Reading({}, {"which layers have a window": True})
        windowed = sum(pattern)
    # Megatron counts the positions before the query's own.
    columns = {"sliding_window": before + 1, "sliding_window_layers": windowed if windowed < layers else 0}
    return _Reading(columns if windowed else {}, {})


def _attention(given: Arguments, is_llama: bool) -> _Reading:
    has_sinks = given.get("softmax_type") == "learnable" or given.is_on("use_sink_attention")
    doubts: dict[str, object] = {"this kind of linear attention": given.is_set("linear_attention_type")}
    if not is_llama:
        doubts["QK-norm or attention sinks without a gated feed-forward"] = has_sinks or given.is_on("qk_layernorm")
    columns = {"attention_sinks": has_sinks, "attention_out_bias": given.is_on("add_bias_linear")} if is_llama else {}
    # The latent widths are printed for every model. In latent attention, qk_layernorm stands for the latents' norms.
    if given.is_on("multi_latent_attention"):
        columns |= given.counts(logged_counts("latent"))
        doubts["latent attention whose widths the log does not give"] = "kv_lora_rank" not in columns
    elif is_llama:
        columns |= {"qkv_bias": given.is_on("add_qkv_bias", "add_bias_linear"), "qk_norm": given.is_on("qk_layernorm")}
    return _Reading(columns, doubts)


def _fp8(given: Arguments) -> _Reading:
    if not given.is_set("fp8", "fp8_e4m3", "fp8_hybrid"):
        return _Reading({}, {})
    recipe = given["fp8_recipe"].rpartition(".")[2] if given.is_set("fp8_recipe") else "delayed"
    doubts: dict[str, object] = {
        f"the FP8 recipe {recipe[:40]}": recipe not in _FP8_RECIPES,
        PARTLY_FP8: given.is_on("first_last_layers_bf16") or given.get("fp8_wgrad") == "False",
        "attention in FP8": given.is_on("fp8_dot_product_attention", "fp8_multi_head_attention"),
    }
    # Whatever the recipe, the peak is that of FP8.
    return _Reading({"fp8": _FP8_RECIPES.get(recipe, "tensorwise")}, doubts)


def _context(given: Arguments, cp: int) -> _Reading:
    if cp == 1:
        return _Reading({}, {})
    # There may be a kind for each layer. Releases without this argument have only the ring.
    kinds = re.findall(r"[\w+]+", given["cp_comm_type"]) if given.is_set("cp_comm_type") else ["p2p"]
    if len(set(kinds)) != 1 or kinds[0] not in _CP_MODES:
        return _Reading({}, {"this kind of context parallelism": True})
    columns: Row = {"cp_mode": _CP_MODES[kinds[0]]}
    if columns["cp_mode"] == "hybrid" and (sizes := given.numbers("hierarchical_context_parallel_sizes")):
        columns["ulysses_degree"] = sizes[0]
    return _Reading(columns, {})


def _grad_dtype(given: Arguments, dtype: str) -> Row:
    """Empty for Megatron's default, as in a planned row."""
    if dtype == "bf16" and given.is_on("grad_reduce_in_bf16"):
        return {"grad_dtype": "bf16"}
    return {"grad_dtype": "fp32"} if dtype == "fp16" and given.is_on("accumulate_allreduce_grads_in_fp32") else {}


def _graphs_and_overlap(given: Arguments) -> Row:
    """A release that does not print an argument says nothing of it."""
    flags = {
        "cuda_graphs": ("enable_cuda_graph", "external_cuda_graph"),
        "ep_overlap": ("overlap_moe_expert_parallel_comm",),
    }
    columns = {column: given.is_on(*names) for column, names in flags.items() if given.is_set(*names)}
    if kind := given.get("cuda_graph_impl"):
        columns["cuda_graphs"] = columns.get("cuda_graphs") or kind.lower() != "none"
    return columns


def _recomputed_modules(given: Arguments) -> Row:
    named = set(re.findall(r"\w+", given.get("recompute_modules", ""))) - {"core_attn"}
    usual = usual_modules(given.is_on("multi_latent_attention"), given.count("num_experts"))
    ours = next((ours for ours, theirs in MODULES.items() if set(theirs) == named != set(usual)), "")
    return {"recompute_modules": ours} if ours else {}


def _layout(given: Arguments, row: Row) -> _Reading:
    recompute = "full" if given.is_on("checkpoint_activations") else given.get("recompute_granularity")
    stage_layers = row.get("num_hidden_layers", 0) // (row.get("pp", 1) * row.get("virtual_stages", 1))
    is_by_block = recompute == "full" and given.get("recompute_method") == "block"
    recomputed = given.count("recompute_num_layers") if is_by_block else None
    recompute = None if recomputed == 0 else recompute
    zero_stage = int(given.is_on("use_distributed_optimizer"))
    zero_stage = (given.is_on("deepspeed") and given.count("zero_stage")) or zero_stage
    if given.is_on("use_torch_fsdp2"):
        zero_stage = 2 if given.get("torch_fsdp2_reshard_after_forward") == "False" else 3
    elif given.is_on("use_megatron_fsdp", "use_custom_fsdp"):
        zero_stage = _STAGE_OF_SHARDING.get(given.get("data_parallel_sharding_strategy", ""), 3)
    is_fused = given.is_on("use_flash_attn") or not re.search(
        "unfused|local", given.get("attention_backend", "unfused")
    )
    columns = {
        "tp_mode": "reduce_scatter" if given.is_on("sequence_parallel") else "all_reduce",
        "tp_overlap": given.is_on("tp_comm_overlap") and row.get("tp", 1) > 1,
        "pp_schedule": "interleaved" if row.get("virtual_stages", 1) > 1 else "1f1b",
        "zero_stage": zero_stage,
        "recompute": recompute if recompute in ("full", "selective") else "none",
        "attention": "flash" if is_fused else "plain",
        "fused_loss": given.is_on("cross_entropy_loss_fusion"),
        **_grad_dtype(given, row["dtype"]),
        **_graphs_and_overlap(given),
        **(_recomputed_modules(given) if recompute == "selective" else {}),
    }
    if zero_stage and "dp" in row and (groups := given.count("num_distributed_optimizer_instances") or 1) > 1:
        columns["zero_group_size"] = row["dp"] * row.get("cp", 1) // groups
    if 0 < (recomputed or 0) < stage_layers:
        columns["recompute_layers"] = recomputed
    kernel = (given.get("attention_backend", "").rpartition(".")[2], given.count("flash_attention_version"))
    columns.update(("attention_kernel", ours) for ours, theirs in KERNELS.items() if theirs == kernel)
    doubts: dict[str, object] = {
        "GTP's sharding of weights": (given.count("gtp_weight_remat_size") or 1) > 1,
        "attention within documents of unknown length": given.is_on("dataloader_inter_document_masking"),
    }
    return _Reading(columns, doubts)


def _state(given: Arguments, layers: int) -> _Reading:
    """The optimizer, and what lies in the host's memory."""
    name = given.get("optimizer", "adam")
    halves = [given.get(f"{moment}_dtype", "").endswith(("bf16", "bfloat16")) for moment in ("exp_avg", "exp_avg_sq")]
    columns = (
        {"optimizer": "muon"} if name in ("muon", "dist_muon") else {"optimizer": "adamw_bf16"} if all(halves) else {}
    )
    of_state, of_layers = (
        given.is_on("optimizer_cpu_offload", "cpu_optimizer"),
        given.count("cpu_offloading_num_layers"),
    )
    columns |= {"offload": "optimizer"} if of_state else {"offload": "activations"} if of_layers else {}
    is_partial = (of_state and given.get("optimizer_offload_fraction", "1.0") != "1.0") or (
        of_layers and (of_state or of_layers < layers - 1)
    )
    doubts: dict[str, object] = {
        "another optimizer than Adam or Muon": name not in ("adam", "muon", "dist_muon"),
        "moments in two dtypes": any(halves) and not all(halves),
        "this kind of offloading to the host": is_partial
        or given.is_on("fine_grained_activation_offloading")
        or (given.is_on("cpu_offloading") and not of_layers),
    }
    return _Reading(columns, doubts)


def _hybrid_pattern(given: Arguments) -> str:
    """A hybrid's pattern of layers, without its stage borders and its layers of multi-token prediction."""
    names = (name for name in ("hybrid_layer_pattern", "hybrid_override_pattern") if given.is_set(name))
    return next((given[name].partition("/")[0].replace("|", "") for name in names), "")


def _has_stack(given: Arguments) -> bool:
    is_other = given.is_set("experimental_attention_variant", "moe_latent_size")
    return is_other or bool(_hybrid_pattern(given)) or given.is_on("is_hybrid_model", "attention_output_gate")


def _stack(given: Arguments, row: Row) -> Row:
    """The columns of a model that needs a `layer_stack`. Empty if its layers are none of ours."""
    layers, variant = row.get("num_hidden_layers", 0), given.get("experimental_attention_variant", "None")
    flags: Row = {flag: given.count(flag.replace("-", "_")) for names in SIZES.values() for flag in names}
    flags |= {"hybrid-layer-pattern": _hybrid_pattern(given), "swiglu": given.is_on("swiglu")}
    flags |= {"attention-output-gate": given.is_on("attention_output_gate")}
    flags |= {"position-embedding-type": given.get("position_embedding_type")}
    flags |= {"experimental-attention-variant": variant.replace("gated_delta_net", "gdn")}
    flags |= {"moe-layer-freq": "num_experts" in row and _expert_layers(given, layers)}
    period = given.count("linear_attention_freq")
    flags["linear-attention-freq"] = (
        [(index + 1) % period for index in range(layers)]
        if period
        else given.layer_pattern("linear_attention_freq", layers)
    )
    flags["mamba-num-heads"] = flags["mamba-num-heads"] or 2 * row["hidden_size"] // (flags["mamba-head-dim"] or 1)
    is_known = (
        flags["experimental-attention-variant"] in ("None", "gdn", "dsa") and given.get("normalization") == "RMSNorm"
    )
    if not (is_known and (plain := shape_if_described(row))) or (
        given.is_on("is_hybrid_model") and not _hybrid_pattern(given)
    ):
        return {}
    try:
        stack = stack_from(plain, flags)
    except (ValueError, TypeError, KeyError):
        return {}
    kept = {
        name: row[name]
        for name in row.keys() & {"ep", "expert_tp", "routing", "dispatcher", "sigmoid_router", "mtp_layers"}
    }
    return kept | {name: value for name, value in stack.columns().items() if value} | {"layer_stack": stack.text}


def _model(given: Arguments, row: Row) -> _Reading:
    """What a model has beyond its sizes."""
    is_llama = row["family"] == "llama"
    layers = min(row.get("num_hidden_layers", 0), _MOST_LAYERS)
    columns: Row = {
        "mlp_bias": is_llama and given.is_on("add_bias_linear"),
        "mtp_layers": given.count("mtp_num_layers"),
    }
    doubts: dict[str, object] = {
        "multi-token prediction": given.is_set("num_nextn_predict_layers") and not given.count("mtp_num_layers"),
        "layers of different sizes": given.is_set("heterogeneous_layers_config_path"),
        "hyper-connections": given.is_on("enable_mhc_connections"),
    }
    for part in (_experts(given, layers, row.get("tp", 1)), _attention(given, is_llama), _window(given, layers)):
        columns |= part.columns
        doubts |= part.doubts
    columns = {name: value for name, value in columns.items() if value}
    if _has_stack(given) and not doubts.get(UNKNOWN_EXPERTS):
        stack = _stack(given, row | columns)
        doubts |= {INTERLEAVED_EXPERTS: False, "these kinds of layer": not stack}
        return _Reading(stack or columns, doubts)
    if columns.keys() & {"num_experts", "kv_lora_rank", "sliding_window", "mtp_layers"} and not doubts.get(
        UNKNOWN_EXPERTS
    ):
        what = "a model with these sizes" if is_llama else "experts, latents or a window without a gated feed-forward"
        doubts[what] = not shape_if_described(row | columns)
    return _Reading(columns, doubts)


def _null_vocabulary(given: Arguments, tp: int) -> Row:
    """0.21 logs the padded size only at the INFO level. Older null tokenizers, without an EOD id, add a token."""
    size, multiple = given.count("vocab_size"), given.count("make_vocab_size_divisible_by")
    is_null = given.get("tokenizer_type") == "NullTokenizer" and "null_tokenizer_eod_id" in given
    if not (size and multiple and is_null and given.is_on("pad_vocab_size")):
        return {}
    return {"vocab_size": size + -size % (multiple * tp)}


def _implied_sizes(given: Arguments, row: Row) -> Row:
    """The sizes that early releases have no argument for."""
    sizes = {"intermediate_size": 4 * row["hidden_size"]} if "ffn_hidden_size" not in given else {}
    if "dp" not in row and "tp" in row and (gpus := given.count("world_size")):
        sizes["dp"] = max(1, gpus // (row["tp"] * row.get("pp", 1) * row.get("cp", 1)))
    # Among the early releases, only DeepSpeed's fork accumulates gradients.
    if "batch_size" in given and "dp" in sizes and (steps := given.count("gas") or int(not given.is_on("deepspeed"))):
        sizes["global_batch_size"] = row.get("micro_batch_size", 0) * sizes["dp"] * steps
    return {name: size for name, size in sizes.items() if size}


def columns_of(given: Arguments) -> Row:
    row = given.counts(_COUNTS)
    if "hidden_size" not in row:
        has_experts = max(given.numbers("num_experts"), default=0) > 1
        return {"doubt": undescribed({UNKNOWN_EXPERTS: True})} if has_experts else {}
    row = given.counts(_EARLY_COUNTS) | row
    row = _null_vocabulary(given, row.get("tp", 1)) | _implied_sizes(given, row) | row
    if given.is_on("group_query_attention"):
        row["num_key_value_heads"] = given.count("num_query_groups")
    if given.get("attention_head_type") == "multiquery" or given.is_on("multi_query_attention", "multiquery_attn"):
        row["num_key_value_heads"] = 1
    elif heads := given.count("num_kv_heads") or given.count("num_attention_heads_kv"):
        row["num_key_value_heads"] = heads
    if given.is_on("multi_latent_attention"):
        row = {name: value for name, value in row.items() if name not in ("head_dim", "num_key_value_heads")}
    is_gated = given.is_on("swiglu", "quick_geglu") or given.is_set("glu_activation")
    row |= {
        "family": "llama" if is_gated or _has_stack(given) else "gpt",
        "tie_word_embeddings": not given.is_on("untie_embeddings_and_output_weights"),
        "dtype": "bf16" if given.is_on("bf16") else "fp16" if given.is_on("fp16") else "fp32",
    }
    doubts: dict[str, object] = {"FP4": given.is_set("fp4")}
    parts = (_model(given, row), _fp8(given), _layout(given, row), _context(given, row.get("cp", 1)))
    for part in (*parts, _state(given, row.get("num_hidden_layers", 0))):
        row |= part.columns
        doubts |= part.doubts
    return row | {"doubt": undescribed(doubts)}
