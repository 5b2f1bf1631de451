"""How each trainer writes a step into its log."""

import functools
import re
from collections.abc import Callable
from dataclasses import dataclass

from meshsweep.files import GIB
from meshsweep.spec.run import Row
from meshsweep.spec.tables.measurements import PROGRESS_MARK

# Shows progress in any of the dialects.
_STEP_FORMS: tuple[str, ...] = (r"iteration[:= ] *\d+ ?/ *\d+ \|", r"step: +\d+ .{0,30}loss", PROGRESS_MARK)
_STEP_FORMS += (r"train_step_timing in s ?[:=] ?\d", r"completed step: \d+, seconds")
_STEP_FORMS += (r"\| epoch \d+ \| loss", r"\[step=\d+/", r"\[batch=\d+[/\]]", r"CurrSamplesPerSec=\d")
_STEP_FORMS += (r"'loss': '?[\dn]", r"Step: \d+ +\| Loss")
STEP_BEGINNINGS = (
    b"iteration:",
    b"iteration=",
    b"iteration ",
    b"step: ",
    PROGRESS_MARK.encode(),
    b"train_step_timing",
    b"completed step",
    b"| epoch ",
    b"[step=",
    b"[batch=",
    b"CurrSamplesPerSec",
    b"'loss': ",
    b"Step: ",
)
ANY_STEP = "|".join(_STEP_FORMS)

_SUFFIXES = {"K": 1e3, "M": 1e6, "G": 1e9, "B": 1e9, "T": 1e12}


def number(text: str | None) -> float | None:
    """From `8,835`, `3.41K` or `9.5/9.1`, which is a current value and an average. None for `N/A`."""
    if not text:
        return None
    first = text.partition("/")[0].replace(",", "").rstrip("%. ]")
    try:
        # Rounding undoes the error of the product: 3.41K is 3410.
        return round(float(first[:-1]) * _SUFFIXES[first[-1]], 6) if first[-1:] in _SUFFIXES else float(first)
    except ValueError:
        return None


@dataclass(frozen=True)
class Dialect:
    trainer: str
    keyword: bytes  # in every line of a step
    line: re.Pattern[str]  # its groups are the step and the rest of the line
    # The trainer's name for a value, with our column and the factor to our unit.
    fields: dict[str, tuple[str, float]]
    ending: re.Pattern[str]  # of a line that was not cut short
    before_field: str = r"\| +"
    separator: str = ":"
    # A library's own line, which counts only in a log where the trainer around it writes none.
    is_fallback: bool = False
    # Whether every rank prints a step, so that ranks without a label may be a step apart.
    logs_on_all_ranks: bool = False
    # Whether a step is printed only once, so that the same step with other figures belongs to a new run.
    logs_once: bool = False

    @functools.cached_property
    def _pairs(self) -> Callable[[str], list[tuple[str, str]]]:
        names = "|".join(map(re.escape, self.fields))
        # A value ends before its average, and before a unit such as GiB; a G alone is a billion.
        return re.compile(rf"{self.before_field}({names}){self.separator} *([^|\s/(G]+(?:G\b)?)").findall

    def values(self, text: str) -> Row:
        row = {}
        for name, given in self._pairs(text):
            column, factor = self.fields[name]
            try:
                value: float | None = float(given.replace(",", ""))
            except ValueError:
                value = number(given)
            if value is not None:
                row[column] = value if factor == 1 else round(value * factor, 12)
        return row


@dataclass(frozen=True)
class Listing:
    """A step as a heading, and then a line for each value."""

    trainer: str
    keyword: bytes  # in every heading
    heading: re.Pattern[str]  # its group is the step
    fields: dict[str, tuple[str, float]]  # as in a dialect; each name ends with its separator

    def values(self, line: str) -> Row:
        for name, (column, factor) in self.fields.items():
            if (value := number(line.partition(name)[2].strip())) is not None:
                return {column: value if factor == 1 else round(value * factor, 12)}
        return {}


def _same(*names: str) -> dict[str, tuple[str, float]]:
    return {name: (name, 1) for name in names}


