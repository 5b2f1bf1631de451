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
from meshsweep.trainers.job_format import JobFormat, OpenAxes, Reading, changed_axes, difference
from meshsweep.trainers.megatron.arguments import controlled_column, is_harmless
from meshsweep.trainers.megatron.columns import columns_of
from meshsweep.trainers.megatron.flags import layers_by_stage, layout_flags
from meshsweep.trainers.megatron.parsing import arguments_of, is_fork
from meshsweep.trainers.megatron.settings import SETTINGS
from meshsweep.trainers.megatron.stacks import is_hybrid
from meshsweep.trainers.megatron.variables import default_variables

_CONFIG = "deepspeed_config"
_OWN_STAGES = r"pipeline_model_parallel_layout|decoder_(first|last)_pipeline_num_layers|account_for_.*_split"
# The columns of the flags that the table of settings lacks, since we never write or refuse them.
_MORE_COLUMNS = {
    "zero_stage": r"zero_stage|deepspeed",
    "num_key_value_heads": r"num_key_value_heads|attention_head_type|num_attention_heads_kv|num_kv_heads",
    "attention": r"use_flash_attn_.*|transformer_impl",
    "family": r"glu_activation|use_rms_norm",
    "cp": "ds_sequence_parallel_size",
    "pp": "no_pipeline_parallel",
    "ep": "moe_expert_parallel_size",
    "num_experts_per_tok": "topk|expert_interval",
    "tie_word_embeddings": "no_tie_embed_logits",
    "global_batch_size": "gas",
    "mtp_layers": "mtp_num_layers",
    "optimizer": r"optimizer|exp_avg(_sq)?_dtype",
    "offload": r"optimizer_cpu_offload|optimizer_offload_fraction|cpu_optimizer|cpu_offloading_num_layers",
    "cuda_graphs": r"(enable|external)_cuda_graph|cuda_graph_impl",
    "ep_overlap": "overlap_moe_expert_parallel_comm",
    "recompute_modules": "recompute_modules",
    "layer_stack": r"hybrid_.*pattern|experimental_attention_variant|(linear|mamba|dsa)_.*|attention_output_gate",
}
# These cost too little to matter, belong to a launcher, or get their doubt from the columns.
_SLIGHT = re.compile(
    r"(attention|hidden)_dropout|(no_)?position_embedding(_type)?|use_rotary_position_embeddings|rotary_percent|rope_.*"
    r"|attention_softmax_in_fp32|(no_|apply_)query_key_layer_scaling|fp8_param_gather|moe_router_(dtype|.*group.*)|spec"
    r"|use_precision_aware_optimizer|deepspeed_.*|checkpoint_num_layers|DDP_impl|data_impl|dataset|squared_relu"
    r"|.*(warmup|_path|_dir|_file|_port|_addr|_id)|(local_|node_)?rank|nnodes|nproc_per_node|rdzv_.*|max_restarts|tee|role"
    r"|num_(nodes|gpus)|hostfile|fp4_.*|first_last_layers_bf16|moe_latent_size|fp8_wgrad|openai_gelu|fim_.*"
)
# A column that is unsettled takes these along.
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
_OF_A_SWEEP = r"save.*|load|exit_.*|tensorboard_.*|wandb_.*|profile.*|train_.*s|lr_(decay|warmup).*|eval_.*|finetune"


def _column_of(key: str) -> str:
    own = (column for column, pattern in _MORE_COLUMNS.items() if re.fullmatch(pattern, key))
    return next(own, "") or controlled_column(key.replace("_", "-"))


def _is_switch(key: str) -> bool:
    """Whether a flag that changes a column takes no value."""
    return bool(
        re.search(r"^(use|no|disable|add|untie|account|enable|overlap|accumulate|recompute_act)", key)
    ) or key in (
        *(
            "bf16",
            "fp16",
            "swiglu",
            "sequence_parallel",
            "group_query_attention",
            "checkpoint_activations",
            "deepspeed",
        ),
        *("qk_layernorm", "multi_latent_attention", "tp_comm_overlap", "grad_reduce_in_bf16", "quick_geglu"),
        *("cross_entropy_loss_fusion", "moe_router_force_load_balancing", "moe_shared_expert_gate", "cpu_optimizer"),
        *("moe_enable_deepep", "moe_layer_recompute", "optimizer_cpu_offload", "attention_output_gate"),
        *("external_cuda_graph", "torch_fsdp2_no_reshard_after_forward", "decrease_batch_size_if_needed"),
    )


def _settled_flags(job: Job, reading: Reading) -> dict[str, str]:
    flags = {}
    for key, entry in job.flags.entries.items():
        column, why = _column_of(key), entry.unknown
        if column and _is_switch(key) and entry.text.text == HOLE and entry.text.unknown:
            job.flags.loose.append(entry.text.unknown)
            entry, why = entry._replace(text=entry.text[:0]), entry.key.unknown
        elif column and not (_is_switch(key) or entry.text):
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
    if job.missing(f"{_CONFIG}.") and job.given("zero_stage"):
        return int(job.count("zero_stage", least=0))
    return int(job.count(f"{_CONFIG}.zero_optimization.stage", default=0, least=0))


