"""A user's own TOML for torchtitan, from its releases up to 0.2, with the flags that overrule it."""

import contextlib
import functools
import math
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from meshsweep.jobs.documents import flattened, nested
from meshsweep.jobs.entries import Unsettled
from meshsweep.jobs.job import Job
from meshsweep.shell.traced import Unknown
from meshsweep.spec.rules import Rule
from meshsweep.spec.run import Run
from meshsweep.spec.settings.model_source import find_model
from meshsweep.trainers.job_format import JobFormat, OpenAxes, Reading, changed_axes, difference
from meshsweep.trainers.settings import written
from meshsweep.trainers.torchtitan.flavors import flavor_shape
from meshsweep.trainers.torchtitan.log import SCHEDULES
from meshsweep.trainers.torchtitan.options import HARMLESS
from meshsweep.trainers.torchtitan.settings import OF_STATE, SETTINGS_02

_KEYS = {setting.column: setting.key for setting in SETTINGS_02[::-1]}
_SHARDS, _REPLICAS = (f"parallelism.data_parallel_{kind}_degree" for kind in ("shard", "replicate"))
_LOCAL_BATCH, _MICRO_BATCH = "training.local_batch_size", "parallelism.pipeline_parallel_microbatch_size"
_MODEL_DEGREES = ("tp", "pp", "cp")
_SELECTED = "activation_checkpoint.selective_ac_option"
# Where older releases had a key, beside `training` and `experimental` for every key of `parallelism`.
_OLDER = {
    _LOCAL_BATCH: ("training.batch_size",),
    "compile.enable": ("training.compile",),
    _SHARDS: ("training.data_parallel_shard_degree", "training.data_parallel_degree"),
}
# The job's own stages stay as torchtitan cuts them.
_NOT_WRITTEN = ("parallelism.module_fqns_per_model_part", "training.dtype")


def _spellings(key: str) -> tuple[str, ...]:
    section, _, name = key.partition(".")
    moved = (f"{older}.{name}" for older in ("training", "experimental") if section == "parallelism")
    return key, *_OLDER.get(key, ()), *moved


def _is_older(job: Job) -> bool:
    """Whether the job is for a release in which the local batch was still `training.batch_size`."""
    return bool(job.given("training.batch_size"))


def _local_batch(job: Job) -> int:
    return int(job.count(*_spellings(_LOCAL_BATCH), default=8))


def _degree(job: Job, column: str) -> int:
    return int(job.count(*_spellings(_KEYS[column]), default=1))


def _fp8(job: Job) -> str:
    converters = str(job.get("model.converters", default=""))
    if "mx" in converters:
        return "mxfp8"
    converters += " float8" * bool(job.get("training.fp8_linear", default=""))
    if "float8" not in converters and not job.is_on("float8.enable_float8_linear", "training.enable_float8_linear"):
        return "none"
    recipe = job.get("quantize.linear.float8.recipe_name", "float8.recipe_name", default="")
    return "rowwise" if "rowwise" in str(recipe) else "tensorwise"


def _choice(job: Job, key: str, ours: dict[str, str], default: str) -> str:
    """`ours` has torchtitan's words in lower case."""
    return ours[job.choice(*_spellings(key), among=ours, default=default)]


