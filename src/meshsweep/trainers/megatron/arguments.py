"""A user's own `arguments` for Megatron-LM: which are refused, and which put a row in doubt."""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from meshsweep.trainers.megatron.settings import SETTINGS

DATA_SOURCES = frozenset(
    {"data-path", "data-args-path", "train-data-path", "valid-data-path", "test-data-path", "per-split-data-args-path"}
)
TOKENIZER = frozenset({"tokenizer-type", "tokenizer-model", "vocab-file", "merge-file"})

# The patterns of all the tables match a whole name, without its `--`, `--no-` or `--disable-`.
_CONTROLLED = {each.column: each.pattern for each in SETTINGS}

# What else an argument is known to change.
_CHANGES = {
    "the model": r"spec|transformer-impl|mtp-num-layers|(is-)?hybrid-(model|.*pattern)|heterogeneous-layers-.*"
    r"|experimental-attention-variant|linear-attention-.*|attention-output-gate|attn-logit-softcapping|qk-l2-norm"
    r"|qk-clip|squared-relu|openai-gelu|apply-residual-connection-post-layernorm|enable-(mhc|hyper)-connections"
    r"|wide-residual|position-embedding(-type)?|use-rotary-position-embeddings|rotary-percent|rope-freq"
    r"|(attention|hidden)-dropout|moe-(latent-size|shortcut-connection|num-hash-layers)",
    "where tokens go": r"moe-(expert(-rank)?-capacity-factor|router-(num-groups|group-topk))",
    "the precision": r"fp4-.*|fp8-(param-gather|wgrad|output-proj|dot-product-attention|multi-head-attention)"
    r"|first-last-layers-bf16|te-precision-config-file|kitchen-.*|use-kitchen.*|cross-entropy-mxfp8-grad"
    r"|fp32-residual-connection|fp16-lm-cross-entropy|attention-softmax-in-fp32|apply-query-key-layer-scaling"
    r"|bf16-reduced-precision-matmul|use-precision-aware-optimizer|ddp-.*fp32(-local)?-accumulation"
    r"|(exp-avg(-sq)?|(megatron-fsdp-)?main-params|output-logit|moe-(router|dispatch-fwd|combine-bwd))-dtype",
    "what is trained": r"optimizer|freeze-.*|skip-train|perform-rl-step",
    "the work in a step": r"sft|use-varlen-dataset|sequence-packing-scheduler|dataloader-inter-document-masking"
    r"|reset-attention-mask",
    "what the GPU holds": r"optimizer-cpu-offload|cpu-offloading-num-layers|fine-grained-activation-offloading",
}
# Megatron has a thousand arguments and gains more with each release, so any that is not listed here gives a doubt.
_HARMLESS = {
    "data": "|".join(sorted(DATA_SOURCES | TOKENIZER)) + r"|split|mock-data|(.*-)?tokenizer-.*|tiktoken-.*"
    r"|trust-remote-code|(data|object-storage)-cache-path|per-dataset-sequences-path|mid-level-dataset-surplus"
    r"|dataloader-(type|fast-cache-load|defer-npy-index-mmap)|num-(workers|dataset-builder-threads)|mmap-bin-files"
    r"|data-sharding|pin-memory|persistent-workers|create-attention-mask-in-dataloader|eod-mask-loss"
    r"|reset-position-ids|allow-ambiguous-pad-tokens",
    "constants that cost nothing": r"rotary-(base|interleaved|scaling-factor|seq-len-interpolation-factor)|yarn-.*"
    r"|use-rope-scaling|rope-(type|scaling-factor)|original-max-position-embeddings|mscale(-all-dim)?"
    r"|.*norm-epsilon|apply-layernorm-1p|glu-linear-offset|activation-func-clamp-value|fp8-(margin|interval|amax-.*)"
    r"|moe-((aux|z)-loss-coeff|router-(load-balancing-type|topk-scaling-factor|pre-softmax))"
    r"|moe-router-(enable-expert-bias|bias-update-rate)",
    "initialization": r"seed|(embedding-)?init-method-.*|data-parallel-random-init|use-cpu-initialization"
    r"|init-model-with-meta-device|te-rng-tracker",
    "the optimizer's settings": r"train-(iters|samples|tokens)|(min-|decoupled-(min-)?)?lr(-.*)?|.*weight-decay.*"
    r"|adam-.*|clip-grad|(initial-|min-)?loss-scale(-window)?|hysteresis|calculate-per-token-loss|.*opt-param-scheduler",
    "logs and checks": r"log(ging)?-.*|(tensorboard|wandb|timing-log|app-tag|otel|flight-recorder)-.*|one-logger.*"
    r"|profile(-.*)?|.*pytorch-profiler.*|record-(shapes|memory-history)|memory-snapshot-path|nvtx-ranges"
    r"|.*straggler.*|moe-per-layer-logging|barrier-with-level-1-timing|check-(for|weight|optimizer)-.*|rerun-mode"
    r"|eval-.*|exit-.*|enable-ft-package",
    "checkpoints": r"(save|load|async|dist-ckpt|ckpt|non-persistent)(-.*)?|pretrained-checkpoint|finetune"
    r"|use-(dist-ckpt|persistent-ckpt-worker)|auto-detect-ckpt-format",
    "kernels": r".*-fusion(-.*)?|persist-layer-norm|jit-fuser|flash-attention-version|fused-residual-rmsnorm"
    r"|use-(te-activation-func|transformer-engine-op-fuser|mcore-models)|moe-grouped-gemm|enable-experimental"
    r"|moe-router-padding-for-.*|.*cuda-graph(-.*)?|manual-gc(-.*)?|empty-unused-memory-level|deterministic-mode",
    "communication": r"(tp-comm|ddp|fsdp|align|distributed|nccl|high-priority|overlap|ep-overlap)-.*"
    r"|use-(nccl-ub|sharp|tp-pp-dp-mapping|ring-exchange-p2p)|sharp-enabled-group|gloo-process-groups"
    r"|symmetric-registration|suggested-communication-unit-size|pipeline-model-parallel-comm-backend"
    r"|microbatch-group-size-per-virtual-pipeline-stage|(delay|defer-embedding)-wgrad-compute|wgrad-deferral-limit"
    r"|moe-(shared-expert-overlap|.*-num-(sms|blocks).*)",
}
# Older spellings of `--position-embedding-type rope`.
_WITH_ROPE: dict[str, list[str]] = {"use-rotary-position-embeddings": [], "no-position-embedding": []}
# Megatron's defaults, which a user may spell out.
_DEFAULTS = {"optimizer": ["adam"], "transformer-impl": ["transformer_engine"], "rotary-percent": ["1"]}