_NEMO_FIELDS: dict[str, tuple[str, float]] = {
    "train_step_timing in s": ("step_time_s", 1),
    "reduced_train_loss": ("loss", 1),
    "TFLOPS_per_GPU": ("reported_tflops", 1),
    **_same("grad_norm", "global_batch_size"),
}
DIALECTS = (
    Dialect(
        "megatron",
        b"elapsed time per",
        re.compile(r"iteration +(\d+)/ *\d+ (\|.*elapsed time per iteration.*)"),
        {
            "elapsed time per iteration (ms)": ("step_time_s", 1e-3),
            "elapsed time per iteration (s)": ("step_time_s", 1),
            **dict.fromkeys(("lm loss", "lm-loss", "lm_loss"), ("loss", 1)),
            **dict.fromkeys(("throughput per GPU (TFLOP/s/GPU)", "TFLOPs"), ("reported_tflops", 1)),
            **dict.fromkeys(("tokens per GPU (tokens/s/GPU)", "tokens per gpu per second (tgs)"), ("tok/s/gpu", 1)),
            # Primus gives the step's own figure first, and then a mean.
            "compute per GPU (TFLOP/s/GPU)": ("reported_tflops", 1),
            "tokens/s/GPU inst/harmonic mean": ("tok/s/gpu", 1),
            "grad norm": ("grad_norm", 1),
            "global batch size": ("global_batch_size", 1),
        },
        re.compile(r"\|\s*$"),
        logs_once=True,
    ),
    # Argonne's Megatron-DeepSpeed.
    Dialect(
        "megatron",
        b"iteration_ms=",
        re.compile(r"iteration= *(\d+)/ *\d+ (\|.*)"),
        {
            "elapsed_time_per_iteration_ms": ("step_time_s", 1e-3),
            "lm loss": ("loss", 1),
            "tokens_per_gpu_per_second_tgs": ("tok/s/gpu", 1),
            **dict.fromkeys(("TFLOPs", "[LM]TFLOPs"), ("reported_tflops", 1)),
            **_same("grad_norm", "global_batch_size"),
        },
        re.compile(r"\|\s*$"),
        logs_once=True,
        separator="=",
    ),
    Dialect(
        "nanotron",
        b"iteration: ",
        re.compile(r"iteration: (\d+) / \d+ (\|.*)"),
        {
            **dict.fromkeys(("elapsed_time_per_iteration_ms", "time_per_iteration_ms"), ("step_time_s", 1e-3)),
            "tokens_per_sec_per_gpu": ("tok/s/gpu", 1),
            "lm_loss": ("loss", 1),
            "model_tflops_per_gpu": ("reported_tflops", 1),
            **_same("grad_norm"),
        },
        re.compile(r"(?:grad_norm|lr|eta|tflops_per_gpu|consumed_tokens): *\S+\s*$"),
        logs_once=True,
    ),
    Dialect(
        "torchtitan",
        b"ps: ",
        # Summaries of a run and of validation repeat the form of a step.
        re.compile(r"step:(?<!final step:)(?<!validate step:) +(\d+)( +loss: .*[tw]ps: .*)"),
        {
            **dict.fromkeys(("tps", "wps"), ("tok/s/gpu", 1)),
            "tflops": ("reported_tflops", 1),
            "memory": ("reserved_gib", 1),
            **_same("loss", "grad_norm"),
        },
        re.compile(r"mfu: +(?:\S+%|N/A)"),
        logs_on_all_ranks=True,
        before_field=" ",
    ),
    # NeMo 2 has three forms, of which a log may hold several: its own line, DLLogger's, and Lightning's progress bar.
    Dialect(
        "nemo",
        b"train_step_timing",
        # Its iteration starts again with each epoch.
        re.compile(r"Training epoch \d+, iteration (?=.*?global_step: (\d+))\d+/\d+ (\|.*train_step_timing.*)"),
        _NEMO_FIELDS,
        re.compile(r"train_step_timing in s: \S+(?: \|.*)?\s*$"),
    ),
    Dialect(
        "nemo",
        b"train_step_timing",
        re.compile(r"DLL \S+ \S+ - (\d+)( .*train_step_timing.*)"),
        _NEMO_FIELDS,
        re.compile(r"train_step_timing in s : \S+ "),
        before_field=" ",
        separator=" :",
    ),
    Dialect(
        "nemo",
        b"train_step_timing",
        # The bar has three digits, so from step 1000 on it no longer tells steps apart.
        re.compile(r"Epoch \d+: (?!.*DLL )(?=.*?global_step=(\d+)\.?\d*[,\]])(.*?train_step_timing.*)"),
        _NEMO_FIELDS,
        re.compile(r"\]"),
        before_field=" ",
        separator="=",
    ),
    Dialect(
        "automodel",
        b"| tps ",
        re.compile(r"step (\d+) (\| epoch \d+ \| loss .*\| tps .*)"),
        # Not the rate per GPU in brackets, which some versions divide by the data-parallel ranks alone.
        {"tps": ("tokens_per_s", 1), "mem": ("peak_memory_gib", 1), **_same("loss", "grad_norm")},
        re.compile(r"tps [^\s(]+(?:\(| \|)"),
        separator=" ",
    ),
    Dialect(
        "deepspeed",
        b"CurrSamplesPerSec",
        re.compile(r"/global_step=(\d+)(, RunningAvgSamplesPerSec=.*, MaxMemAllocated=\S+GB)"),
        {"CurrSamplesPerSec": ("samples_per_s", 1), "MaxMemAllocated": ("peak_memory_gib", 1)},
        re.compile(r"GB$"),
        before_field=" ",
        separator="=",
        is_fallback=True,
    ),
    Dialect(
        "maxtext",
        b"completed step: ",
        re.compile(r"completed step: (\d+)(, seconds: .*)"),
        {
            "seconds": ("step_time_s", 1),
            "Tokens/s/device": ("tok/s/gpu", 1),
            "TFLOP/s/device": ("reported_tflops", 1),
            **_same("loss"),
        },
        re.compile(r"loss: \S+"),
        before_field=" ",
    ),
    Dialect(
        "picotron",
        b"| Tokens/s/GPU:",
        re.compile(r"Step: (\d+) *( \| Loss: .*Tokens/s/GPU: .*)"),
        {"Loss": ("loss", 1), "Tokens/s/GPU": ("tok/s/gpu", 1), "Memory usage": ("reserved_gib", 1e9 / GIB)},
        re.compile(r"GB\s*$"),
    ),
    Dialect(
        "native",
        b"| phase: ",
        re.compile(rf"{PROGRESS_MARK} (\d+) (\| phase: .*)"),
        _same("step_time_s", "tok/s/gpu", "loss", "grad_norm", "peak_memory_gib", "alloc_retries")
        | {"peak_reserved_gib": ("reserved_gib", 1)},
        re.compile(r"(?:peak_memory_gib|attention_backend): \S+\s*$"),
    ),
)