def _micro_batch(job: Job, pp: int) -> int:
    local = _local_batch(job)
    if pp > 1 and _is_older(job) and not job.given(_MICRO_BATCH):
        return max(1, local // int(job.count(*_spellings("parallelism.pipeline_parallel_microbatches"), default=pp)))
    return int(job.count(_MICRO_BATCH, default=1)) if pp > 1 else local


def _virtual_stages(job: Job, reading: Reading) -> int:
    listed = job.get("parallelism.module_fqns_per_model_part", default=None)
    points = job.get(*_spellings("parallelism.pipeline_parallel_split_points"), default=None)
    stages = len(listed) if isinstance(listed, list) else len(points) + 1 if isinstance(points, list) and points else 0
    if not stages and job.given(key := "parallelism.pipeline_parallel_layers_per_stage"):
        if not reading.model:
            raise Unsettled(Unknown("it follows from the model's layers", job.place_of(key)))
        ends = (f"parallelism.pipeline_parallel_{end}_stage_less_layers" for end in ("first", "last"))
        layers = find_model(reading.model, Path()).shape.num_hidden_layers
        stages = math.ceil((layers + sum(job.count(end, default=1, least=0) for end in ends)) / job.count(key))
    is_looped = reading.need("pp_schedule") in ("interleaved", "zero_bubble")
    return max(1, stages // int(reading.need("pp")) or 2) if is_looped else 1


def _replicas(job: Job) -> int:
    return int(job.count(*_spellings(_REPLICAS), default=1))


def _model_ranks(reading: Reading) -> int:
    return int(math.prod(map(reading.need, _MODEL_DEGREES)))


def _shards(job: Job, reading: Reading) -> int | None:
    """FSDP's shard degree. None if it takes the GPUs that are left, and the number of GPUs is unknown."""
    if (given := int(job.count(*_spellings(_SHARDS), default=-1, least=-1))) > 0:
        return given
    return reading.need("gpus") // _model_ranks(reading) // _replicas(job) if "gpus" in reading.columns else None


def _read_degrees(job: Job, reading: Reading) -> None:
    def gpus() -> int | None:
        return (shards := _shards(job, reading)) and shards * _replicas(job) * _model_ranks(reading)

    reading.take(**{name: functools.partial(_degree, job, name) for name in (*_MODEL_DEGREES, "ep")})
    if "gpus" not in reading.columns:
        reading.take(gpus=gpus)
        return
    with contextlib.suppress(Unsettled):
        if (needed := gpus()) and needed != reading.need("gpus"):
            reading.refuse("gpus", f"its degrees need {needed} GPUs, and it is given {reading.need('gpus')}")


def _read_model(job: Job, reading: Reading) -> None:
    reading.take(
        model=lambda: f"{job.get('model.name', default='llama3')}-{job.get('model.flavor', default='debugmodel')}"
    )
    if name := reading.columns.get("model"):
        reading.model = flavor_shape(*name.split("-", 1))
        if not reading.model:
            reading.unsettled["model"] = Unknown(f"the flavor {name[:60]} is unknown", job.place_of("model.flavor"))


def _zero_stage(job: Job, reading: Reading) -> int:
    reshards = job.get(*_spellings(_KEYS["zero_stage"]), default="") != "never"
    return 0 if _shards(job, reading) == 1 and reading.need("cp") == 1 else 3 if reshards else 2


def _zero_group_size(job: Job, reading: Reading) -> int | None:
    if not reading.need("zero_stage") or _replicas(job) == 1:
        return None
    return int((_shards(job, reading) or reading.need("gpus")) * reading.need("cp"))


def _dtype(job: Job, reading: Reading) -> str:
    stated = _choice(job, "training.mixed_precision_param", {"bfloat16": "bf16", "float32": "fp32"}, "bfloat16")
    if stated == "fp32" or reading.need("zero_stage") or _model_ranks(reading) == 1:
        return stated
    if job.get("training.dtype", default="") == "bfloat16":
        return stated
    reading.doubts.append("it trains in fp32, since torchtitan mixes precisions with tp or pp only under FSDP")
    return "fp32"


def _accumulation(job: Job, reading: Reading) -> int | None:
    local = _local_batch(job)
    return None if "global_batch_size" in reading.columns else local // reading.need("micro_batch_size") or 1


class TorchtitanJob(JobFormat):
    def recognizes(self, keys: Collection[str]) -> bool:
        return "model.flavor" in keys or "job.config_file" in keys

    def read(self, job: Job, reading: Reading) -> None:
        _read_degrees(job, reading)
        _read_model(job, reading)
        need = reading.need
        schedules = {theirs.lower(): ours for ours, theirs in SCHEDULES.items()}
        reading.take(
            seq_len=lambda: job.count("training.seq_len", default=2048),
            zero_stage=lambda: _zero_stage(job, reading),
            dtype=lambda: _dtype(job, reading),
            attention=lambda: "flash" if need("dtype") == "bf16" else "plain",
            zero_group_size=lambda: _zero_group_size(job, reading),
            micro_batch_size=lambda: _micro_batch(job, need("pp")),
            global_batch_size=lambda: max(0, job.count("training.global_batch_size", default=0, least=-1)) or None,
            batch_accumulation_per_replica=lambda: _accumulation(job, reading),
            pp_schedule=lambda: _choice(job, _KEYS["pp_schedule"], schedules, "1f1b") if need("pp") > 1 else "1f1b",
            virtual_stages=lambda: _virtual_stages(job, reading),
            cp_mode=lambda: "ring" if need("cp") > 1 else None,
            recompute=lambda: _choice(
                job, _KEYS["recompute"], {m: m for m in ("none", "selective", "full")}, "selective"
            ),
            compile=lambda: (
                job.is_on(*_spellings("compile.enable")) and "model" in job.get("compile.components", default="model")
            ),
            tp_overlap=lambda: need("tp") > 1 and job.is_on(*_spellings(_KEYS["tp_overlap"])),
            expert_tp=lambda: _degree(job, "expert_tp"),
            dispatcher=lambda: "deepep" if job.get(_KEYS["dispatcher"], default="") == "deepep" else None,
            routing=lambda: (
                "balanced" if job.is_on(_KEYS["routing"], "training.debug_moe_force_load_balance") else "natural"
            ),
            fp8=lambda: _fp8(job),
            offload=lambda: "all" if job.is_on("training.enable_cpu_offload") else "none",
            master_weights=lambda: job.get("training.dtype", default="") != "bfloat16" or need("dtype") != "bf16",
        )
        described = {setting.key for setting in (*SETTINGS_02, *OF_STATE)} | {"model.converters"}
        reading.doubt_unless(job, {key: values for key, values in HARMLESS.items() if key not in described})
        option = job.entry(_SELECTED)
        if reading.columns.get("recompute") == "selective" and not (option and option.value == "op"):
            reading.doubt(job, _SELECTED, "recomputing every few layers")

    def open_axes(self, job: Job, run: Run) -> OpenAxes:
        axes: OpenAxes = dict.fromkeys(("tp", "micro_batch_size", "compile", "recompute"))
        if _is_older(job):
            return axes
        axes |= dict.fromkeys(("cp", "cp_mode", "zero_stage", "zero_group_size", "tp_overlap", "ep", "expert_tp"))
        if not any(
            word in key for key in job.keys for word in ("fqns_per", "split_points", "layers_per_stage", "_csv")
        ):
            axes |= {
                "pp": None,
                "pp_schedule": ("1f1b", "interleaved", run.layout.pp_schedule),
                "virtual_stages": (1, 2),
            }
        return axes

    def rules(self, job: Job, run: Run) -> Sequence[Rule]:
        def has_one_local_batch(other: Run) -> bool:
            return other.layout.pp > 1 or other.layout.batch_accumulation_per_replica == 1

        is_older = _is_older(job)
        return [
            *[Rule("this release of torchtitan cannot accumulate gradients", has_one_local_batch)] * is_older,
            Rule(
                "a looped schedule has two stages on a rank",
                lambda other: (
                    other.layout.virtual_stages == 1 + other.layout.is_looped
                    or other.layout.virtual_stages == run.layout.virtual_stages > 2
                ),
            ),
        ]

    def changes(self, job: Job, old: Run, new: Run, gpu_model: str) -> dict[str, Any]:
        before, after = (flattened(written((*SETTINGS_02, *OF_STATE), run)) for run in (old, new))
        changes = {key: value for key, value in difference(before, after).items() if key not in _NOT_WRITTEN}
        axes, layout, is_older = changed_axes(old, new), new.layout, _is_older(job)
        if layout.pp == 1:
            changes.pop(_MICRO_BATCH, None)
        elif "pp" in axes:
            changes |= {key: after[key] for key in (_MICRO_BATCH, _KEYS["pp_schedule"])}
        if is_older and layout.pp > 1 and not job.given(_MICRO_BATCH):
            changes.pop(_MICRO_BATCH, None)
            changes["parallelism.pipeline_parallel_microbatches"] = layout.batch_accumulation_per_replica
        if "recompute" in axes and layout.recompute == "selective":
            changes[_SELECTED] = "op"
        if axes & {"dp", "micro_batch_size", "pp"} and layout.dp * after[_LOCAL_BATCH] != layout.global_batch_size:
            changes["training.global_batch_size"] = layout.global_batch_size
        if not job.given(*_spellings(_SHARDS)) or job.get(*_spellings(_SHARDS)) == -1:
            changes.pop(_SHARDS, None)
        if "zero_stage" not in axes:
            changes.pop(_KEYS["zero_stage"], None)
        changes |= {_KEYS["tp_overlap"]: layout.tp_overlap} if "tp_overlap" in axes else {}
        changes |= (
            {"compile.components": ["model", "loss"]} if "compile" in axes and job.given("compile.components") else {}
        )

        def as_spelled(key: str) -> str:
            is_moved = is_older and not any(each.startswith("parallelism.") for each in job.keys)
            older = _spellings(key)[-1 if "pipeline" in key else 1] if is_moved and len(_spellings(key)) > 1 else key
            return job.given(*_spellings(key)) or (
                "training.compile" if is_older and key == "compile.enable" else older
            )

        return {as_spelled(key): value for key, value in changes.items()}

    def checkpoint_remark(self, job: Job, old: Run, new: Run) -> str:
        if "dp" not in changed_axes(old, new):
            return ""
        return (
            "A checkpoint loads, except for its data loader's state: add dataloader to checkpoint.exclude_from_loading."
        )

    def sweep_options(self, job: Job, run: Run) -> dict[str, Any]:
        ours = {key for setting in (*SETTINGS_02, *OF_STATE) for key in _spellings(setting.key)}
        sections = ("model.hf_assets_path", "model.tokenizer_path", "optimizer.", "lr_scheduler.", "training.", "comm.")
        kept = {key: value for key, value in flattened(job.config()).items() if key.startswith(sections)}
        kept = {key: value for key, value in kept.items() if key not in ours and key != "training.warmup_steps"}
        above = job.path.resolve().parents if job.path else ()
        checkout = next(
            (str(each) for each in above if (each / "torchtitan/train.py").is_file()), "/path/to/torchtitan"
        )
        return {"checkout": checkout, "version": "0.2", "base_config": nested(kept)}
