"""Exporting one row of a table as a real training."""

import contextlib
import os
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from meshsweep.commands.answering import SYSTEM_PATH, WEIGHTS
from meshsweep.commands.question import Site
from meshsweep.commands.systems import AnySystem, as_system
from meshsweep.errors import InputError, suggestion
from meshsweep.export import model, origin, training
from meshsweep.export.folder import write_folder
from meshsweep.export.header import header_of, request_of
from meshsweep.export.outlook import outlook_of
from meshsweep.export.scripts import SUBMIT_COMMANDS, Scripts, job_file
from meshsweep.results.tree import Tree
from meshsweep.results.words import layout_words
from meshsweep.spec.layout import MERGING_DISPATCHERS
from meshsweep.spec.run import BUILT_IN_TRAINER, Row, Run
from meshsweep.spec.secrets import refuse_secrets
from meshsweep.spec.settings.cluster import Cluster, parse_minutes
from meshsweep.spec.settings.experiment import Experiment
from meshsweep.spec.settings.system import System, load_system
from meshsweep.spec.soundness import UNLIKELY_TO_FIT
from meshsweep.spec.tables.csv_files import read_own_csv
from meshsweep.table.source import Source
from meshsweep.trainers import blanks, find_trainer
from meshsweep.trainers.base import Weights

_OTHER_TRAINERS = (
    "add --trainer megatron, torchtitan, transformers, nanotron or command to export its layout for that trainer"
)


@dataclass(frozen=True)
class Choices:
    """What is not given comes from the results folder around the table, or is left to fill in."""

    trainer: str | None = None
    config: Path | None = None
    experiment: str | None = None
    options: Mapping[str, Any] = field(default_factory=dict)  # replace those of `trainer_options`
    system: AnySystem | None = None
    scheduler: str | None = None
    steps: int | None = None
    time_limit: int | str | None = None
    model: str | os.PathLike[str] | Mapping[str, Any] | None = None  # whose constants the job gets
    weights: str | os.PathLike[str] | None = None
    anyway: bool = False  # whether a job that is unlikely to fit is written too


class Blank(NamedTuple):
    file: str
    line: int
    mark: str
    hint: str


class Export(NamedTuple):
    title: str
    files: list[str]
    blanks: list[Blank]
    notes: list[str]
    submit: str  # the command that submits it, in its folder


class _Chosen(NamedTuple):
    row: Row
    run: Run  # for the trainer that it is exported for
    experiment: Experiment
    system: System
    cluster: Cluster | None
    scheduler: str
    notes: list[str]
    weights: Weights | None
    benchmark: Run | None  # the row's own run, if its results hold for the job's trainer and hardware
    fitted: System  # to predict on


def _find_row(table: Source, name: str, experiment: str | None) -> tuple[Row, Run]:
    sheet, runs = table.planned()
    names = [row.get("run_name") or (run.name if run else "") for row, run in zip(sheet.rows, runs, strict=True)]
    found = [index for index in range(len(runs)) if name in (names[index], str(index + 1))]
    if not found:
        raise InputError(f"{table.path}: no row is named or numbered {name}; there are {len(runs)}")
    found = [index for index in found if sheet.rows[index].get("experiment") == experiment] or found
    if len({(sheet.rows[index].get("experiment"), sheet.rows[index].get("system")) for index in found}) > 1:
        numbers = ", ".join(str(index + 1) for index in found[:10])
        raise InputError(f"{table.path}: the rows {numbers} have this name; give --run one of these numbers")
    if not (run := runs[found[0]]):
        raise sheet.error(found[0], sheet.problems[found[0]])
    return sheet.rows[found[0]], run


def _system_of(row: Row, table: Source) -> System:
    """The row's system: the one that `best` was asked about, a file beside the table, a preset, or an empty one."""
    if path := row.get(SYSTEM_PATH):
        with contextlib.suppress(InputError, OSError):
            return Site.of(path, {}).system
    for name in (f"{row['system']}{suffix}" for suffix in (".yaml", ".yml", "") if row.get("system")):
        with contextlib.suppress(InputError, OSError):
            return load_system(name, table.path.parent)
    return System()


