"""A user's own YAML for nanotron."""

import math
from collections.abc import Collection
from typing import Any

from meshsweep.jobs.documents import flattened
from meshsweep.jobs.job import Job
from meshsweep.shell.traced import Unknown
from meshsweep.spec.run import Run
from meshsweep.trainers.job_format import JobFormat, OpenAxes, Reading, changed_axes, difference
from meshsweep.trainers.nanotron.constants import SIZES
from meshsweep.trainers.nanotron.settings import MODEL, SETTINGS, settings_in_config
from meshsweep.trainers.options import without
from meshsweep.trainers.settings import SAME, changed, written

_NEEDED = (*SIZES, "vocab_size", "dp", "tp", "pp", "seq_len", "micro_batch_size", "batch_accumulation_per_replica")
_KEYS = {setting.column: setting.key for setting in SETTINGS if setting.value == SAME}


class NanotronJob(JobFormat):
    spells_model = True

    def recognizes(self, keys: Collection[str]) -> bool:
        return "tokens.micro_batch_size" in keys or "parallelism.pp_engine" in keys

    def read(self, job: Job, reading: Reading) -> None:
        config = job.config()
        reading.columns |= settings_in_config(config) | {"family": "llama"}
        others = {"num_key_value_heads": (f"{MODEL}.num_kv_heads", _KEYS["num_attention_heads"])}
        reading.take(**{name: lambda name=name: job.count(_KEYS[name], *others.get(name, ())) for name in _NEEDED})
        reading.take(
            cp=lambda: job.count("parallelism.context_parallel_size", default=1),
            cp_mode=lambda: "ring" if reading.need("cp") > 1 else None,
            qkv_bias=lambda: job.is_on(f"{MODEL}.attention_bias") or None,
        )
        if reading.columns.keys() >= {"dp", "tp", "pp", "cp"}:
            ranks = math.prod(map(reading.need, ("dp", "tp", "pp", "cp")))
            if (gpus := reading.columns.setdefault("gpus", ranks)) != ranks:
                reading.refuse("gpus", f"its degrees need {ranks} GPUs, and it is given {gpus}")
        if any(key.startswith(f"{MODEL}.moe_config.") for key in job.keys):
            reading.unsettled["num_experts"] = Unknown("nanotron's moe_config is not read")
        for setting in changed(SETTINGS, config):
            if setting.column != "qkv_bias":
                reading.doubt(job, setting.key)
        reading.doubt_unless(job, {"parallelism.expert_parallel_size": (1,), f"{MODEL}._use_doc_masking": (False,)})

    def open_axes(self, job: Job, run: Run) -> OpenAxes:
        return dict.fromkeys(("tp", "pp", "micro_batch_size", "zero_stage", "tp_mode", "pp_schedule", "recompute"))

    def changes(self, job: Job, old: Run, new: Run, gpu_model: str) -> dict[str, Any]:
        before, after = (flattened(written(SETTINGS, run)) for run in (old, new))
        # A setting that did nothing in the old layout may have any value.
        wakened = {"tp": "tp_mode", "pp": "pp_schedule", "dp": "zero_stage"}
        columns = {wakened[axis] for axis in changed_axes(old, new) & wakened.keys() if getattr(new.layout, axis) > 1}
        changes = difference(before, after) | {each.key: after[each.key] for each in SETTINGS if each.column in columns}
        idle = {column for axis, column in wakened.items() if getattr(new.layout, axis) == 1}
        return {key: changes[key] for key in changes if not any(s.key == key and s.column in idle for s in SETTINGS)}

    def checkpoint_remark(self, job: Job, old: Run, new: Run) -> str:
        if not changed_axes(old, new) & {"tp", "pp", "zero_stage"}:
            return ""
        return "A checkpoint's weights load, but its optimizer state may need converting."

    def sweep_options(self, job: Job, run: Run) -> dict[str, Any]:
        script = job.locate(job.program) or "/path/to/nanotron/run_train.py"
        config = without(job.config(), "config_file", "checkpoints", "lighteval", "s3_upload")
        return {"script": str(script), "base_config": config}
