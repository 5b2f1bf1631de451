"""The shapes of the models that a torchtitan config names by `model.name` and `model.flavor`."""

import re
from typing import Any

_OF_LLAMA = ("num_hidden_layers", "hidden_size", "num_attention_heads", "num_key_value_heads", "intermediate_size")
_OF_DEEPSEEK = (*_OF_LLAMA, "num_experts", "num_experts_per_tok", "moe_intermediate_size", "q_lora_rank")


def _llama(*sizes: int, **more: Any) -> dict[str, Any]:
    return dict(zip(_OF_LLAMA, sizes, strict=True)) | more


def _qwen3(*sizes: int, is_tied: bool = False) -> dict[str, Any]:
    return _llama(*sizes, base="qwen3-8B", head_dim=128, tie_word_embeddings=is_tied)


def _deepseek(*sizes: int) -> dict[str, Any]:
    shape = dict(zip(_OF_DEEPSEEK, sizes, strict=True)) | {"vocab_size": 102400, "num_dense_layers": 1}
    shape |= {"kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
    return shape | {"shared_expert_intermediate_size": 2 * shape["moe_intermediate_size"]}


FLAVORS: dict[str, dict[str, str | dict[str, Any]]] = {
    "llama2": {
        "7B": _llama(32, 4096, 32, 32, 11008, vocab_size=32000),
        "13B": _llama(40, 5120, 40, 40, 13824, vocab_size=32000),
        "70B": _llama(80, 8192, 64, 8, 28672, vocab_size=32000),
    },
    "llama3": {
        "debugmodel": _llama(6, 256, 16, 16, 768, vocab_size=2048),
        **{size: f"llama-3.1-{size}" for size in ("8B", "70B", "405B")},
    },
    "llama4": {"17bx16e": "llama-4-scout"},
    "qwen3": {
        "0.6B": _qwen3(28, 1024, 16, 8, 3072, is_tied=True),
        "1.7B": _qwen3(28, 2048, 16, 8, 6144, is_tied=True),
        "4B": _qwen3(36, 2560, 32, 8, 9728, is_tied=True),
        "14B": _qwen3(40, 5120, 40, 8, 17408),
        **{size: f"qwen3-{size}" for size in ("8B", "32B", "30B-A3B", "235B-A22B")},
    },
    "deepseek_v3": {
        "16B": _deepseek(27, 2048, 16, 16, 10944, 64, 6, 1408, 0),
        "236B": _deepseek(60, 5120, 128, 128, 12288, 160, 6, 1536, 1536),
        "671B": "deepseek-v3",
    },
    "gpt_oss": {"20b": "gpt-oss-20B", "120b": "gpt-oss-120B"},
}


def flavor_shape(name: str, flavor: str) -> str | dict[str, Any] | None:
    """A preset or a shape. The flavors with another attention kernel have the same sizes."""
    found = FLAVORS.get(name, {}).get(re.sub(r"_(flex|varlen)(_attn)?$|_irope$", "", flavor))
    return {"name": f"{name}-{flavor}", **found} if isinstance(found, dict) else found
