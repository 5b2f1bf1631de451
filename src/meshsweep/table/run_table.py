"""Reading a run table that a user hands us."""

import math
import typing
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from meshsweep.errors import InputError, suggestion
from meshsweep.spec.layout import AXES, Layout
from meshsweep.spec.models.families import FAMILIES
from meshsweep.spec.models.shape import LLAMA_OPTIONS, Shape
from meshsweep.spec.run import Row, Run, rates
from meshsweep.spec.settings.constants import checked_cell
from meshsweep.spec.settings.system import System
from meshsweep.spec.soundness import join_doubts, with_doubt
from meshsweep.spec.status import STATUSES
from meshsweep.spec.tables.columns import COLUMNS, FORMAT_VERSION, LAYOUT, RESULT, SHAPE
from meshsweep.table.model_configs import fill_from_configs
from meshsweep.table.other_columns import doubts_of_other_columns, set_own_words_aside, warn_of_other_columns
from meshsweep.table.spreadsheet import Sheet, read_sheet

SHAPE_COLUMNS = ("num_hidden_layers", "hidden_size", "num_attention_heads", "intermediate_size")

_CHOICES = {
    "status": STATUSES,
    "family": tuple(FAMILIES),
    **{
        name: typing.get_args(hint)
        for kind in (Layout, Shape, Run)
        for name, hint in typing.get_type_hints(kind).items()
        if typing.get_origin(hint) is typing.Literal
    },
}
_ALIASES = {"bfloat16": "bf16", "float16": "fp16", "float32": "fp32"}
_MAY_BE_ZERO = (
    *(name for name, axis in AXES.items() if axis.default == 0),
    "num_decoder_layers",
    "decoder_seq_len",
    *LLAMA_OPTIONS,
)
_COUNTS = [name for name, kind in (SHAPE | LAYOUT).items() if kind is int]
_RATES = ("step_time_s", "tok/s/gpu", "mfu", "model_tflops", "peak_memory_gib", "step_time_spread")
_OLDER_FILES = (("mbs", "batch_accum", "num_layers"), ("run_name", "forward", "backward"))
_LARGEST_COUNT = 2**40


def read_run_table(path: Path, ignoring_results: bool = False, text: str | None = None) -> Sheet:
    """With `ignoring_results`, result columns stay text, with their numbers in our own format."""
    return checked_run_table(read_sheet(path, COLUMNS, text, RESULT if ignoring_results else ()), ignoring_results)


def checked_run_table(sheet: Sheet, ignoring_results: bool) -> Sheet:
    if any(set(columns) <= set(sheet.columns) for columns in _OLDER_FILES):
        raise InputError(f"{sheet.path}: these are older results; make a run table of them with 'meshsweep import'")
    set_own_words_aside(sheet)
    warn_of_other_columns(sheet)
    for name in sheet.columns:
        if name in COLUMNS and not (ignoring_results and name in RESULT):
            _check_column(sheet, name)
    fill_from_configs(sheet)
    for row, doubt in () if ignoring_results else zip(sheet.rows, doubts_of_other_columns(sheet), strict=True):
        if doubt and (row.get("status") or row.get("step_time_s") or row.get("tok/s/gpu")):
            row["doubt"] = join_doubts(row.get("doubt"), doubt)
    return sheet


def check_cell(name: str, value: Any) -> Any:
    """The value in our own spelling. Raises ValueError for one that its column cannot hold."""
    if name in _CHOICES or name == "trainer":
        clean = _ALIASES.get(str(value).lower(), str(value).lower())
        if name in _CHOICES and clean not in _CHOICES[name]:
            raise ValueError(f"{str(value)[:40]} is unknown; {suggestion(str(value)[:40], _CHOICES[name])}")
        return clean
    if COLUMNS.get(name) is bool and not isinstance(value, bool):
        raise ValueError("expected true or false")
    if isinstance(value, float) and math.isnan(value):
        return None
    if isinstance(value, int | float) and not isinstance(value, bool):
        least = 1 if name in _COUNTS and name not in _MAY_BE_ZERO else 0
        most = 3 if name == "zero_stage" else _LARGEST_COUNT
        if not (value in AXES[name].values if name == "frozen_bits" else least <= value <= most):
            raise ValueError(f"{value} is out of range")
    return value


