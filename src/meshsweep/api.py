"""What a Python program calls. docs/python.md has examples.

A table goes in as a DataFrame or a path, and comes out as a DataFrame. A system is a preset's name, a YAML file, a
mapping or a `System`. Bad input raises `meshsweep.errors.InputError`, and what a command would warn of is an
`InputWarning`.
"""

import contextlib
import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd

from meshsweep.commands import comparing, predicting
from meshsweep.commands.planning import Plan
from meshsweep.commands.systems import AnySystem, as_system
from meshsweep.errors import InputError, InputWarning
from meshsweep.files import refuse_to_overwrite, write_atomic
from meshsweep.importing.jobs import Supplied
from meshsweep.importing.sources import import_rows, is_run_table, raise_it
from meshsweep.predict.prediction import with_predictions
from meshsweep.results.comparison import COMPARISON_COLUMNS
from meshsweep.results.summary import in_summary_order, results_of
from meshsweep.results.tree import Tree
from meshsweep.spec.settings.config import Config
from meshsweep.spec.settings.loading import LoadedConfig, load_config
from meshsweep.spec.settings.system import System
from meshsweep.spec.settings.validation import validate
from meshsweep.spec.soundness import LIKELY_TO_FIT
from meshsweep.spec.tables.columns import COLUMNS, PREDICTION, RESULT
from meshsweep.spec.tables.csv_files import run_table_columns, versioned
from meshsweep.table.frames import to_frame
from meshsweep.table.run_table import completed
from meshsweep.table.source import Source
from meshsweep.table.spreadsheet import known_names

if TYPE_CHECKING:
    from meshsweep.commands.exporting import Export

__all__ = ["advise", "best", "calibrate", "compare", "export", "load", "plan", "predict", "report", "suggest"]

AnyPath = str | os.PathLike[str]
Table = pd.DataFrame | AnyPath
Size = int | str


def plan(
    config: AnyPath | Sequence[AnyPath] | Mapping[str, Any],
    *,
    system: AnySystem | None = None,
    profile: str = "local",
    left_out: bool = False,
) -> pd.DataFrame:
    """The runs of a config file, of several, or of a mapping. `attrs["gpu_hours"]` is their rough cost.

    `system` replaces the config's. With `left_out`, the rows are the combinations that are not run, with a `reason`.
    """
    if isinstance(config, Mapping):
        loaded = LoadedConfig(validate(Config, dict(config)), "the config")
    else:
        loaded = load_config([Path(path) for path in _as_list(config)])
    if system is not None:
        loaded = replace(loaded, config=loaded.config.model_copy(update={"system": as_system(system)}))
    found = Plan.of(loaded, profile)
    for gap in found.warnings:
        _warn(gap)
    frame = to_frame(*found.table(left_out))
    frame.attrs["gpu_hours"] = found.gpu_hours
    return frame


def load(results: AnyPath, *, system: AnySystem | None = None) -> pd.DataFrame:
    """The runs of a results folder as it is now, of a run table, or of whatever `meshsweep import` reads.

    `system` gives an MFU to rows that lack a peak. Only the rows of other programs are marked `imported`.
    """
    path, described = Path(results), None if system is None else as_system(system)
    tree = Tree(path)
    if path.is_dir() and tree.config.exists():
        runs = results_of(tree)
        runs = with_predictions(runs, as_system(tree.fitted_system)) if tree.fitted_system.exists() else runs
        rows = in_summary_order(runs.values(), tree.read_config())
    elif is_run_table(path):
        rows = [completed(row, described) for row in Source(path).read().checked().rows]
    else:
        rows = import_rows(path, described, raise_it, lambda file, why: _warn(f"{file} is left out: {why}"))
    return to_frame(versioned(rows), run_table_columns(rows))


