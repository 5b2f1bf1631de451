"""What a log's name and its trainer's first lines say of a run's settings."""

import re
from pathlib import Path

from meshsweep.parse.streams import line_at, line_blocks, line_starts
from meshsweep.spec.run import Row

_KEYWORDS = (b"... ", b"padded vocab", b"parallelism: pp=", b"gradient accumulation steps")
_MOST_LINES = 50_000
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
    "padded_vocab_size": "vocab_size",
    "data_parallel_size": "dp",
    "tensor_model_parallel_size": "tp",
    "pipeline_model_parallel_size": "pp",
    "context_parallel_size": "cp",
    "virtual_pipeline_model_parallel_size": "virtual_stages",
    **{name: name for name in ("hidden_size", "num_attention_heads", "num_key_value_heads")},
    **{name: name for name in ("micro_batch_size", "global_batch_size")},
}


def layout_in_name(name: str) -> Row:
    """From `dp-2_tp-4_pp-1_mbz-2` or `dp8_tp1_pp1_acc16_mbs2`."""
    found = re.findall(rf"(?<![a-z])({'|'.join(_IN_NAME)})-?(\d{{1,7}})(?!\d)", name.lower())
    return {_IN_NAME[short]: int(value) for short, value in found if int(value) or short == "zero"}


def _megatron_settings(text: str) -> Row:
    given = dict(re.findall(r" (\w+) \.{3,} (\S+)", text))

    def count(name: str) -> int | None:
        return int(given[name]) if re.fullmatch(r"\d{1,12}", given.get(name, "")) else None

    def is_on(*names: str) -> bool:
        return any(given.get(name) == "True" for name in names)

    row: Row = {new: count(name) for name, new in _MEGATRON_COUNTS.items() if count(name)}
    if "hidden_size" not in row:
        return {}
    if vocabularies := re.findall(r"padded vocab .*?new size: (\d+)", text):
        row["vocab_size"] = int(vocabularies[-1])
    if is_on("group_query_attention"):
        row["num_key_value_heads"] = count("num_query_groups")
    recompute = "full" if is_on("checkpoint_activations") else given.get("recompute_granularity")
    is_fused = is_on("use_flash_attn") or not re.search("unfused|local", given.get("attention_backend", "unfused"))
    doubts = {
        # Megatron-DeepSpeed writes a list.
        "a mixture of experts": re.search(r"[2-9]|\d\d", given.get("num_experts", "")),
        "latent attention": is_on("multi_latent_attention"),
        "FP8": given.get("fp8", "None") not in ("None", "False"),
    }
    return row | {
        "family": "llama" if is_on("swiglu") else "gpt",
        "tie_word_embeddings": not is_on("untie_embeddings_and_output_weights"),
        "dtype": "bf16" if is_on("bf16") else "fp16" if is_on("fp16") else "fp32",
        "tp_mode": "reduce_scatter" if is_on("sequence_parallel") else "all_reduce",
        "pp_schedule": "interleaved" if row.get("virtual_stages", 1) > 1 else "1f1b",
        "zero_stage": (is_on("deepspeed") and count("zero_stage")) or int(is_on("use_distributed_optimizer")),
        "recompute": recompute if recompute in ("full", "selective") else "none",
        "attention": "flash" if is_fused else "plain",
        "fused_loss": is_on("cross_entropy_loss_fusion"),
        "doubt": "; ".join(f"the row cannot describe {what}" for what, applies in doubts.items() if applies),
    }


def _torchtitan_settings(text: str) -> Row:
    meshes = re.findall(r"parallelism: pp=(\d+), dp_replicate=(\d+), dp_shard=(\d+), cp=(\d+), tp=(\d+)", text)
    batches = re.findall(r"global batch size (\d+), gradient accumulation steps \d+, sequence length (\d+)", text)
    row: Row = dict(zip(("global_batch_size", "seq_len"), map(int, batches[-1]), strict=True)) if batches else {}
    if meshes:
        pp, replicas, shards, cp, tp = map(int, meshes[-1])
        row |= {"dp": replicas * shards, "tp": tp, "pp": pp, "cp": cp, "zero_stage": 3 if shards * cp > 1 else 0}
    return row


def logged_settings(path: Path) -> Row:
    """Where a file holds several runs, each setting is the last that was printed."""
    lines: dict[str, None] = {}
    for block in line_blocks(path):
        for start in line_starts(block, _KEYWORDS):
            line = line_at(block, start)
            lines.pop(line, None)
            lines[line] = None
        lines = dict.fromkeys(list(lines)[-_MOST_LINES:]) if len(lines) > 2 * _MOST_LINES else lines
    text = "\n".join(lines)
    return layout_in_name(path.name) | _torchtitan_settings(text) | _megatron_settings(text)