def _notes_on(row: Row, given: Run, run: Run) -> list[str]:
    changed = [axis for axis, value in vars(run.layout).items() if value != getattr(given.layout, axis)]
    remarks = {
        f"The row's speed and memory are those of the trainer {given.trainer}.": run.trainer != given.trainer,
        f"{run.trainer} runs this layout with its own {', '.join(changed)}.": run.trainer != given.trainer and changed,
        f"This run ended as {row.get('status')}.": row.get("status") in ("oom", "fail", "timeout"),
        f"This run is in doubt: {row.get('doubt')}": row.get("doubt"),
        f"The job needs the library of its dispatcher, {run.layout.dispatcher}, built for as many nodes as its experts "
        "span.": run.layout.dispatcher in MERGING_DISPATCHERS,
    }
    return [remark for remark, applies in remarks.items() if applies]


def _find_in_tree(tree: Tree, path: Path, name: str, experiment: str | None) -> tuple[Row, Run]:
    if path.resolve() == tree.recommendations.resolve():
        # This table only names its runs.
        rows = read_own_csv(path)
        if row := next((row for number, row in enumerate(rows, 1) if name == str(number)), None):
            name, experiment = row["run_name"], row["experiment"]
        elif name.isdigit():
            raise InputError(f"{path}: no row is numbered {name}; there are {len(rows)}")
    elif not path.is_dir():
        return _find_row(Source(path), name, experiment)
    return _find_row(Source(tree.summary if tree.summary.exists() else tree.plan), name, experiment)


def _weights_of(run: Run, row: Row, given: str | os.PathLike[str] | None, named: object) -> Weights | None:
    """A trainer that builds no model of its own starts from the weights that came with the model's name."""
    trainer = find_trainer(run.trainer)
    if given is None and trainer.loads_from_hub:
        given = model.weights_named_by(named) or row.get(WEIGHTS)
    weights = model.weights_at(os.fspath(given), trainer.loads_from_hub) if given is not None else None
    if weights and not trainer.loads_weights:
        raise InputError(f"--weights: {run.trainer} has no place for them; name them in your own command or options")
    return weights


def _choose(table: Source, name: str, choices: Choices) -> _Chosen:
    tree = origin.tree_around(table.path) if table.frame is None else None
    scheduler = choices.scheduler or ("pbs" if tree and tree.read_state().get("scheduler") == "pbs" else "slurm")
    if scheduler not in SUBMIT_COMMANDS:
        raise InputError(f"--scheduler: {scheduler} is unknown; {suggestion(scheduler, SUBMIT_COMMANDS)}")
    if tree:
        row, given = _find_in_tree(tree, table.path, name, choices.experiment)
    elif table.is_folder:
        raise InputError(f"{table.path}: no sweep has been planned here; name a results folder or a run table")
    else:
        row, given = _find_row(table, name, choices.experiment)
    config = origin.config_behind(tree, choices.config, scheduler)
    run = replace(given, trainer=choices.trainer or given.trainer)
    if run.trainer == BUILT_IN_TRAINER:
        raise InputError(f"the built-in trainer only benchmarks; {_OTHER_TRAINERS}")
    try:
        find_trainer(run.trainer)
    except InputError as error:
        raise InputError(
            str(error) if choices.trainer else f"{run.trainer} has no adapter; {_OTHER_TRAINERS}"
        ) from None

    system = fitted = config.system if config and config.system != System() else _system_of(row, table)
    if tree and tree.fitted_system.exists() and system == tree.read_config().system:
        fitted = as_system(tree.fitted_system)
    if choices.system is not None:
        is_folder = isinstance(choices.system, str | os.PathLike) and Path(choices.system).is_dir()
        system = fitted = Site.of(choices.system, {}).system if is_folder else as_system(choices.system)
        row = row | {"nnodes": None}
    experiments, folder = config.experiments if config else {}, tree.root / given.folder if tree else None
    named = os.fspath(choices.model) if isinstance(choices.model, os.PathLike) else choices.model
    weights = _weights_of(run, row, choices.weights, named)
    run = model.with_named_model(run, named, weights, origin.own_experiment(run, experiments, choices.experiment))
    experiment = training.settled_experiment(run, experiments, choices.experiment, choices.options, folder)
    device = training.device_of(run, row, system)
    run = training.as_trainer_runs_it(run, experiment, system, device)
    is_same_hardware = row.get("device", device) == device and (
        row.get("system", system.name) == system.name or system == System()
    )
    benchmark = run if run.trainer == given.trainer and is_same_hardware else None
    cluster, notes = config.cluster if config else None, _notes_on(row, given, run)
    return _Chosen(row, run, experiment, system, cluster, scheduler, notes, weights, benchmark, fitted)


