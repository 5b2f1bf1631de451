"""The columns of the run table, in order, with their types."""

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
}
LAYOUT: dict[str, type] = {
    "nnodes": int,
    "gpus": int,
    "dp": int,
    "tp": int,
    "pp": int,
    "cp": int,
    "micro_batch_size": int,
    "batch_accumulation_per_replica": int,
    "zero_stage": int,
    "tp_mode": str,
    "cp_mode": str,
    "pp_schedule": str,
    "virtual_stages": int,
    "recompute": str,
    "attention": str,
    "fused_loss": bool,
    "compile": bool,
    "zero_group_size": int,
    "ulysses_degree": int,
    "packed_qkv": bool,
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
    "capacity_gib": float,
    "forward_ms": float,
    "backward_ms": float,
    "optimizer_ms": float,
    "communication_ms": float,
    "loss": float,
    "grad_norm": float,
    "parity": str,
    "parity_error": float,
    "parity_reference": str,
    "parity_layer": str,
    "device": str,
    "device_name": str,
    "rehearsal": bool,
    "imported": bool,
    "gpu_hours": float,
    "fallback_of": str,
    "repeat": int,
    "probes": str,
    "doubt": str,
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
}
PLANNED = IDENTITY | SHAPE | LAYOUT
COLUMNS = PLANNED | RESULT | PREDICTION | {"format_version": int}

# What fits on a terminal.
BRIEF_PLAN = ("experiment", "model", "seq_len", "global_batch_size", "gpus", "dp", "tp", "pp", "run_name")
BRIEF_RESULT = ("model", "gpus", "dp", "tp", "pp", "micro_batch_size", "status", "tok/s/gpu", "mfu")

# Runs that agree in these do the same work on the same number of devices, so they compete.
CONTEST = (
    "experiment",
    "model",
    "vocab_size",
    "seq_len",
    "decoder_seq_len",
    "patch_size",
    "global_batch_size",
    "dtype",
    "gpus",
)
