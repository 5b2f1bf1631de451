"""When a completed run's figures must not be recommended, fitted or reused."""

import math
from collections.abc import Mapping
from typing import Any

NOT_FINITE_LOSS = "the loss is not finite"
# Chances of fitting in memory: a layout needs the first to be ranked, and the second to be exported unasked.
LIKELY_TO_FIT, UNLIKELY_TO_FIT = 0.9, 0.5
_OF_BATCH = ("global_batch_size", "dp", "micro_batch_size", "batch_accumulation_per_replica")


def is_a_time(value: Any) -> bool:
    return isinstance(value, int | float) and 0 < value < math.inf


def join_doubts(*doubts: str | None) -> str:
    return "; ".join(dict.fromkeys(part for doubt in doubts if doubt for part in doubt.split("; ")))


def doubt_of(row: Mapping[str, Any]) -> str:
    """The row's own `doubt`, and whatever its figures show to be impossible."""
    figures: dict[str, Any] = {
        name: value for name in ("step_time_s", "tok/s/gpu", "loss", "mfu") if _is_number(value := row.get(name))
    }
    batch, *factors = (row.get(name, "") for name in _OF_BATCH)
    problems = {
        "its speed is not finite and positive": row.get("status", "completed") == "completed"
        and any(not is_a_time(figures[name]) for name in figures.keys() & {"step_time_s", "tok/s/gpu"}),
        NOT_FINITE_LOSS: not math.isfinite(figures.get("loss", 0)),
        "its MFU is above 100%": figures.get("mfu", 0) > 100,
        "its global batch is not dp x the micro-batch x their number": all(map(_is_number, (batch, *factors)))
        and batch != math.prod(factors),
    }
    return join_doubts(row.get("doubt"), *(problem for problem, applies in problems.items() if applies))


def with_doubt(row: dict[str, Any]) -> dict[str, Any]:
    return row | {"doubt": doubt} if (doubt := doubt_of(row)) else row


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float)