class Argument(NamedTuple):
    name: str  # without its dashes; empty for words that come before any flag
    values: list[str]
    words: list[str]  # as it was given

    def key_in(self, table: Mapping[str, str]) -> str:
        name = re.sub(r"^(no|disable)-", "", self.name)
        return next((key for key, pattern in table.items() if re.fullmatch(pattern, name)), "")


def parsed(words: Sequence[str]) -> list[Argument]:
    arguments = [Argument("", [], [])]
    for word in words:
        if word.startswith("--"):
            name, *values = re.split(r"[=\s]", word[2:], maxsplit=1)
            arguments.append(Argument(name.replace("_", "-"), values, [word]))
        else:
            arguments[-1].values.append(word)
            arguments[-1].words.append(word)
    return [argument for argument in arguments if argument.words]


def values_by_name(words: Sequence[str]) -> dict[str, list[str]]:
    return {argument.name: argument.values for argument in parsed(words)}


def controlled_column(name: str) -> str:
    """The column that a flag would change, if there is one."""
    return Argument(name, [], []).key_in(_CONTROLLED)


def is_harmless(name: str) -> bool:
    return bool(Argument(name, [], []).key_in(_HARMLESS)) and not Argument(name, [], []).key_in(_CHANGES)


def check_depths(words: Sequence[str]) -> None:
    for argument in parsed(words):
        if argument.name == "mtp-num-layers" and not re.fullmatch(r"\d{1,2}", " ".join(argument.values)):
            raise ValueError("--mtp-num-layers takes one whole number")


def is_same_value(first: Sequence[str], second: Sequence[str]) -> bool:
    """Numbers may be spelled in any way."""

    def read(values: Sequence[str]) -> list[float | str]:
        return [float(value) if re.fullmatch(r"\d+\.?\d*(e-?\d+)?", value) else value for value in values]

    return read(first) == read(second)


def doubts_about(words: Sequence[str], ours: Mapping[str, Sequence[str]]) -> list[str]:
    """`ours` has the flags that the run gets without any arguments. Repeating one of them changes nothing."""
    doubts, usual = [], {**_DEFAULTS, **ours}
    usual |= _WITH_ROPE if ours.get("position-embedding-type") == ["rope"] else {}
    for argument in parsed(words):
        if argument.name in usual and is_same_value(argument.values, usual[argument.name]):
            continue
        # A run that is already measured may have an argument that planning refuses.
        if what := argument.key_in(_CHANGES) or argument.key_in(_CONTROLLED):
            doubts.append(f"the row cannot describe --{argument.name}, which changes {what}")
        elif argument.name and not argument.key_in(_HARMLESS):
            doubts.append(f"the row cannot describe --{argument.name}, which may change the model or the precision")
    return list(dict.fromkeys(doubts))
