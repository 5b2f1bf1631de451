"""The report: one HTML file that works offline."""

import base64
import gzip
import json
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import jinja2

import meshsweep
from meshsweep.files import write_atomic
from meshsweep.report import memory_figures, speed_figures, time_figures
from meshsweep.report.breakdowns import MEANINGS, breakdowns
from meshsweep.report.canvas import Picture, styled
from meshsweep.report.decisions import Decision, panel, tokens_of
from meshsweep.report.figure_files import write_figures
from meshsweep.report.run_cards import NUMBER, export_commands, run_cards
from meshsweep.report.tables import Table, table_of, words
from meshsweep.results.ranking import Contest, caveat, contests, unsound
from meshsweep.results.training_cost import days_in_all
from meshsweep.results.untried import predicted_ranking
from meshsweep.results.words import (
    caveats,
    fairness_warnings,
    layout_words,
    mfu_words,
    model_title,
    origin,
    rounded,
    status_counts,
    workload_titles,
)
from meshsweep.spec.run import Row
from meshsweep.spec.settings.system import System
from meshsweep.spec.tables.columns import LAYOUT, PREDICTION, RESULT
from meshsweep.table.frames import grouped

_ALWAYS_SHOWN = ("model", "gpus", "dp", "tp", "pp", "micro_batch_size", "batch_accumulation_per_replica")
_OPTIONAL = (
    "experiment",
    "system",
    "trainer",
    "seq_len",
    "dtype",
    *(name for name in LAYOUT if name not in ("nnodes", "global_batch_tokens")),
)
_RESULTS_SHOWN = (
    *("status", "cause", "tok/s/gpu", "mfu_causal", "mfu", "step_time_s", "step_time_spread", "peak_memory_gib"),
    *(
        "alloc_retries",
        "expert_imbalance",
        "predicted_tok/s/gpu",
        "predicted_mfu_causal",
        "predicted_mfu",
        "predicted_step_time_s",
        "predicted_memory_gib",
        "predicted_fits",
        "parity",
        "doubt",
        "origin",
        "run_name",
    ),
)
_PROSE = ("workload", "layout", "evidence", "doubt", "remark")
_MODELS_DRAWN, _RUNS_DRAWN = 8, 5000
_REASONS_GIVEN = 500
_ORIGINS = {
    "CPU rehearsal": "timed on CPU ranks that shared cores: a rehearsal, which says nothing about GPUs",
    "CPU ranks": "timed on CPU ranks, not on GPUs",
    "imported": "imported from earlier results, not measured by this sweep",
}


@dataclass(frozen=True)
class Section:
    id: str
    title: str
    text: str = ""
    tables: Sequence[Table] = ()
    pictures: Sequence[Picture] = ()


@dataclass(frozen=True)
class Report:
    source: str  # what the rows are, in words
    rows: Sequence[Row]
    network: Sequence[Row] = ()
    network_warning: str = ""
    sections: Sequence[Section] = ()
    remarks: Sequence[str] = field(default_factory=list)
    system_of: Callable[[Row], System | None] = lambda row: None
    cost_of: Callable[[Row], Row] = lambda row: {}  # of training at a row's speed
    table: Path | None = None  # the file that holds the rows, in their order
    run_names: Sequence[str | None] = ()  # as that file has them, if the rows were given others


def _of_runs(rows: Sequence[Row], found: Sequence[Contest]) -> list[Picture | None]:
    return [
        speed_figures.best_mfu(found),
        speed_figures.scaling(found),
        speed_figures.axis_effects(found),
        memory_figures.throughput_and_memory(found),
        memory_figures.memory_frontier(found),
        time_figures.step_breakdown(found),
        time_figures.predicted_and_measured(rows),
    ]


def _pictures(report: Report, found: Sequence[Contest]) -> list[Picture]:
    """The figures over all models, and then each model's own, unless those would take too long to draw."""
    models = list(dict.fromkeys(model_title(contest.rows[0]) for contest in found))
    with styled():
        network = time_figures.network_bandwidth(report.network, report.network_warning or caveats(report.rows))
        pictures = list(filter(None, [*_of_runs(report.rows, found), network]))
        for model in models if 1 < len(models) <= _MODELS_DRAWN and len(report.rows) <= _RUNS_DRAWN else ():
            rows = [row for row in report.rows if model_title(row) == model]
            own = _of_runs(rows, [contest for contest in found if model_title(contest.rows[0]) == model])
            pictures += [replace(picture, model=model) for picture in own if picture]
    return pictures


def _headroom(row: Row) -> str:
    peak_gib, capacity_gib = row.get("peak_memory_gib") or row.get("predicted_memory_gib"), row.get("capacity_gib")
    kind = "" if row.get("peak_memory_gib") else ", predicted"
    if peak_gib and capacity_gib:
        return f"{capacity_gib - peak_gib:.3g} GiB ({1 - peak_gib / capacity_gib:.0%}){kind}"
    return f"unknown (uses {peak_gib:.3g} GiB{kind})" if peak_gib else "not measured"


def _cell_classes(table: Table) -> list[str]:
    """Numbers stand to the right, and prose gets a column that is wide enough to read."""
    return [
        " class=n" if is_numeric else " class=prose" if name in _PROSE else ""
        for name, is_numeric in zip(table.columns, table.is_numeric, strict=True)
    ]


def _warnings(rows: Sequence[Row]) -> list[str]:
    origins = Counter(caveat(row) for row in rows if row.get("status") == "completed")
    total = origins.total()
    return [
        f"{origins[name]} of {total} completed runs were {text}." for name, text in _ORIGINS.items() if origins[name]
    ]


