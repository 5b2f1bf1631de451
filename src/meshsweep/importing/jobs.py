"""A launch script or a trainer's config, as a row without results."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from meshsweep.errors import InputError, suggestion
from meshsweep.jobs.flags import Flags
from meshsweep.jobs.header import Request
from meshsweep.jobs.job import CONFIG_SUFFIXES, Job, config_named_by
from meshsweep.jobs.launchers import split
from meshsweep.shell.files import Files
from meshsweep.shell.script import SCRIPT_SUFFIXES, evaluate
from meshsweep.shell.traced import Traced, Unknown
from meshsweep.spec.layout import AXES, TRAINING_AXES
from meshsweep.spec.models.families import columns_of
from meshsweep.spec.run import Row
from meshsweep.spec.settings.model_source import Model, find_model, name_of
from meshsweep.spec.settings.system import System
from meshsweep.spec.settings.values import parse_count
from meshsweep.spec.soundness import join_doubts
from meshsweep.spec.tables.columns import LAYOUT, SHAPE
from meshsweep.streams import chunks
from meshsweep.table.run_table import check_cell, completed
from meshsweep.trainers import BUILT_IN, find_trainer
from meshsweep.trainers.job_format import JobFormat, Reading

_DEGREES = ("tp", "pp", "cp")
# Programs with such names take a trainer's flags, and do not train.
_NO_TRAINING = re.compile(r"convert|preprocess|generat|merge|evaluat|infer|export")


@dataclass(frozen=True)
class Supplied:
    """What a user adds to a job's files."""

    columns: Row = field(default_factory=dict)
    variables: Mapping[str, str] = field(default_factory=dict)
    model: Any = None

    @staticmethod
    def of(gpus: int | str | None, model: Any, variables: Mapping[str, Any], columns: Mapping[str, Any]) -> "Supplied":
        kinds, row = SHAPE | LAYOUT, {}
        for name, given in {**columns, **({"gpus": gpus} if gpus else {})}.items():
            if name not in kinds:
                raise InputError(f"{name} is no column of a model or a layout; {suggestion(name, kinds)}")
            try:
                words = {"true": True, "false": False} if kinds[name] is bool else {}
                value = parse_count(given, 0) if kinds[name] is int else words.get(str(given).lower(), given)
                row[name] = check_cell(name, value)
            except ValueError as error:
                raise InputError(f"{name}: {error}") from None
        if bad := [name for name in variables if not re.fullmatch(r"[A-Za-z_]\w*|[1-9][0-9]?", str(name))]:
            raise InputError(f"{bad[0]} is no variable's name, nor an argument's number")
        return Supplied(row, {str(name): str(value) for name, value in variables.items()}, model)


@dataclass(frozen=True)
class JobRow:
    row: Row
    unsettled: dict[str, Unknown]
    job: Job
    format: JobFormat
    script_doubts: Sequence[Unknown]

    @property
    def open_points(self) -> list[str]:
        """A sentence for each cause, with the columns that it leaves empty."""
        columns: dict[str, list[str]] = {}
        for column, why in self.unsettled.items():
            columns.setdefault(str(why), []).append("the model's shape" if column == "model" else column)
        return [f"nothing settles {', '.join(names)} ({why})" for why, names in columns.items()]

    @property
    def remedy(self) -> str:
        """The options that would settle it."""
        options = []
        for column, why in self.unsettled.items():
            variable = re.fullmatch(r"\$(\w+) is not set", why.what)
            own = {"gpus": "--gpus N", "model": "--model MODEL"}.get(column)
            options.append(own or (f"--var {variable[1]}=VALUE" if variable else f"--set {column}=VALUE"))
        return ", ".join(dict.fromkeys(options))


def is_job(path: Path) -> bool:
    if not path.is_file():
        return False
    suffix, start = path.suffix.lower(), next(chunks(path, 2**16), b"")
    if suffix == ".json":
        return bool(re.search(rb'"(zero_optimization|\w*train_\w*batch_size\w*)"', start.replace(b"\0", b"")))
    return suffix in (*SCRIPT_SUFFIXES, *CONFIG_SUFFIXES) or (suffix not in (".log", ".out") and start[:2] == b"#!")


