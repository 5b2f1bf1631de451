"""From the files that a user has of a job to the advice on it, and its patch."""

import functools
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from meshsweep.advice import patch
from meshsweep.advice.advice import ADVICE_COLUMNS, Advice, advise
from meshsweep.advice.case import Case
from meshsweep.commands.question import Site
from meshsweep.commands.systems import require_time_figures, with_explicit_device
from meshsweep.errors import InputError
from meshsweep.importing.jobs import JobRow, Supplied, is_job, read_job
from meshsweep.importing.logs import read_log
from meshsweep.importing.sources import is_run_table, raise_it
from meshsweep.jobs.job import CONFIG_SUFFIXES, Job
from meshsweep.logs.nccl_tests import read_network
from meshsweep.predict.machine import is_cpu
from meshsweep.predict.prediction import predict, why_unpredictable
from meshsweep.predict.reasons import duration
from meshsweep.spec.models.families import columns_of
from meshsweep.spec.run import Row, Run
from meshsweep.spec.settings.model_source import find_model
from meshsweep.spec.soundness import join_doubts
from meshsweep.spec.tables.columns import LAYOUT, PLANNED, PREDICTION, RESULT, SHAPE
from meshsweep.spec.tables.csv_files import versioned
from meshsweep.streams import chunks
from meshsweep.table.run_table import completed, run_if_described
from meshsweep.table.source import Source, Warn
from meshsweep.traces.ranks import read_ranks, trace_files
from meshsweep.trainers import trainer_or_default
from meshsweep.trainers.job_format import JobFormat

# A log that differs from the job in one of these is of another run.
_TELLING = (
    "gpus",
    "tp",
    "pp",
    "cp",
    "ep",
    "micro_batch_size",
    "global_batch_size",
    "seq_len",
    "hidden_size",
    "recompute",
)
_MOST_FASTER = 3


@dataclass
class Inputs:
    """A user's files, by what they hold."""

    jobs: list[Path] = field(default_factory=list)
    logs: list[Path] = field(default_factory=list)
    tables: list[Path] = field(default_factory=list)
    traces: list[Path] = field(default_factory=list)
    benches: list[Path] = field(default_factory=list)

    @staticmethod
    def of(paths: Sequence[Path]) -> "Inputs":
        found = Inputs()
        for path in paths:
            if path.is_dir():
                if not (traces := trace_files(path)):
                    raise InputError(f"{path}: the folder holds no profiler trace; name the job's files themselves")
                found.traces += traces
            elif is_job(path):
                found.jobs.append(path)
            elif is_run_table(path):
                found.tables.append(path)
            elif re.search(rb"busbw|bus_bw|nThread", next(chunks(path, 2**20), b"")):
                found.benches.append(path)
            else:
                (found.traces if ".json" in path.suffixes else found.logs).append(path)
        # The file that names the others comes first.
        found.jobs.sort(key=lambda path: (path.suffix.lower() in CONFIG_SUFFIXES, path.suffix.lower() == ".json"))
        return found


def _results(inputs: Inputs) -> Row:
    if len(inputs.logs) > 2 or len(inputs.tables) + bool(inputs.logs) > 1:
        raise InputError("give the log of one run, with its standard error if that is apart, or one table")
    if inputs.tables:
        rows = Source(inputs.tables[0]).read().checked().rows
        if len(rows) != 1:
            raise InputError(f"{inputs.tables[0]}: advice is on one job, and the table has {len(rows)} rows")
        return rows[0]
    if not inputs.logs:
        return {}
    if not (row := read_log(*sorted(inputs.logs, key=lambda log: log.suffix.lower().startswith(".e")))):
        raise InputError(f"{inputs.logs[0]}: neither a job's script or config, nor a log with a step or a failure")
    return row


def _with_results(read: JobRow, results: Row, name: Path, warn: Warn) -> Row:
    row = read.row
    if other := [f"{key} {results[key]}" for key in _TELLING if key in row and results.get(key, row[key]) != row[key]]:
        warn(f"{name} is left out, since it is of another run than the job: it has {', '.join(other)}")
        return row
    # The job gives the sizes that its log lacks, and the log would repeat the job's undescribed settings.
    answered = ("does not give", "describe") if "describe" in row.get("doubt", "") else ("does not give",)
    doubts = [each for each in results.get("doubt", "").split("; ") if not any(words in each for words in answered)]
    measured = {key: results[key] for key in results.keys() & RESULT.keys() - {"source"}}
    return row | measured | {"doubt": join_doubts(row.get("doubt"), *doubts)}


