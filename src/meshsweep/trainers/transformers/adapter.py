"""The transformers Trainer, through a script of ours that needs no code from the user."""

import json
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic import Field, field_validator

from meshsweep.errors import InputError
from meshsweep.spec.habits import Habits
from meshsweep.spec.job import Placement, Program, Training
from meshsweep.spec.layout import Layout
from meshsweep.spec.models.shape import DTYPE_BYTES, LLAMA_OPTIONS
from meshsweep.spec.rules import Rule
from meshsweep.spec.run import Row, Run
from meshsweep.spec.settings.experiment import Experiment
from meshsweep.spec.settings.validation import Section
from meshsweep.spec.tables.measurements import TRACE_FOLDER
from meshsweep.streams import line_blocks
from meshsweep.trainers import blanks
from meshsweep.trainers.base import ADAMW, PYTHON, Exported, Needs, RealTraining, Trainer
from meshsweep.trainers.hardware import scan_modules
from meshsweep.trainers.options import BaseConfig
from meshsweep.trainers.settings import written
from meshsweep.trainers.templates import template
from meshsweep.trainers.transformers.front_ends import AxolotlJob, DeepSpeedJob, LlamaFactoryJob
from meshsweep.trainers.transformers.job import TrainerJob
from meshsweep.trainers.transformers.model import library_config
from meshsweep.trainers.transformers.rules import CPU_RULES, GPU_RULES, RULES, needs_plain_attention
from meshsweep.trainers.transformers.settings import (
    ARGUMENTS,
    DEEPSPEED_FILE,
    UNDESCRIBED,
    deepspeed_config,
    loading_options,
    lora_config,
    uses_deepspeed,
    uses_fsdp,
)

_STEP = r"timed step (\d{1,9}): ((?:\w+=\S+ ?){5})"
_ALLOCATOR = 'export PYTORCH_ALLOC_CONF="${PYTORCH_ALLOC_CONF:-${PYTORCH_CUDA_ALLOC_CONF:-expandable_segments:True}}"\n'
# Our script takes any other name for a folder, or for a dataset on the hub.
_DATA_FILES = (".jsonl", ".json", ".parquet", ".txt")
_HARMLESS_IN_LORA = ("lora_alpha", "use_rslora", "init_lora_weights")
_VERSION_CHECK = """import transformers
if not hasattr(transformers.TrainingArguments, "activation_checkpointing"):
    print(f"transformers {transformers.__version__} is too old; install 5.27 or newer")
"""


class TransformersOptions(Section):
    """For `trainer: transformers`."""

    training_arguments: BaseConfig = Field(default_factory=dict)
    """More `TrainingArguments`, as a file or a mapping. Those that an axis controls are refused."""
    lora: BaseConfig = Field(default_factory=dict)
    """More of PEFT's `LoraConfig`, such as `lora_alpha`, which is twice the rank by default."""
    data: str | None = None
    """For an export: files (`.jsonl`, `.parquet`, `.txt`) or a dataset of the hub, with `text` or `messages`."""

    @field_validator("training_arguments")
    @classmethod
    def _leave_the_axes_alone(cls, given: dict[str, Any]) -> dict[str, Any]:
        if conflicts := [f"{each.key} follows from {each.column}" for each in ARGUMENTS if each.key in given]:
            raise ValueError(f"{'; '.join(conflicts)}; remove it here, and set that in the experiment")
        return given

    @field_validator("lora")
    @classmethod
    def _leave_the_adapters_alone(cls, given: dict[str, Any]) -> dict[str, Any]:
        for key in given.keys() & {"r", "target_modules"}:
            raise ValueError(f"{key} follows from lora_rank and lora_targets; set those in the experiment")
        return given


def _options(training: Training) -> TransformersOptions:
    return TransformersOptions.model_construct(**training.options or {})


def _packages(layout: Layout) -> dict[str, str]:
    """From a module that the layout needs to the package that has it."""
    needed = {
        ("peft", "peft"): layout.lora_rank,
        ("bitsandbytes", "bitsandbytes"): layout.frozen_bits in (4, 8) or layout.optimizer == "adamw_8bit",
        ("deepspeed", "deepspeed"): uses_deepspeed(layout),
        ("liger_kernel", "liger-kernel"): layout.fused_loss,
        ("flash_attn", "flash-attn"): layout.attention_kernel == "fa2",
        ("flash_attn_interface", "flash-attn-3"): layout.attention_kernel == "fa3",
    }
    return {"transformers": "transformers", "accelerate": "accelerate"} | dict(pair for pair in needed if needed[pair])