def _failures(rows: Sequence[Row]) -> list[tuple[str, list[int]]]:
    """Each cause of failure, with the numbers of its runs."""
    failed = [row for row in rows if row.get("status") in ("oom", "timeout", "fail")]
    return [
        (group[0].get("cause") or f"{group[0]['status']}, cause unknown", [row[NUMBER] for row in group])
        for group in grouped(failed, "status", "cause")
    ]


def _all_runs(rows: Sequence[Row]) -> Table:
    varying = [name for name in _OPTIONAL if name not in _ALWAYS_SHOWN and len({row.get(name) for row in rows}) > 1]
    return table_of([row | {"origin": caveat(row)} for row in rows], [*_ALWAYS_SHOWN, *varying, *_RESULTS_SHOWN])


def _decisions(report: Report, found: Sequence[Contest]) -> list[Decision]:
    titles = workload_titles(found)
    first_seen = {title: index for index, title in reversed(list(enumerate(titles)))}
    decisions = []
    for title, contest in zip(titles, found, strict=True):
        predicted = predicted_ranking(contest.rows)
        best = contest.best or next(iter(predicted), None)
        decisions.append(Decision(title, contest, predicted, report.cost_of(best) if best else {}))
    return sorted(decisions, key=lambda decision: (first_seen[decision.title], decision.gpus))


def _script_data(report: Report, decisions: Sequence[Decision], path: Path) -> bytes:
    rows = report.rows
    terms = breakdowns(rows, [*map(report.system_of, rows)])
    commands = export_commands(
        rows, report.run_names or [row.get("run_name") for row in rows], terms, report.table, path
    )
    data = {
        "decisions": [panel(decision, terms, index < _REASONS_GIVEN) for index, decision in enumerate(decisions)],
        "runs": run_cards(rows, terms, commands),
        "meanings": MEANINGS,
        "hasTable": report.table is not None,
        "failures": [numbers for _, numbers in _failures(rows)],
        # The filter also knows the columns that the table leaves out because they never vary.
        "constants": {
            name: words(rows[0].get(name))
            for name in (*_OPTIONAL, *RESULT, *PREDICTION)
            if rows and len({row.get(name) for row in rows}) == 1
        },
    }
    return packed(data)


def packed(data: object) -> bytes:
    """Gzipped JSON. The cards of 10,000 runs would otherwise be most of the page."""
    return gzip.compress(json.dumps(data, separators=(",", ":"), allow_nan=False).encode(), compresslevel=6, mtime=0)


def _run_numbers(rows: Sequence[Row]) -> Callable[[Row], int | None]:
    """A function from a row of any table on the page to the number of the run that it is about."""

    def name_of(row: Row) -> tuple[object, ...]:
        return tuple(map(row.get, ("experiment", "system", "model", "gpus", "run_name")))

    numbers = {name_of(row): row[NUMBER] for row in rows if row.get("run_name")}
    return lambda row: row[NUMBER] if NUMBER in row else numbers.get(name_of(row))


def render(template: str, filters: Mapping[str, Callable[..., object]], **values: object) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("meshsweep.report"), autoescape=True, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {"base64": lambda content: base64.b64encode(content).decode(), **filters}
    return environment.get_template(template).render(version=meshsweep.__version__, **values)


def write_report(report: Report, path: Path, figure_folder: Path | None = None) -> None:
    report = replace(report, rows=[row | {NUMBER: index} for index, row in enumerate(report.rows)])
    decisions = _decisions(report, found := contests(row for row in report.rows if not row.get("probes")))
    warnings = [*_warnings(report.rows), *unsound(report.rows), *fairness_warnings(report.rows), *report.remarks]
    if not any(contest.best for contest in found) and any(decision.predicted for decision in decisions):
        found = [Contest(each.predicted, each.predicted) for each in decisions if each.predicted]
        warnings.insert(0, "Every speed on this page is a prediction. None was measured.")
    if len(decisions) > _REASONS_GIVEN:
        warnings.append(f"Only the first {_REASONS_GIVEN} of {len(decisions)} answers have their reasons in words.")
    pictures = _pictures(report, found)
    filters = (
        words,
        layout_words,
        mfu_words,
        origin,
        rounded,
        status_counts,
        days_in_all,
        tokens_of,
        _headroom,
        _cell_classes,
    )
    page = render(
        "report.html",
        {function.__name__.lstrip("_"): function for function in filters} | {"run_number": _run_numbers(report.rows)},
        report=report,
        warnings=warnings,
        decisions=decisions,
        lengths={tokens_of(each.cost, each.best) for each in decisions if each.best and "days_to_train" in each.cost},
        data=_script_data(report, decisions, path),
        pictures=pictures,
        failures=_failures(report.rows),
        all_runs=_all_runs(report.rows),
    )
    if figure_folder:
        drawn = [*pictures, *(picture for section in report.sections for picture in section.pictures)]
        write_figures(figure_folder, [(picture.name, picture.png) for picture in drawn if not picture.model])
    write_atomic(path, page)


def parity_section(rows: Sequence[Row]) -> Section | None:
    checked = [row for row in rows if row.get("parity")]
    if not checked:
        return None
    wrong = [row for row in checked if row["parity"] == "mismatch"]
    matching = sum(row["parity"] == "match" for row in checked)
    text = f"{matching} layouts gave the losses and gradient norms of their reference layout, and {len(wrong)} did not."
    if wrong:
        text += " Those are never recommended. parity_error is the largest difference, as a multiple of the tolerance."
    columns = ("experiment", "model", "gpus", "run_name", "parity_error", "parity_layer", "parity_reference")
    return Section("parity", "Parity", text, [table_of(wrong, columns)] if wrong else [])


def sections_of(rows: Sequence[Row]) -> list[Section]:
    return [section for section in (parity_section(rows),) if section]
