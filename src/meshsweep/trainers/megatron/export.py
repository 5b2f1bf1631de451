"""The flags of a real training with Megatron-LM."""

import re
from collections.abc import Sequence

from meshsweep.errors import InputError
from meshsweep.spec.run import Run
from meshsweep.trainers import blanks
from meshsweep.trainers.base import ADAMW, SEQUENCE_BALANCE_LOSS, RealTraining
from meshsweep.trainers.constants import with_marks
from meshsweep.trainers.megatron.arguments import DATA_SOURCES, TOKENIZER, is_same_value, parsed, values_by_name
from meshsweep.trainers.megatron.constants import constant_flags
from meshsweep.trainers.megatron.flags import Flags, as_words

_OF_A_BENCHMARK = r"mock-data|profile(-.*)?|.*pytorch-profiler.*"
_LENGTH = "train-(iters|samples)"
# Megatron refuses these beside --train-iters.
_SCHEDULE_IN_SAMPLES = "lr-.*-samples"


def _without(arguments: Sequence[str], pattern: str) -> list[str]:
    return [word for given in parsed(arguments) if not re.fullmatch(pattern, given.name) for word in given.words]


def real_arguments(arguments: Sequence[str], real: RealTraining) -> list[str]:
    """The user's own arguments, with marks for the data and the tokenizer if they name none."""
    replaced = [
        _OF_A_BENCHMARK,
        *[_LENGTH, _SCHEDULE_IN_SAMPLES] * bool(real.steps),
        *["pretrained-checkpoint"] * bool(real.weights),
    ]
    kept = _without(arguments, "|".join(replaced))
    given = values_by_name(kept)
    if not DATA_SOURCES & given.keys():
        if given.get("tokenizer-type") == ["NullTokenizer"]:
            kept = _without(kept, "tokenizer-type")
            del given["tokenizer-type"]
        kept += ["--data-path", blanks.DATA_PREFIX]
    if not TOKENIZER & given.keys():
        kept += ["--tokenizer-type", "HuggingFaceTokenizer", "--tokenizer-model", blanks.TOKENIZER]
    return kept


def _starting_weights(real: RealTraining) -> Flags:
    """Megatron reads the weights only while `--load` has no checkpoint, and starts the optimizer and schedule anew."""
    if real.weights and real.weights.is_hugging_face:
        raise InputError(
            f"--weights: {real.weights.path} is in Hugging Face's format, which pretrain_gpt.py cannot read; "
            "convert it with Megatron-Bridge, or export for torchtitan"
        )
    return {"pretrained-checkpoint": real.weights and real.weights.path}


def real_flags(flags: Flags, arguments: Sequence[str], real: RealTraining) -> Flags:
    """A benchmark's flags with its steps, schedule and checkpoints replaced. The user's arguments win over these."""
    shape, names = real.training.run.shape, [argument.name for argument in parsed(arguments)]

    def unless(pattern: str, value: object) -> object:
        return None if any(re.fullmatch(pattern, name) for name in names) else value

    marked = with_marks(real.training.run)
    marks = {"rotary-base": marked.rope_theta, "norm-epsilon": marked.norm_eps}
    optimizer = {
        **{"adam-beta1": ADAMW.beta1, "adam-beta2": ADAMW.beta2, "adam-eps": ADAMW.eps},
        **{"weight-decay": ADAMW.weight_decay, "lr-decay-style": "cosine", "min-lr": 0.0},
    }
    # The balancing loss has weight 0 by default, so a softmax router would drift to the same few experts. DeepSeek-V3
    # is balanced by its router's bias, and has only a small loss within each sequence.
    balancing = "moe-(aux-loss-coeff|router-load-balancing-type)"
    return flags | {
        **{name: unless(name, mark) for name, mark in marks.items() if isinstance(mark, str)},
        **{name: unless(name, value) for name, value in optimizer.items()},
        **_starting_weights(real),
        "train-iters": unless(_LENGTH, real.steps or blanks.STEPS),
        "lr": unless("lr", real.learning_rate or blanks.LEARNING_RATE),
        "lr-warmup-iters": unless("lr-warmup-(iters|samples|fraction)|train-samples", blanks.WARMUP_STEPS),
        **{name: unless(name, flags[name]) for name in ("clip-grad", "seed")},
        "split": unless("eval-.*", flags["split"]),
        "eval-iters": unless("eval-.*|split|(valid|test)-data-path|per-split-data-args-path", 0),
        "eval-interval": unless("eval-interval", 1000),
        "log-interval": unless("log-interval", 10),
        "save": unless("save", "checkpoints"),
        "load": unless("save|load", "checkpoints"),
        "save-interval": unless("(persistent-)?save-interval", blanks.CHECKPOINT_STEPS),
        "no-check-for-nan-in-loss-and-grad": None,
        "moe-router-load-balancing-type": shape.sigmoid_router and unless(balancing, "seq_aux_loss"),
        "moe-aux-loss-coeff": shape.num_experts > 0
        and unless(balancing, SEQUENCE_BALANCE_LOSS if shape.sigmoid_router else blanks.AUX_LOSS),
    }


def notes(run: Run, arguments: Sequence[str]) -> list[str]:
    given = values_by_name(arguments)
    remarks = [
        f"Your {flag} {' '.join(given[flag[2:]])} replaces the model's {' '.join(values)}."
        for flag, *values in as_words(constant_flags(run))
        if not is_same_value(given.get(flag[2:], values), values)
    ]
    if run.layout.fused_loss and given.get("cross-entropy-fusion-impl", ["te"]) != ["te"]:
        remarks.append("Your --cross-entropy-fusion-impl needs more memory than the kernel that is predicted, te.")
    elif run.layout.fused_loss:
        remarks.append("The fused loss needs Transformer Engine 2.19 or newer.")
    return remarks
