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
    "device": str,
    "device_name": str,
    "rehearsal": bool,
    "imported": bool,
    "gpu_hours": float,
    "fallback_of": str,
    "evidence": str,
}
PLANNED = IDENTITY | SHAPE | LAYOUT
COLUMNS = PLANNED | RESULT | {"format_version": int}

# What fits on a terminal.
BRIEF_PLAN = ("experiment", "model", "seq_len", "global_batch_size", "gpus", "dp", "tp", "pp", "run_name")

# Runs that agree in these do the same work on the same number of devices, so they compete.
CONTEST = ("experiment", "model", "vocab_size", "seq_len", "global_batch_size", "dtype", "gpus")
