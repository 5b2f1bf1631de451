"""The longest sequence, the largest image or the largest micro-batch that fits: by doubling, then by bisection."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from meshsweep.files import write_atomic
from meshsweep.spec.models.anatomy import image_tokens
from meshsweep.spec.rules import Rule, first_broken
from meshsweep.spec.run import Row, Run
from meshsweep.spec.settings.experiment import Experiment
from meshsweep.spec.settings.strategies import Longest
from meshsweep.spec.tables.csv_files import to_csv

LIMIT_COLUMNS: dict[str, type] = {
    **{"experiment": str, "model": str, "gpus": int, "strategy": str, "axis": str, "largest_that_fits": int},
    **{"smallest_that_does_not": int, "seq_len": int, "tok/s/gpu": float, "peak_memory_gib": float},
    **{"device": str, "runs": int, "remark": str, "run_name": str},
}
_TRIES_FOR_A_VALID_SIZE = 64


def size_of(run: Run, axis: str) -> int:
    return {
        "seq_len": run.seq_len,
        "image_size": run.shape.image_size,
        "micro_batch_size": run.layout.micro_batch_size,
    }[axis]


def resized(run: Run, axis: str, size: int) -> Run:
    """The run with `axis` set to `size`, and the same number of micro-batches."""
    if axis == "image_size":
        shape = replace(run.shape, image_size=size)
        return replace(run, shape=shape, seq_len=image_tokens(shape))
    return (
        replace(run, seq_len=size) if axis == "seq_len" else run.with_layout(replace(run.layout, micro_batch_size=size))
    )


@dataclass(frozen=True)
class _Bracket:
    start: Run
    axis: str
    rows: Mapping[int, Row]  # by size

    @property
    def too_large(self) -> int | None:
        failed = (size for size, row in self.rows.items() if row["status"] in ("oom", "skipped"))
        return min(failed, default=None)

    @property
    def fits(self) -> int | None:
        below = self.too_large or math.inf
        sound = (size for size, row in self.rows.items() if row["status"] == "completed" and not row.get("doubt"))
        return max((size for size in sound if size < below), default=None)

    @property
    def obstacle(self) -> str:
        """A run that failed for another reason says nothing of memory, so the search cannot go on."""
        stuck = [(size, row) for size, row in self.rows.items() if row["status"] in ("fail", "timeout")]
        stuck += [(size, {"cause": "a doubtful run"}) for size, row in self.rows.items() if row.get("doubt")]
        return f"stopped by {stuck[0][1].get('cause')} at {stuck[0][0]}" if stuck else ""

    def next_run(self, settings: Longest, rules: Sequence[Rule]) -> Run | None:
        unit = math.lcm(settings.step or 1, self.start.shape.patch_size if self.axis == "image_size" else 1)
        low, high = self.fits or 0, self.too_large
        if high is None:
            high, wanted = (settings.max or 2**40) + 1, min(2 * low, settings.max or 2**40)
        elif low and not settings.step and high - low <= low * settings.precision:
            return None
        else:
            wanted = (low + high) // 2
        nearest = (
            wanted // unit * unit + way * count * unit for count in range(_TRIES_FOR_A_VALID_SIZE) for way in (-1, 1)
        )
        runs = (resized(self.start, self.axis, size) for size in nearest if low < size < high)
        return None if self.obstacle else next((run for run in runs if not first_broken(rules, run)), None)


def _brackets(settings: Longest, candidates: Sequence[Run], results: Mapping[Run, Row]) -> list[_Bracket]:
    def without_size(run: Run) -> Run:
        return resized(run, settings.axis, max(1, run.shape.patch_size))

    rows: dict[Run, dict[int, Row]] = {}
    for run, row in results.items():
        rows.setdefault(without_size(run), {})[size_of(run, settings.axis)] = row
    starts = {without_size(run): run for run in candidates}
    return [_Bracket(run, settings.axis, rows[key]) for key, run in starts.items() if key in rows]


def longest_round(
    settings: Longest, candidates: Sequence[Run], results: Mapping[Run, Row], rules: Sequence[Rule]
) -> dict[Run, Row]:
    runs = (bracket.next_run(settings, rules) for bracket in _brackets(settings, candidates, results))
    return {run: {} for run in runs if run and run not in results}


def limits(experiment: Experiment, results: Mapping[Run, Row]) -> list[Row]:
    """A row for each model, GPU count and strategy."""
    assert experiment.longest
    rows = []
    for bracket in _brackets(experiment.longest, list(results), results):
        run, best = bracket.start, bracket.rows.get(bracket.fits or 0, {})
        parts = [
            part
            for part in run.layout.label.split("_")
            if not part.startswith("mbz") or bracket.axis != "micro_batch_size"
        ]
        remark = "nothing fits" if not bracket.fits else "" if bracket.too_large else "nothing larger was tried"
        rows.append(
            {name: best.get(name) for name in ("seq_len", "tok/s/gpu", "peak_memory_gib", "device", "run_name")}
            | {"experiment": run.experiment, "model": run.model, "gpus": run.layout.gpus, "strategy": "_".join(parts)}
            | {"axis": bracket.axis, "largest_that_fits": bracket.fits, "smallest_that_does_not": bracket.too_large}
            | {"runs": len(bracket.rows), "remark": bracket.obstacle or remark}
        )
    return rows


def write_limits(path: Path, experiment: Experiment, results: Mapping[Run, Row]) -> int:
    rows = limits(experiment, results)
    write_atomic(path, to_csv(rows, list(LIMIT_COLUMNS)))
    return len(rows)
