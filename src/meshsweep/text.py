"""Reading a file that a person saved."""

from pathlib import Path

from meshsweep.errors import InputError
from meshsweep.files import MIB


def decode(content: bytes, path: Path) -> str:
    """UTF-16 or UTF-8 by its byte-order mark; without one, UTF-8 or else Windows-1252."""
    from ftfy import guess_bytes

    try:
        return guess_bytes(content)[0].removeprefix("\N{ZERO WIDTH NO-BREAK SPACE}")
    except UnicodeDecodeError:
        raise InputError(f"{path}: the file is damaged, or is not text") from None


def read_text(path: Path, limit_mib: int) -> str:
    try:
        with path.open("rb") as stream:
            content = stream.read(limit_mib * MIB + 1)
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {error.strerror}") from None
    if len(content) > limit_mib * MIB:
        raise InputError(f"{path}: larger than the limit of {limit_mib} MiB for this kind of file")
    return decode(content, path)
