"""How each trainer writes a step into its log."""

import re
from collections.abc import Callable
from typing import NamedTuple

from meshsweep.spec.measurements import PROGRESS_MARK
from meshsweep.spec.run import Row

# Shows progress in any of the dialects.
ANY_STEP = r"iteration:? +\d+ ?/ *\d+ \||step: +\d+ .{0,30}loss|" + PROGRESS_MARK

_SUFFIXES = {"K": 1e3, "M": 1e6, "G": 1e9, "B": 1e9, "T": 1e12}


def number(text: str | None) -> float | None:
    """From `8,835`, `3.41K` or `9.5/9.1`, which is a current value and an average. None for `N/A`."""
    if not text:
        return None
    try:
        return float(text)
    except ValueError:
        first = text.strip().partition("/")[0].replace(",", "").rstrip("%. ")
    try:
        # Rounding undoes the error of the product: 3.41K is 3410.
        return round(float(first[:-1]) * _SUFFIXES[first[-1]], 6) if first[-1:] in _SUFFIXES else float(first)
    except ValueError:
        return None


class Dialect(NamedTuple):
    trainer: str
    # Begins with a literal, which makes it fast. Its groups are the step and the rest of the line.
    line: re.Pattern[str]
    split: Callable[[str], list[tuple[str, str]]]
    # The trainer's name for a value, with our column and the factor to our unit.
    fields: dict[str, tuple[str, float]]
    # How a line ends that was not cut short.
    ending: re.Pattern[str]
    # The peak of allocated memory in MiB, from a line of its own that comes before or after its step's.
    memory: re.Pattern[str] | None = None
    is_memory_first: bool = False

    def values(self, text: str) -> Row:
        row = {}
        for name, given in self.split(text):
            field = self.fields.get(name)
            if field and (value := number(given)) is not None:
                row[field[0]] = value if field[1] == 1 else round(value * field[1], 12)
        return row


def _same(*names: str) -> dict[str, tuple[str, float]]:
    return {name: (name, 1) for name in names}


_BETWEEN_BARS = re.compile(r"\| *([^|:]+): *([^|\s]+)").findall

DIALECTS = (
    Dialect(
        "megatron",
        re.compile(r"iteration +(\d+)/ *\d+ (\|.*elapsed time per iteration.*)"),
        _BETWEEN_BARS,
        {
            "elapsed time per iteration (ms)": ("step_time_s", 1e-3),
            "elapsed time per iteration (s)": ("step_time_s", 1),
            **dict.fromkeys(("lm loss", "lm-loss", "lm_loss"), ("loss", 1)),
            **dict.fromkeys(("throughput per GPU (TFLOP/s/GPU)", "TFLOPs"), ("reported_tflops", 1)),
            **dict.fromkeys(("tokens per GPU (tokens/s/GPU)", "tokens per gpu per second (tgs)"), ("tok/s/gpu", 1)),
            "grad norm": ("grad_norm", 1),
            "global batch size": ("global_batch_size", 1),
        },
        re.compile(r"\|\s*$"),
        re.compile(r"max allocated: ([\d.]+) \|"),
    ),
    Dialect(
        "nanotron",
        re.compile(r"iteration: (\d+) / \d+ (\|.*)"),
        _BETWEEN_BARS,
        {
            **dict.fromkeys(("elapsed_time_per_iteration_ms", "time_per_iteration_ms"), ("step_time_s", 1e-3)),
            "tokens_per_sec_per_gpu": ("tok/s/gpu", 1),
            "lm_loss": ("loss", 1),
            "model_tflops_per_gpu": ("reported_tflops", 1),
            **_same("grad_norm"),
        },
        re.compile(r"(?:grad_norm|lr|eta|tflops_per_gpu|consumed_tokens): *\S+\s*$"),
        re.compile(r"Peak allocated:? ([\d.]+) ?MiB"),
        is_memory_first=True,
    ),
    Dialect(
        "torchtitan",
        # Summaries of a run and of validation repeat the form of a step.
        re.compile(r"step:(?<!final step:)(?<!validate step:) +(\d+) +(loss: .*[tw]ps: .*)"),
        re.compile(r"(\w+): +(-?[\d,.]+(?:e[-+]?\d+)?|-?inf|nan)").findall,
        {
            **dict.fromkeys(("tps", "wps"), ("tok/s/gpu", 1)),
            "tflops": ("reported_tflops", 1),
            "memory": ("reserved_gib", 1),
            **_same("loss", "grad_norm"),
        },
        re.compile(r"mfu: +(?:\S+%|N/A)"),
    ),
    Dialect(
        "native",
        re.compile(rf"{PROGRESS_MARK} (\d+) (\| phase: .*)"),
        _BETWEEN_BARS,
        _same("step_time_s", "tok/s/gpu", "loss", "grad_norm", "peak_memory_gib"),
        re.compile(r"peak_memory_gib: \S+\s*$"),
    ),
)
