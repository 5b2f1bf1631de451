"""A model's shape from the arguments that torchtitan prints as it builds the model."""

import re
from typing import Any

from meshsweep.logs.undescribed import INTERLEAVED_EXPERTS, shape_if_described
from meshsweep.spec.models.counts import parameter_count
from meshsweep.spec.run import Row

_SIZES = {
    "n_layers": "num_hidden_layers",
    "dim": "hidden_size",
    "n_heads": "num_attention_heads",
    "n_kv_heads": "num_key_value_heads",
    "inter_dim": "intermediate_size",
    "hidden_dim": "intermediate_size",
    "sliding_window_size": "sliding_window",
    **{name: name for name in ("vocab_size", "head_dim", "q_lora_rank", "kv_lora_rank")},
    **{name: name for name in ("qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim")},
}
_COUNTS = (
    *_SIZES,
    *("multiple_of", "num_experts", "top_k", "num_shared_experts", "moe_inter_dim", "n_dense_layers"),
    *("interleave_moe_layer_step", "every_n_layers_nope", "fixed_attn_block_size"),
)
_SWITCHES = (
    *("qk_norm", "enable_weight_tying", "moe_enabled", "use_shared_expert", "auto_scale_hidden_dim"),
    "_debug_force_load_balance",
)
_OTHERS = ("ffn_dim_multiplier", "score_func", "attn_mask_type")
# The arguments are a dataclass on one line, or JSON with a line for each.
KEYWORDS = (b"Building ", b"total parameters", *(f'"{name}": '.encode() for name in (*_COUNTS, *_SWITCHES, *_OTHERS)))
_MODEL = re.compile(r"Building (?:\w+\.)?(llama[234]?|qwen3|deepseek_?v3|gpt_oss) \S+? ?with (?:\w+\(|\{)")
_ARGUMENT = re.compile(r"""\b(\w+)(?:=|": )['"]?([\w.]+)""")
_PARAMETER_TOLERANCE = 1e-3


def _arguments(text: str) -> dict[str, Any]:
    printed = dict(_ARGUMENT.findall(text))
    given: dict[str, Any] = {name: printed[name].lower() == "true" for name in _SWITCHES if name in printed}
    given |= {name: int(printed[name]) for name in _COUNTS if re.fullmatch(r"\d{1,9}", printed.get(name, ""))}
    return given | {name: printed[name] for name in _OTHERS if name in printed}


def _llama_width(given: dict[str, Any], shares: int = 1) -> int:
    """Llama's feed-forward width follows from its hidden size. Llama 4 shares it out among a token's experts."""
    width = int(8 * given.get("dim", 0) / 3)
    if re.fullmatch(r"\d{1,3}(?:\.\d+)?", multiplier := given.get("ffn_dim_multiplier", "")):
        width = int(float(multiplier) * width)
    width //= max(1, shares)
    return width + -width % given["multiple_of"] if given.get("multiple_of") else 0


def _experts(given: dict[str, Any]) -> Row:
    is_dense = 0 < given.get("n_layers", 0) <= given.get("n_dense_layers", 0)
    if is_dense or not given.get("moe_enabled", "num_experts" in given):
        return {}
    top_k, shared = given.get("top_k", 0), given.get("num_shared_experts", int(given.get("use_shared_expert", 0)))
    width = given.get("moe_inter_dim") or _llama_width(
        given, top_k + shared if given.get("auto_scale_hidden_dim") else 1
    )
    layers, period = given.get("n_layers", 0), given.get("interleave_moe_layer_step") or 1
    return {
        "routing": "balanced" if given.get("_debug_force_load_balance") else "natural",
        "num_experts": given.get("num_experts"),
        "num_experts_per_tok": top_k,
        "moe_intermediate_size": width,
        "shared_expert_intermediate_size": shared * width,
        "num_dense_layers": given.get("n_dense_layers", layers - layers // period),
        "sigmoid_router": given.get("score_func") == "sigmoid",
    }


def logged_model(text: str, seq_len: int) -> tuple[Row, dict[str, object]]:
    """The last model's columns and doubts. There are no columns unless they give the parameter count in the log."""
    if not (models := list(_MODEL.finditer(text))):
        return {}, {}
    name, given = models[-1][1], _arguments(text[models[-1].end() :])
    row = {"intermediate_size": _llama_width(given) or given.get("moe_inter_dim"), "qk_norm": given.get("qk_norm")}
    row |= {column: given[argument] for argument, column in _SIZES.items() if argument in given} | _experts(given)
    if name == "gpt_oss":
        row |= dict.fromkeys(("qkv_bias", "attention_out_bias", "mlp_bias", "attention_sinks"), True)
        row["sliding_window_layers"] = (given.get("n_layers", 0) + 1) // 2
    row = {column: value for column, value in row.items() if value}
    row |= {"family": "llama", "tie_word_embeddings": given.get("enable_weight_tying", False)}
    if not (shape := shape_if_described(row)) or ("routing" in row and not shape.num_experts):
        return {}, {}
    if sizes := re.findall(r"size: (\d[\d,]{0,20}) total parameters", text[models[-1].end() :]):
        # Some releases count the parameters before they tie the embeddings.
        counts = [parameter_count(shape) + untied * shape.vocab_size * shape.hidden_size for untied in (0, 1)]
        logged = int(sizes[-1].replace(",", ""))
        if all(abs(logged / count - 1) > _PARAMETER_TOLERANCE for count in counts[: 1 + shape.tie_word_embeddings]):
            return {}, {"a model whose arguments do not give its parameter count": True}
    is_chunked = given.get("every_n_layers_nope") and given.get("fixed_attn_block_size", 0) < seq_len
    return row, {
        INTERLEAVED_EXPERTS: shape.num_experts and given.get("interleave_moe_layer_step", 1) > 1,
        "chunked attention": is_chunked,
        "attention that stays within documents": given.get("attn_mask_type") == "block_causal",
    }
