"""The report of a run table from anywhere."""

import contextlib
import functools
import math
from collections.abc import Callable, Sequence
from pathlib import Path

from meshsweep.errors import InputError
from meshsweep.predict.machine import is_cpu
from meshsweep.predict.prediction import predict_rows
from meshsweep.report.breakdowns import ANY_GPU
from meshsweep.report.page import Report, sections_of, write_report
from meshsweep.results.training_cost import COST_COLUMNS, cost_of_run
from meshsweep.results.tree import Tree
from meshsweep.results.words import count_words
from meshsweep.spec.run import Row
from meshsweep.spec.settings.system import System, load_system
from meshsweep.spec.settings.values import parse_count
from meshsweep.spec.tables.columns import PREDICTION
from meshsweep.table.frames import by_key
from meshsweep.table.run_table import completed, run_if_described
from meshsweep.table.source import Source
from meshsweep.table.spreadsheet import Sheet


def _system_called(name: str, folder: Path) -> System | None:
    """A sweep's fit beside the table, a file of that name, or a preset. A table from elsewhere may have none."""
    files = (place / f"{name}{suffix}" for place in (folder, Path()) for suffix in (".yaml", ".yml"))
    with contextlib.suppress(InputError, OSError):
        if (fitted := Tree(folder).fitted_system).is_file() and (system := load_system(str(fitted))).name == name:
            return system
    with contextlib.suppress(InputError, OSError):
        system = load_system(next((str(file) for file in files if file.is_file()), name), folder)
        # The preset `local` would stand for this machine, and not for the one that ran them.
        return None if system.device == "auto" and is_cpu(system) else system
    return None


def _systems(rows: Sequence[Row], given: System | None, folder: Path) -> Callable[[Row], System | None]:
    """In a table of several systems, the given one stands only for the rows that have its name, or none."""

    def name_of(row: Row) -> str:
        return str(row.get("system") or row.get("predicted_system") or "")

    names = set(map(name_of, rows)) - {""}
    if given and len(names) > 1 and given.name not in names:
        raise InputError(f"the table has the systems {', '.join(sorted(names)[:5])}, and {given.name} is none of them")

    @functools.cache
    def called(name: str) -> System | None:
        if given and (len(names) < 2 or name in ("", given.name)):
            return given
        return _system_called(name, folder) if name else None

    def system_of(row: Row) -> System | None:
        system = called(name_of(row))
        return None if system and row.get("device") == "cpu" and system.gpu_model and not is_cpu(system) else system

    return system_of


def _add_predictions(rows: list[Row], system_of: Callable[[Row], System | None]) -> None:
    """Adds predictions in place, unless the table has some. Memory needs no system, but a step time does."""
    if any(name in row for row in rows for name in PREDICTION):
        return
    for group in by_key(rows, [id(system_of(row)) for row in rows]):
        described = [(run, row) for row in group if (run := run_if_described(row))]
        predictions = predict_rows([run for run, _ in described], system_of(group[0]) or ANY_GPU)
        for (_, row), prediction in zip(described, predictions, strict=True):
            row |= {name: value for name, value in prediction.items() if value is not None}


def _read_costs(sheet: Sheet) -> None:
    """Parses the cost columns in place. The run table does not define them, so its reader leaves them as text."""
    for name in (name for name in COST_COLUMNS if name in sheet.columns):
        for index, row in ((index, row) for index, row in enumerate(sheet.rows) if name in row):
            try:
                row[name] = float(row[name])
            except ValueError:
                row[name] = math.nan
            if not 0 <= row[name] < math.inf:
                raise sheet.error(index, f"{name}: expected a number of at least 0, with a decimal point")


def _drop_non_numbers(sheet: Sheet) -> None:
    """Some programs write `nan` for a prediction that they lack."""
    for name in (name for name in (*PREDICTION, "capacity_gib") if name in sheet.columns):
        for row in (row for row in sheet.rows if isinstance(row.get(name), float) and not math.isfinite(row[name])):
            del row[name]


def _remarks(rows: Sequence[Row]) -> list[str]:
    done, remarks = [row for row in rows if row.get("status") == "completed"], []
    if unplaced := sum(not (row.get("device") or row.get("imported")) for row in done):
        remarks.append(
            f"{unplaced} completed runs are as the table gives them: it does not say on what device they ran."
        )
    if unranked := sum(not row.get("tok/s/gpu") for row in done):
        remarks.append(f"{unranked} completed runs cannot be ranked: they need tok/s/gpu, or seq_len and the batch.")
    return remarks


def write_table_report(
    table: Source,
    system: System | None,
    page: Path,
    figures: Path | None = None,
    train_tokens: int | str | None = None,
) -> None:
    """Without `train_tokens`, the costs are those that the table has."""
    try:
        tokens = None if train_tokens is None else parse_count(train_tokens)
    except ValueError as error:
        raise InputError(f"train_tokens: {error}") from None
    sheet = table.read().checked()
    sheet.require("gpus" if "gpus" in sheet.columns else "dp")
    _read_costs(sheet)
    _drop_non_numbers(sheet)
    system_of = _systems(sheet.rows, system, table.path.parent)
    # A run that names its device was given the peak of that device, or none.
    rows = [
        {"gpus": 0} | completed(row, system_of(row) if system or "device" not in row else None) for row in sheet.rows
    ]
    _add_predictions(rows, system_of)
    # One experiment for the whole table would only lengthen each model's name.
    if len({row.get("experiment") for row in rows}) == 1 and all(row.get("model") for row in rows):
        rows = [row | {"experiment": None} for row in rows]

    def cost_of(row: Row) -> Row:
        given = {name: row[name] for name in COST_COLUMNS if name in row}
        return given if (given and not tokens) or not row["gpus"] else cost_of_run(row, tokens, system_of(row))

    report = Report(
        f"From {table.path.name}." + (f" Days and costs are for {count_words(tokens)} tokens." if tokens else ""),
        rows,
        sections=sections_of(rows),
        remarks=_remarks(rows),
        system_of=system_of,
        cost_of=cost_of,
        table=table.path if table.frame is None else None,
        run_names=[row.get("run_name") for row in sheet.rows],
    )
    write_report(report, page, figures)