LISTINGS = (
    Listing(
        "olmo-core",
        b"[step=",
        re.compile(r"\[step=(\d{1,18})/[\d?]+,epoch="),
        {
            "throughput/device/TPS=": ("tok/s/gpu", 1),
            "throughput/device/TFLOPs_per_GPU=": ("reported_tflops", 1),
            "train/CE loss=": ("loss", 1),
            "optim/total grad norm=": ("grad_norm", 1),
            "GPU reserved mem (GiB)=": ("reserved_gib", 1),
        },
    ),
    # llm-foundry's too. The rate is a mean over the speed monitor's window.
    Listing(
        "composer",
        b"[batch=",
        re.compile(r"\[batch=(\d{1,18})(?:/\d+)?\]:"),
        {
            "Train throughput/device/tokens_per_sec:": ("tok/s/gpu", 1),
            "Train loss/train/total:": ("loss", 1),
            "Train l2_norm/grad/global:": ("grad_norm", 1),
            "Train memory/peak_allocated_mem:": ("peak_memory_gib", 1e9 / GIB),
            "Train memory/peak_reserved_mem:": ("reserved_gib", 1e9 / GIB),
        },
    ),
)

# The peak of allocated memory in MiB, on a line of its own: nanotron's comes before its step, and Megatron's after.
MEMORY_KEYWORDS = (b"Peak allocated", b"max allocated")
MEMORY = re.compile(r"(?:(Peak)|max) allocated:? (\d+(?:\.\d+)?)(?: ?MiB| \|)")
