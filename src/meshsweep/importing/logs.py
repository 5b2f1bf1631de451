"""A log as a row: its verdict, its speed, and what it says of its own settings."""

import contextlib
import re
from collections.abc import Sequence
from pathlib import Path

from meshsweep.errors import InputError
from meshsweep.parse.steps import read_steps
from meshsweep.parse.streams import line_blocks, without_colour
from meshsweep.parse.timing import summarize_steps
from meshsweep.parse.verdict import read_verdict
from meshsweep.spec.run import Row
from meshsweep.spec.status import Verdict

_HEAD_BLOCKS = 8
_STEPS_OF_AN_EXCERPT = 4
_IN_NAME = {
    **{axis: axis for axis in ("dp", "tp", "pp", "cp")},
    **dict.fromkeys(("mbz", "mbs"), "micro_batch_size"),
    **dict.fromkeys(("bapr", "acc"), "batch_accumulation_per_replica"),
    "seq": "seq_len",
    "zero": "zero_stage",
}
_MEGATRON_COUNTS = {
    "num_layers": "num_hidden_layers",
    "ffn_hidden_size": "intermediate_size",
    "kv_channels": "head_dim",
    "seq_length": "seq_len",
    "data_parallel_size": "dp",
    "tensor_model_parallel_size": "tp",
    "pipeline_model_parallel_size": "pp",
    "context_parallel_size": "cp",
    **{name: name for name in ("hidden_size", "num_attention_heads", "micro_batch_size", "global_batch_size")},
}


def layout_in_name(name: str) -> Row:
    """From `dp-2_tp-4_pp-1_mbz-2` or `dp8_tp1_pp1_acc16_mbs2`."""
    found = re.findall(rf"(?<![a-z])({'|'.join(_IN_NAME)})-?(\d{{1,7}})(?!\d)", name.lower())
    return {_IN_NAME[short]: int(value) for short, value in found if int(value) or short == "zero"}


def timing(steps: Sequence[Row]) -> Row:
    """Without the warm-up: a third of the logged steps, from 1 to 3."""
    warmup = min(3, max(1, len(steps) // 3))
    timed: list[Row] = [step | {"phase": "timed" if index >= warmup else "warmup"} for index, step in enumerate(steps)]
    if row := summarize_steps(timed):
        rates = sorted(step["tok/s/gpu"] for step in steps[warmup:] if step.get("tok/s/gpu"))
        return row | ({"logged_tok/s/gpu": rates[len(rates) // 2]} if rates else {})
    # A trainer that logs only its throughput is summarised by the time of one token.
    row = summarize_steps([step | {"step_time_s": step.get("tok/s/gpu") and 1 / step["tok/s/gpu"]} for step in timed])
    return row | {"tok/s/gpu": 1 / row.pop("step_time_s")} if row else {}


def _megatron_settings(head: str) -> Row:
    given = dict(re.findall(r" (\w+) \.{3,} (\S+)", head))
    row: Row = {new: int(given[name]) for name, new in _MEGATRON_COUNTS.items() if given.get(name, "").isdigit()}
    if not row.get("hidden_size"):
        return {}

    def is_on(*names: str) -> bool:
        return any(given.get(name) == "True" for name in names)

    vocabulary = re.search(r"padded vocab .*?new size: (\d+)", head)
    recompute = given.get("recompute_granularity", "None").replace("None", "none")
    stage = given.get("zero_stage", "").partition(".")[0]
    return row | {
        "family": "llama" if is_on("swiglu") else "gpt",
        "vocab_size": int(vocabulary[1]) if vocabulary else None,
        "num_key_value_heads": int(given["num_query_groups"]) if is_on("group_query_attention") else None,
        "tie_word_embeddings": not is_on("untie_embeddings_and_output_weights"),
        "dtype": "bf16" if is_on("bf16") else "fp16" if is_on("fp16") else "fp32",
        "tp_mode": "reduce_scatter" if is_on("sequence_parallel") else "all_reduce",
        "zero_stage": int(stage) if is_on("deepspeed") and stage.isdigit() else int(is_on("use_distributed_optimizer")),
        "recompute": "full"
        if is_on("checkpoint_activations")
        else recompute
        if recompute in ("full", "selective")
        else "none",
        "attention": "flash" if is_on("use_flash_attn") or given.get("attention_backend") else "plain",
    }


def _torchtitan_settings(head: str) -> Row:
    mesh = re.search(r"parallelism: pp=(\d+), dp_replicate=(\d+), dp_shard=(\d+), cp=(\d+), tp=(\d+)", head)
    batch = re.search(r"global batch size (\d+), gradient accumulation steps \d+, sequence length (\d+)", head)
    row: Row = {"global_batch_size": int(batch[1]), "seq_len": int(batch[2])} if batch else {}
    if mesh:
        pp, replicas, shards, cp, tp = map(int, mesh.groups())
        row |= {"dp": replicas * shards, "tp": tp, "pp": pp, "cp": cp, "zero_stage": 3 if shards * cp > 1 else 0}
    return row


def read_log(path: Path) -> Row | None:
    """None for a file that shows neither a step nor a failure. Of several runs in a file, the last counts."""
    verdict = read_verdict(path)
    steps: list[Row] = []
    with contextlib.suppress(InputError):
        for step in read_steps(path):
            steps = steps if steps and steps[-1]["run"] == step["run"] else []
            steps.append(step)
    if not steps and not verdict.cause:
        return None
    if verdict.status == "running" and len(steps) > _STEPS_OF_AN_EXCERPT:
        # Nothing is running any more. Either the log was copied early or the job was killed, and its speed stands.
        verdict = Verdict("completed", evidence=f"the log shows no ending, but {len(steps)} steps")
    blocks = (block for block, _ in zip(line_blocks(path), range(_HEAD_BLOCKS), strict=False))
    head = without_colour(b"".join(blocks)).decode(errors="replace")
    row = layout_in_name(path.name) | _torchtitan_settings(head) | _megatron_settings(head) | timing(steps)
    row |= {"run_name": path.name.removesuffix(".gz").rpartition(".")[0] or path.name, **vars(verdict)}
    row["trainer"] = steps[0]["trainer"] if steps else None
    if rate := row.pop("logged_tok/s/gpu", None):
        row["tok/s/gpu"] = rate
    return {name: value for name, value in row.items() if value not in (None, "")}
