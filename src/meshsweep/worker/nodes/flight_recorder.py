"""Asking NCCL's flight recorder where a hung rank waits. Its Python stack shows little more than `synchronize`."""

import contextlib
import os
import pickle
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

_PIPE_VARIABLE, _DUMP_VARIABLE = "TORCH_NCCL_DEBUG_INFO_PIPE_FILE", "TORCH_FR_DUMP_TEMP_FILE"
DUMP_PREFIX = "flight_recorder_rank_"
_DUMP_WAIT_S = 5.0


@contextlib.contextmanager
def listening() -> Iterator[None]:
    """Ranks that start within this write their record into the current folder when asked."""
    # A shared file system may have no named pipes.
    with tempfile.TemporaryDirectory(prefix="meshsweep-") as folder:
        os.environ.setdefault(_PIPE_VARIABLE, f"{folder}/rank_")
        os.environ.setdefault(_DUMP_VARIABLE, str(Path(DUMP_PREFIX).absolute()))
        # Without it, torch looks at the pipe only every few minutes.
        os.environ.setdefault("TORCH_NCCL_DUMP_ON_TIMEOUT", "1")
        yield


def pending_collectives(ranks: Sequence[int]) -> dict[int, str]:
    """For each rank that answers, a description of the collective in which it waits."""
    waiting = {rank: dump for rank in ranks if (dump := _ask(rank))}
    found: dict[int, str] = {}
    deadline = time.monotonic() + _DUMP_WAIT_S
    while len(found) < len(waiting) and time.monotonic() < deadline:
        time.sleep(0.1)
        for rank in waiting.keys() - found.keys():
            with contextlib.suppress(OSError, EOFError, pickle.UnpicklingError):
                found[rank] = _first_unfinished(pickle.loads(waiting[rank].read_bytes()).get("entries", []))
    return dict(sorted(found.items()))


def _ask(rank: int) -> Path | None:
    """Gives the file that the rank will write, if it is listening."""
    with contextlib.suppress(OSError, KeyError):
        pipe = os.open(f"{os.environ[_PIPE_VARIABLE]}{rank}.pipe", os.O_WRONLY | os.O_NONBLOCK)
        os.write(pipe, b"1\n")
        os.close(pipe)
        return Path(f"{os.environ[_DUMP_VARIABLE]}{rank}")
    return None


def _first_unfinished(entries: Sequence[dict[str, Any]]) -> str:
    def batch_of(entry: dict[str, Any]) -> tuple[str, int]:
        return entry["process_group"][0], entry["p2p_seq_id"]

    # Sends and receives that were posted together are never retired themselves, only the entry that closes them.
    closed = {batch_of(entry) for entry in entries if entry["retired"] and entry["profiling_name"] == "nccl:coalesced"}
    pending = (entry for entry in entries if not entry["retired"])
    entry = next((entry for entry in pending if not (entry["is_p2p"] and batch_of(entry) in closed)), None)
    if not entry:
        return "has finished every collective that it began"
    number = entry["p2p_seq_id"] if entry["is_p2p"] else entry["collective_seq_id"]
    return (
        f"waits in {entry['profiling_name']} {number} of group {entry['process_group'][1]}, on {entry['input_sizes']}"
    )
