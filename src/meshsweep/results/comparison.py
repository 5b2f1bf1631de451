"""What changed between two sets of results."""

import contextlib
import functools
import math
from collections.abc import Hashable, Sequence

import pandas as pd

from meshsweep.results.outcome import read_environment
from meshsweep.results.ranking import contests, is_recommendable, noise, pool_repeats
from meshsweep.results.summary import results_of
from meshsweep.results.tree import Tree
from meshsweep.results.untried import PREDICTED, PREDICTED_OOM, as_predicted, is_untried
from meshsweep.results.words import layout_words
from meshsweep.spec.layout import Layout
from meshsweep.spec.records import from_plain
from meshsweep.spec.run import Row
from meshsweep.spec.tables.columns import SHAPE
from meshsweep.table.run_table import completed
from meshsweep.table.source import Source

COMPARISON_COLUMNS = (
    *("change", "model", "gpus", "layout", "old_status", "new_status", "old_tok/s/gpu", "new_tok/s/gpu"),
    *("change_pct", "noise_pct", "cause", "run_name", "ratio", "old_system", "new_system", "old_layout"),
)
REGRESSIONS = ("slower", "broken")
_FAILED = ("oom", "timeout", "fail")
_FITTING = ("completed", PREDICTED)


def read_side(source: Source) -> tuple[list[Row], dict[str, set[str]]]:
    """The rows of one side of a comparison, and the values that each version and variable had there."""
    tree = Tree(source.path if source.is_folder else source.path.parent)
    if source.is_folder and (tree.plan.exists() or not tree.summary.exists()):
        rows = list(results_of(tree).values())
    else:
        sheet = (Source(tree.summary) if source.is_folder else source).read().checked()
        sheet.require("gpus" if "gpus" in sheet.columns else "dp")
        rows = [completed(row) for row in sheet.rows]
    setting: dict[str, set[str]] = {}
    for row in rows:
        found = {name: row[name] for name in ("system", "trainer", "device", "device_name", "rehearsal") if name in row}
        with contextlib.suppress(KeyError, OSError, ValueError):
            environment = read_environment(tree.root / row["experiment"] / f"{row['gpus']}_GPUS" / row["run_name"])
            found |= environment["versions"] | environment["variables"]
        for name, value in found.items():
            setting.setdefault(name, set()).add(str(value))
    return rows, setting


def with_predicted_results(rows: Sequence[Row]) -> list[Row]:
    """A prediction stands in for a row without a status. One with a status is a sweep's, which was to be measured."""
    return [as_predicted(row) if "status" not in row and row.get("predicted_tok/s/gpu") else row for row in rows]


def is_predicted(change: Row) -> bool:
    return bool({change["old_status"], change["new_status"]} & {PREDICTED, PREDICTED_OOM})


def _identifying_columns(*sides: Sequence[Row]) -> list[str]:
    """The columns that match runs, besides the layout. The trainer counts only if one side has several."""
    names = [name for name in ("model", *SHAPE) if all(any(row.get(name) for row in rows) for rows in sides)]
    names += ["trainer"] * any(len({row.get("trainer") for row in rows}) > 1 for rows in sides)
    predicted_on = [{row.get("system") for row in rows if row.get("status") == PREDICTED} for rows in sides]
    return names + ["system"] * any(len(systems) > 1 for systems in predicted_on)


def _speed(row: Row, has_rates: bool) -> float:
    return (row.get("tok/s/gpu") or 0.0) if has_rates else 1 / (row.get("step_time_s") or math.inf)


def _one_row_a_run(rows: Sequence[Row], columns: Sequence[str], has_rates: bool) -> pd.DataFrame:
    """Each run's key and row. A run that ever completed counts as completed, and otherwise its last row counts."""

    def key_of(row: Row) -> Hashable:
        return from_plain(Layout, row).collapsed_for(bool(row.get("num_experts"))), *(
            row.get(name) or None for name in columns
        )

    speed = functools.partial(_speed, has_rates=has_rates)
    # Predictions come first, so that any measurement of the same run replaces them.
    tried = (row for row in rows if not is_untried(row))
    measured = sorted(tried, key=lambda row: row["status"] not in (PREDICTED, PREDICTED_OOM))
    timed = [row for row in measured if row["status"] == "completed" and speed(row) and not row.get("doubt")]
    pooled = [row | {"speed": speed(row)} for row in pool_repeats(timed, [*map(key_of, timed)], speed)]
    runs = pd.DataFrame({"key": map(key_of, measured + pooled), "row": measured + pooled}, dtype=object)
    return runs.drop_duplicates("key", keep="last")


