"""A run's settings from the first lines of torchtitan's log."""

import math
import re

from meshsweep.logs.undescribed import PARTLY_FP8, UNKNOWN_EXPERTS, undescribed
from meshsweep.spec.run import Row
from meshsweep.trainers.torchtitan import logged_model

_BETWEEN_RUNS = ("Starting job:", "step:  1 ", "Training completed")
KEYWORDS = (
    *(b"Trainer is initialized", b"device mesh with", b"Applied ", b"Using pipeline schedule", b"Compiling each"),
    *(b"loat8", b"MXFP8", b"MXLinear", b"MX training", b"NVFP4", b"use dynamic", b"Async TP", b"parameter count"),
    b"LoRA training",
    *(words.encode() for words in _BETWEEN_RUNS),
    *logged_model.KEYWORDS,
)
SCHEDULES = {
    "1f1b": "1F1B",
    "gpipe": "GPipe",
    "interleaved": "Interleaved1F1B",
    "zero_bubble": "InterleavedZeroBubble",
}
_SCHEDULES = {theirs: ours for ours, theirs in SCHEDULES.items()}
_ASYNC_TP = r"Async TP is enabled|Applied .*Async Tensor Parallelism"
# The first that matches counts. A release that names no recipe has only tensorwise scaling.
_LINEAR_RECIPES = (
    r"(?:Float8|MX) training active with recipe (\w{1,40})",
    r"Converted modules to use dynamic (\w{1,40}) quant",
    r"(?:Swapped|Converted .*) to (MX)(?:FP8)?Linear",
    r"(Float8) (?:tensorwise scaled )?training active",
    r"Swapped to (Float8)Linear",
)
_SIGNS_OF_EXPERTS = re.compile(
    r"parameter count: .*sparse [1-9]|Building (?:\w+\.)?(?:llama4|deepseek|gpt_oss)"
    r"|Converted (?:MoE|GroupedExperts)|moe_enabled(?:=True|\": true)"
)


def _mesh(text: str) -> dict[str, int]:
    """The degrees of the last mesh, in either of the forms that torchtitan has printed."""
    lines = re.findall(r"device mesh with (?:parallelism: (pp=.*)|(\[.*?\]), (\[[\d, ]*\]))", text)
    if not lines:
        return {}
    listed, names, sizes = lines[-1]
    pairs = re.findall(r"(\w+)=([1-9]\d{0,8})", listed) or zip(
        re.findall(r"\w+", names), re.findall(r"[1-9]\d{0,8}", sizes), strict=False
    )
    return {"pp": 1} | {name: int(size) for name, size in pairs}


def _last_run(text: str) -> str:
    """FP8 and experts are announced only where they are used, so an earlier run's lines must not count."""
    before_mesh = text[: max(0, text.rfind("device mesh with"))]
    return text[max(0, *(before_mesh.rfind(words) for words in _BETWEEN_RUNS)) :]


def _expert_layout(mesh: dict[str, int]) -> Row:
    """Without expert parallelism, tensor parallelism cuts the experts too."""
    # The older form has only the share of ep that comes from dp_shard. The rest is cp, and tp unless it cuts experts.
    ep = mesh.get("dp_shard_in_ep", 1) * mesh.get("cp", 1) if "dp_shard_mod_ep" in mesh else mesh.get("ep", 1)
    return {"ep": ep, "expert_tp": mesh.get("etp", 1) if ep > 1 else mesh.get("tp", 1)}


def _fp8(text: str, has_experts: bool) -> tuple[Row, dict[str, object]]:
    """Linear layers and experts are converted apart, each with a recipe of its own."""
    linear = next((found[-1] for pattern in _LINEAR_RECIPES if (found := re.findall(pattern, text))), "")
    of_experts = re.findall(r"Converted (?:MoE layers|GroupedExperts).* dynamic (?:float8 )?(\w{1,40}) quant", text)
    names = [name.lower() for name in (linear, *of_experts[-1:]) if name]
    if any("fp4" in name for name in names) or "NVFP4Linear" in text:
        return {}, {"FP4": True}
    if not names:
        return {}, {}
    recipes = ["mxfp8" if name.startswith("mx") else "rowwise" if "rowwise" in name else "tensorwise" for name in names]
    doubts: dict[str, object] = {
        f"the FP8 recipe {name}": not re.fullmatch(r"tensorwise|rowwise\w*|float8|mx(?:fp8\w*)?", name)
        for name in names
    }
    return {"fp8": recipes[0]}, doubts | {
        PARTLY_FP8: not linear or "gw_hp" in linear or (has_experts and not of_experts),
        "two FP8 recipes": len(set(recipes)) > 1,
    }


