"""A user's own script or YAML for the transformers Trainer, with the DeepSpeed config that it names."""

import re
from collections.abc import Collection, Mapping
from typing import Any, ClassVar

from meshsweep.jobs.entries import Unsettled
from meshsweep.jobs.job import Job
from meshsweep.shell.traced import Unknown
from meshsweep.spec.run import Run
from meshsweep.trainers.job_format import JobFormat, OpenAxes, Reading, changed_axes
from meshsweep.trainers.transformers.settings import UNDESCRIBED

DEEPSPEED = "deepspeed"
MICRO_BATCH, ACCUMULATION = f"{DEEPSPEED}.train_micro_batch_size_per_gpu", f"{DEEPSPEED}.gradient_accumulation_steps"
_ZERO = f"{DEEPSPEED}.zero_optimization"
# accelerate's config, or its flags, may hold the sharding too.
_STAGES = (f"{_ZERO}.stage", "launcher.zero_stage", "launcher.deepspeed_config.zero_stage")
_NAMED_BY_ACCELERATE = ("launcher.deepspeed_config_file", "launcher.deepspeed_config.deepspeed_config_file")
# accelerate also takes FSDP's strategies by their numbers.
_STRATEGIES = {"1": "full_shard", "2": "shard_grad_op", "3": "no_shard", "4": "hybrid_shard", "5": "hybrid_shard_zero2"}
_FSDP_SECTIONS = ("fsdp_config.", "fsdp_config.fsdp_", "launcher.fsdp_", "launcher.fsdp_config.fsdp_")
_KERNELS = {"flash_attention_2": "fa2", "flash_attention_3": "fa3", "fa2": "fa2", "fa3": "fa3"}
_OF_ATTENTION = r"(q|k|v|o|out|qkv)_proj|query_key_value|c_attn|W_pack"
_OF_OPTIMIZER = ("learning_rate", "weight_decay", "adam_beta1", "adam_beta2", "adam_epsilon", "max_grad_norm")


def _of_fsdp(name: str) -> tuple[str, ...]:
    return tuple(section + name for section in _FSDP_SECTIONS)


def _uses_deepspeed(job: Job) -> bool:
    is_named = job.given(DEEPSPEED, *_STAGES, *_NAMED_BY_ACCELERATE, "launcher.use_deepspeed")
    return bool(is_named) or bool((entry := job.entry("launcher.distributed_type")) and entry.value == "DEEPSPEED")


def _fsdp_strategy(job: Job) -> str:
    """The job's words for its FSDP strategy, joined and in lower case. Empty without FSDP."""
    is_on = job.is_on("launcher.use_fsdp") or job.given("fsdp_version")
    how = str(job.get("fsdp", default="") or "") or "on" * bool(
        is_on or job.get("launcher.distributed_type", default="") == "FSDP"
    )
    strategy = str(job.get(*_of_fsdp("sharding_strategy"), *_of_fsdp("reshard_after_forward"), default=""))
    return how and f"{how} {_STRATEGIES.get(strategy, strategy)}".lower()


