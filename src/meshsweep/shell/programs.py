"""What the few programs print that scripts use to compute a value or a path."""

import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path

from meshsweep.shell.traced import Traced, Unknown

Arithmetic = Callable[[Traced], Traced]
# These change nothing that we follow, and are taken to succeed.
QUIET = frozenset(
    (
        *(":", "true", "echo", "printf", "cat", "mkdir", "touch", "cp", "mv", "rm", "ln", "chmod", "module", "ml"),
        *("conda", "mamba", "pip", "ulimit", "umask", "trap", "wait", "sleep", "date", "tee", "ls", "popd", "shopt"),
    )
)
_NEWLINE = Traced.made("\n")


def output_of(words: Sequence[Traced], given: Traced | None, folder: Path, arithmetic: Arithmetic) -> Traced:
    """`given` is the standard input. The output of any other program is a hole."""
    name, rest = words[0].text, list(words[1:])
    operands = [word for word in rest if not word.text.startswith("-")]
    if name == "echo":
        flags = rest.pop(0).text if rest and re.fullmatch(r"-[neE]+", rest[0].text) else ""
        return Traced.joined(rest, " ") + (Traced() if "n" in flags else _NEWLINE)
    if name in ("cat", "tee") and given is not None and (name == "tee" or not rest):
        return given
    if name == "expr" and all(re.fullmatch(r"-?[1-9]\d*|0|[-+*/%()]", word.text) or word.unknown for word in rest):
        return arithmetic(Traced.joined(rest, " ")) + _NEWLINE
    # Without options or a scale, bc calculates in whole numbers too.
    if name == "bc" and given and not rest and not re.search(r"[^\d\s()*/+-]|\b0\d", given.text):
        return arithmetic(given) + _NEWLINE
    if name == "pwd":
        return Traced.made(f"{folder}\n")
    if name in ("dirname", "basename", "realpath", "readlink") and len(operands) == 1 and not operands[0].unknown:
        path = Path(operands[0].text)
        printed = {"dirname": path.parent, "basename": path.name}.get(name, os.path.normpath(folder / path))
        return Traced.made(f"{printed}\n")
    if name in QUIET - {"cat", "printf", "date", "ls", "tee", "conda", "pip", "mamba"}:
        return Traced()
    return Traced.hole(Unknown(f"it is the output of {name[:40]}, which is not run", words[0].start))
