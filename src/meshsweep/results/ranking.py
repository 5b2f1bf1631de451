"""The best layout of each contest, and whether its lead is real."""

import itertools
import math
import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import pandas as pd

from meshsweep.spec.layout import AXES
from meshsweep.spec.run import Row, contest_of
from meshsweep.spec.soundness import LIKELY_TO_FIT, NOT_FINITE_LOSS, UNLIKELY_TO_FIT, doubt_of
from meshsweep.table.frames import by_key, key_numbers

# Two measurements of one layout differ by this much on a quiet cluster, however steady their steps.
NOISE_FLOOR = 0.03
# The power of the speed that each of these columns is proportional to.
_GROWS_WITH_SPEED = {"tok/s/gpu": 1, "model_tflops": 1, "mfu": 1, "mfu_causal": 1, "step_time_s": -1}


def noise(*rows: Row) -> float:
    """The relative difference between runs that means nothing."""
    return max(NOISE_FLOOR, *(row.get("step_time_spread") or 0.0 for row in rows))


def chance_as_exported(row: Row) -> float:
    """The chance that a completed run also fits as a training, whose router is not forced to balance the experts."""
    natural = row.get("predicted_natural_fit_chance")
    return 1.0 if natural is None else min(1.0, natural / (row.get("predicted_fit_chance") or 1.0))


def _flaw(row: Row) -> str:
    if not math.isfinite(row.get("loss") or 0.0):
        return NOT_FINITE_LOSS
    if row.get("parity") == "mismatch":
        return "the losses disagree with the reference layout's"
    if chance_as_exported(row) < UNLIKELY_TO_FIT:
        return "the training is unlikely to fit without forced balance of the experts"
    doubt = doubt_of(row)
    return f"there is a doubt ({doubt.partition('; ')[0][:120]})" if doubt else ""


def is_recommendable(row: Row) -> bool:
    return row.get("status") == "completed" and bool(row.get("tok/s/gpu")) and not _flaw(row)


def _ranked_and_risky(rows: Sequence[Row]) -> tuple[list[Row], list[Row]]:
    """One contest's sound runs that are ranked, and the risky ones that give way to a run that is likely to fit."""
    safe = [row for row in rows if chance_as_exported(row) >= LIKELY_TO_FIT]
    return (safe, [row for row in rows if chance_as_exported(row) < LIKELY_TO_FIT]) if safe else (list(rows), [])


def unsound(rows: Iterable[Row]) -> list[str]:
    """A sentence for each reason why completed runs are never recommended."""
    completed = [row for row in rows if row.get("status") == "completed"]
    flaws, sound = Counter(map(_flaw, completed)), list(filter(is_recommendable, completed))
    passed_over = (
        sum(len(_ranked_and_risky(group)[1]) for group in by_key(sound, [*map(contest_of, sound)])) if sound else 0
    )
    flaws["the training may not fit without forced balance of the experts"] = passed_over
    return [
        f"Left out, since {flaw}: {count} of the completed runs."
        for flaw, count in flaws.most_common(8)
        if flaw and count
    ]


@dataclass(frozen=True)
class Contest:
    rows: Sequence[Row]
    ranking: Sequence[Row]  # those that can be recommended, fastest first

    @property
    def best(self) -> Row | None:
        return self.ranking[0] if self.ranking else None

    @property
    def lead(self) -> float | None:
        """The best run's lead over the runner-up, as a fraction."""
        return self.ranking[0]["tok/s/gpu"] / self.ranking[1]["tok/s/gpu"] - 1 if len(self.ranking) > 1 else None

    @property
    def is_clear(self) -> bool:
        return self.lead is not None and self.lead > noise(*self.ranking[:2])

    @property
    def certainty(self) -> str:
        if self.lead is None:
            return f"the only {'sound' if unsound(self.rows) else 'completed'} layout"
        return (
            f"{self.lead:.1%} ahead, {'beyond' if self.is_clear else 'within'} noise of {noise(*self.ranking[:2]):.0%}"
        )


def speed_of(row: Row) -> float:
    return row.get("tok/s/gpu") or 0.0


def pool_repeats(rows: Sequence[Row], keys: Sequence[object], speed: Callable[[Row], float] = speed_of) -> list[Row]:
    """One row for each key: its first, at the median speed of them all, with their disagreement as its spread."""
    if not rows:
        return []
    frame = pd.DataFrame({"speed": map(speed, rows), "noise": map(noise, rows)})
    frame["repeat"] = [row.get("repeat") or 0 for row in rows]
    runs = frame.groupby(key_numbers(keys)).agg(
        first=("repeat", "idxmin"),
        repeats=("speed", "size"),
        median=("speed", "median"),
        slowest=("speed", "min"),
        fastest=("speed", "max"),
        noise=("noise", "max"),
    )
    pooled = []
    for run in runs.to_dict("records"):
        row = rows[run["first"]]
        if run["repeats"] > 1:
            speed_up = run["median"] / speed(row)
            spread = max(run["noise"] / run["repeats"] ** 0.5, (run["fastest"] - run["slowest"]) / run["median"])
            scaled = {name: row[name] * speed_up**power for name, power in _GROWS_WITH_SPEED.items() if row.get(name)}
            row = row | scaled | {"step_time_spread": spread}
        pooled.append(row)
    return pooled


def _repeated_run(index: int, row: Row) -> object:
    """The same for a run and its repeats. A row without a name is never taken for a repeat."""
    name = re.sub(r"_repeat-\d+", "", row["run_name"]) if row.get("run_name") else index
    return contest_of(row), name, caveat(row), *map(row.get, ("trainer", *AXES))


def contests(rows: Iterable[Row]) -> list[Contest]:
    rows = list(rows)
    sound = list(filter(is_recommendable, rows))
    runs = sorted(
        pool_repeats(sound, [*itertools.starmap(_repeated_run, enumerate(sound))]), key=speed_of, reverse=True
    )
    rankings = {contest_of(group[0]): _ranked_and_risky(group)[0] for group in by_key(runs, [*map(contest_of, runs)])}
    return [Contest(group, rankings.get(contest_of(group[0]), [])) for group in by_key(rows, [*map(contest_of, rows)])]


def caveat(row: Row) -> str:
    """Why a row is not this cluster's measurement on GPUs."""
    if row.get("imported"):
        return "imported"
    return "CPU rehearsal" if row.get("rehearsal") else "CPU ranks" if row.get("device") == "cpu" else ""