class TrainerJob(JobFormat):
    """The front ends that build on the Trainer replace some keys and defaults."""

    has_own_limits = True
    # By column, the keys that give it. The first is the one to add.
    keys: ClassVar[Mapping[str, tuple[str, ...]]] = {
        "model": ("model_name_or_path", "model_name", "model_id", "model_path", "base_model", "model", "config_name"),
        "seq_len": ("max_length", "max_seq_length", "model_max_length", "block_size", "max_seq_len", "seq_length"),
        "micro_batch_size": ("per_device_train_batch_size",),
        "batch_accumulation_per_replica": ("gradient_accumulation_steps",),
        # Releases before 5.27 know only the first, and later ones still take it.
        "recompute": ("gradient_checkpointing", "activation_checkpointing"),
        "fused_loss": ("use_liger_kernel", "use_liger"),
        "compile": ("torch_compile",),
        "optimizer": ("optim",),
        "attention": ("attn_implementation",),
        "lora_rank": ("lora_r", "lora_rank"),
        "lora_targets": ("lora_target_modules", "target_modules", "lora_target"),
        "packing": ("packing", "block_size"),
    }
    defaults: ClassVar[Mapping[str, Any]] = {"micro_batch_size": 8}
    # Keys that no column describes, with the values that change nothing.
    harmless: ClassVar[Mapping[str, tuple[Any, ...]]] = {
        **dict.fromkeys(("auto_find_batch_size", "use_dora", "use_unsloth", "use_galore", "use_badam"), (False,)),
        **dict.fromkeys(("tp_size", "tensor_parallel_size", "sequence_parallel_size", "context_parallel_size"), (0, 1)),
        **dict.fromkeys(("sequence_parallel_degree", "parallelism_config"), (1,)),
        **{f"{_ZERO}.{key}": (False, 0, 1) for key in ("zero_quantized_weights", "zero_hpz_partition_size")},
    }

    def recognizes(self, keys: Collection[str]) -> bool:
        has_training = {"learning_rate", "do_train", "num_train_epochs", "max_steps"} & set(keys)
        return "per_device_train_batch_size" in keys or bool(has_training and "model_name_or_path" in keys)

    def _count(self, job: Job, column: str, *more: str, **default: Any) -> Any:
        """DeepSpeed's config counts where it has a number and the Trainer's key is absent."""
        default |= {"default": self.defaults[column]} if column in self.defaults else {}
        stated = (key for key in more if (entry := job.entry(key)) and entry.value != "auto")
        return job.count(*self.keys[column], *stated, **default)

    def is_mixed(self, job: Job, dtype: str) -> bool:
        stated = job.entry(f"{DEEPSPEED}.{dtype}.enabled"), job.entry("launcher.mixed_precision")
        return job.is_on(dtype) or any(entry and entry.value in (True, dtype) for entry in stated)

    def is_pure(self, job: Job, reading: Reading) -> bool:
        """Whether the weights that are trained have no copy in fp32."""
        is_loaded_so = job.get("torch_dtype", "dtype", default="") == "bfloat16"
        return is_loaded_so and not (reading.need("zero_stage") or reading.need("lora_rank"))

    def recomputes(self, job: Job) -> bool:
        return job.is_on(*self.keys["recompute"])

    def has_lora(self, job: Job) -> bool:
        return job.is_on("use_peft", "use_lora", "lora_enable", "use_peft_lora", "use_qlora")

    def frozen_bits(self, job: Job) -> int | None:
        is_4 = job.is_on("load_in_4bit", "q_lora", "use_qlora", "use_4bit_quantization")
        stated = job.count("bits", "quantization_bit", default=16)
        return 4 if is_4 else 8 if job.is_on("load_in_8bit") else stated if stated in (4, 8) else None

    def kernel(self, job: Job) -> str:
        """The attention kernel, named as in `attn_implementation`."""
        flash = "fa2" if job.is_on("use_flash_attn", "flash_attention", "use_flash_attention_2") else ""
        return flash or str(job.get(*self.keys["attention"], default=""))

    def has_whole_samples(self, job: Job) -> bool:
        return any(job.entry(key) and job.entry(key).value for key in self.keys["packing"])  # type: ignore[union-attr]

    def _zero_stage(self, job: Job) -> int:
        if _uses_deepspeed(job) or job.missing("launcher."):
            # Without a config of DeepSpeed's own, accelerate takes stage 2.
            return min(
                3, int(job.count(*_STAGES, default=0 if job.given(DEEPSPEED, *_NAMED_BY_ACCELERATE) else 2, least=0))
            )
        how = _fsdp_strategy(job)
        return 0 if not how or "no_shard" in how else 2 if re.search("grad_op|zero2|false", how) else 3

    def _offload(self, job: Job) -> str:
        def is_away(what: str) -> bool:
            keys = (
                f"{_ZERO}.offload_{what}.device",
                *(f"launcher.{section}offload_{what}_device" for section in ("", "deepspeed_config.")),
            )
            return job.get(*keys, default="none") in ("cpu", "nvme")

        of_fsdp = (key for key in (*_of_fsdp("offload_params"), *_of_fsdp("cpu_offload")) if job.given(key))
        if is_away("param") or "offload" in str(job.get("fsdp", default="")) or job.is_on(*of_fsdp):
            return "all"
        if is_away("optimizer") or job.is_on(f"{_ZERO}.cpu_offload"):
            return "optimizer"
        is_moved = job.get("gradient_checkpointing", default="") in ("offload", "unsloth")
        return "activations" if is_moved or job.is_on("activation_offloading", "use_unsloth_gc") else "none"

    def _optimizer(self, job: Job, reading: Reading) -> str:
        name = str(job.get(*self.keys["optimizer"], default="adamw")).lower()
        if "adam" not in name and "muon" not in name:
            reading.doubt(job, self.keys["optimizer"][0], f"the optimizer {name[:40]}")
        return "adamw_8bit" if "adam" in name and "8bit" in name else "muon" if "muon" in name else "adamw"

    def _lora_targets(self, job: Job, reading: Reading) -> str | None:
        names = re.findall(r"[\w-]+", str(job.get(*self.keys["lora_targets"], default="all")))
        is_attention = all(re.fullmatch(_OF_ATTENTION, name) for name in names) and not job.is_on("lora_target_linear")
        if is_attention and len(names) < 4 and all("proj" in name for name in names):
            reading.doubt(job, job.given(*self.keys["lora_targets"]) or "", "adapters on only some projections")
        return "attention" if is_attention else "all"

    def read(self, job: Job, reading: Reading) -> None:
        job.follow(DEEPSPEED)
        job.follow("fsdp_config")
        job.follow(job.given(*_NAMED_BY_ACCELERATE) or "", under=DEEPSPEED)
        need, keys = reading.need, self.keys

        def dtype() -> str:
            found = next((each for each in ("bf16", "fp16") if self.is_mixed(job, each)), None)
            return found or ("bf16" if job.get("torch_dtype", "dtype", default="") == "bfloat16" else "fp32")

        def is_recomputed() -> bool:
            return self.recomputes(job) or job.is_on(*filter(job.given, _of_fsdp("activation_checkpointing")))

        def group_size() -> int | None:
            if "hybrid" not in _fsdp_strategy(job):
                return None
            if not job.launcher:
                raise Unsettled(Unknown("hybrid sharding takes the GPUs of a node", job.place_of("fsdp")))
            return job.launcher.gpus_per_node()

        reading.take(
            model=lambda: str(job.get(*keys["model"])),
            seq_len=lambda: self._count(job, "seq_len"),
            micro_batch_size=lambda: self._count(job, "micro_batch_size", MICRO_BATCH),
            batch_accumulation_per_replica=lambda: self._count(
                job, "batch_accumulation_per_replica", ACCUMULATION, default=1
            ),
            dtype=dtype,
            zero_stage=lambda: self._zero_stage(job),
            zero_group_size=group_size,
            offload=lambda: self._offload(job),
            recompute=lambda: "full" if is_recomputed() else "none",
            attention=lambda: "plain" if self.kernel(job) in ("eager", "disabled") else "flash",
            attention_kernel=lambda: _KERNELS.get(self.kernel(job)),
            fused_loss=lambda: job.is_on(*keys["fused_loss"]),
            compile=lambda: job.is_on(*keys["compile"]),
            optimizer=lambda: self._optimizer(job, reading),
            lora_rank=lambda: self._count(job, "lora_rank") if self.has_lora(job) else 0,
            lora_targets=lambda: self._lora_targets(job, reading) if self.has_lora(job) else None,
            frozen_bits=lambda: self.frozen_bits(job) if self.has_lora(job) else None,
            master_weights=lambda: not (need("dtype") == "bf16" and self.is_pure(job, reading)),
        )
        reading.columns["routing"] = "natural"
        if name := reading.columns.get("model"):
            entry = job.entry(job.given(*keys["model"]) or "")
            reading.model = str((entry and entry.text.text == name and job.locate(entry.text)) or name)
            reading.unsettled["model"] = Unknown("", entry and entry.key.start)
        reading.doubt_unless(job, {**self.harmless, **dict.fromkeys(UNDESCRIBED, (False, "", "nccl"))})
        if re.search(r"(?<![a-z])(dpo|grpo|ppo|kto|orpo|rloo)(?![a-z])", job.program.text.rpartition("/")[2]):
            reading.doubts.append("the row cannot describe training on preferences or rewards")
        if "seq_len" in reading.columns and not self.has_whole_samples(job):
            reading.doubts.append("its samples are not packed, so they may be shorter than seq_len")

    def _key(self, job: Job, column: str) -> str:
        return job.given(*self.keys[column]) or self.keys[column][0]

    def open_axes(self, job: Job, run: Run) -> OpenAxes:
        axes: OpenAxes = dict.fromkeys(("micro_batch_size", "fused_loss", "compile"))
        if run.layout.offload != "activations" and not job.given(*_of_fsdp("activation_checkpointing")):
            axes["recompute"] = None
        if job.given(*self.keys["attention"]) and run.layout.attention == "plain":
            axes["attention"] = None
        if job.given(_STAGES[0]):
            # The predictor takes ZeRO 0 for DDP, which keeps its weights in another way than DeepSpeed.
            axes["zero_stage"] = sorted({1, 2, 3, run.layout.zero_stage})
            axes |= {"offload": ("none", "optimizer", "all")} if run.layout.offload != "activations" else {}
        elif not job.path:
            axes["zero_stage"] = None
        elif self.is_usual and not (run.layout.zero_stage or _uses_deepspeed(job) or job.given("launcher.config_file")):
            # FSDP would give weights in bf16 a copy in fp32.
            axes |= {"zero_stage": (0, 3)} if run.layout.master_weights else {}
        return axes

    def switch(self, job: Job, column: str, is_on: bool) -> dict[str, Any]:
        """The changes that turn a column on, by one key, or off, by every key for it that the job gives."""
        return (
            {self._key(job, column): True}
            if is_on
            else dict.fromkeys(filter(job.given, self.keys[column]), False) or {self.keys[column][0]: False}
        )

    def changes(self, job: Job, old: Run, new: Run, gpu_model: str) -> dict[str, Any]:
        axes, layout, changes = changed_axes(old, new), new.layout, dict[str, Any]()
        sizes = {"micro_batch_size": MICRO_BATCH, "batch_accumulation_per_replica": ACCUMULATION}
        for column, key in sizes.items() if "micro_batch_size" in axes else ():
            has_number = bool((entry := job.entry(key)) and entry.value != "auto")
            own = [self._key(job, column)] if self.keys[column] else []
            changes |= dict.fromkeys([*own, *[key] * (has_number or not own)], getattr(layout, column))
        for column in sorted(axes & {"recompute", "fused_loss", "compile"}):
            changes |= self.switch(job, column, getattr(layout, column) not in (False, "none"))
        changes |= {self._key(job, "attention"): "sdpa"} if "attention" in axes else {}
        if "zero_stage" in axes:
            is_deepspeed = job.given(_STAGES[0]) or layout.zero_stage in (1, 2)
            changes |= (
                {_STAGES[0]: layout.zero_stage}
                if is_deepspeed
                else {"fsdp": "full_shard" if layout.zero_stage else None}
            )
        if "zero_stage" in axes and layout.zero_stage == 3 and job.given(_STAGES[0]):
            # Otherwise the trained model would be saved without its weights.
            changes[f"{_ZERO}.stage3_gather_16bit_weights_on_model_save"] = True
        for what, places in (("optimizer", ("optimizer", "all")), ("param", ("all",))):
            if (old.layout.offload in places) != (layout.offload in places):
                changes[f"{_ZERO}.offload_{what}.device"] = "cpu" if layout.offload in places else "none"
        return changes

    def checkpoint_remark(self, job: Job, old: Run, new: Run) -> str:
        if "zero_stage" not in changed_axes(old, new):
            return ""
        return "To resume from a checkpoint, convert it first: its optimizer state is saved for one way of sharding."

    def sweep_options(self, job: Job, run: Run) -> dict[str, Any]:
        numbers = {key: _number(job, key) for key in _OF_OPTIMIZER}
        options = {"training_arguments": {key: value for key, value in numbers.items() if value is not None}}
        alpha = _number(job, "lora_alpha") if run.layout.lora_rank else None
        return options | ({"lora": {"lora_alpha": int(alpha) if alpha.is_integer() else alpha}} if alpha else {})


def _number(job: Job, key: str) -> float | None:
    """YAML reads 1e-4 as text."""
    entry = job.entry(key)
    return float(entry.value) if entry and re.fullmatch(r"[0-9]*\.?[0-9]+(e-?[0-9]+)?", str(entry.value)) else None
