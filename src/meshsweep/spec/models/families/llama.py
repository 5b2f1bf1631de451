"""Llama and its successors: rotary positions and SwiGLU, with grouped, windowed or latent attention, and experts."""

from typing import Any

from meshsweep.spec.models.anatomy import Anatomy, Family
from meshsweep.spec.models.llama_configs import MODEL_TYPES, MULTIMODAL_TYPES, columns_in, left_out_of
from meshsweep.spec.models.llama_constants import constants_in
from meshsweep.spec.models.shape import LLAMA_OPTIONS, Shape
from meshsweep.spec.records import from_plain


def _config(model_type: str, *sizes: int, **keys: Any) -> dict[str, Any]:
    """The sizes are layers, hidden size, heads, feed-forward size and key-value heads. The type's defaults apply."""
    names = ("num_hidden_layers", "hidden_size", "num_attention_heads", "intermediate_size", "num_key_value_heads")
    return {"model_type": model_type, **dict(zip(names, sizes, strict=False)), **keys}


_LLAMA = {"rope_theta": 500000.0, "rms_norm_eps": 1e-5}
_LLAMA3_ROPE = {"rope_type": "llama3", "original_max_position_embeddings": 8192}
_LLAMA_31 = _LLAMA | {"vocab_size": 128256, "rope_scaling": _LLAMA3_ROPE | {"factor": 8.0}}
_LLAMA_32 = _LLAMA_31 | {"rope_scaling": _LLAMA3_ROPE | {"factor": 32.0}, "tie_word_embeddings": True}
_QWEN3 = {"rope_theta": 1e6, "norm_topk_prob": True}
_DEEPSEEK_ROPE = {"rope_type": "yarn", "factor": 40.0, "mscale": 1.0, "mscale_all_dim": 1.0}
_KIMI_K2 = {"n_group": 1, "topk_group": 1, "routed_scaling_factor": 2.827, "rope_theta": 50000.0}
_KIMI_K2 |= {"rope_scaling": _DEEPSEEK_ROPE | {"factor": 32.0, "beta_fast": 1.0, "beta_slow": 1.0}}  # type: ignore[dict-item]
_TINY = (4, 64, 4, 176, 2)
_TINY_EXPERTS = {"vocab_size": 512, "num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_TINY_LATENT = {"q_lora_rank": 48, "kv_lora_rank": 32, "qk_nope_head_dim": 16, "qk_rope_head_dim": 8, "v_head_dim": 16}

_LLAMAS = {
    "llama-tiny": _config("llama", *_TINY, vocab_size=512, **_LLAMA),
    "llama-tiny-tied": _config("llama", *_TINY, vocab_size=512, tie_word_embeddings=True, **_LLAMA),
    "llama-mini": _config("llama", 6, 256, 8, 704, 4, vocab_size=4096, **_LLAMA),
    "llama-3.2-1B": _config("llama", 16, 2048, 32, 8192, 8, **_LLAMA_32),
    "llama-3.2-3B": _config("llama", 28, 3072, 24, 8192, 8, **_LLAMA_32),
    "llama-3.1-8B": _config("llama", 32, 4096, 32, 14336, 8, **_LLAMA_31),
    "llama-3.1-70B": _config("llama", 80, 8192, 64, 28672, 8, **_LLAMA_31),
    "llama-3.1-405B": _config("llama", 126, 16384, 128, 53248, 8, **_LLAMA_31),
}
# A size names one Llama 3.x model, so the version may be left out.
_LLAMAS |= {f"llama-{name.split('-')[2]}": config for name, config in _LLAMAS.items() if name.startswith("llama-3.")}
_CONFIGS = _LLAMAS | {
    "qwen3-tiny": _config("qwen3", *_TINY, vocab_size=512, head_dim=16, **_QWEN3),
    "qwen3-8B": _config("qwen3", 36, 4096, 32, 12288, 8, **_QWEN3),
    "qwen3-32B": _config("qwen3", 64, 5120, 64, 25600, 8, **_QWEN3),
    "qwen3-moe-tiny": _config("qwen3_moe", *_TINY, **_TINY_EXPERTS, **_QWEN3),
    "qwen3-30B-A3B": _config("qwen3_moe", 48, 2048, 32, 6144, 4, head_dim=128, **_QWEN3),
    "qwen3-235B-A22B": _config("qwen3_moe", 94, 4096, 64, 12288, 4, head_dim=128, moe_intermediate_size=1536, **_QWEN3),
    "mistral-tiny": _config("mistral", *_TINY, vocab_size=512, sliding_window=16),
    "mixtral-tiny": _config("mixtral", 4, 64, 4, 96, 2, vocab_size=512),
    "mixtral-mini": _config("mixtral", 4, 256, 8, 512, 4, vocab_size=4096),
    "mixtral-8x7B": _config("mixtral"),
    "mixtral-8x22B": _config("mixtral", 56, 6144, 48, 16384, 8),
    "deepseek-tiny": _config(
        "deepseek_v3", *_TINY, **_TINY_EXPERTS, **_TINY_LATENT, first_k_dense_replace=1, n_group=2, topk_group=1
    ),
    "deepseek-v3": _config("deepseek_v3", rope_scaling=_DEEPSEEK_ROPE),
    "kimi-k2": _config(
        "deepseek_v3", 61, 7168, 64, vocab_size=163840, n_routed_experts=384, first_k_dense_replace=1, **_KIMI_K2
    ),
    "gpt-oss-tiny": _config("gpt_oss", 4, 64, 4, 64, 2, **_TINY_EXPERTS, head_dim=16, sliding_window=16),
    "gpt-oss-20B": _config("gpt_oss", 24, num_experts=32),
    "gpt-oss-120B": _config("gpt_oss"),
}
# Hugging Face measured these for the Ultra-Scale Playbook. They are only shapes, and have no constants.
_PLAYBOOK = {
    "playbook-1B": Shape(16, 2048, 32, 8192, 131072, tie_word_embeddings=True),
    "playbook-3B": Shape(28, 3072, 32, 8192, 131072, tie_word_embeddings=True),
    "playbook-8B": Shape(32, 4096, 32, 14336, 131072),
    "playbook-80B": Shape(80, 8192, 64, 28672, 131072),
    "playbook-469B": Shape(126, 16384, 128, 53248, 131072),
}

FAMILY = Family(
    anatomy=lambda shape: Anatomy("rms", 1e-5, "silu", "rotary", is_gated=True),
    presets={name: from_plain(Shape, columns_in(config)) for name, config in _CONFIGS.items()} | _PLAYBOOK,
    model_types=(*MODEL_TYPES, *MULTIMODAL_TYPES),
    from_hugging_face=columns_in,
    own_columns=LLAMA_OPTIONS,
    left_out_of=left_out_of,
    left_out_of_presets={"deepseek-v3": ["multi-token prediction"]},
    constants_in=constants_in,
    constants_of_presets={name: constants_in(config) for name, config in _CONFIGS.items()},
)
