"""The columns of the run table, in order, with their types."""

from meshsweep.spec.layout import AXES, TRAINING_AXES
from meshsweep.spec.models.shape import LLAMA_OPTIONS, Shape

FORMAT_VERSION = 1

IDENTITY: dict[str, type] = dict.fromkeys(("experiment", "model", "run_name", "trainer", "system"), str)
SHAPE: dict[str, type] = {
    "family": str,
    "num_hidden_layers": int,
    "hidden_size": int,
    "num_attention_heads": int,
    "num_key_value_heads": int,
    "head_dim": int,
    "intermediate_size": int,
    "vocab_size": int,
    "tie_word_embeddings": bool,
    "seq_len": int,
    "dtype": str,
    "max_position_embeddings": int,
    "num_decoder_layers": int,
    "decoder_seq_len": int,
    "gated_ffn": bool,
    "image_size": int,
    "patch_size": int,
    "image_dims": int,
    "image_aspect": int,
    "num_channels": int,
    "pooling": str,
    "positions": str,
    **{name: type(getattr(Shape, name)) for name in LLAMA_OPTIONS},
}
# Tables have always had these three after the other axes.
_LAST_AXES = ("zero_group_size", "ulysses_degree", "packed_qkv")
LAYOUT: dict[str, type] = {
    "nnodes": int,
    "gpus": int,
    **{name: AXES[name].kind for name in sorted(AXES, key=lambda name: name in _LAST_AXES)},
    "global_batch_size": int,
    "global_batch_tokens": int,
}
RESULT: dict[str, type] = {
    "status": str,
    "cause": str,
    "attempts": int,
    "job_id": str,
    "step_time_s": float,
    "step_time_spread": float,
    "timed_steps": int,
    "tok/s/gpu": float,
    "model_tflops": float,
    "mfu": float,
    "mfu_causal": float,
    "peak_tflops": float,
    "peak_source": str,
    "peak_memory_gib": float,
    "peak_reserved_gib": float,
    "alloc_retries": int,
    "attention_backend": str,
    "expert_imbalance": float,
    "capacity_gib": float,
    "forward_ms": float,
    "backward_ms": float,
    "optimizer_ms": float,
    "communication_ms": float,
    "dispatch_ms": float,
    "combine_ms": float,
    "loss": float,
    "grad_norm": float,
    "parity": str,
    "parity_error": float,
    "parity_reference": str,
    "parity_layer": str,
    "device": str,
    "device_name": str,
    "rehearsal": bool,
    "partition": str,
    "hosts": str,
    "started_at": str,
    "imported": bool,
    "gpu_hours": float,
    "fallback_of": str,
    "repeat": int,
    "probes": str,
    "doubt": str,
    "dry_run_fits": bool,
    "dry_run_memory_gib": float,
    "dry_run_reserved_gib": float,
    "dry_run_compute_s": float,
    "source": str,
    "evidence": str,
}
PREDICTION: dict[str, type] = {
    "predicted_step_time_s": float,
    "predicted_step_time_low_s": float,
    "predicted_step_time_high_s": float,
    "predicted_memory_gib": float,
    "predicted_fits": bool,
    "predicted_reason": str,
    "predicted_tok/s/gpu": float,
    "predicted_mfu": float,
    "predicted_fit_chance": float,
    "predicted_system": str,
    "predicted_mfu_causal": float,
    "predicted_natural_slowdown": float,
    "predicted_natural_fit_chance": float,
    "predicted_host_memory_gib": float,
}
PLANNED = IDENTITY | SHAPE | LAYOUT | {"parameters": int, "active_parameters": int, "constants": str}
COLUMNS = PLANNED | RESULT | PREDICTION | {"model_config": str, "format_version": int}

# What fits on a terminal.
BRIEF_PLAN = ("experiment", "model", "seq_len", "global_batch_size", "gpus", "dp", "tp", "pp", "run_name")
BRIEF_RESULT = ("model", "gpus", "dp", "tp", "pp", "micro_batch_size", "status", "tok/s/gpu", "mfu_causal")

# What runs must share to compete. The trainer is not among them, so that trainers can be compared.
CONTEST = ("experiment", "system", "model", *SHAPE, "global_batch_size", "gpus", *TRAINING_AXES)
