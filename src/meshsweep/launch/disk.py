"""Whether the results folder can be written."""

import errno
import os
import tempfile
from pathlib import Path

# Enough for a job's inputs and its first lines of log.
_PROBE_BYTES = 2**18


def is_disk_full(error: BaseException | None) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)


def require_room(folder: Path) -> None:
    """Raises OSError on a full disk. Only a write shows that, since a quota is not in the count of free space."""
    with tempfile.TemporaryFile(dir=folder, buffering=0) as probe:
        # Random bytes, which a file system cannot compress. A write that is cut short raises only when it is repeated.
        rest = os.urandom(_PROBE_BYTES)
        while rest:
            rest = rest[probe.write(rest) :]


def why_no_room(folder: Path) -> str:
    """The folder and the system's error if its disk or quota is full, and otherwise an empty string."""
    try:
        require_room(folder)
    except OSError as error:
        return f"{folder}: {error.strerror}" if is_disk_full(error) else ""
    return ""
