"""What the page shows when a run is opened: its breakdown, its evidence and its export command."""

import math
import os
import shlex
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from meshsweep.report.breakdowns import Breakdown
from meshsweep.report.tables import words
from meshsweep.results.ranking import caveat
from meshsweep.results.untried import is_untried
from meshsweep.results.words import layout_words, model_title
from meshsweep.spec.run import BUILT_IN_TRAINER, Row
from meshsweep.spec.tables.columns import PREDICTION, RESULT

# The key under which a row knows its place in the table. No column can have this name, since a header is stripped.
NUMBER = " number"
_FACTS = ("run_name", "trainer", "system", *RESULT, *PREDICTION)
_PHASES = ("forward", "backward", "optimizer")
_LONGEST_FACT = 500


def source_of(row: Row) -> str:
    """Where a row's figures come from. Only a run that says that it ran on a GPU is called measured."""
    if is_untried(row) or row["status"].startswith("predicted"):
        return "predicted" if row.get("predicted_tok/s/gpu") or row.get("predicted_memory_gib") else "not run"
    return caveat(row) or ("measured" if row.get("device") else "from the table")


def _brief(values: dict[str, float]) -> dict[str, float]:
    # JSON has no infinity.
    return {name: float(f"{value:.4g}") for name, value in values.items() if math.isfinite(value)}


def card(row: Row, breakdown: Breakdown) -> dict[str, Any]:
    is_tried = row.get("status") == "completed"
    found = {
        "model": model_title(row),
        "gpus": row.get("gpus"),
        "layout": layout_words(row),
        "source": source_of(row),
        "time": _brief(breakdown.time_s),
        "whyNoTime": breakdown.why_no_time,
        "phases": _brief({name: row[f"{name}_ms"] / 1000 for name in _PHASES if row.get(f"{name}_ms")}),
        "memory": _brief(breakdown.memory_gib),
        **_brief(
            {
                "overhead": breakdown.overhead_gib,
                "capacity": row.get("capacity_gib") or 0,
                "step": (is_tried and row.get("step_time_s")) or 0,
                "peak": (is_tried and row.get("peak_memory_gib")) or 0,
            }
        ),
    }
    return {"number": row[NUMBER]} | {name: value for name, value in found.items() if value}


def _path_from(page: Path, table: Path) -> str:
    """A path from the page's folder stays true when both are copied. A table far away keeps its absolute one."""
    path = min(os.path.relpath(table.resolve(), page.resolve().parent), str(table.resolve()), key=len)
    return f"./{path}" if path.startswith("-") else path


def export_commands(rows: Sequence[Row], names: Sequence[str | None], table: Path | None, page: Path) -> list[str]:
    """`names` are those that the table itself has. A row without one of its own is given by its number."""
    path, counts = _path_from(page, table) if table else "runs.csv", Counter(names)
    commands = []
    for number, (row, name) in enumerate(zip(rows, names, strict=True), 1):
        run = name if name and counts[name] == 1 and not name.isdigit() and name.isprintable() else str(number)
        trainer = ["--trainer", "megatron"] if row.get("trainer", BUILT_IN_TRAINER) == BUILT_IN_TRAINER else []
        commands.append(shlex.join(["meshsweep", "export", path, "--run", run, *trainer, "-o", "job"]))
    return commands


def run_cards(rows: Sequence[Row], found: Sequence[Breakdown], commands: Sequence[str]) -> list[dict[str, Any]]:
    return [
        card(row, breakdown)
        | {"facts": {name: words(row[name])[:_LONGEST_FACT] for name in _FACTS if row.get(name) not in (None, "")}}
        | ({"command": command} if breakdown.run else {})
        for row, breakdown, command in zip(rows, found, commands, strict=True)
    ]