class MegatronJob(JobFormat):
    has_flags = True

    def recognizes(self, keys: Collection[str]) -> bool:
        has_model = {"num_layers", "hidden_size", "tensor_model_parallel_size"} & set(keys)
        return bool(has_model and {"micro_batch_size", "batch_size", "global_batch_size"} & set(keys))

    def read(self, job: Job, reading: Reading) -> None:
        job.follow(_CONFIG)
        flags, supplied = _settled_flags(job, reading), dict(reading.columns)
        flags |= {
            each.logged_name: str(supplied[each.column])
            for each in SETTINGS
            if each.flag and type(supplied.get(each.column)) is int
        }
        if "vocab_size" not in supplied and not flags.keys() & {"vocab_size", "padded_vocab_size"}:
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
            job, {f"{_CONFIG}.zero_optimization.offload_{what}.device": ("none",) for what in ("optimizer", "param")}
        )
        stated = job.entry(f"{_CONFIG}.train_micro_batch_size_per_gpu")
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
            axes["dispatcher"] = [each for each in ("alltoall", "allgather", layout.dispatcher) if each]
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
            Rule("the vocabulary's padding must stay", lambda other: _padding(job, run, other) is not None),
        ]

    def changes(self, job: Job, old: Run, new: Run, gpu_model: str) -> dict[str, Any]:
        axes, layout = changed_axes(old, new), new.layout
        before, after = ({name: value or None for name, value in layout_flags(run).items()} for run in (old, new))
        changes = difference(before, after)
        if is_fork(job.keys):
            changes = {name: changes[name] for name in changes if re.fullmatch(r".*-model-parallel-size|micro.*", name)}
            changes |= {"checkpoint-activations": layout.recompute == "full" or None} if "recompute" in axes else {}
            of_config = {"train_micro_batch_size_per_gpu": layout.micro_batch_size}
            of_config["gradient_accumulation_steps"] = layout.batch_accumulation_per_replica
            changes |= {f"{_CONFIG}.{key}": size for key, size in of_config.items() if job.given(f"{_CONFIG}.{key}")}
            changes |= {"deepspeed-activation-checkpointing": None} if layout.recompute == "none" else {}
        else:
            # A switch that did nothing in the old layout may be there already.
            changes |= {"sequence-parallel": after["sequence-parallel"]} if layout.tp > 1 and "tp" in axes else {}
            changes |= {"tp-comm-overlap": after["tp-comm-overlap"]} if "tp" in axes else {}
            changes |= {"moe-grouped-gemm": True} if "moe_act" in str(changes.get("recompute-modules")) else {}
            needed = difference(*(default_variables(run.layout, gpu_model, is_recipe=False) for run in (old, new)))
            changes |= {f"${name}": value for name, value in needed.items() if value}
            axes |= {"virtual_stages"} if "pp" in axes else set()
            # Other spellings of what changes would contradict ours.
            others = (key.replace("_", "-") for key in job.flags.entries if _column_of(key) in axes)
            changes |= {name: after.get(name) for name in others}
        if job.path and not job.given("batch_size") and axes & {"dp", "micro_batch_size"}:
            changes["global-batch-size"] = layout.global_batch_size
        multiple = _padding(job, old, new)
        return changes | ({"make-vocab-size-divisible-by": multiple} if multiple else {})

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
        kept = {key: job.flags.words[key] for key, entry in job.flags.entries.items() if not entry.unknown}
        kept = {key: kept[key] for key in kept if not (_column_of(key) or re.fullmatch(_OF_A_SWEEP, key))}
        # A tokenizer whose file is unknown cannot start, and without one the data cannot be read.
        is_whole = not any(
            e.unknown for key, e in job.flags.entries.items() if re.search("token|vocab|merge|data_path", key)
        )
        kept = {key: kept[key] for key in kept if is_whole or not re.search("token|vocab|merge|data_path", key)}
        kept = {key: kept[key] for key in kept if key_of(key) not in _FROM_LAYOUT}
        arguments = []
        for key, words in kept.items():
            if is_secret(key, job.flags.entries[key].text.text):
                continue
            paths = ((word, job.locate(word) if re.search("path|file|model", key) else None) for word in words)
            arguments += [job.flags.entries[key].key.text, *(str(path or word.text) for word, path in paths)]
        script = job.locate(job.program) or "/path/to/Megatron-LM/pretrain_gpt.py"
        return {"script": job.program.text if job.program.text.startswith("/") else str(script), "arguments": arguments}


# Each run of a sweep gets its own values for these.
_FROM_LAYOUT = (
    *("overlap_grad_reduce", "cross_entropy_fusion_impl", "cuda_graph_modules", "cuda_graph_scope", "fp8_param_gather"),
    *("delay_wgrad_compute", "use_precision_aware_optimizer", "mock_data", "nnodes", "nproc_per_node", "node_rank"),
)


def _padding(job: Job, old: Run, new: Run) -> int | None:
    """The vocabulary is padded to a multiple of this times tp. 0 where it needs no change, and None if none helps."""
    if not job.path or job.given("padded_vocab_size") or old.layout.tp == new.layout.tp:
        return 0
    each = job.count("make_vocab_size_divisible_by", default=128)
    size, entry = old.shape.vocab_size, job.entry("vocab_size")
    # Without the tokenizer's own size, any down to the last multiple is possible.
    least = entry.value if entry and type(entry.value) is int else size - each * old.layout.tp + 1
    if least + -least % (each * new.layout.tp) == size:
        return 0
    multiple, spare = divmod(each * old.layout.tp, new.layout.tp)
    return None if spare else multiple