def _ratio(old: Row, new: Row) -> Row:
    ratio = new["tok/s/gpu"] / old["tok/s/gpu"]
    return {"ratio": ratio, "change_pct": 100 * (ratio - 1)}


def _predicted_change(old: Row, new: Row) -> Row:
    """A prediction has no noise, so every run is listed."""
    if old.get("tok/s/gpu") and new.get("tok/s/gpu") and all(map(_can_win, (old, new))):
        found = _ratio(old, new)
        return found | {
            "change": "same" if abs(found["change_pct"]) < 0.05 else "faster" if found["ratio"] > 1 else "slower"
        }
    fitted, fits = (row["status"] in _FITTING for row in (old, new))
    return {} if fitted == fits else {"change": "mended" if fits else "broken"}


def _can_win(row: Row) -> bool:
    return row.get("status") == PREDICTED or is_recommendable(row)


def _change(old: Row, new: Row) -> Row:
    if is_predicted({"old_status": old["status"], "new_status": new["status"]}):
        return _predicted_change(old, new)
    if old["status"] != new["status"]:
        is_broken = old["status"] == "completed" and new["status"] in _FAILED
        return {"change": "broken" if is_broken else "mended" if new["status"] == "completed" else "status"}
    if new.get("parity") == "mismatch" and old.get("parity") in ("match", "reference"):
        return {"change": "broken", "cause": "parity mismatch"}
    if new.get("doubt") and new["status"] == "completed" and not old.get("doubt"):
        return {"change": "broken", "cause": new["doubt"]}
    if old["status"] != "completed" or not (old.get("speed") and new.get("speed")):
        return {}
    ratio, allowed = new["speed"] / old["speed"], noise(old, new)
    change = "faster" if ratio > 1 + allowed else "slower" if 1 / ratio > 1 + allowed else None
    figures = {"ratio": ratio, "change_pct": 100 * (ratio - 1), "noise_pct": 100 * allowed}
    return figures | {"change": change} if change else {}


def _side_by_side(old: Row, new: Row) -> Row:
    both = {"old": old, "new": new}
    sides = {f"{side}_{name}": both[side].get(name) for side in both for name in ("status", "tok/s/gpu", "system")}
    return new | sides | {"layout": layout_words(new)}


def best_against_best(old_rows: Sequence[Row], new_rows: Sequence[Row]) -> list[Row]:
    """For each model and GPU count, the fastest layout of each side. Two systems seldom have the same one."""
    columns = [name for name in _identifying_columns(old_rows, new_rows) if name != "trainer"]

    def bests(rows: Sequence[Row]) -> dict[Hashable, Row]:
        # The last one stays: a measurement before any prediction, as in the report.
        ranked = [*(row for row in rows if row.get("status") == PREDICTED), *(c.best for c in contests(rows) if c.best)]
        ranked.sort(key=lambda row: (row["status"] != PREDICTED, row["tok/s/gpu"]))
        return {tuple(row.get(name) or None for name in (*columns, "gpus", "global_batch_size")): row for row in ranked}

    old, new = bests(old_rows), bests(new_rows)
    pairs = sorted(
        ((old[key], new[key]) for key in old if key in new),
        key=lambda pair: (pair[0].get("model", ""), pair[0].get("gpus", 0)),
    )
    return [
        _side_by_side(*pair) | _ratio(*pair) | {"change": "best", "old_layout": layout_words(pair[0])} for pair in pairs
    ]


def compare(old_rows: Sequence[Row], new_rows: Sequence[Row]) -> tuple[list[Row], int, int, int]:
    """The changes, the worst first, and how many runs are on both sides, only in the old, and only in the new."""
    has_rates = all(any(row.get("tok/s/gpu") for row in rows) for rows in (old_rows, new_rows))
    columns = _identifying_columns(old_rows, new_rows)
    old_runs, new_runs = (_one_row_a_run(rows, columns, has_rates) for rows in (old_rows, new_rows))
    shared = old_runs.merge(new_runs, on="key", suffixes=("_old", "_new"))
    changes = []
    for old, new in zip(shared["row_old"], shared["row_new"], strict=True):
        if change := _change(old, new):
            changes.append(_side_by_side(old, new) | change)
    changes.sort(key=lambda row: (row["change"] not in REGRESSIONS, row.get("change_pct", -100)))
    return changes, len(shared), len(old_runs) - len(shared), len(new_runs) - len(shared)


def setting_changes(old: dict[str, set[str]], new: dict[str, set[str]]) -> list[str]:
    def words(values: set[str] | None) -> str:
        return ", ".join(sorted(values)) if values else "(not recorded)"

    return [
        f"{name}: {words(old.get(name))} -> {words(new.get(name))}"
        for name in sorted(old | new)
        if old.get(name) != new.get(name)
    ]