def _files(training: Training, placement: Placement, arguments: Mapping[str, Any], **job: Any) -> dict[str, str]:
    run, layout = training.run, training.run.layout
    usual = {"output_dir": "checkpoints", "report_to": "none", "disable_tqdm": True, "seed": training.seed}
    usual |= {"adam_beta2": ADAMW.beta2, "max_grad_norm": training.grad_clip, "dataloader_drop_last": True}
    usual |= {"ddp_find_unused_parameters": False, "ddp_broadcast_buffers": False}
    of_run = written(ARGUMENTS, run) | ({"use_cpu": True} if placement.device == "cpu" else {})
    job |= {"seq_len": run.seq_len, "within_documents": layout.document_len > 0}
    job |= {name: getattr(layout, name) for name in ("recompute_layers", "master_weights", "lora_targets")}
    job |= {"cudnn_attention": layout.attention_kernel == "cudnn", "from_pretrained": loading_options(run)}
    configs = {"job.json": job, "training_args.json": {**usual, **arguments, **of_run}}
    configs |= {"lora.json": lora_config(run) | _options(training).lora} if layout.lora_rank else {}
    configs |= {DEEPSPEED_FILE: deepspeed_config(run)} if uses_deepspeed(layout) else {}
    texts = {name: blanks.with_bare_numbers(json.dumps(each, indent=2, default=str)) for name, each in configs.items()}
    return {"train.py": template(__file__, "train")} | {name: f"{text}\n" for name, text in texts.items()}


def _benchmark(training: Training, placement: Placement, is_alone: bool = False) -> Program:
    run = training.run
    arguments = {"learning_rate": training.learning_rate, "lr_scheduler_type": "constant"}
    arguments |= _options(training).training_arguments
    arguments |= {"max_steps": training.steps, "logging_steps": 1, "logging_strategy": "steps", "output_dir": "none"}
    arguments |= {"save_strategy": "no", "eval_strategy": "no", "report_to": "none", "push_to_hub": False}
    benchmark = {name: getattr(training, name) for name in ("profiled_steps", "profiled_ranks")}
    benchmark |= {"trace_folder": TRACE_FOLDER, "document_len": run.layout.document_len}
    benchmark |= {"memory_gib": placement.memory_gib, "is_alone": is_alone}
    positions = "n_positions" if run.shape.family == "gpt" else "max_position_embeddings"
    model = dict(library_config(run.shape, run.constants) or {})
    model[positions] = max(run.seq_len, run.shape.max_position_embeddings, model.get(positions) or 0)
    files = _files(training, placement, arguments, weights=None, benchmark=benchmark)
    files |= {"model_config.json": json.dumps(model, indent=2), "benchmark.py": template(__file__, "benchmark")}
    alone = f"export RANK=0 WORLD_SIZE={run.layout.gpus} LOCAL_RANK=0\n" * is_alone
    return Program(f"{alone}{_ALLOCATOR}exec {PYTHON} benchmark.py", "rank", _STEP, files)


