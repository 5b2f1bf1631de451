"""The files that a worker writes, and their columns."""

import statistics
from collections.abc import Iterable, Mapping, Sequence

STEPS_FILE = "log_metrics.csv"
STEP_COLUMNS: dict[str, type] = {
    "step": int,
    "phase": str,
    "step_time_s": float,
    "tok/s/gpu": float,
    "loss": float,
    "grad_norm": float,
    "peak_memory_gib": float,
    "peak_reserved_gib": float,
    "alloc_retries": int,  # in this step
    "attention_backend": str,
    "expert_imbalance": float,
}

NETWORK_FILE = "network.csv"
NETWORK_COLUMNS: dict[str, type] = {
    "collective": str,
    "ranks": int,
    "bytes": int,
    "time_us": float,
    "algbw_gbs": float,
    "busbw_gbs": float,
    "wrong": int,
    "scope": str,
    "nnodes": int,
    "source": str,  # the file that a row was read from, if this sweep did not measure it
}

MATMUL_FILE = "matmul.csv"
MATMUL_COLUMNS: dict[str, type] = {"dtype": str, "rank": int, "size": int, "time_us": float, "tflops": float}

FINGERPRINTS_FILE = "fingerprints.csv"
FINGERPRINT_COLUMNS: dict[str, type] = {"kind": str, "layer": str, "norm": float, "projection": float}

MEMORY_KINDS = ("weights", "gradients", "optimizer", "activations", "temporaries", "pipeline", "data", "other")
DRY_RUN_COLUMNS = (
    *("dry_run_memory_gib", *(f"dry_run_{kind}_gib" for kind in MEMORY_KINDS)),
    *("dry_run_rank", "dry_run_flops", "dry_run_collectives", "dry_run_error"),
)

TRIAL_FILE = "trial.csv"
TRIAL_STEPS = 4
TRIAL_COLUMNS: dict[str, type] = {
    "dry_run_fits": bool,
    "dry_run_memory_gib": float,
    "dry_run_reserved_gib": float,
    "dry_run_compute_s": float,
    "dry_run_rank": int,
    "dry_run_device": str,
    "dry_run_error": str,
}

SAMPLES_FILE = "samples.csv"
ENVIRONMENT_FILE = "environment.json"
ATTEMPT_FILE = "attempt.json"
TRACE_FOLDER = "profiler"

# Lines of the log that the worker writes for those who watch and judge it.
PROGRESS_MARK = "meshsweep: step"
FINISHED_MARK = "meshsweep: finished"
HANG_MARK = "meshsweep: hang:"
INTERRUPTED_MARK = "meshsweep: interrupted:"


def bus_factor(collective: str, ranks: int) -> float:
    """Bus bandwidth over algorithm bandwidth, as nccl-tests defines it."""
    if collective == "all_reduce":
        return 2 * (ranks - 1) / ranks
    if collective in ("all_gather", "reduce_scatter", "all_to_all", "gather", "scatter"):
        return (ranks - 1) / ranks
    return 1.0


def spread(times_s: Sequence[float]) -> float | None:
    """The interquartile range over the median. One time has none."""
    if len(times_s) < 2:
        return None
    low, _, high = statistics.quantiles(times_s, method="inclusive")
    return (high - low) / statistics.median(times_s)


PROFILE_FILE = "profiler.csv"
_EXCHANGE_TIMES = ("dispatch", "combine")
PHASE_TIMES = ("forward", "backward", "optimizer", "communication", "exposed_communication", *_EXCHANGE_TIMES)
_COLLECTIVES = ("all_reduce", "all_gather", "reduce_scatter", "all_to_all", "broadcast", "sendrecv", "barrier", "other")
TRACE_COLUMNS: dict[str, type] = {
    "rank": int,
    **dict.fromkeys(("span_us", "compute_us", "non_compute_us", "idle_us", "overlap_pct"), float),
    **{f"{name}_us": float for name in (*PHASE_TIMES, *_COLLECTIVES)},
    "steps": int,
    "straggler": bool,
    **dict.fromkeys(("device", "top_kernels", "file"), str),
}
PROFILE_COLUMNS: dict[str, type] = {"rank": int, **{f"{name}_ms": float for name in PHASE_TIMES}, **TRACE_COLUMNS}


def trace_columns_for(rows: Sequence[Mapping[str, object]], columns: Iterable[str]) -> list[str]:
    """The columns of the expert exchange are left out where no rank has such time."""
    return [
        column for column in columns if not column.startswith(_EXCHANGE_TIMES) or any(column in row for row in rows)
    ]
