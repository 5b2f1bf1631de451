"""The traces of a job's ranks, side by side."""

import statistics
from collections.abc import Callable, Sequence
from pathlib import Path

from meshsweep.errors import InputError
from meshsweep.spec.run import Row
from meshsweep.spec.tables.measurements import PHASE_TIMES
from meshsweep.traces.breakdown import breakdown, read_trace


def trace_files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    found = [file for pattern in ("*.json", "*.json.gz") for file in path.rglob(pattern) if file.name[0] != "."]
    return sorted(found)


def read_ranks(paths: Sequence[Path], warn: Callable[[str], None], fail: Callable[[InputError], None]) -> list[Row]:
    """A row a file. Files in one folder are taken for the ranks of one job."""
    jobs: dict[Path, list[Row]] = {}
    spread_out = set()
    for path in paths:
        try:
            trace = read_trace(path)
        except InputError as error:
            fail(error)
            continue
        row = breakdown(trace)
        jobs.setdefault(path.parent, []).append(row)
        if "span_us" not in row:
            warn(f"{path}: the trace holds no kernel and no operator")
        if (trace.world_size or 1) > 1 or trace.rank:
            spread_out.add(path.parent)
    for folder, rows in jobs.items():
        rows.sort(key=lambda row: row["rank"] or 0)
        silent = [row for row in rows if not row.get("communication_us")]
        if silent and folder in spread_out:
            warn(f"{silent[0]['file']}: one of several ranks, yet it shows no communication; its times may mislead")
        _mark_straggler([row for row in rows if row.get("communication_us")])
    return [row for rows in jobs.values() for row in rows]


def _mark_straggler(rows: Sequence[Row]) -> None:
    # The others wait for it inside their collectives, so its own are the shortest.
    times_us: dict[int, list[float]] = {}
    for row in rows:
        times_us.setdefault(row["rank"], []).append(row["communication_us"])
    if len(times_us) > 1:
        last = min(times_us, key=lambda rank: statistics.fmean(times_us[rank]))
        for row in rows:
            row["straggler"] = row["rank"] == last


def per_step(row: Row, steps: int) -> Row:
    """The row with the times of one step in milliseconds. `steps` is used where the trace marks no steps."""
    steps = row.get("steps") or steps
    return row | {f"{name}_ms": row[f"{name}_us"] / steps / 1e3 for name in PHASE_TIMES if f"{name}_us" in row}