def _format_of(keys: Sequence[str]) -> tuple[str, JobFormat] | None:
    formats = [(name, each) for name in BUILT_IN for each in find_trainer(name).job_formats]
    # Megatron's flags are the most like others', so they are asked last.
    formats.sort(key=lambda pair: pair[1].has_flags)
    known = set(keys)
    return next(((name, each) for name, each in formats if each.recognizes(known)), None)


def _is_training(words: Sequence[Traced]) -> bool:
    launcher, (program, *rest) = split(words)
    flags = Flags(rest)
    names = [word.text.rpartition("/")[2] for word in (program, *flags.operands[:1])]
    if any(_NO_TRAINING.search(name) for name in names if not name.endswith(CONFIG_SUFFIXES)):
        return False
    return bool(_format_of(list(flags.entries)) or (len(launcher) < len(words) and config_named_by(flags)))


def _jobs(
    path: Path, files: Files, others: Sequence[Path], variables: Mapping[str, str]
) -> tuple[list[Job], list[Unknown]]:
    if path.suffix.lower() in CONFIG_SUFFIXES:
        return [Job.of_config(path, files, others)], []
    known = {"SLURM_SUBMIT_DIR": str(Path.cwd()), **variables}
    script = evaluate(path, files, Request.of_script(files.read(path).text).variables | known, _is_training)
    return [Job.of_command(command, path, files, others) for command in script.trainings], script.doubts


def _model(reading: Reading, supplied: Supplied, folder: Path) -> Model | None:
    named = reading.unsettled.pop("model", None) if supplied.model or reading.model else None
    if supplied.model:
        return find_model(supplied.model, Path())
    try:
        return find_model(reading.model, folder) if reading.model else None
    except InputError as error:
        reading.unsettled["model"] = Unknown(str(error).replace(";", ","), named.span if named else None)
        return None


