"""Predicting, explaining, calibrating and suggesting, on the rows of a table."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from meshsweep.commands.systems import AnySystem, described_system
from meshsweep.errors import InputError
from meshsweep.logs.nccl_tests import read_network
from meshsweep.predict import explanation
from meshsweep.predict.evidence import Evidence, step_time_of
from meshsweep.predict.habits import is_known
from meshsweep.predict.machine import require_figures
from meshsweep.predict.prediction import Measured, predict_rows, why_unpredictable
from meshsweep.spec.run import Row, Run, rates
from meshsweep.spec.settings.system import System, load_system
from meshsweep.spec.soundness import with_doubt
from meshsweep.spec.tables.columns import PREDICTION, RESULT
from meshsweep.spec.tables.measurements import NETWORK_COLUMNS
from meshsweep.table.source import Source, Warn, warn_of_problems
from meshsweep.table.spreadsheet import read_sheet


def _layer_times(layer_costs: Path | None) -> Measured | None:
    if not layer_costs:
        return None
    from meshsweep.costs.model import CostModel

    return CostModel.load(layer_costs).seconds


def _own_system(name: str, table: Source) -> System:
    """A preset, or a file of that name beside the table or in the working directory."""
    if not name:
        raise InputError("the row names no system; give --system")
    files = (folder / f"{name}{suffix}" for folder in (table.path.parent, Path()) for suffix in (".yaml", ".yml"))
    system = load_system(next((str(file) for file in files if os.path.isfile(file)), name), table.path.parent)  # noqa: PTH113
    require_figures(system)
    return system


def _by_system(
    table: Source, rows: Sequence[Row], indices: Sequence[int], system: AnySystem | None
) -> Iterator[tuple[System | str, Sequence[int]]]:
    """Each system with the indices of its rows. An error message stands in for a system that cannot be loaded."""
    if system is not None:
        yield described_system(system), indices
        return
    groups: dict[str, list[int]] = {}
    for index in indices:
        groups.setdefault(rows[index].get("system") or "", []).append(index)
    for name, of_system in groups.items():
        try:
            yield _own_system(name, table), of_system
        except InputError as error:
            yield str(error), of_system


def _named(row: Row, system: str) -> Row:
    """A measurement keeps the name of the system that it was made on."""
    is_measured = (
        row.get("status") not in (None, "", "init", "skipped") or row.get("step_time_s") or row.get("tok/s/gpu")
    )
    return row if is_measured and row.get("system") else row | {"system": system}


def predict(
    table: Source, system: AnySystem | None, layer_costs: Path | None, warn: Warn
) -> tuple[list[Row], list[str]]:
    """The table's rows and columns, with the predictions. Without a system, each row is predicted on its own."""
    (sheet, runs), measured = table.planned(), _layer_times(layer_costs)
    rows = [
        row | dict.fromkeys(PREDICTION) | {"predicted_reason": sheet.problems.get(i)}
        for i, row in enumerate(sheet.rows)
    ]
    valid, unknown = {index: run for index, run in enumerate(runs) if run}, set()
    groups = list(_by_system(table, rows, list(valid), system))
    if groups and all(isinstance(found, str) for found, _ in groups):
        raise InputError(f"{table.path}: {groups[0][0]}")
    for found, indices in groups:
        if isinstance(found, str):
            for index in indices:
                rows[index]["predicted_reason"] = found
            continue
        for index, prediction in zip(indices, predict_rows([valid[i] for i in indices], found, measured), strict=True):
            rows[index] = (rows[index] if system is None else _named(rows[index], found.name)) | prediction
        unknown |= {
            name for name in {valid[index].trainer for index in indices} - {*found.habits} if not is_known(name)
        }
    if unknown:
        warn(
            f"nothing is known of the trainer {min(unknown)[:40]}; its rows are rough until you calibrate on a few runs"
        )
    if reasons := [row["predicted_reason"] for row in rows if row["predicted_reason"]]:
        warn(f"{len(reasons)} of {len(rows)} rows lack a prediction; the first: {reasons[0]}")
    return rows, list(dict.fromkeys([*sheet.columns, "system", *PREDICTION]))


