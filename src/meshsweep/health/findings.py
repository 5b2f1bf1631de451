"""From the jobs of a health check to the nodes to stay away from."""

import statistics
from collections.abc import Sequence
from pathlib import Path

from meshsweep.files import write_atomic
from meshsweep.health.jobs import LOCAL_NODE
from meshsweep.launch.launcher import Task
from meshsweep.results.outcome import read_environment, status_row
from meshsweep.spec.run import Row
from meshsweep.spec.tables.csv_files import read_own_csv, to_csv
from meshsweep.spec.tables.measurements import MATMUL_COLUMNS, MATMUL_FILE, NETWORK_COLUMNS, NETWORK_FILE

HEALTH_FILE = "health.csv"
EXCLUDE_FILE = "exclude.txt"
HEALTH_COLUMNS: dict[str, type] = {
    **{"node": str, "check": str, "device": int, "value": float, "unit": str, "share_of_median": float},
    **{"verdict": str, "evidence": str, "rehearsal": bool},
}
# Causes that say nothing about the node.
_NOT_THE_NODES = ("cancelled", "rejected", "preempted")


def _readings(task: Task) -> list[Row]:
    nodes, job = task.nodes or (LOCAL_NODE,), status_row(task.folder, 1)
    check = "matmul" if task.job.matmul else "within node" if len(nodes) == 1 else "between nodes"
    shared = {
        "check": check,
        "unit": "TFLOP/s" if task.job.matmul else "GB/s",
        "rehearsal": read_environment(task.folder).get("rehearsal"),
    }
    if job["status"] != "completed":
        verdict = "unchecked" if job.get("cause", "cancelled") in _NOT_THE_NODES else "failed"
        return [shared | {"node": node, "verdict": verdict, "evidence": job.get("evidence")} for node in nodes]
    if task.job.matmul:
        rows = read_own_csv(task.folder / MATMUL_FILE, MATMUL_COLUMNS)
        return [shared | {"node": nodes[0], "device": row["rank"], "value": row["tflops"]} for row in rows]
    rows = [row for row in read_own_csv(task.folder / NETWORK_FILE, NETWORK_COLUMNS) if row["nnodes"] == len(nodes)]
    return [
        shared | {"node": node, "value": statistics.geometric_mean(row["busbw_gbs"] for row in rows)} for node in nodes
    ]


def judge_readings(readings: Sequence[Row], tolerance: float) -> list[Row]:
    """Each device or node counts with its best reading, so a slow partner or a passing hiccup blames nobody."""
    best: dict[tuple[object, ...], Row] = {}
    for row in sorted(readings, key=lambda row: row.get("value", -1.0 if row.get("verdict") == "unchecked" else 0.0)):
        best[row["check"], row["node"], row.get("device", -1)] = row
    rows = []
    for check in ("matmul", "within node", "between nodes"):
        of_check = [best[key] for key in sorted(key for key in best if key[0] == check)]
        values = [row["value"] for row in of_check if "value" in row]
        for row in of_check:
            if "value" in row:
                # The upper median: of two peers, the faster is the norm.
                share = row["value"] / statistics.median_high(values)
                row = row | {"share_of_median": share, "verdict": "slow" if share < 1 - tolerance else "ok"}
            elif not values:
                # What fails everywhere is the fault of the set-up.
                row = row | {"verdict": "unchecked"}
            rows.append(row)
    return rows


def write_findings(
    tasks: Sequence[Task], down: Sequence[str], excluded: Sequence[str], tolerance: float, folder: Path
) -> str:
    rows = judge_readings([row for task in tasks for row in _readings(task)], tolerance)
    rows += [
        {"node": node, "check": "state", "verdict": "failed", "evidence": "the scheduler has it out of service"}
        for node in down
    ]
    write_atomic(folder / HEALTH_FILE, to_csv(rows, list(HEALTH_COLUMNS)))
    bad = sorted({row["node"] for row in rows if row["verdict"] in ("slow", "failed")} - {LOCAL_NODE} | {*excluded})
    write_atomic(folder / EXCLUDE_FILE, "".join(f"{node}\n" for node in bad))
    return words_on(rows, folder)


def words_on(rows: Sequence[Row], folder: Path) -> str:
    lines = []
    for row in (row for row in rows if row["verdict"] != "ok"):
        where = row["node"] + (f", device {row['device']}" if "device" in row else "")
        how = f"{row['share_of_median']:.0%} of its peers' median" if "share_of_median" in row else row.get("evidence")
        lines.append(f"  {where}: {row['check']} {row['verdict']} ({how})")
    count = len({row["node"] for row in rows})
    head = f"Health of {count} node{'s' * (count != 1)}:" + ("" if lines else " none is slower than its peers.")
    return "\n".join([head, *lines, f"For cluster.exclude_file: {folder / EXCLUDE_FILE}"])