def predict(table: Table, *, system: AnySystem | None = None, layer_costs: AnyPath | None = None) -> pd.DataFrame:
    """The same rows with the `predicted_*` columns. A row that cannot be predicted has a `predicted_reason`.

    Without `system`, each row is predicted on the one that its `system` column names.
    """
    frame = _as_frame(table)
    costs = Path(layer_costs) if layer_costs else None
    rows, _ = predicting.predict(Source(_name_of(table), frame, keeps_every_row=True), system, costs, _warn)
    columns = [*(["system"] if system is not None else []), *PREDICTION]
    predictions = to_frame(rows, columns).set_index(frame.index)
    return frame.assign(**{name: predictions[name].array for name in columns})


def calibrate(table: Table, *, system: AnySystem, network: AnyPath | Sequence[AnyPath] = ()) -> System:
    """The system fitted to the table's measurements, for the `system` of the other functions."""
    return predicting.calibrate(_source(table), system, [Path(path) for path in _as_list(network)], _warn)


def suggest(
    candidates: Table, *, system: AnySystem, measured: Table | Sequence[Table] = (), n: int = 1
) -> pd.DataFrame:
    """The `n` candidates to run next for each model and GPU count, the most promising first."""
    if n < 1:
        raise InputError(f"n: expected at least 1, not {n}")
    frame, tables = _as_frame(candidates), [*map(_source, _as_list(measured))]
    source = Source(_name_of(candidates), frame, keeps_every_row=True)
    chosen, _ = predicting.suggest(source, system, tables, n, _warn)
    is_setting = [name not in RESULT for name in known_names(frame.columns, COLUMNS)]
    return frame.iloc[list(chosen)].loc[:, is_setting]


def best(
    model: AnyPath | Mapping[str, Any],
    *,
    gpus: Size | Sequence[Size],
    system: AnySystem | Sequence[AnySystem],
    seq_len: Size | Sequence[Size] | None = None,
    global_batch_tokens: Size | Sequence[Size] | None = None,
    global_batch_size: Size | Sequence[Size] | None = None,
    trainer: str | None = None,
    n: int = 5,
    fp8: bool = False,
    axes: Mapping[str, Any] | None = None,
    train_tokens: Size | None = None,
    min_fit_chance: float = LIKELY_TO_FIT,
    lora_rank: int | None = None,
    deadline_days: float | None = None,
    budget: float | str | None = None,
) -> pd.DataFrame:
    """The `n` fastest layouts that are likely to fit, for each system, GPU count, sequence length and batch.

    A system may also be a results folder or a run table. `axes` narrows axes, as a config would. `attrs["why"]`
    explains each answer, and `attrs["remarks"]` names the cheapest that meets the deadline and the budget.
    """
    from meshsweep.commands import answering
    from meshsweep.commands.question import Question, Site
    from meshsweep.search.purchase import Goal

    sites = [Site.of(given, {}) for given in _as_list(system)]
    named = model if isinstance(model, Mapping) else os.fspath(model)
    sizes = seq_len, global_batch_tokens, global_batch_size
    axes = {**(axes or {}), **({"lora_rank": lora_rank} if lora_rank else {})}
    goal = Goal.of(deadline_days, budget)
    question = Question(named, _as_list(gpus), sites, *sizes, trainer, fp8, axes, train_tokens, min_fit_chance, goal)
    answers = answering.answer(question, _warn)
    frame = to_frame(*answering.table_of(answers, n, goal))
    frame.attrs["why"] = [" ".join(each.reasons(n)) for each in answers]
    frame.attrs["remarks"] = answering.remarks(answers, goal)
    return frame