def explain(
    table: Source, system: AnySystem | None, run: str, layer_costs: Path | None, by_operation: bool = False
) -> tuple[str, list[Row]]:
    """A title and a row for each term or operation. `run` is a run's name, or a row's number from 1."""
    sheet, runs = table.planned()
    index = next((i for i, row in enumerate(sheet.rows) if run in (row.get("run_name"), str(i + 1))), None)
    if index is None:
        raise InputError(f"{table.path}: no row is named or numbered {run}; there are {len(runs)}")
    chosen = runs[index]
    if not chosen or why_unpredictable(chosen):
        raise sheet.error(index, why_unpredictable(chosen) if chosen else sheet.problems[index])
    described = _own_system(sheet.rows[index].get("system", ""), table) if system is None else described_system(system)
    title = f"Predicted for {chosen.model or 'the model'}, {chosen.layout.label}, on {described.name}:"
    if by_operation:
        return title, explanation.list_operations(chosen, described)
    return title, explanation.explain(chosen, described, _layer_times(layer_costs))


def _with_doubts(results: Sequence[tuple[Run, Row]], system: System, warn: Warn) -> list[tuple[Run, Row]]:
    """Marks runs that beat the system's peak as doubtful, which a table without an MFU would not show.

    It also drops the results of trials on another kind of device.
    """
    marked = []
    for run, row in results:
        if (tried_on := row.get("dry_run_device")) and system.gpu_model not in tried_on:
            row = {name: value for name, value in row.items() if not name.startswith("dry_run_")}
        time_s, peak_tflops = step_time_of(run, row), system.described_peak_tflops(run.precision)
        marked.append((run, with_doubt(row | rates(run, time_s, peak_tflops)) if time_s else row))
    if doubts := [row["doubt"] for _, row in marked if row.get("doubt")]:
        warn(f"{len(doubts)} measured runs are in doubt, and are not used; the first: {doubts[0]}")
    return marked


def calibrate(table: Source, system: AnySystem, network: Sequence[Path], warn: Warn) -> System:
    """`network` has tables of our network bench, or output of nccl-tests."""
    from meshsweep.predict import calibration

    described, results = described_system(system), table.measured(warn)
    benched = [
        row
        for path in network
        for row in (read_sheet(path, NETWORK_COLUMNS).checked().rows if path.suffix == ".csv" else read_network(path))
    ]
    if described.gpu_model and described.device != "cpu" and any(row.get("device") == "cpu" for _, row in results):
        raise InputError(
            f"{table.path}: it has runs on CPU ranks, which say nothing about {described.name}; use --system local"
        )
    if len(systems := {row["system"] for _, row in results if "system" in row}) > 1:
        warn(f"{table.path}: its runs are from {len(systems)} systems, and are fitted as one")
    try:
        calibration.check_scale(described, Evidence.of(results))
        return calibration.calibrate(described, Evidence.of(_with_doubts(results, described, warn), benched))
    except InputError as error:
        raise InputError(f"{table.path}: {error}") from None


def suggest(
    candidates: Source, system: AnySystem, measured: Sequence[Source], count: int, warn: Warn
) -> tuple[dict[int, Row], list[str]]:
    """The chosen rows by their positions, and their columns without the results."""
    from meshsweep.search import suggestion

    described, (sheet, runs) = described_system(system), candidates.planned()
    warn_of_problems(sheet, warn)
    results = _with_doubts([pair for table in measured for pair in table.measured(warn, sheet.rows)], described, warn)
    positions = [position for position, run in enumerate(runs) if run]
    if reasons := [reason for run in runs if run and (reason := why_unpredictable(run))]:
        warn(f"{len(reasons)} of {len(runs)} candidates cannot be suggested; the first: {reasons[0]}")
    chosen, misfits = suggestion.suggestions([run for run in runs if run], results, described, count)
    if misfits and not chosen:
        raise InputError(f"{candidates.path}: {misfits[0]}")
    for misfit in misfits:
        warn(misfit)
    if not chosen:
        warn("no untried candidate is worth a run")
    rows = {positions[index]: sheet.rows[positions[index]] for index in chosen}
    return rows, [name for name in sheet.columns if name not in RESULT]
