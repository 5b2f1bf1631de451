"""The layout of the data files that a run can train on."""

import re
from pathlib import Path

CIFAR_RECORD_BYTES = 1 + 3 * 32 * 32
_NPY_MAGIC = b"\x93NUMPY"


def token_layout(path: Path, token_bytes: int) -> tuple[int, int, int]:
    """Where the tokens start, the bytes of one, and their number. Raises ValueError."""
    with path.open("rb") as stream:
        head = stream.read(1024)
    offset = 0
    if head.startswith(_NPY_MAGIC):
        kind = re.search(rb"'descr': '<[ui]([248])'", head)
        if not kind:
            raise ValueError(f"{path}: expected little-endian integers of 2, 4 or 8 bytes")
        offset, token_bytes = head.index(b"\n", kind.end()) + 1, int(kind[1])
    return offset, token_bytes, (path.stat().st_size - offset) // token_bytes


def cifar_files(folder: Path) -> list[Path]:
    """The training batches of the binary or the Python version, in the folder or just below it. Raises ValueError."""
    for pattern in ("data_batch_?.bin", "data_batch_?", "*/data_batch_?.bin", "*/data_batch_?"):
        if files := sorted(folder.glob(pattern)):
            if any(file.suffix == ".bin" and file.stat().st_size % CIFAR_RECORD_BYTES for file in files):
                raise ValueError(f"{folder}: a data_batch file is cut short")
            return files
    raise ValueError(f"{folder}: no data_batch_1 or data_batch_1.bin is there; unpack CIFAR-10 into it")
