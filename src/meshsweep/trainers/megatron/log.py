"""The arguments and the memory that Megatron-LM, Megatron-DeepSpeed and Primus print."""

import re
from pathlib import Path

from meshsweep.spec.run import Row
from meshsweep.streams import line_blocks
from meshsweep.trainers.megatron.columns import Arguments, columns_of

# Megatron prints `name ...... value`, and Primus also `name : value (type)`.
_TYPES = ("int", "float", "bool", "str", "list", "tuple", "NoneType")
KEYWORDS = (b"... ", b"padded vocab", *(f" ({name})".encode() for name in _TYPES))
_VALUE = r"\[[-\d, ]*\](?![*+])|\['[\w+', ]*\]|\([-\d, ]*\)|\S+"
_ARGUMENT = re.compile(rf" (\w+) (?:\.{{3,}} ({_VALUE})| *: ({_VALUE}) \((?:{'|'.join(_TYPES)})\))")
_RESERVED_MIB = re.compile(rb"max reserved: (\d{1,12}(?:\.\d+)?)\s")


def megatron_settings(text: str) -> Row:
    given = Arguments((name, dotted or typed) for name, dotted, typed in _ARGUMENT.findall(text))
    if vocabularies := re.findall(r"padded vocab .*?new size: (\d{1,12})", text):
        given["padded_vocab_size"] = vocabularies[-1]
    return columns_of(given)


def peak_reserved_gib(path: Path) -> float:
    """The memory of the rank that reserved the most, or 0 where none says."""
    return max((float(mib) for block in line_blocks(path) for mib in _RESERVED_MIB.findall(block)), default=0) / 1024
