"""The flags that take a user's script for Megatron-LM from one layout to another."""

import re
from collections.abc import Callable
from typing import Any

from meshsweep.jobs.job import Job
from meshsweep.spec.layout import Layout
from meshsweep.spec.run import Run
from meshsweep.trainers.job_format import changed_axes, difference
from meshsweep.trainers.megatron.flags import layout_flags
from meshsweep.trainers.megatron.parsing import column_of, is_fork
from meshsweep.trainers.megatron.variables import default_variables

DEEPSPEED_CONFIG = "deepspeed_config"
# Flags that Megatron refuses unless the layout meets their condition.
DEPENDENT: dict[str, Callable[[Layout], bool]] = {
    "distribute-saved-activations": lambda own: own.recompute == "full" and own.tp > 1 and not own.sequence_parallel,
    "deepspeed-activation-checkpointing": lambda own: own.recompute == "full",
    **dict.fromkeys(("defer-embedding-wgrad-compute", "wgrad-deferral-limit"), lambda own: own.pp > 1),
    **dict.fromkeys(
        ("overlap-p2p-communication-warmup-flush", "microbatch-group-size-per-virtual-pipeline-stage"),
        lambda own: own.is_looped,
    ),
    "overlap-param-gather-with-optimizer-step": lambda own: own.is_looped and own.zero_stage == 1,
    "moe-shared-expert-overlap": lambda own: own.dispatcher != "allgather" and not own.ep_overlap,
}


def _flags(run: Run) -> dict[str, Any]:
    return {name: value or None for name, value in layout_flags(run).items()}


def _of_fork(job: Job, old: Run, new: Run) -> dict[str, Any]:
    """The changes for a fork, which shares only the oldest flags with Megatron-LM."""
    layout, known = new.layout, r".*-model-parallel-size|micro-batch-size"
    if job.given("recompute_granularity", "recompute_activations"):
        known += "|recompute-(granularity|method|num-layers)"
    changes = {name: value for name, value in difference(_flags(old), _flags(new)).items() if re.fullmatch(known, name)}
    if layout.recompute != old.layout.recompute:
        is_full = layout.recompute == "full" and "recompute-granularity" not in changes
        changes |= {"checkpoint-activations": is_full or None, "recompute-activations": None}
    sizes = {"train_micro_batch_size_per_gpu": layout.micro_batch_size}
    sizes["gradient_accumulation_steps"] = layout.batch_accumulation_per_replica
    keys = {f"{DEEPSPEED_CONFIG}.{key}": size for key, size in sizes.items()}
    return changes | {key: size for key, size in keys.items() if job.given(key)}


def _of_megatron(job: Job, old: Run, new: Run, gpu_model: str) -> dict[str, Any]:
    axes, after = changed_axes(old, new), _flags(new)
    changes = difference(_flags(old), after)
    if "tp" in axes and job.path:
        # These default to tp, or may have been there without effect.
        following = ("expert-tensor-parallel-size", "tp-comm-overlap", *["sequence-parallel"] * (new.layout.tp > 1))
        changes |= {name: after.get(name) for name in following}
    changes |= {"moe-grouped-gemm": True} if "moe_act" in str(changes.get("recompute-modules")) else {}
    needed = difference(*(default_variables(run.layout, gpu_model, is_recipe=False) for run in (old, new)))
    changes |= {f"${name}": value for name, value in needed.items() if value}
    axes |= {"virtual_stages"} if "pp" in axes else set()
    # Other spellings of what changes would contradict ours.
    others = (key.replace("_", "-") for key in job.flags.entries if column_of(key) in axes)
    return changes | {name: after.get(name) for name in others}


def padding(job: Job, old: Run, new: Run) -> int | None:
    """The `--make-vocab-size-divisible-by` that keeps the padded size. 0 if the job's own does, None if none can."""
    if not job.path or job.given("padded_vocab_size", "pad_vocab_size_to") or old.layout.tp == new.layout.tp:
        return 0
    each = job.count("make_vocab_size_divisible_by", default=128)
    size, entry = old.shape.vocab_size, job.entry("vocab_size")
    # Without the tokenizer's own size, any down to the last multiple is possible.
    is_known = entry and type(entry.value) is int and not job.given("extra_vocab_size")
    least = entry.value if entry and is_known else size - each * old.layout.tp + 1
    if least + -least % (each * new.layout.tp) == size:
        return 0
    multiple, spare = divmod(each * old.layout.tp, new.layout.tp)
    return None if spare else multiple


def flag_changes(job: Job, old: Run, new: Run, gpu_model: str) -> dict[str, Any]:
    changes = _of_fork(job, old, new) if is_fork(job.keys) else _of_megatron(job, old, new, gpu_model)
    changes |= {name: None for name, works in DEPENDENT.items() if job.given(name) and not works(new.layout)}
    if job.path and not job.given("batch_size") and changed_axes(old, new) & {"dp", "micro_batch_size"}:
        changes["global-batch-size"] = new.layout.global_batch_size
    multiple = padding(job, old, new)
    return changes | ({"make-vocab-size-divisible-by": multiple} if multiple else {})