class Transformers(Trainer):
    habits = Habits(
        logit_bytes=8,
        fuses_head=1,
        compiles_loss=1,
        plain_norms=1,
        fuses_with_loss=1,
        frees_gradients=1,
        autocasts=1,
        overlaps_offload=0,
        deepspeed_zero1=1,
        masks_sparse=1,
        overlaps_zero1=0,
        zero1_all_reduces=1,
        uses_flash2=1,
        elementwise_passes=1.5,
        optimizer_bytes=44,
        expands_segments=1,
        memory_doubt=0.06,
    )
    options = TransformersOptions
    config_files = ("training_args.json", "job.json", "lora.json", DEEPSPEED_FILE)
    axes = frozenset(
        (
            *("dp", "micro_batch_size", "batch_accumulation_per_replica", "zero_stage"),
            *("recompute", "recompute_layers"),
            *("attention", "attention_kernel", "fused_loss", "compile", "offload", "routing", "document_len"),
            *("optimizer", "master_weights", "lora_rank", "lora_targets", "frozen_bits"),
        )
    )
    llama_options = frozenset(LLAMA_OPTIONS) - {"mtp_layers"}
    has_trials = True
    loads_weights = True
    loads_from_hub = True
    job_formats = (AxolotlJob(), LlamaFactoryJob(), TrainerJob(), DeepSpeedJob())
    starts_layouts_alike = False

    def rules(self, experiment: Experiment) -> Sequence[Rule]:
        return RULES

    def gpu_rules(self) -> Sequence[Rule]:
        return GPU_RULES

    def cpu_rules(self) -> Sequence[Rule]:
        return CPU_RULES

    def collapsed(self, run: Run, experiment: Experiment) -> Layout:
        """The library's routers cannot be forced into balance, and it takes plain attention where it has no other."""
        changes: dict[str, Any] = {"routing": "natural"} if run.shape.num_experts else {}
        changes |= {"frozen_bits": 0} if run.layout.frozen_bits == 8 * DTYPE_BYTES[run.dtype] else {}
        changes |= {"attention": "plain"} if needs_plain_attention(run) and not run.layout.attention_kernel else {}
        return replace(run.layout, **changes) if changes else run.layout

    def doubts(self, training: Training) -> Sequence[str]:
        options = _options(training)
        keys = [key for key, value in options.training_arguments.items() if value and key in UNDESCRIBED]
        keys += [key for key, value in options.lora.items() if value and key not in _HARMLESS_IN_LORA]
        return [f"the row cannot describe {key}" for key in keys]

    def config_files_of(self, training: Training) -> Sequence[str]:
        return [name for name in _files(training, Placement("cuda", 1), {}) if name in self.config_files]

    def needs(self, experiment: Experiment) -> Needs:
        """The modules that any of the experiment's layouts may need."""
        given = {name: experiment.given(name) for name in ("zero_stage", "lora_rank", "frozen_bits")}
        values = {name: each.among(range(9)) for name, each in given.items()}
        values |= {name: experiment.given(name) for name in ("optimizer", "offload", "fused_loss", "attention_kernel")}
        layouts = (Layout(**{name: value}) for name in values for value in values[name])
        return Needs(modules=sorted({name for layout in layouts for name in _packages(layout)}), check=_VERSION_CHECK)

    def program(self, training: Training, placement: Placement) -> Program:
        return _benchmark(training, placement)

    def can_try(self, training: Training) -> bool:
        """DeepSpeed has no fake process group. Under FSDP, a router's weights from fake peers would be arbitrary."""
        run = training.run
        return not uses_deepspeed(run.layout) and not (uses_fsdp(run.layout) and run.shape.num_experts)

    def trial_program(self, training: Training, placement: Placement, rank: int) -> Program:
        return _benchmark(training, placement, is_alone=True)

    def read_steps(self, log: Path, training: Training) -> list[Row]:
        """A step has the time and the memory of its worst rank."""
        steps: dict[int, Row] = {}
        for block in line_blocks(log):
            for step, figures in re.findall(_STEP, block.decode("latin-1")):
                row = steps.setdefault(int(step), {"step": int(step)})
                for name, text in re.findall(r"(\w+)=(nan|-?inf|-?\d+(?:\.\d+)?(?:e[-+]\d+)?)", figures):
                    # `max` keeps a first argument that is NaN.
                    if not math.isnan(worst := row.get(name, 0.0)):
                        row[name] = max(float(text), worst)
        if not steps:
            raise InputError(f"{log}: no training step was found")
        return [{name: value for name, value in row.items() if value} for _, row in sorted(steps.items())]

    def export(self, real: RealTraining, placement: Placement) -> Exported:
        training, options = real.training, _options(real.training)
        if real.weights and real.weights.is_hugging_face is False:
            raise InputError(f"--weights: {real.weights.path} has no safetensors files, which transformers would load")
        arguments: dict[str, Any] = {"learning_rate": real.learning_rate or blanks.LEARNING_RATE, "warmup_steps": 0.03}
        arguments |= {"lr_scheduler_type": "cosine", "num_train_epochs": 1, "logging_steps": 10}
        arguments |= {"save_steps": 0.1, "save_total_limit": 2, **options.training_arguments}
        arguments |= {"max_steps": real.steps} if real.steps else {}
        weights, revision = (real.weights.path, real.weights.revision) if real.weights else (blanks.WEIGHTS, "")
        files = _files(
            training,
            placement,
            arguments,
            weights=weights,
            revision=revision or None,
            data=options.data or blanks.TEXTS,
        )
        modules = scan_modules([training.run.shape]) if placement.device == "cuda" else []
        kernels = [name.replace("fla", "flash-linear-attention") for name in modules]
        files["requirements.txt"] = "".join(
            f"{name}\n" for name in ("datasets", *_packages(training.run.layout).values(), *kernels)
        )
        notes = ["The job's Python needs the packages of requirements.txt. The result is written to trained/."]
        notes += ["Without --steps, it makes one pass over the data."] * (not {"max_steps"} & arguments.keys())
        return Exported(Program(f"{_ALLOCATOR}exec {PYTHON} train.py", "rank", _STEP, files), notes)

    def export_options(self, run: Run, given: Mapping[str, Any], folder: Path | None) -> Mapping[str, Any]:
        """The job starts in another folder, so a path of the user's becomes absolute."""
        data = given.get("data")
        is_local = isinstance(data, str) and (Path(data).exists() or (data.endswith(_DATA_FILES) and "://" not in data))
        return {**given, "data": str(Path(str(data)).expanduser().absolute())} if is_local else given

    def layout_flags(self, training: Training) -> str:
        return json.dumps(written(ARGUMENTS, training.run), indent=2)