def _check_column(sheet: Sheet, name: str) -> None:
    if name not in (*_CHOICES, *_COUNTS, *_RATES, "trainer", "constants", "format_version"):
        return
    for value in sheet.values.get(name, set()) - {None}:
        clean, problem = value, ""
        if name == "format_version" and isinstance(value, int) and value > FORMAT_VERSION:
            raise InputError(f"{sheet.path}: format {value} is from a newer meshsweep; upgrade to read it")
        try:
            clean = checked_cell(str(value)) if name == "constants" else check_cell(name, value)
        except (InputError, ValueError) as error:
            problem = f"{name}: {error}"
        for index, row in enumerate(sheet.rows) if problem or clean != value else ():
            if row.get(name) is value or row.get(name) == value:
                row.update({name: clean}) if clean is not None else row.pop(name)
                sheet.problems.update({index: problem} if problem and index not in sheet.problems else {})


def runs_of(sheet: Sheet) -> list[Run | None]:
    """Each row's run, or None for a row that describes no run; the sheet's problems then say why."""
    sheet.require(*SHAPE_COLUMNS)
    if any(row.get("family") != "vit" for row in sheet.rows):
        sheet.require("vocab_size", "seq_len")
    sheet.require("micro_batch_size", "gpus" if "gpus" in sheet.columns else "dp")
    if not {"global_batch_size", "global_batch_tokens"} & set(sheet.columns):
        sheet.require("batch_accumulation_per_replica")
    runs: list[Run | None] = []
    for index, row in enumerate(sheet.rows):
        try:
            runs.append(None if index in sheet.problems else _run_of(row))
        except ValueError as error:
            sheet.problems[index] = str(error)
            runs.append(None)
    return runs


def fill_in(sheet: Sheet, others: Sequence[Row]) -> None:
    """Fills in missing shape and trainer columns from the rows of `others` with the same model, where they agree."""
    for name in (name for name in (*SHAPE, "trainer") if name not in sheet.columns):
        values: dict[object, set[object]] = {}
        for row in others:
            values.setdefault(row.get("model"), set()).add(row.get(name))
        known = {model: value for model, seen in values.items() if len(seen) == 1 and (value := seen.pop()) is not None}
        sheet.columns += [name] if known else []
        for row in (row for row in sheet.rows if row.get("model") in known):
            row[name] = known[row.get("model")]


def _run_of(row: Row) -> Run:
    needs = [
        ("micro_batch_size",),
        ("dp", "gpus"),
        ("batch_accumulation_per_replica", "global_batch_size", "global_batch_tokens"),
    ]
    for names in needs:
        if not any(map(row.get, names)):
            raise ValueError(f"{names[0]} is missing")
    return Run.from_row(row)


def run_if_described(row: Row) -> Run | None:
    try:
        return _run_of(row)
    except ValueError:
        return None


def completed(row: Row, system: System | None = None) -> Row:
    """The row with the missing columns that follow from the others. Its own cells are kept."""
    derived: Row = {}
    if run := run_if_described(row):
        derived = {name: value for name, value in run.to_row().items() if value not in (None, "")}
        derived["nnodes"] = system.nodes_for(run.layout.gpus) if system and system.gpus_per_node else None
        rate = row.get("tok/s/gpu") and row["tok/s/gpu"] * run.layout.gpus
        if step_time_s := row.get("step_time_s") or (rate and run.tokens_per_step / rate):
            described = system.described_peak_tflops(run.precision) if system else None
            derived |= rates(run, step_time_s, row.get("peak_tflops") or described)
            derived["peak_source"] = "system" if described and not row.get("peak_tflops") else None
        derived["capacity_gib"] = system and system.memory_gib
    if "gpus" not in row and row.get("dp"):
        derived["gpus"] = math.prod(row.get(axis, 1) for axis in ("dp", "tp", "pp", "cp"))
    if "tok/s/gpu" not in derived and all(map(row.get, ("step_time_s", "seq_len"))):
        batch = ("dp", "micro_batch_size", "batch_accumulation_per_replica")
        samples = row.get("global_batch_size") or math.prod(row.get(name, 0) for name in batch)
        if samples and (gpus := row.get("gpus") or derived.get("gpus")):
            derived["tok/s/gpu"] = samples * row["seq_len"] / row["step_time_s"] / gpus
    if "status" not in row and (row.get("step_time_s") or row.get("tok/s/gpu")):
        derived["status"] = "completed"
    return with_doubt({name: value for name, value in derived.items() if value is not None} | row)
