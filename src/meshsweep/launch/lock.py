"""One workflow at a time in a results folder. The lock goes with its holder, so a kill leaves nothing to unlock."""

import fcntl
import os
import time

from meshsweep.errors import InputError
from meshsweep.results.tree import Tree

# The ranks of a workflow that was killed take a moment to notice.
PATIENCE_S = 15.0


def try_lock(tree: Tree) -> int | None:
    """The descriptor that now holds the lock, or None if another process holds it."""
    tree.private.mkdir(parents=True, exist_ok=True)
    path = tree.private / "lock"
    # Somebody who may only read the results can still see whether a workflow holds them.
    descriptor = os.open(
        path, os.O_RDONLY if path.exists() and not os.access(path, os.W_OK) else os.O_RDWR | os.O_CREAT, 0o666
    )
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(descriptor)
        return None
    except OSError:
        # Lustre without its flock option has no locks, and refusing would leave no way to run there.
        pass
    return descriptor


def wait_for_lock(tree: Tree, patience_s: float = PATIENCE_S) -> int:
    deadline = time.monotonic() + patience_s
    while (descriptor := try_lock(tree)) is None:
        if time.monotonic() > deadline:
            raise InputError(f"{tree.root}: another workflow is using this folder; wait, or run 'meshsweep cancel'")
        time.sleep(0.2)
    return descriptor