def layout_flags(table: Source, run: str, choices: Choices) -> str:
    """Only the row's layout, as its trainer spells it."""
    chosen = _choose(table, run, choices)
    real = training.real_training(chosen.run, chosen.experiment, None)
    return find_trainer(chosen.run.trainer).layout_flags(real.training)


def _minutes(time_limit: int | str | None) -> int | None:
    try:
        return None if time_limit is None else parse_minutes(time_limit)
    except ValueError as error:
        raise InputError(f"--time-limit: {error}") from None


def _checked_outlook(chosen: _Chosen, job: Run, anyway: bool) -> str:
    """What to say of the job's speed and memory. Raises InputError if it is not the job that the user wants."""
    if lacking := find_trainer(job.trainer).unbuildable(job, chosen.experiment.trainer_options):
        raise InputError(
            f"{job.trainer} cannot build {job.model or 'this model'}, since it has no {', no '.join(lacking)}; "
            "export for another --trainer, or name with --model a config.json that does without"
        )
    chance, words = outlook_of(job, chosen.benchmark, chosen.row, chosen.fitted)
    if chance is not None and chance < UNLIKELY_TO_FIT and not anyway:
        raise InputError(f"the job is unlikely to fit. {words} 'meshsweep best' finds one that does, or add --anyway")
    return words


def export(table: Source, run: str, folder: str | os.PathLike[str], choices: Choices, force: bool = False) -> Export:
    """Writes the files of a row's real training. `run` is a run's name, or a row's number from 1."""
    folder, minutes, chosen = Path(folder), _minutes(choices.time_limit), _choose(table, run, choices)
    if choices.steps is not None and choices.steps < 1:
        raise InputError(f"--steps: expected at least 1, not {choices.steps}")
    placement, cluster = training.placement_of(chosen.run, chosen.row, chosen.system), chosen.cluster or Cluster()
    real = training.real_training(
        replace(chosen.run, nnodes=placement.nnodes), chosen.experiment, choices.steps, chosen.weights
    )
    # An earlier release may have stored a config that holds a secret.
    refuse_secrets(
        {"cluster": cluster.model_dump(), "trainer_options": real.training.options, "--weights": chosen.weights}
    )
    outlook = _checked_outlook(chosen, real.training.run, choices.anyway)
    trainer = find_trainer(chosen.run.trainer)
    if not (exported := trainer.export(real, placement)):
        raise InputError(f"{chosen.run.trainer} has no program of its own; {_OTHER_TRAINERS}")

    request = request_of(placement, cluster, chosen.system.gpus_per_node, minutes, folder)
    title = f"{chosen.run.model or 'A model'} with {chosen.run.trainer}: {layout_words(real.training.run.to_row())}"
    title = "".join(filter(str.isprintable, title))
    is_guess = any(mark in text for mark in blanks.OF_CONSTANTS for text in exported.program.files.values())
    comments = [title, *([f"{blanks.MODEL}: {blanks.HINTS[blanks.MODEL]}"] if is_guess else [])]
    scripts = Scripts(chosen.scheduler, cluster, placement, sys.executable if chosen.cluster else None)
    files = scripts.files(exported.program, header_of(chosen.scheduler, chosen.run.model, cluster, request), comments)
    write_folder(folder, files, ".export.json", "name another folder, or add --force", force)

    left = [
        Blank(name, line, mark, blanks.HINTS.get(mark, ""))
        for name, text in files.items()
        for line, mark in blanks.marks_in(text.split("\n"))
    ]
    notes = [*filter(None, [outlook]), *chosen.notes, *exported.notes]
    notes += [model.advice_on_naming(chosen.run)] if is_guess else []
    if trainer.loads_weights and not (chosen.weights or trainer.loads_from_hub):
        notes.append("Unless your own settings name a checkpoint, it starts from new weights; --weights names others.")
    if placement.segment and chosen.scheduler == "pbs":
        notes.append(f"The prediction has {placement.segment} nodes in each rack. Ask for that in your site's way.")
    if not request.is_exclusive and not (cluster.cpus_per_gpu and cluster.host_memory_gib):
        notes.append("The job shares its node. Check the cores and the memory that it asks for.")
    if not chosen.cluster:
        notes.append("No config was given, so the job names no account, partition or container, and runs python3.")
    submit = f"{SUBMIT_COMMANDS[chosen.scheduler]} {job_file(chosen.scheduler)}"
    return Export(title, list(files), left, notes, submit)
