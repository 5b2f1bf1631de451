"""The predicted terms of each run's time and memory."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from meshsweep.files import GIB
from meshsweep.predict.machine import missing_for_time
from meshsweep.predict.memory import KINDS
from meshsweep.predict.prediction import predict, why_unpredictable
from meshsweep.predict.reasons import SPENT_ON
from meshsweep.predict.schedules import Schedule, schedules_of
from meshsweep.predict.step_time import TERMS
from meshsweep.spec.run import Row, Run
from meshsweep.spec.settings.system import System
from meshsweep.table.frames import by_key
from meshsweep.table.run_table import run_if_described

MEANINGS = {
    "time": TERMS | {"correction": "what calibration learned beyond the physical model"},
    "memory": KINDS,
    "labels": SPENT_ON,
}
# Memory can be predicted for a GPU of which nothing is known.
ANY_GPU = System(device="cuda")
# A table's own prediction may be rounded, and so is a fitted system's file.
_SAME_PREDICTION = 0.02


@dataclass(frozen=True)
class Breakdown:
    run: Run | None = None
    system: System | None = None
    time_s: dict[str, float] = field(default_factory=dict)
    memory_gib: dict[str, float] = field(default_factory=dict)
    overhead_gib: float = 0.0
    why_no_time: str = ""
    schedule: Schedule | None = None

    @property
    def step_time_s(self) -> float:
        return sum(self.time_s.values())


def _disagrees(row: Row, column: str, terms: dict[str, float]) -> bool:
    return bool(row.get(column)) and not math.isclose(row[column], sum(terms.values()), rel_tol=_SAME_PREDICTION)


def _by_run(terms: dict[str, np.ndarray], count: int, unit: float = 1) -> list[dict[str, float]]:
    columns = [(np.broadcast_to(values, count) / unit).tolist() for values in terms.values()]
    return [
        {name: value for name, value in zip(terms, values, strict=True) if value}
        for values in zip(*columns, strict=True)
    ]


def _on_one_system(rows: Sequence[Row], runs: Sequence[Run], system: System | None) -> list[Breakdown]:
    """Terms that do not add up to the table's own prediction are another fit's, and are left out."""
    found = predict(runs, system or ANY_GPU, {})
    times_s, sizes_gib = _by_run(found.terms_s, len(runs)), _by_run(found.memory_bytes, len(runs), GIB)
    missing = {kind: missing_for_time(system, kind) for kind in {run.precision for run in runs}} if system else {}
    is_other_fit = any(
        _disagrees(row, "predicted_step_time_s", time_s) for row, time_s in zip(rows, times_s, strict=True)
    )
    described, schedules = [], schedules_of(runs, system, times_s) if system else [None] * len(runs)
    figures = zip(rows, runs, times_s, sizes_gib, found.used_bytes, schedules, strict=True)
    for row, run, time_s, memory_gib, used_bytes, schedule in figures:
        why_not = ""
        if not system:
            why_not = "Its system is unknown; give --system to predict where the time goes."
        elif missing[run.precision]:
            why_not = f"No time is predicted, since {system.name} is not calibrated and lacks {missing[run.precision]}."
        elif _disagrees(row, "predicted_step_time_s", time_s) or (is_other_fit and "predicted_step_time_s" not in row):
            why_not = (
                f"The table's predictions are not those of {system.name} as it is described here. "
                "Give the file that made them as --system, or predict again."
            )
        overhead_gib = float(used_bytes) / GIB - sum(memory_gib.values()) if system else 0.0
        memory = ({}, 0.0) if _disagrees(row, "predicted_memory_gib", memory_gib) else (memory_gib, overhead_gib)
        described.append(
            Breakdown(
                run, system, {} if why_not else time_s, memory[0], memory[1], why_not, None if why_not else schedule
            )
        )
    return described


def breakdowns(rows: Sequence[Row], systems: Sequence[System | None]) -> list[Breakdown]:
    """`systems` has each row's own. The runs of one system are predicted together."""
    found = []
    possible: list[Row] = []
    for index, row in enumerate(rows):
        run = run_if_described(row)
        why_not = why_unpredictable(run) if run else "the table does not give its shape and layout"
        found.append(Breakdown(run, systems[index], why_no_time=f"It cannot be predicted: {why_not}."))
        possible += [] if why_not else [{"index": index, "run": run}]
    for group in by_key(possible, [id(systems[each["index"]]) for each in possible]):
        indices, runs = ([each[name] for each in group] for name in ("index", "run"))
        predicted = _on_one_system([rows[index] for index in indices], runs, systems[indices[0]])
        for index, breakdown in zip(indices, predicted, strict=True):
            found[index] = breakdown
    return found