def torchtitan_settings(text: str) -> Row:
    text = _last_run(text)
    row: Row = {}
    if batches := re.findall(
        r"global batch size (\d+), (?:gradient accumulation steps \d+, )?sequence length (\d+)", text
    ):
        row["global_batch_size"], row["seq_len"] = map(int, batches[-1])
    elif budgets := re.findall(r"(\d+) tokens per train step, .*?context length ([1-9]\d*)", text):
        tokens, row["seq_len"] = map(int, budgets[-1])
        row |= {} if tokens % row["seq_len"] else {"global_batch_size": tokens // row["seq_len"]}
    if mesh := _mesh(text):
        shards = math.prod(size for name, size in mesh.items() if name == "dp" or name.startswith("dp_shard"))
        replicas, cp = mesh.get("dp_replicate", 1), mesh.get("cp", 1)
        row |= {"dp": replicas * shards, "tp": mesh.get("tp", 1), "pp": mesh["pp"], "cp": cp}
        row |= {"zero_stage": 3 if shards * cp > 1 else 0}
        row |= {"zero_group_size": shards * cp} if replicas > 1 and shards * cp > 1 else {}
        # Releases that count batches in tokens have Ulysses too, and do not say which they use.
        row |= {"cp_mode": "ring"} if cp > 1 and "tokens per train step" not in text else {}
        row |= {"tp_overlap": True} if row["tp"] > 1 and re.search(_ASYNC_TP, text) else {}
    if "Compiling each TransformerBlock" in text:
        row["compile"] = True
    if modes := re.findall(r"Applied (full|selective)\w* activation checkpointing", text, re.IGNORECASE):
        row["recompute"] = modes[-1].lower()
    elif policies := re.findall(r"Applied (Full|Default)ActivationRematConfig", text):
        row["recompute"] = "full" if policies[-1] == "Full" else "selective"
    if counts := re.findall(r"Applied (?:FirstLayersRematConfig to|recomputation to .* the first) (\d{1,6})", text):
        row |= {"recompute": "full", "recompute_layers": max(map(int, counts))}
    row |= {"offload": "all"} if "Applied CPU Offloading" in text else {}
    if adapters := re.findall(r"LoRA training active with rank=(\d{1,6})(.*)", text):
        has_all = re.search(r"all supported|w13|w2", adapters[-1][1])
        row |= {"lora_rank": int(adapters[-1][0]), "lora_targets": "all" if has_all else "attention"}
    schedules = re.findall(r"Using pipeline schedule (\w+) with (\d+) microbatches and (\d+) stages", text)
    schedule, micro_batches, stages = schedules[-1] if schedules else ("1F1B", 1, 0)
    if schedules and mesh and schedule in _SCHEDULES:
        row |= {"pp_schedule": _SCHEDULES[schedule], "virtual_stages": max(1, int(stages) // mesh["pp"])}
    if mesh and (schedules or mesh["pp"] == 1) and (sizes := re.findall(r"local batch size (\d+)", text)):
        row["micro_batch_size"] = max(1, int(sizes[-1]) // max(1, int(micro_batches)))
    elif mesh and (schedules or mesh["pp"] == 1) and (sizes := re.findall(r"(\d+) tokens per DP rank", text)):
        samples, rest = divmod(int(sizes[-1]), max(1, int(micro_batches) * row.get("seq_len", 0)))
        row |= {"micro_batch_size": samples} if samples and not rest and row.get("seq_len") else {}
    model, doubts = logged_model.logged_model(text, row.get("seq_len", 0))
    # A DeepSeek whose arguments were read may have only dense layers.
    has_signs = "kv_lora_rank" not in model and _SIGNS_OF_EXPERTS.search(text)
    has_experts = bool("num_experts" in model or mesh.get("ep", 1) > 1 or "dp_shard_mod_ep" in mesh or has_signs)
    is_unknown = has_experts and "num_experts" not in model
    fp8, fp8_doubts = _fp8(text, has_experts)
    row |= ({} if is_unknown else model) | fp8 | (_expert_layout(mesh) if has_experts and mesh else {})
    doubts |= fp8_doubts | {
        UNKNOWN_EXPERTS: is_unknown,
        "whether tp cuts the experts": "dp_shard_mod_ep" in mesh and mesh.get("tp", 1) > 1,
        f"the pipeline schedule {schedule}": schedule not in _SCHEDULES,
    }
    return row | ({"doubt": doubt} if (doubt := undescribed(doubts)) else {})
