"""What the page shows when a run is opened: its breakdown, its evidence and its export command."""

import math
import os
import shlex
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from meshsweep.predict.machine import is_cpu
from meshsweep.report.breakdowns import Breakdown
from meshsweep.report.tables import words
from meshsweep.results.ranking import caveat
from meshsweep.results.untried import is_too_large, is_untried
from meshsweep.results.words import layout_words, model_title
from meshsweep.spec.run import BUILT_IN_TRAINER, Row
from meshsweep.spec.settings.system import PRESETS, System
from meshsweep.spec.status import is_device_oom
from meshsweep.spec.tables.columns import PREDICTION, RESULT

# The key of a row's index in the table. No column can have this name, since headers are stripped of spaces.
NUMBER = " number"
_FACTS = ("run_name", "trainer", "system", *RESULT, *PREDICTION)
PHASES = ("forward", "backward", "optimizer")
_LONGEST_FACT = 500


def source_of(row: Row) -> str:
    """Where a row's figures come from. Only a run that says that it ran on a GPU is called measured."""
    if is_untried(row) or row["status"].startswith("predicted"):
        return "predicted" if row.get("predicted_tok/s/gpu") or row.get("predicted_memory_gib") else "not run"
    return caveat(row) or ("measured" if row.get("device") else "from the table")


def _brief(values: dict[str, float]) -> dict[str, float]:
    # JSON has no infinity.
    return {name: float(f"{value:.4g}") for name, value in values.items() if math.isfinite(value)}


def _outcome(row: Row) -> str:
    """What a reader must know before any figure: that the run failed, or that its prediction was wrong."""
    status, fits, chance = row.get("status"), row.get("predicted_fits"), row.get("predicted_fit_chance")
    odds = f", and gave it a {min(chance, 0.99):.0%} chance of fitting" if chance is not None else ""
    if is_device_oom(row):
        foreseen = {
            True: f" The prediction below was wrong: it said that the run fits{odds}.",
            False: " That was predicted.",
        }
        return "It ran out of memory." + foreseen.get(fits, "")  # type: ignore[arg-type]
    if status in ("oom", "fail", "timeout"):
        return f"It did not finish: {row.get('cause') or status}."
    if status == "completed":
        wrong = ["The prediction was wrong: it said that the run does not fit, and it did."] * (fits is False)
        return " ".join(
            [*wrong, *([f"Its figures are in doubt: {row['doubt'][:_LONGEST_FACT]}."] if row.get("doubt") else [])]
        )
    return "It was not run, and is predicted not to fit." if is_too_large(row) else ""


def _is_exportable(row: Row) -> bool:
    return not (row.get("status") == "oom" or (row.get("status") != "completed" and is_too_large(row)))


def _fact(name: str, value: object) -> str:
    """A source keeps only the end of its path, since the page is for passing on."""
    return (
        "/".join(Path(str(value)).parts[-2:])
        if name == "source" and str(value).startswith("/")
        else words(value)[:_LONGEST_FACT]
    )


def timeline(breakdown: Breakdown) -> dict[str, Any]:
    """What the page's script needs to simulate the run's schedule."""
    if not (schedule := breakdown.schedule):
        return {}
    return {"schedule": {name: _rounded(value) for name, value in schedule._asdict().items()}}


def _rounded(value: Any) -> Any:
    return (
        [*map(_rounded, value)]
        if isinstance(value, list)
        else float(f"{value:.4g}")
        if isinstance(value, float)
        else value
    )


def card(row: Row, breakdown: Breakdown) -> dict[str, Any]:
    is_tried = row.get("status") == "completed"
    found = {
        "model": model_title(row),
        "gpus": row.get("gpus"),
        "layout": layout_words(row),
        "source": source_of(row),
        "time": _brief(breakdown.time_s),
        "whyNoTime": breakdown.why_no_time,
        "phases": _brief({name: row[f"{name}_ms"] / 1000 for name in PHASES if row.get(f"{name}_ms")}),
        "memory": _brief(breakdown.memory_gib),
        "outcome": _outcome(row),
        "transfers": (row.get("communication_ms") or 0) / 1000
        if math.isfinite(row.get("communication_ms") or 0)
        else 0,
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
    """A path from the page's folder stays true when both are copied."""
    path = os.path.relpath(table.resolve(), page.resolve().parent)
    return f"./{path}" if path.startswith("-") else path


def _system_option(row: Row, system: System | None) -> list[str]:
    """`--system` for a row that names none. A system that is no preset must lie beside the page, as NAME.yaml."""
    if row.get("system") or not system or is_cpu(system):
        return []
    return ["--system", system.name if (PRESETS / f"{system.name}.yaml").is_file() else f"{system.name}.yaml"]


def export_commands(
    rows: Sequence[Row], names: Sequence[str | None], found: Sequence[Breakdown], table: Path | None, page: Path
) -> list[str]:
    """Each row's export command. `names` are the table's run names; a row without a unique one goes by its number."""
    path, counts = _path_from(page, table) if table else "runs.csv", Counter(names)
    commands = []
    for number, (row, name) in enumerate(zip(rows, names, strict=True), 1):
        run = name if name and counts[name] == 1 and not name.isdigit() and name.isprintable() else str(number)
        trainer = ["--trainer", "megatron"] if row.get("trainer", BUILT_IN_TRAINER) == BUILT_IN_TRAINER else []
        system = _system_option(row, found[number - 1].system)
        commands.append(shlex.join(["meshsweep", "export", path, "--run", run, *trainer, *system, "-o", "job"]))
    return commands


def run_cards(rows: Sequence[Row], found: Sequence[Breakdown], commands: Sequence[str]) -> list[dict[str, Any]]:
    return [
        card(row, breakdown)
        | {"facts": {name: _fact(name, row[name]) for name in _FACTS if row.get(name) not in (None, "")}}
        | timeline(breakdown)
        | ({"command": command} if breakdown.run and _is_exportable(row) else {})
        for row, breakdown, command in zip(rows, found, commands, strict=True)
    ]
