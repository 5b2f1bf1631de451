"""A user's own launch script for Megatron-LM or one of its forks."""

import json
import re
from collections.abc import Collection, Sequence
from typing import Any

from meshsweep.errors import InputError
from meshsweep.jobs.entries import Unsettled
from meshsweep.jobs.flags import key_of
from meshsweep.jobs.job import Job
from meshsweep.shell.traced import HOLE, Unknown
from meshsweep.spec.layout import FREE_AXES
from meshsweep.spec.rules import Rule
from meshsweep.spec.run import Run
from meshsweep.spec.secrets import is_secret
from meshsweep.text import read_text
from meshsweep.trainers.job_format import JobFormat, OpenAxes, Reading, changed_axes
from meshsweep.trainers.megatron.arguments import is_harmless
from meshsweep.trainers.megatron.changes import DEEPSPEED_CONFIG, DEPENDENT, flag_changes, padding
from meshsweep.trainers.megatron.columns import columns_of
from meshsweep.trainers.megatron.flags import layers_by_stage, layout_flags
from meshsweep.trainers.megatron.parsing import SWITCHES, arguments_of, column_of, is_fork
from meshsweep.trainers.megatron.settings import SETTINGS
from meshsweep.trainers.megatron.stacks import is_hybrid

_OWN_STAGES = r"pipeline_model_parallel_layout|decoder_(first|last)_pipeline_num_layers|account_for_.*_split"
# These cost too little to matter, belong to a launcher, or get their doubt from the columns.
_SLIGHT = re.compile(
    r"(attention|hidden)_dropout|(no_)?position_embedding(_type)?|use_rotary_position_embeddings|rotary_percent|rope_.*"
    r"|attention_softmax_in_fp32|(no_|apply_)query_key_layer_scaling|fp8_param_gather|moe_router_(dtype|.*group.*)|spec"
    r"|use_precision_aware_optimizer|deepspeed_.*|checkpoint_num_layers|DDP_impl|data_impl|dataset|squared_relu"
    r"|.*(warmup|_path|_dir|_file|_port|_addr|_id)|(local_|node_)?rank|nnodes|nproc_per_node|rdzv_.*|max_restarts|tee|role"
    r"|num_(nodes|gpus)|hostfile|fp4_.*|first_last_layers_bf16|moe_latent_size|fp8_wgrad|openai_gelu|fim_.*"
    r"|.*num_workers|structured_logs.*|abort_on_.*|sync_tp_duplicated_parameters|use_mpi|patch_tokenizer_type"
)
# Where a column is unsettled, so are the columns that follow from it.
_FOLLOWERS = {
    "tp": ("vocab_size", "expert_tp"),
    "pp": ("virtual_stages",),
    "virtual_stages": ("pp_schedule",),
    "hidden_size": ("head_dim",),
    "dtype": ("attention", "grad_dtype"),
}
_NEEDED = {
    **{"num_hidden_layers": "num-layers", "hidden_size": "hidden-size", "num_attention_heads": "num-attention-heads"},
    **{"seq_len": "seq-length", "micro_batch_size": "micro-batch-size"},
}
# Each run of a sweep gets its own values for these, or must not touch what they name.
_OF_A_SWEEP = re.compile(
    r"save.*|load|exit_.*|tensorboard_.*|wandb_.*|profile.*|train_(iters|samples)|lr_(decay|warmup).*|eval_.*|finetune"
    r"|overlap_grad_reduce|cross_entropy_fusion_impl|cuda_graph_.*|fp8_param_gather|delay_wgrad_compute|mock_data"
    r"|use_precision_aware_optimizer|nnodes|nproc_per_node|node_rank|" + "|".join(map(key_of, DEPENDENT))
)
_OF_DATA = re.compile(r"token|vocab|merge|data_path")


def _settled_flags(job: Job, reading: Reading) -> dict[str, str]:
    flags = {}
    for key, entry in job.flags.entries.items():
        column, why = column_of(key), entry.unknown
        if column and SWITCHES.fullmatch(key) and entry.text.text == HOLE and entry.text.unknown:
            job.flags.loose.append(entry.text.unknown)
            entry, why = entry._replace(text=entry.text[:0]), entry.key.unknown
        elif column and not (SWITCHES.fullmatch(key) or entry.text):
            why = why or Unknown(f"{entry.key.text} has no value", entry.key.start)
        if not why:
            flags[key] = entry.text.text.strip("\"'")
        elif column and column not in reading.columns:
            reading.unsettled |= dict.fromkeys((column, *_FOLLOWERS.get(column, ())), why)
        if not (column or is_harmless(key.replace("_", "-")) or _SLIGHT.fullmatch(key)):
            reading.doubt(job, key, entry.key.text)
    for key in (
        key for key in flags if re.fullmatch(f"{_OWN_STAGES}|rampup_batch_size|yaml_cfg|.*checkpoint_args", key)
    ):
        reading.doubt(job, key, f"--{key.replace('_', '-')}")
    if "moe_layer_recompute" in flags or re.search(r"\b(moe|shared_experts)\b", flags.get("recompute_modules", "")):
        reading.doubt(job, job.given("moe_layer_recompute", "recompute_modules") or "", "recomputing whole experts")
    return flags


