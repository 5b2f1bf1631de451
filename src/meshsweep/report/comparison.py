"""What changed between two sets of results."""

import contextlib
import math
import statistics
from collections.abc import Hashable, Sequence
from pathlib import Path

from meshsweep.parse.run_table import completed, read_run_table
from meshsweep.report.answer import layout_words, noise
from meshsweep.spec.columns import SHAPE
from meshsweep.spec.layout import Layout
from meshsweep.spec.records import from_plain
from meshsweep.spec.run import Row
from meshsweep.sweep.outcome import read_environment
from meshsweep.sweep.summary import results_of
from meshsweep.sweep.tree import Tree

COMPARISON_COLUMNS = (
    *("change", "model", "gpus", "layout", "old_status", "new_status", "old_tok/s/gpu", "new_tok/s/gpu"),
    *("change_pct", "noise_pct", "cause", "run_name"),
)
REGRESSIONS = ("slower", "broken")
_FAILED = ("oom", "timeout", "fail")
_UNMEASURED = ("init", "pending", "running", "skipped")


def read_side(path: Path) -> tuple[list[Row], dict[str, set[str]]]:
    """Its runs, and the values that each version and variable had."""
    tree = Tree(path if path.is_dir() else path.parent)
    if path.is_dir() and (tree.plan.exists() or not tree.summary.exists()):
        rows = list(results_of(tree).values())
    else:
        sheet = read_run_table(tree.summary if path.is_dir() else path).checked()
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


def _telling_columns(*sides: Sequence[Row]) -> list[str]:
    """Besides the layout: what both sides record. The trainer may be the very thing that changed."""
    names = [name for name in ("model", *SHAPE) if all(any(row.get(name) for row in rows) for rows in sides)]
    return names + ["trainer"] * any(len({row.get("trainer") for row in rows}) > 1 for rows in sides)


def _speed(row: Row, has_rates: bool) -> float:
    return (row.get("tok/s/gpu") or 0.0) if has_rates else 1 / (row.get("step_time_s") or math.inf)


def _pooled(rows: Sequence[Row], columns: Sequence[str], has_rates: bool) -> dict[Hashable, Row]:
    """Repeats of a run count with their median, and their disagreement as noise."""
    groups: dict[Hashable, list[Row]] = {}
    for row in (row for row in rows if row.get("status") not in (*_UNMEASURED, None)):
        key = (from_plain(Layout, row).collapsed(), *(row.get(name) or None for name in columns))
        groups.setdefault(key, []).append(row)
    pooled: dict[Hashable, Row] = {}
    for run, own in groups.items():
        timed = [row for row in own if row["status"] == "completed" and _speed(row, has_rates)]
        rates = [_speed(row, has_rates) for row in timed]
        pooled[run] = own[-1]
        if timed:
            spread = max(noise(*timed), (max(rates) - min(rates)) / statistics.median(rates))
            pooled[run] = timed[-1] | {"speed": statistics.median(rates), "step_time_spread": spread}
            pooled[run] |= {"tok/s/gpu": statistics.median(rates)} if has_rates else {}
    return pooled


def _change(old: Row, new: Row) -> Row:
    if old["status"] != new["status"]:
        is_broken = old["status"] == "completed" and new["status"] in _FAILED
        return {"change": "broken" if is_broken else "mended" if new["status"] == "completed" else "status"}
    if new.get("parity") == "mismatch" and old.get("parity") in ("match", "reference"):
        return {"change": "broken", "cause": "parity mismatch"}
    if old["status"] != "completed" or not (old.get("speed") and new.get("speed")):
        return {}
    ratio, allowed = new["speed"] / old["speed"], noise(old, new)
    change = "faster" if ratio > 1 + allowed else "slower" if 1 / ratio > 1 + allowed else None
    return {"change": change, "change_pct": 100 * (ratio - 1), "noise_pct": 100 * allowed} if change else {}


def compare(old_rows: Sequence[Row], new_rows: Sequence[Row]) -> tuple[list[Row], int, int, int]:
    """The changes, the worst first, and how many runs are on both sides, only in the old, and only in the new."""
    sides_rows = old_rows, new_rows
    has_rates = all(any(row.get("tok/s/gpu") for row in rows) for rows in sides_rows)
    columns = _telling_columns(*sides_rows)
    old, new = (_pooled(rows, columns, has_rates) for rows in sides_rows)
    shared, changes = [key for key in old if key in new], []
    for key in shared:
        if change := _change(old[key], new[key]):
            sides = {
                f"{side}_{name}": row.get(name)
                for side, row in (("old", old[key]), ("new", new[key]))
                for name in ("status", "tok/s/gpu")
            }
            changes.append(new[key] | sides | {"layout": layout_words(new[key])} | change)
    changes.sort(key=lambda row: (row["change"] not in REGRESSIONS, row.get("change_pct", -100)))
    return changes, len(shared), len(old) - len(shared), len(new) - len(shared)


def setting_changes(old: dict[str, set[str]], new: dict[str, set[str]]) -> list[str]:
    def words(values: set[str] | None) -> str:
        return ", ".join(sorted(values)) if values else "(not recorded)"

    return [
        f"{name}: {words(old.get(name))} -> {words(new.get(name))}"
        for name in sorted(old | new)
        if old.get(name) != new.get(name)
    ]
