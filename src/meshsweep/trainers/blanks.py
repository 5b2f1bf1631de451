"""The marks that stand, in an exported job, for what only its user can say."""

import re
from collections.abc import Iterable

PREFIX = "FILL_IN_"
# It must suit both grep and Python's `re`.
PATTERN = f"{PREFIX}[A-Z][A-Z_]*"
HINTS: dict[str, str] = {}


def _blank(name: str, hint: str) -> str:
    HINTS[PREFIX + name] = hint
    return PREFIX + name


STEPS = _blank("STEPS", "the number of training steps")
LEARNING_RATE = _blank("LEARNING_RATE", "the peak learning rate, such as 0.0003")
WARMUP_STEPS = _blank("WARMUP_STEPS", "the steps over which the learning rate rises")
CHECKPOINT_STEPS = _blank("CHECKPOINT_STEPS", "the steps between two checkpoints")
AUX_LOSS = _blank("AUX_LOSS", "the weight of the loss that balances the experts, such as 0.01")
ROPE_THETA = _blank("ROPE_THETA", "the model's RoPE base, which the row does not know")
NORM_EPS = _blank("NORM_EPS", "the epsilon of the model's norms, such as 0.00001, which the row does not know")
# The marks above stand for numbers, and those below for text.
_NUMBERS = tuple(HINTS)
OF_CONSTANTS = (ROPE_THETA, NORM_EPS)

TOKENIZER = _blank("TOKENIZER", "the folder of a Hugging Face tokenizer that fits the model's vocabulary")
DATA_PREFIX = _blank("DATA_PREFIX", "the path of your tokenized data, without .bin or .idx")
DATA_FOLDER = _blank("DATA_FOLDER", "the folder of your tokenized data, whose tokenizer has the model's vocabulary")
DATASET = _blank("DATASET", "c4; or c4_test with a line dataset_path below it, for a folder of your own texts")
DATA_FILES = _blank("DATA_FILES", "c4, or a pattern of JSON Lines files with a text field")
WEIGHTS = _blank("WEIGHTS", "the model's folder, or its id on the Hugging Face hub")
TEXTS = _blank("TEXTS", "a .jsonl, .parquet or .txt file, or a dataset of the hub, with a text or a messages field")
PRETRAIN_GPT = _blank("PRETRAIN_GPT", "the path of Megatron-LM's pretrain_gpt.py")
PRETRAIN_HYBRID = _blank("PRETRAIN_HYBRID", "the path of Megatron-LM's pretrain_hybrid.py")
RUN_TRAIN = _blank("RUN_TRAIN", "the path of nanotron's run_train.py")
TORCHTITAN = _blank("TORCHTITAN", "the folder of torchtitan's repository")
COMMAND = _blank("COMMAND", "your command; config.yaml has the model and the layout")
REVIEW = _blank("REVIEW", "these are the benchmark's files; give them real data and checkpoints, and delete this line")
MODEL = _blank(
    "MODEL",
    "export again with --model; or check RoPE's scaling, activation, router and layer order, and delete this line",
)
TIME_LIMIT = _blank("TIME_LIMIT", "the job's time limit")


def with_bare_numbers(text: str) -> str:
    """TOML and Python quote a mark, and the number that replaces it must not be quoted."""
    return re.sub(rf"""(["'])({"|".join(_NUMBERS)})\1""", r"\2", text)


def marks_in(lines: Iterable[str]) -> list[tuple[int, str]]:
    """Each mark in the lines, as (line number, mark)."""
    return [(number, mark) for number, line in enumerate(lines, 1) for mark in re.findall(PATTERN, line)]