def _tokens_in_vocabulary(job: Job) -> int:
    why = Unknown("the tokenizer decides it", job.place_of(job.given("tokenizer_type", "vocab_file") or ""))
    entry = job.entry("vocab_file")
    if not (entry and entry.text.text.endswith(".json") and (path := job.locate(entry.text))):
        raise Unsettled(why)
    try:
        return len(json.loads(read_text(path, limit_mib=32)))
    except (InputError, ValueError, TypeError, RecursionError):
        raise Unsettled(why) from None


def _zero_stage(job: Job) -> int:
    """DeepSpeed goes by its own config, which a script mostly writes from the same variable as the flag."""
    if job.missing(f"{DEEPSPEED_CONFIG}.") and job.given("zero_stage"):
        return int(job.count("zero_stage", least=0))
    return int(job.count(f"{DEEPSPEED_CONFIG}.zero_optimization.stage", default=0, least=0))


class MegatronJob(JobFormat):
    has_flags = spells_model = True

    def recognizes(self, keys: Collection[str]) -> bool:
        has_model = {"num_layers", "hidden_size", "tensor_model_parallel_size"} & set(keys)
        return bool(has_model and {"micro_batch_size", "batch_size", "global_batch_size"} & set(keys))

    def read(self, job: Job, reading: Reading) -> None:
        job.follow(DEEPSPEED_CONFIG)
        flags, supplied = _settled_flags(job, reading), dict(reading.columns)
        flags |= {
            each.logged_name: str(supplied[each.column])
            for each in SETTINGS
            if each.flag and type(supplied.get(each.column)) is int
        }
        if "vocab_size" not in supplied and not flags.keys() & {"vocab_size", "padded_vocab_size", "pad_vocab_size_to"}:
            reading.take(vocab_size=lambda: _tokens_in_vocabulary(job))
        flags |= {"vocab_size": str(size)} if (size := reading.columns.pop("vocab_size", None)) else {}
        if "deepspeed" in flags and "zero_stage" not in supplied:
            reading.take(zero_stage=lambda: _zero_stage(job))
        if not flags.keys() & {"ffn_hidden_size"} and (why := reading.unsettled.get("hidden_size")):
            reading.unsettled["intermediate_size"] = why
        # Any width will do where the script leaves it open, since the rest of the row does not follow from it.
        row = columns_of(arguments_of({"hidden_size": "1"} | flags, supplied.get("gpus")))
        row["hidden_size"] = row.get("hidden_size") if "hidden_size" in flags else None
        reading.doubts += filter(None, row.pop("doubt", "").split("; "))
        if "global_batch_size" not in flags and reading.unsettled.keys() & {"tp", "pp", "cp"}:
            row.pop("global_batch_size", None)
        row = {
            name: value for name, value in row.items() if value is not None and name not in (*reading.unsettled, "dp")
        }
        reading.columns = row | reading.columns
        for column, flag in _NEEDED.items():
            if column not in reading.columns:
                reading.unsettled.setdefault(column, Unknown(f"the command has no --{flag}", job.program.start))
        reading.doubt_unless(
            job,
            {
                f"{DEEPSPEED_CONFIG}.zero_optimization.offload_{what}.device": ("none",)
                for what in ("optimizer", "param")
            },
        )
        stated = job.entry(f"{DEEPSPEED_CONFIG}.train_micro_batch_size_per_gpu")
        if stated and not stated.unknown and stated.value != row.get("micro_batch_size", stated.value):
            reading.doubts.append("DeepSpeed's config has another micro-batch than the command")

    def habits(self, job: Job, run: Run) -> dict[str, float]:
        return {"deepspeed_zero1": 1} if job.given("deepspeed") else {}

    def tuning(self, job: Job, run: Run) -> tuple[dict[str, Any], dict[str, float]]:
        habits = {"overlap-grad-reduce": "overlaps_zero1", "overlap-param-gather": "overlaps_gather"}
        lacking = [name for name in habits if job.path and not job.given(name)]
        wanted = {name: True for name in lacking if layout_flags(run)[name] and self.can_tune(job)}
        return wanted, {habits[name]: 0 for name in lacking}

    def can_tune(self, job: Job) -> bool:
        return not is_fork(job.keys)

    def open_axes(self, job: Job, run: Run) -> OpenAxes:
        layout = run.layout
        if is_fork(job.keys):
            if job.given("model_parallel_size", "batch_size"):
                return {"recompute": ("none", "full")}
            # DeepSpeed's pipeline works only up to ZeRO 1.
            has_stages = not job.given("no_pipeline_parallel") and layout.zero_stage < 2
            axes: OpenAxes = dict.fromkeys(("tp", "micro_batch_size", *["pp"] * has_stages))
            return axes | {"recompute": sorted({"none", "full", layout.recompute})}
        axes = dict.fromkeys(FREE_AXES)
        # Megatron's FSDP has checkpoints and an environment of its own.
        axes["zero_stage"] = (0, 1) if layout.zero_stage < 2 else (layout.zero_stage,)
        if job.path and job.get("moe_router_dtype", default="") != "fp32":
            axes["dispatcher"] = sorted({"alltoall", "allgather", layout.dispatcher} - {""})
        closed = ["attention", "attention_kernel", "tp_overlap", "cuda_graphs", "fused_loss"] * (
            job.get("transformer_impl", default="") == "local"
        )
        if is_hybrid(run.shape) or any(re.fullmatch(_OWN_STAGES, key) for key in job.keys):
            closed += ["pp", "virtual_stages", "pp_schedule"]
        return {name: values for name, values in axes.items() if name not in closed}

    def rules(self, job: Job, run: Run) -> Sequence[Rule]:
        def has_even_stages(other: Run) -> bool:
            return not changed_axes(run, other) & {"pp", "virtual_stages"} or (
                len(set(layers_by_stage(other))) == 1 and not (other.shape.mtp_layers and other.layout.pp > 1)
            )

        ramp = job.entry("rampup_batch_size")
        sizes = [size for size in ramp.value[:2] if type(size) is int] if ramp and type(ramp.value) is tuple else []
        return [
            # Uneven stages need a flag whose value must be quoted, which a script's variables would undo.
            *[Rule("a script's pipeline stages must have equally many layers", has_even_stages)] * bool(job.path),
            Rule(
                "dp x micro_batch_size must divide each batch of the ramp",
                lambda other: all(size % (other.layout.dp * other.layout.micro_batch_size) == 0 for size in sizes),
            ),
            Rule("the vocabulary's padding must stay", lambda other: padding(job, run, other) is not None),
        ]

    def changes(self, job: Job, old: Run, new: Run, gpu_model: str) -> dict[str, Any]:
        return flag_changes(job, old, new, gpu_model)

    def checkpoint_remark(self, job: Job, old: Run, new: Run) -> str:
        axes = changed_axes(old, new)
        is_recut = axes & {"tp", "pp", "virtual_stages", "ep", "expert_tp"}
        if is_recut and (is_fork(job.keys) or job.get("ckpt_format", default="") == "torch"):
            return "A checkpoint of the job must be converted first, since it is saved for one tp and pp."
        is_resharded = old.layout.zero_stage and is_recut and not job.given("dist_ckpt_optim_fully_reshardable")
        if is_resharded or "zero_stage" in axes:
            first = ", or first save one with --dist-ckpt-optim-fully-reshardable" * ("zero_stage" not in axes)
            return f"A checkpoint's weights load, but its optimizer state needs converting: use --no-load-optim{first}."
        return ""

    def sweep_options(self, job: Job, run: Run) -> dict[str, Any]:
        if is_fork(job.keys):
            raise InputError("a sweep starts Megatron-LM with today's flags, which this script's fork lacks")
        entries = {key: entry for key, entry in job.flags.entries.items() if not column_of(key)}
        entries = {key: entry for key, entry in entries.items() if not _OF_A_SWEEP.fullmatch(key)}
        # A tokenizer whose file is unknown cannot start, and without one the data cannot be read.
        if any(entry.unknown for key, entry in entries.items() if _OF_DATA.search(key)):
            entries = {key: entry for key, entry in entries.items() if not _OF_DATA.search(key)}
        arguments = []
        for key, entry in entries.items():
            if not (entry.unknown or is_secret(key, entry.text.text)):
                is_path = re.search("path|file|model", key)
                arguments += [
                    entry.key.text,
                    *(str((is_path and job.locate(word)) or word.text) for word in job.flags.words[key]),
                ]
        name = job.program.text
        script = job.locate(job.program) or (name if name.startswith("/") else f"/path/to/{name.rpartition('/')[2]}")
        return {
            "script": str(script) if HOLE not in str(script) else "/path/to/pretrain_gpt.py",
            "arguments": arguments,
        }