@dataclass(frozen=True)
class Consultation:
    advice: Advice
    read: patch.Read | None  # where there is a job's file

    @staticmethod
    def of(paths: Sequence[Path], site: Site, supplied: Supplied, count: int, warn: Warn) -> "Consultation":
        if count < 1:
            raise InputError(f"n: expected at least 1, not {count}")
        system = with_explicit_device(site.system)
        inputs, read = Inputs.of(paths), None
        form: JobFormat | None
        results, name = _results(inputs), next(iter([*inputs.jobs, *inputs.logs, *inputs.tables]), None)
        if not name:
            raise InputError("give the job's script, its config or its log")
        if inputs.jobs:
            read = functools.partial(read_job, name, supplied, system, inputs.jobs[1:])
            found = read({})
            # The log gives what the files leave open.
            is_open = found.unsettled.keys() - {"model"}
            if logged := {column: value for column, value in completed(results).items() if column in is_open}:
                supplied = replace(supplied, columns=logged | supplied.columns)
                read = functools.partial(read_job, name, supplied, system, inputs.jobs[1:])
                found = read({})
            if found.unsettled:
                raise InputError(f"{name}: {'; '.join(found.open_points)}. Add {found.remedy}")
            for path in found.job.unused:
                warn(f"{path} is left out, since {name} names no such file")
            job, form = found.job, found.format
            row = _with_results(found, results, [*inputs.logs, *inputs.tables, name][0], warn)
        else:
            model = find_model(supplied.model, Path()) if supplied.model else None
            shape = {key: getattr(model.shape, key) for key in columns_of(model.shape.family)} if model else {}
            row = {"model": name.stem} | results | ({"model": model.name} if model else {}) | shape | supplied.columns
            formats = trainer_or_default(row.get("trainer", "")).job_formats
            job, form = Job(), next((each for each in formats if each.is_usual), None)
        run = _run_of(row := completed(row, system), name)
        require_time_figures(system, run.precision)
        ranks = read_ranks(inputs.traces, warn, raise_it)
        network = [each for path in inputs.benches for each in read_network(path)]
        case = Case(run, system, job, form, row, next(iter(inputs.logs), None), ranks, network)
        case = _if_possible(case, warn)
        return Consultation(advise(case, count), read)

    def table(self) -> tuple[list[Row], list[str]]:
        rows = versioned(self.advice.rows)
        measured = [name for name in RESULT if rows[0].get(name) not in (None, "")]
        return rows, list(dict.fromkeys([*PLANNED, *PREDICTION, *ADVICE_COLUMNS, *measured, "format_version"]))

    def patched(self) -> patch.Texts:
        """The job's files with the first advised layout; none if there is no such layout."""
        if not self.read:
            raise InputError("a patch needs the job's script or config, and not only its log")
        case, runs = self.advice.case, self.advice.runs
        return patch.patched(self.read, case.changes(case.run, runs[1]), runs[1]) if runs[1:] else {}


def _if_possible(case: Case, warn: Warn) -> Case:
    """The case, without its measurements if they are too fast to be this job's on this system."""
    predicted_s = float(predict([case.run], case.as_predicted, {}).step_time_s[0])
    if is_cpu(case.site) or not case.measured_s or case.measured_s * _MOST_FASTER > predicted_s:
        return case
    warn(
        f"the measured step of {duration(case.measured_s)} is left out: "
        f"it cannot be this job's on {case.site.name}, where {duration(predicted_s)} is predicted"
    )
    return replace(
        case,
        row={key: value for key, value in case.row.items() if key == "doubt" or key not in RESULT},
        log=None,
        ranks=(),
    )


def _run_of(row: Row, name: Path) -> Run:
    needed = ("hidden_size", "vocab_size", "seq_len", "gpus", "micro_batch_size", "global_batch_size")
    if missing := [column for column in needed if not row.get(column)]:
        options = {"hidden_size": "--model MODEL", "gpus": "--gpus N"}
        remedy = ", ".join(options.get(column, f"--set {column}=VALUE") for column in missing)
        raise InputError(f"{name} does not give {', '.join(missing)}. Add the job's script or config, or {remedy}")
    try:
        run = run_if_described(row) or Run.from_row({key: row[key] for key in row.keys() & {*SHAPE, *LAYOUT}})
    except ValueError as error:
        raise InputError(f"{name}: {error}") from None
    if reason := why_unpredictable(run):
        raise InputError(f"{name}: the job cannot run as it is: {reason}")
    return run