def _with_batch(reading: Reading) -> None:
    """Of dp, the micro-batch, their number and the global batch, each follows from the other three."""
    row = reading.columns
    if "gpus" in row and not (reading.unsettled.keys() - row.keys()) & set(_DEGREES):
        if row["gpus"] % (ranks := math.prod(row.get(name, 1) for name in _DEGREES)):
            reading.refuse("gpus", f"tp x pp x cp is {ranks}, which does not divide its {row['gpus']} GPUs")
        else:
            row["dp"] = row["gpus"] // ranks
    if row.keys() >= {"dp", "global_batch_size", "batch_accumulation_per_replica"} and "micro_batch_size" not in row:
        row["micro_batch_size"] = max(1, row["global_batch_size"] // row["dp"] // row["batch_accumulation_per_replica"])
    if not row.keys() >= {"dp", "micro_batch_size"}:
        return
    each, batch = row["dp"] * row["micro_batch_size"], row.get("global_batch_size")
    if batch and batch % each:
        reading.refuse("gpus", f"dp x the micro-batch is {each}, which does not divide its batch of {batch}")
        del row["dp"]
    elif batch:
        row["batch_accumulation_per_replica"] = batch // each
    elif "batch_accumulation_per_replica" in row:
        row["global_batch_size"] = each * row["batch_accumulation_per_replica"]


def _read(job: Job, trainer: str, form: JobFormat, supplied: Supplied, path: Path) -> Reading:
    reading = Reading(supplied.columns, dict(supplied.columns))
    if launcher := job.launcher:
        processes = job.entry("launcher.num_processes")
        reading.take(
            gpus=lambda: launcher.gpus(processes.value if processes and type(processes.value) is int else None)
        )
    if form.has_flags and supplied.model and not job.given("vocab_size", "padded_vocab_size", "pad_vocab_size_to"):
        reading.columns.setdefault("vocab_size", find_model(supplied.model, Path()).shape.vocab_size)
    form.read(job, reading)
    reading.columns |= {
        name: value for name, value in supplied.columns.items() if not (form.has_flags and name == "vocab_size")
    }
    if model := _model(reading, supplied, path.parent):
        shape = {name: getattr(model.shape, name) for name in columns_of(model.shape.family)}
        shape = {name: value for name, value in shape.items() if value or name == "tie_word_embeddings"}
        # A script that spells out its model is only completed.
        shape = {name: shape[name] for name in shape.keys() & reading.unsettled.keys()} if form.spells_model else shape
        constants = {} if form.spells_model else {"constants": model.constants.text}
        reading.columns = shape | constants | reading.columns | ({} if form.spells_model else {"model": model.name})
    elif name := reading.columns.get("model"):
        reading.columns["model"] = name_of(name)
    if "gpus" not in reading.columns:
        reading.unsettled.setdefault("gpus", Unknown(f"{path.name} does not give their number"))
    _with_batch(reading)
    reading.unsettled = {
        name: why for name, why in reading.unsettled.items() if name == "model" or name not in reading.columns
    }
    reading.doubts += (f"more arguments may come from elsewhere ({why})" for why in job.flags.loose)
    reading.columns["trainer"] = trainer
    return reading


def _row_of(reading: Reading, path: Path, system: System | None) -> Row:
    row, unsettled = {"model": path.stem} | reading.columns, reading.unsettled
    for name, value in row.items():
        try:
            check_cell(name, value)
        except ValueError as error:
            raise InputError(f"{path}: {name}: {error}") from None
    if not row.get("num_experts") and "model" not in unsettled:
        row = {name: value for name, value in row.items() if name not in ("routing", "dispatcher")}
    usual = {name: axis.default for name, axis in AXES.items() if not (axis.is_unset_at_zero or axis.is_always_named)}
    usual = {name: value for name, value in usual.items() if name not in TRAINING_AXES and value != ""} | dict.fromkeys(
        _DEGREES, 1
    )
    row = {name: value for name, value in usual.items() if name not in unsettled} | row
    row = {name: value for name, value in row.items() if value or not (name in AXES and AXES[name].is_unset_at_zero)}
    return {"run_name": path.stem} | row if unsettled else completed(row, system)


def read_job(
    path: Path,
    supplied: Supplied,
    system: System | None = None,
    others: Sequence[Path] = (),
    changed: Mapping[Path, str] | None = None,
) -> JobRow:
    """`others` are further files of the job. `changed` has texts that stand in for those on the disk."""
    gpus, variables = supplied.columns.get("gpus"), supplied.variables
    if gpus and system and system.gpus_per_node:
        nodes = system.nodes_for(gpus)
        variables = Request({"nodes": str(nodes), "gpus-per-node": str(gpus // nodes)}).variables | dict(variables)
    jobs, remarks = _jobs(path, Files(changed), others, variables)
    if not (found := [(job, *pair) for job in jobs if (pair := _format_of(job.keys))]):
        raise InputError(f"{path}: {_why_no_job(path, jobs, remarks)}")
    try:
        reading, *more = (_read(*each, supplied, path) for each in found)
    except InputError as error:
        raise InputError(str(error) if path.name in str(error) else f"{path}: {error}") from None
    for other in more:
        names = [n for n in {**reading.columns, **other.columns} if reading.columns.get(n) != other.columns.get(n)]
        why = Unknown(f"the script's {len(found)} trainings differ in it", found[0][0].program.start)
        reading.unsettled |= {name: other.unsettled.get(name, why) for name in names if name in SHAPE | LAYOUT}
        reading.columns = {name: value for name, value in reading.columns.items() if name not in reading.unsettled}
    reading.doubts += map(str, remarks)
    read = JobRow(_row_of(reading, path, system), reading.unsettled, found[0][0], found[0][2], remarks)
    doubt = join_doubts(*read.open_points, *reading.doubts)
    return replace(read, row=read.row | {"source": str(path)} | ({"doubt": doubt} if doubt else {}))


def _why_no_job(path: Path, jobs: Sequence[Job], remarks: Sequence[Unknown]) -> str:
    if any(job.given("module") and job.given("config") for job in jobs):
        return "its config is a Python function, as in torchtitan 0.4, and no code is run; give the job's log instead"
    if why := next(filter(None, (job.missing("") for job in jobs)), None):
        return f"its trainer's config is unknown ({why}); give that file too"
    if path.suffix.lower() in CONFIG_SUFFIXES:
        return "it is no config of torchtitan, nanotron, the transformers Trainer, LLaMA-Factory, axolotl or DeepSpeed"
    cause = f" ({remarks[-1]})" if remarks else ""
    return f"it comes to no command of Megatron-LM, torchtitan, nanotron or the transformers Trainer{cause}"