def advise(
    job: AnyPath | Sequence[AnyPath],
    *,
    system: AnySystem,
    gpus: Size | None = None,
    model: AnyPath | Mapping[str, Any] | None = None,
    variables: Mapping[str, Any] | None = None,
    columns: Mapping[str, Any] | None = None,
    n: int = 3,
    patch: AnyPath | None = None,
) -> pd.DataFrame:
    """The job as the row of `rank` 0, and then up to `n` faster layouts with their `speed_ratio` and `changes`.

    `job` is a launch script or a config, or a list with its log and traces too. `attrs["why"]` has the verdict, and
    `attrs["steps"]` each change with its gain. `patch` is a file for the diff that gives the job the first layout.
    """
    from meshsweep.advice.patch import diff
    from meshsweep.commands.advising import Consultation
    from meshsweep.commands.question import Site
    from meshsweep.report import advice_text

    named = model if model is None or isinstance(model, Mapping) else os.fspath(model)
    paths, supplied = [*map(Path, _as_list(job))], Supplied.of(gpus, named, variables or {}, columns or {})
    with _as_input_error():
        found = Consultation.of(paths, Site.of(system, {}), supplied, n, _warn)
        if patch:
            refuse_to_overwrite(Path(patch), *paths, *found.advice.case.job.files.paths)
            write_atomic(Path(patch), diff(found.patched())[0])
    frame, advice = to_frame(*found.table()), found.advice
    frame.attrs["why"] = [
        *advice_text.verdict(advice),
        advice_text.recommendation(advice),
        *advice_text.closing(advice),
    ]
    frame.attrs["steps"] = [step._asdict() for step in advice.steps]
    return frame


def export(table: Table, run: str | int, output: AnyPath, *, force: bool = False, **choices: Any) -> "Export":
    """Writes a row's real training into the folder `output`. `run` is its name, or its number from 1.

    The other keywords are the command's options, as `exporting.Choices` has them. The result lists the files, and
    the places that are left to fill in.
    """
    from meshsweep.commands import exporting

    source = _source_or_folder(table)
    choices |= {"config": Path(choices["config"])} if choices.get("config") else {}
    with _as_input_error():
        return exporting.export(source, str(run), output, exporting.Choices(**choices), force)


def compare(old: Table, new: Table | None = None, *, system: Sequence[AnySystem] = ()) -> pd.DataFrame:
    """The runs that got slower, faster, broken or mended beyond noise, the worst first.

    Predictions are all listed, below each side's best layouts. One table is predicted on the two of `system`.
    """
    sides = _source_or_folder(old), None if new is None else _source_or_folder(new)
    found = comparing.compare(*sides, systems=_as_list(system), warn=_warn)
    return to_frame(found.changes, COMPARISON_COLUMNS)


def report(
    table: Table,
    output: AnyPath = "report.html",
    *,
    system: AnySystem | None = None,
    figures: AnyPath | None = None,
    train_tokens: int | str | None = None,
) -> Path:
    """Writes the HTML report of a table, and gives its path. `figures` is a folder for its pictures.

    With `train_tokens`, such as `"15T"`, it gives the days and the cost of a whole training.
    """
    from meshsweep.report.of_table import write_table_report

    source, page = _source(table), Path(output)
    if source.frame is None:
        refuse_to_overwrite(page, source.path)
    with _as_input_error():
        described = None if system is None else as_system(system)
        folder = Path(figures) if figures else None
        write_table_report(source, described, page, folder, train_tokens)
    return page


def _warn(message: str) -> None:
    warnings.warn(message, InputWarning, stacklevel=4)


@contextlib.contextmanager
def _as_input_error() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"{error.filename}: {error.strerror}") from None


def _as_list(given: Any) -> list[Any]:
    return list(given) if isinstance(given, list | tuple) else [given]


def _as_frame(table: Table) -> pd.DataFrame:
    if isinstance(table, pd.DataFrame):
        return table
    if not isinstance(table, str | os.PathLike):
        raise InputError(f"expected a DataFrame or a path, not {type(table).__name__}")
    if Path(table).is_dir():
        return load(table)
    sheet = Source(Path(table)).read()
    return to_frame(sheet.rows, sheet.columns)


def _source(table: Table) -> Source:
    """A file is left to be read later; a results folder is loaded into a DataFrame now."""
    if isinstance(table, str | os.PathLike) and not Path(table).is_dir():
        return Source(Path(table))
    return Source(_name_of(table), _as_frame(table))


def _source_or_folder(table: Table) -> Source:
    return _source(table) if isinstance(table, pd.DataFrame) else Source(Path(table))


def _name_of(table: Table) -> Path:
    return Path("DataFrame" if isinstance(table, pd.DataFrame) else table)
