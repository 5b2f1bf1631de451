"""The measurements that a fit may use."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from meshsweep.predict.prediction import why_unpredictable
from meshsweep.spec.run import BUILT_IN_TRAINER, Row, Run
from meshsweep.spec.soundness import doubt_of
from meshsweep.spec.status import is_device_oom

RING_PASSES = {"all_reduce": 2, "all_gather": 1, "reduce_scatter": 1}


class MeasuredPeak(NamedTuple):
    run: Run
    gib: float
    is_reserved: bool = False  # by the allocator, where the allocated bytes are unknown


@dataclass(frozen=True)
class Evidence:
    times_s: Sequence[tuple[Run, float]]
    out_of_memory: Sequence[Run] = ()
    network: Sequence[Row] = ()
    peaks: Sequence[MeasuredPeak] = ()
    untimed: Sequence[Run] = ()  # runs that fit in memory, in a trial or without a usable time
    trial_times_s: Sequence[tuple[Run, float]] = ()  # of one rank, without transfers

    @property
    def distinct_runs(self) -> int:
        return len({run.identity for run, _ in self.times_s})

    @property
    def that_fit(self) -> list[Run]:
        return [*(run for run, _ in self.times_s), *self.untimed]

    @staticmethod
    def of(results: Iterable[tuple[Run, Mapping[str, object]]], network: Sequence[Row] = ()) -> "Evidence":
        sound = [(run, row) for run, row in results if not (why_unpredictable(run) or doubt_of(row))]
        times_s = [(run, time_s) for run, row in sound if (time_s := step_time_of(run, row))]
        failed = [run for run, row in sound if is_device_oom(row)]
        completed = [(run, row) for run, row in sound if row.get("status", "completed") == "completed"]
        peaks = [peak for run, row in completed if (peak := _peak_of(run, row, "peak_memory_gib", "peak_reserved_gib"))]
        untimed = [run for run, row in completed if row.get("status") and not step_time_of(run, row)]
        # The command `dry-run`, which alone gives a rank, runs the built-in trainer whatever the row names. A run's
        # own result says more than its trial.
        trials = [
            (replace(run, trainer=BUILT_IN_TRAINER) if row.get("dry_run_rank") is not None else run, row)
            for run, row in sound
            if row.get("status") not in ("completed", "oom") and not step_time_of(run, row)
        ]
        usable = [
            row
            for row in network
            if row.get("collective") in RING_PASSES and all(map(row.get, ("ranks", "bytes", "time_us")))
        ]
        return Evidence(
            times_s,
            failed + [run for run, row in trials if row.get("dry_run_fits") is False],
            [row for row in usable if row["ranks"] > 1],
            peaks
            + [
                peak
                for run, row in trials
                if (peak := _peak_of(run, row, "dry_run_memory_gib", "dry_run_reserved_gib"))
            ],
            untimed + [run for run, row in trials if row.get("dry_run_fits") is True],
            [(run, time_s) for run, row in trials if (time_s := _positive(row, "dry_run_compute_s"))],
        )


def _positive(row: Mapping[str, object], column: str) -> float | None:
    value = row.get(column)
    return value if isinstance(value, int | float) and 0 < value < math.inf else None


def _peak_of(run: Run, row: Mapping[str, object], *columns: str) -> MeasuredPeak | None:
    allocated, reserved = (_positive(row, column) for column in columns)
    return MeasuredPeak(run, allocated) if allocated else MeasuredPeak(run, reserved, True) if reserved else None


def step_time_of(run: Run, row: Mapping[str, object]) -> float | None:
    time_s, rate = row.get("step_time_s"), row.get("tok/s/gpu")
    if not time_s and isinstance(rate, float) and rate > 0:
        time_s = run.tokens_per_step / rate / run.layout.gpus
    is_timed = row.get("status", "completed") == "completed" and row.get("parity") != "mismatch"
    return time_s if is_timed and isinstance(time_s, float) and 0 < time_s < math.inf else None
