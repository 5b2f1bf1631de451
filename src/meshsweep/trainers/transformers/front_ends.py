"""The configs of LLaMA-Factory and axolotl, which start the Trainer, and a DeepSpeed config by itself."""

from collections.abc import Collection
from typing import Any, ClassVar

from meshsweep.jobs.job import Job
from meshsweep.shell.traced import Unknown
from meshsweep.spec.run import Run
from meshsweep.trainers.job_format import OpenAxes, Reading
from meshsweep.trainers.transformers.job import ACCUMULATION, DEEPSPEED, MICRO_BATCH, TrainerJob

# By column, DeepSpeed's keys in which `auto` leaves the value to the Trainer.
_OF_DEEPSPEED = {
    "dtype": (f"{DEEPSPEED}.bf16.enabled", f"{DEEPSPEED}.fp16.enabled"),
    "micro_batch_size": (MICRO_BATCH,),
    "batch_accumulation_per_replica": (ACCUMULATION,),
}


class LlamaFactoryJob(TrainerJob):
    is_usual = False
    keys: ClassVar = {
        **TrainerJob.keys,
        "seq_len": ("cutoff_len",),
        "fused_loss": ("enable_liger_kernel",),
        "attention": ("flash_attn",),
        "lora_rank": ("lora_rank",),
        "packing": ("packing", "neat_packing"),
    }
    defaults: ClassVar = {"micro_batch_size": 8, "seq_len": 2048, "lora_rank": 8}
    harmless: ClassVar = {**TrainerJob.harmless, "stage": ("sft", "pt"), "finetuning_type": ("lora", "full")}

    def recognizes(self, keys: Collection[str]) -> bool:
        return bool({"finetuning_type", "cutoff_len"} & set(keys)) and "model_name_or_path" in keys

    def is_mixed(self, job: Job, dtype: str) -> bool:
        return super().is_mixed(job, dtype) or (dtype == "bf16" and job.is_on("pure_bf16"))

    def is_pure(self, job: Job, reading: Reading) -> bool:
        return job.is_on("pure_bf16")

    def recomputes(self, job: Job) -> bool:
        return not job.is_on("disable_gradient_checkpointing") or super().recomputes(job)

    def has_lora(self, job: Job) -> bool:
        return job.choice("finetuning_type", among=("lora", "full", "freeze", "oft"), default="lora") == "lora"

    def has_whole_samples(self, job: Job) -> bool:
        stage = job.entry("stage")
        return super().has_whole_samples(job) or bool(stage and stage.value == "pt")

    def switch(self, job: Job, column: str, is_on: bool) -> dict[str, Any]:
        if column != "recompute":
            return super().switch(job, column, is_on)
        return {"disable_gradient_checkpointing": not is_on} | dict.fromkeys(
            filter(job.given, self.keys[column]), is_on
        )


class AxolotlJob(TrainerJob):
    is_usual = False
    keys: ClassVar = {
        **TrainerJob.keys,
        "model": ("base_model",),
        "seq_len": ("sequence_len",),
        "micro_batch_size": ("micro_batch_size",),
        "fused_loss": ("liger_fused_linear_cross_entropy", "cut_cross_entropy", "chunked_cross_entropy"),
        "optimizer": ("optimizer",),
        "packing": ("sample_packing", "pad_to_sequence_len", "pretraining_dataset"),
    }
    defaults: ClassVar = {"micro_batch_size": 1}
    harmless: ClassVar = {**TrainerJob.harmless, "rl": (), "batch_size": (), "unfrozen_parameters": ([],)}

    def recognizes(self, keys: Collection[str]) -> bool:
        return "base_model" in keys and bool({"sequence_len", "datasets"} & set(keys))

    def is_mixed(self, job: Job, dtype: str) -> bool:
        """`bf16: auto` means bf16 if the GPU has it, and every GPU that we know does."""
        is_automatic = job.get("bf16", default="" if job.is_on("fp16") else "auto") == "auto"
        return super().is_mixed(job, dtype) or (dtype == "bf16" and (is_automatic or job.is_on("bfloat16")))

    def is_pure(self, job: Job, reading: Reading) -> bool:
        """axolotl loads the model in bf16, and only sharding or adapters bring weights in fp32."""
        return not (reading.need("zero_stage") or reading.need("lora_rank"))

    def recomputes(self, job: Job) -> bool:
        return bool(job.get("gradient_checkpointing", default=False))

    def has_lora(self, job: Job) -> bool:
        return bool(job.choice("adapter", among=("", "lora", "qlora"), default=""))

    def open_axes(self, job: Job, run: Run) -> OpenAxes:
        """axolotl's fused losses need a plug-in, so `fused_loss` stays as it is."""
        return {name: values for name, values in super().open_axes(job, run).items() if name != "fused_loss"}


class DeepSpeedJob(TrainerJob):
    is_usual = False
    keys: ClassVar = {**TrainerJob.keys, "micro_batch_size": (), "batch_accumulation_per_replica": ()}
    defaults: ClassVar = {}

    def recognizes(self, keys: Collection[str]) -> bool:
        return bool({"zero_optimization.stage", "train_micro_batch_size_per_gpu", "train_batch_size"} & set(keys))

    def _count(self, job: Job, column: str, *more: str, **default: Any) -> Any:
        return job.count(*more, **default) if more else super()._count(job, column, **default)

    def read(self, job: Job, reading: Reading) -> None:
        job.put_under(DEEPSPEED)
        super().read(job, reading)
        automatic = {
            column for column, keys in _OF_DEEPSPEED.items() if "auto" in (job.get(k, default="") for k in keys)
        }
        why = Unknown("the program that starts DeepSpeed decides it")
        decided = ("model", "seq_len", "recompute", "attention", "fused_loss", "compile", *sorted(automatic))
        for column in (column for column in decided if column not in reading.supplied):
            reading.columns.pop(column, None)
            reading.unsettled[column] = why
        batch = job.entry(f"{DEEPSPEED}.train_batch_size")
        if batch and type(batch.value) is int and batch.value > 0:
            reading.columns["global_batch_size"] = batch.value
            if not job.given(ACCUMULATION) and "micro_batch_size" in reading.columns:
                del reading.columns["batch_accumulation_per_replica"]

    def open_axes(self, job: Job, run: Run) -> OpenAxes:
        axes = super().open_axes(job, run)
        return {name: axes[name] for name in axes.keys() & {"micro_batch_size", "zero_stage", "offload"}}
