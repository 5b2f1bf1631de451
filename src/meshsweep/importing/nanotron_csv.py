"""The results file of nanotron's scaling benchmarks."""

import re
from pathlib import Path

from meshsweep.logs.dialects import number
from meshsweep.spec.models.families import PRESETS
from meshsweep.spec.models.shape import Shape
from meshsweep.spec.run import Row
from meshsweep.table.spreadsheet import read_sheet

_RENAMED = {
    "job_id": "job_id",
    "name": "run_name",
    "nodes": "nnodes",
    "mbs": "micro_batch_size",
    "batch_accum": "batch_accumulation_per_replica",
    "num_layers": "num_hidden_layers",
    "num_heads": "num_attention_heads",
    "num_kv_heads": "num_key_value_heads",
    **{
        name: name
        for name in ("seq_len", "dp", "tp", "pp", "hidden_size", "vocab_size", "zero_stage", "intermediate_size")
    },
}
COLUMNS: dict[str, type] = {
    **dict.fromkeys((*_RENAMED, "gbs"), int),
    **dict.fromkeys(("job_id", "name", "status", "tp_mode", "pp_engine", "dtype", "Total Params"), str),
    **dict.fromkeys(("tok/s/gpu", "mTFLOPs", "mfu"), float),
    **dict.fromkeys(("tie_word_embeddings", "after_pp_fix", "oom_error"), bool),
}
TELLTALES = ("mbs", "batch_accum", "num_layers", "num_heads")
_STATUSES = {"success": "completed", "oom": "oom", "other": "fail"}
_SIZES = ("num_hidden_layers", "hidden_size", "num_attention_heads")


def read_nanotron_csv(path: Path, text: str) -> list[Row]:
    sheet = read_sheet(path, COLUMNS, text).checked()
    sheet.require(*TELLTALES, "hidden_size", "seq_len", "dp", "tp", "pp")
    return [_row(old) for old in sheet.rows]


def _playbook_shape(row: Row) -> tuple[str, Shape] | None:
    shapes = ((name, shape) for name, shape in PRESETS.items() if name.startswith("playbook"))
    return next((pair for pair in shapes if all(getattr(pair[1], size) == row.get(size) for size in _SIZES)), None)


def _row(old: Row) -> Row:
    row = {new: old[name] for name, new in _RENAMED.items() if name in old}
    status = _STATUSES.get(old.get("status", "success" if old.get("tok/s/gpu") else "").lower(), "fail")
    row |= {
        "trainer": "nanotron",
        "family": "llama",
        "status": status,
        "tp_mode": old.get("tp_mode", "").lower() or None,
    }
    row["dtype"] = {"torch.float16": "fp16", "torch.float32": "fp32"}.get(old.get("dtype", ""), "bf16")
    row["pp_schedule"] = "gpipe" if old.get("pp_engine", "").startswith("AllForward") else "1f1b"
    if in_name := re.search(r"_gqa(\d{1,4})", old.get("name", "")):
        row.setdefault("num_key_value_heads", int(in_name[1]))
    row["tie_word_embeddings"] = old.get("tie_word_embeddings")
    # The file has no feed-forward size, and its failed rows lack more.
    if known := _playbook_shape(row):
        name, shape = known
        variants = (
            [f"kv{row['num_key_value_heads']}"]
            if row.get("num_key_value_heads", shape.num_key_value_heads) != shape.num_key_value_heads
            else []
        )
        variants += [f"vocab{row['vocab_size']}"] if row.get("vocab_size", shape.vocab_size) != shape.vocab_size else []
        row["model"] = "-".join([name, *variants])
        row.setdefault("intermediate_size", shape.intermediate_size)
        row["tie_word_embeddings"] = old.get("tie_word_embeddings", shape.tie_word_embeddings)
    else:
        row["model"] = f"llama-{row.get('num_hidden_layers')}x{row.get('hidden_size')}"
        row.setdefault("intermediate_size", _feed_forward_size(row, old))
    if status == "completed":
        row |= {"tok/s/gpu": old.get("tok/s/gpu"), "reported_tflops": old.get("mTFLOPs")}
        if old.get("mfu") and old.get("mTFLOPs"):
            # The file holds the peak only as this ratio, which differs from row to row.
            row |= {"peak_tflops": round(100 * old["mTFLOPs"] / old["mfu"], 2), "peak_source": "imported"}
    row["cause"] = "device_oom" if status == "oom" else None
    row["doubt"] = "; ".join(_doubts(old, row)) or None
    return {name: value for name, value in row.items() if value is not None}


def _feed_forward_size(row: Row, old: Row) -> int | None:
    """Solved from the TFLOP/s and the throughput, whose ratio is nanotron's count of FLOPs per token."""
    if not (old.get("mTFLOPs") and old.get("tok/s/gpu") and all(map(row.get, (*_SIZES, "vocab_size", "seq_len")))):
        return None
    layers, hidden, heads = (row[size] for size in _SIZES)
    per_layer = (old["mTFLOPs"] * 1e12 / old["tok/s/gpu"] / 6 / hidden - row["vocab_size"]) / layers
    attention = 2 * hidden * (1 + row.get("num_key_value_heads", heads) / heads) + 2 * row["seq_len"]
    return max(0, round((per_layer - attention) / 3 / 64) * 64) or None


def _doubts(old: Row, row: Row) -> list[str]:
    samples = old.get("dp", 0) * old.get("mbs", 0) * old.get("batch_accum", 0)
    is_completed = row["status"] == "completed"
    checks = {
        "measured before a pipeline bug was fixed": old.get("pp", 1) > 1 and old.get("after_pp_fix") is False,
        "marked as a success and as out of memory": is_completed and old.get("oom_error"),
        "marked as a success without a throughput": is_completed and not number(str(old.get("tok/s/gpu", ""))),
        "gbs is not dp x mbs x batch_accum": old.get("gbs", samples) not in (samples, samples * old.get("seq_len", 0)),
        "the feed-forward size is unknown": not row.get("intermediate_size"),
    }
    return [doubt for doubt, applies in checks.items() if applies]
