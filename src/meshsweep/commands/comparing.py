"""Comparing two sets of results, or two systems."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from meshsweep.commands.systems import AnySystem, described_system
from meshsweep.errors import InputError
from meshsweep.predict.prediction import predict_rows
from meshsweep.results import comparison
from meshsweep.results.tree import Tree
from meshsweep.results.untried import PREDICTED, PREDICTED_OOM
from meshsweep.spec.run import Row
from meshsweep.spec.tables.columns import RESULT
from meshsweep.table.frames import grouped
from meshsweep.table.source import Source, Warn, warn_of_problems

_USAGE = "give two tables, or one table and two systems, as in --system h100-sxm --system b200"
_BESTS_SAID = 12


@dataclass(frozen=True)
class Comparison:
    changes: list[Row]  # the worst first, below the best layouts if there are predictions
    regressions: int  # among measurements
    words: str
    has_predictions: bool


@dataclass(frozen=True)
class _Side:
    name: str
    rows: list[Row]
    setting: dict[str, set[str]] = field(default_factory=dict)


def _read(source: Source) -> _Side:
    return _Side(str(source.path), *comparison.read_side(source))


def _predicted_on(table: Source, systems: Sequence[AnySystem], warn: Warn) -> list[_Side]:
    sheet, planned = (Source(Tree(table.path).summary) if table.is_folder else table).planned()
    warn_of_problems(sheet, warn)
    runs, sides = list(dict.fromkeys(run for run in planned if run)), []
    for system in map(described_system, systems):
        rows = [
            run.to_row() | prediction | {"system": system.name}
            for run, prediction in zip(runs, predict_rows(runs, system), strict=True)
        ]
        if reasons := [row["predicted_reason"] for row in rows if row.get("predicted_reason")]:
            warn(f"{len(reasons)} of {len(rows)} rows lack a prediction on {system.name}; the first: {reasons[0]}")
        sides.append(_Side(system.name, rows))
    return sides


def _by_system(table: Source) -> list[_Side]:
    groups = grouped(_read(table).rows, "system")
    if len(groups) != 2 or not all(rows[0].get("system") for rows in groups):
        raise InputError(f"{table.path}: its rows are not of exactly two systems; {_USAGE}")
    return [_Side(rows[0]["system"], rows) for rows in groups]


def _of_two_tables(old: _Side, new: _Side) -> list[_Side]:
    """Where the same measurements were predicted on two systems, the predictions are what differs."""

    def column(side: _Side, name: str) -> list[object]:
        return [row.get(name) for row in side.rows]

    def without_results(side: _Side) -> _Side:
        rows = [{name: value for name, value in row.items() if name not in RESULT} for row in side.rows]
        return _Side(side.name, [row | {"system": row.get("predicted_system")} for row in rows])

    old_systems, new_systems = (set(column(side, "predicted_system")) - {None} for side in (old, new))
    is_same = all(column(old, name) == column(new, name) for name in ("status", "tok/s/gpu"))
    is_two_systems = is_same and old_systems and new_systems and old_systems != new_systems
    return [without_results(old), without_results(new)] if is_two_systems else [old, new]


def _best_words(row: Row) -> str:
    def side(name: str, layout: str) -> str:
        place = f" on {row[f'{name}_system']}" if row[f"{name}_system"] else ""
        mark = ", predicted" if row[f"{name}_status"] == PREDICTED else ""
        return f"    {row[f'{name}_tok/s/gpu']:,.0f} tok/s/GPU{place}{mark}: {layout}"

    title = f"  {row.get('model') or 'The model'}, {row['gpus']} GPUs: {row['ratio']:.2f} times as fast"
    return "\n".join([title, side("old", row["old_layout"]), side("new", row["layout"])])


def _sides(old: Source, new: Source | None, systems: Sequence[AnySystem], warn: Warn) -> list[_Side]:
    if len(systems) not in ((0,) if new else (0, 2)):
        raise InputError(_USAGE)
    if new:
        return _of_two_tables(_read(old), _read(new))
    return _predicted_on(old, systems, warn) if systems else _by_system(old)


def compare(old: Source, new: Source | None = None, *, systems: Sequence[AnySystem] = (), warn: Warn) -> Comparison:
    first, second = _sides(old, new, systems, warn)
    old_rows, new_rows = (comparison.with_predicted_results(side.rows) for side in (first, second))
    changes, matched, only_old, only_new = comparison.compare(old_rows, new_rows)
    has_predictions = any(row.get("status") in (PREDICTED, PREDICTED_OOM) for row in (*old_rows, *new_rows))
    bests = comparison.best_against_best(old_rows, new_rows) if has_predictions or not new else []
    if not matched and not bests:
        kind = "measured or predicted" if has_predictions else "measured"
        raise InputError(f"{first.name} and {second.name} share no {kind} run with the same model, shape and layout")
    # Only two sets of measurements can show that something got worse.
    regressions = sum(row["change"] in comparison.REGRESSIONS and not comparison.is_predicted(row) for row in changes)
    lines = [f"{matched} runs match: {regressions} regressions, {len(changes) - regressions} other changes."]
    if has_predictions:
        lines = [f"{matched} runs match. Rows whose status is 'predicted' are predictions, not measurements."]
        lines += [f"{regressions} measured runs are regressions."] if regressions else []
    if only_old or only_new:
        verb = "are" if has_predictions else "were measured"
        lines.append(f"{only_old} runs {verb} only in {first.name}, and {only_new} only in {second.name}.")
    lines += [f"  {line}" for line in comparison.setting_changes(first.setting, second.setting)]
    if bests:
        lines += [f"The best layout in {second.name}, against the best in {first.name}:"]
        lines += map(_best_words, bests[:_BESTS_SAID])
        lines += [f"  The rows marked 'best' have all {len(bests)}."] if len(bests) > _BESTS_SAID else []
    return Comparison([*bests, *changes], regressions, "\n".join(lines), has_predictions)
