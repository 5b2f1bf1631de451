"""A layer benchmark: each tensor-parallel group works through its share of a grid, and appends rows as it goes."""

import gc
import traceback
from collections import Counter
from pathlib import Path

from meshsweep.spec.job import Job
from meshsweep.spec.layer_grid import POINT_COLUMNS, LayerGrid, Point
from meshsweep.spec.models.blocks import named_blocks
from meshsweep.spec.run import Row
from meshsweep.spec.tables.csv_files import append_rows, read_own_csv
from meshsweep.spec.tables.measurements import PROGRESS_MARK
from meshsweep.worker.benches.layer_point import measure_point
from meshsweep.worker.devices.collectives import from_every_rank
from meshsweep.worker.devices.device import OUT_OF_MEMORY, Device
from meshsweep.worker.parallel.mesh import Mesh

# A point that has ended the job this often is given up.
_MOST_STARTS = 2


def _settled(point: Point, rows: list[Row]) -> Row | None:
    """None if the point must be measured. Otherwise the row to write for it, which is empty if it has one already."""
    statuses = Counter(row["status"] for row in rows if Point.of(row) == point)
    if statuses["completed"] or statuses["oom"] or statuses["skipped"]:
        return {}
    if statuses["running"] - statuses["fail"] >= _MOST_STARTS:
        return {"status": "fail", "evidence": "the job ended twice while it measured this point"}
    proof = next((row for row in rows if row["status"] == "oom" and point.is_at_least(Point.of(row))), None)
    return proof and {
        "status": "skipped",
        "evidence": f"a point no larger ran out of memory: {tuple(Point.of(proof)[3:])}",
    }


def _attempt(grid: LayerGrid, point: Point, mesh: Mesh, device: Device) -> Row:
    for layers in range(grid.layers if point.part in named_blocks(grid.run.shape) else 1, 0, -1):
        try:
            return measure_point(grid, point, layers, mesh, device)
        except Exception as error:
            evidence = " ".join(f"{type(error).__name__}: {error}".split())[:200]
            if not OUT_OF_MEMORY.search(evidence):
                traceback.print_exc()
                return {"status": "fail", "evidence": evidence}
        # A model and its hooks refer to each other.
        gc.collect()
    return {"status": "oom", "evidence": evidence}


def measure(job: Job, device: Device) -> None:
    grid = job.layers
    assert grid
    mesh, folder = Mesh(grid.run, device.torch_device.type), Path(grid.folder)
    points, is_leader = grid.share_of(mesh.dp_rank), mesh.tp_rank == 0
    file = folder / f"tp{grid.run.layout.tp}_group{mesh.dp_rank}.csv"
    gc.freeze()
    for count, point in enumerate(points, 1):
        decision = None
        if is_leader:
            rows = [row for path in folder.glob(f"tp{point.tp}_*.csv") for row in read_own_csv(path, POINT_COLUMNS)]
            decision = _settled(point, rows)
            append_rows(
                file, [point._asdict() | {"status": "running"}] if decision is None else [], list(POINT_COLUMNS)
            )
        decision = from_every_rank(decision, mesh.tp.get_group())[0]
        row = _attempt(grid, point, mesh, device) if decision is None else decision
        gc.collect()
        if is_leader and row:
            append_rows(file, [point._asdict() | row], list(POINT_COLUMNS))
            print(
                f"{PROGRESS_MARK} {count} of {len(points)} | {' '.join(map(str, point))} | {row['status']}", flush=True
            )
