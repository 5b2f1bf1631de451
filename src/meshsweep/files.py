"""Writing results so that no reader sees half of one."""

import contextlib
import hashlib
import json
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from meshsweep.errors import InputError

MIB = 2**20
GIB = 2**30


@contextlib.contextmanager
def atomic_path(path: Path) -> Iterator[Path]:
    """Yields a temporary path, which is renamed to `path` if the block succeeds."""
    if path.exists() and not path.is_file():
        # Renaming over a pipe or a device, such as /dev/stdout, would destroy it.
        yield path
        return
    path = path.resolve() if path.is_symlink() else path
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        yield partial
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_atomic(path: Path, content: str | bytes) -> None:
    with atomic_path(path) as partial:
        partial.write_bytes(content.encode() if isinstance(content, str) else content)


def write_json(path: Path, content: Any) -> None:
    write_atomic(path, json.dumps(content, indent=1) + "\n")


def digest(content: Any, length: int) -> str:
    """A short hash of plain data that is the same in every release."""
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:length]


def refuse_to_overwrite(output: Path | None, *inputs: Path) -> None:
    if output and output.exists() and any(path.exists() and output.samefile(path) for path in inputs):
        raise InputError(f"{output}: the output would replace its own input; choose another name")
