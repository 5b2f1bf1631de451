"""Which of nanotron's keys follow from which column: the table for writing, refusing and reading them."""

from collections.abc import Mapping
from typing import Any

from meshsweep.spec.run import Row
from meshsweep.trainers.nanotron.constants import SIZES
from meshsweep.trainers.settings import SAME, TORCH_DTYPES, Setting, read

MODEL = "model.model_config"
SETTINGS = (
    *(Setting(f"{MODEL}.{name}", name, SAME) for name in (*SIZES, "vocab_size", "tie_word_embeddings")),
    Setting(f"{MODEL}.max_position_embeddings", "seq_len", lambda run: run.seq_len),
    Setting("model.make_vocab_size_divisible_by", "vocab_size", lambda run: 1),
    Setting("model.dtype", "dtype", TORCH_DTYPES),
    *(Setting(f"parallelism.{axis}", axis, SAME) for axis in ("dp", "tp", "pp")),
    Setting("parallelism.pp_engine", "pp_schedule", {"gpipe": "afab", "1f1b": "1f1b"}),
    Setting("parallelism.tp_mode", "tp_mode", {"all_reduce": "ALL_REDUCE", "reduce_scatter": "REDUCE_SCATTER"}),
    # Only sequence parallelism can overlap its transfers.
    Setting("parallelism.tp_linear_async_communication", "tp_mode", lambda run: run.layout.tp_mode == "reduce_scatter"),
    Setting("parallelism.recompute_layer", "recompute", {"none": False, "full": True}),
    Setting("tokens.sequence_length", "seq_len", SAME),
    Setting("tokens.micro_batch_size", "micro_batch_size", SAME),
    Setting("tokens.batch_accumulation_per_replica", "batch_accumulation_per_replica", SAME),
    Setting("optimizer.zero_stage", "zero_stage", SAME),
    Setting(f"{MODEL}.moe_config", "num_experts", harmless=()),
    Setting(f"{MODEL}.sliding_window_size", "sliding_window", harmless=()),
    Setting(f"{MODEL}.attention_bias", "qkv_bias", harmless=(False,)),
    Setting(f"{MODEL}.flex_attention_mask", "attention", harmless=()),
    Setting(f"{MODEL}._attn_implementation", "attention", harmless=("flash_attention_2",)),
    Setting(f"{MODEL}.is_starcoder2_config", "family", harmless=()),
    Setting(f"{MODEL}.hidden_act", harmless=("silu", "swish")),
    Setting(f"{MODEL}.no_rope_layer", harmless=()),
    Setting(f"{MODEL}.z_loss_enabled", harmless=(False,)),
    Setting("optimizer.accumulate_grad_in_fp32", harmless=(True,)),
    Setting("optimizer.optimizer_factory.name", harmless=("adamW",)),
)
_DEFAULTS = {
    "tie_word_embeddings": False,
    "zero_stage": 0,
    "dtype": "bf16",
    "tp_mode": "all_reduce",
    "pp_schedule": "gpipe",
    "recompute": "none",
}


def settings_in_config(config: Mapping[str, Any]) -> Row:
    """The columns that a config gives, with nanotron's own defaults for the choices that it leaves out."""
    row = _DEFAULTS | read(SETTINGS, config)
    return row | ({"pp_schedule": "1f1b"} if row.get("pp") == 1 else {})
