"""Any script: a command template, and a pattern for the lines of its log."""

import contextlib
import math
import re
import shlex
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar, Literal

from pydantic import field_validator

from meshsweep.errors import suggestion
from meshsweep.logs.dialects import ANY_STEP, number
from meshsweep.spec.job import Job, Placement, Program, Training
from meshsweep.spec.layout import AXES
from meshsweep.spec.models.shape import LLAMA_OPTIONS
from meshsweep.spec.rules import Rule
from meshsweep.spec.run import Row, Run
from meshsweep.spec.settings.experiment import Experiment
from meshsweep.spec.settings.validation import ExistingPath, Section
from meshsweep.spec.settings.values import Counts
from meshsweep.spec.soundness import is_a_time
from meshsweep.spec.tables.columns import PLANNED
from meshsweep.streams import line_blocks, without_colour
from meshsweep.trainers import blanks
from meshsweep.trainers.base import PYTHON, RUN_FOLDER, Exported, Needs, RealTraining, Trainer

_PLACEHOLDER = re.compile(r"(?<!\$)\{(\w+)\}")
_FROM_THE_JOB = {
    "python": PYTHON,
    "run_dir": RUN_FOLDER,
    "config": f"{RUN_FOLDER}/config.yaml",
    **{name.lower(): f'"${name}"' for name in ("MASTER_ADDR", "MASTER_PORT", "NODE_RANK")},
}
_SETTINGS = ("steps", "warmup_steps", "seed", "learning_rate", "grad_clip")
_PLACEHOLDERS = (*(name for name in PLANNED if name != "system"), *_SETTINGS, "gpus_per_node", "device", *_FROM_THE_JOB)
_SPEEDS = ("step_time_s", "step_time_ms", "tokens_per_s", "tokens_per_gpu_s", "samples_per_s")
_GROUPS = ("step", *_SPEEDS, "loss", "grad_norm", "peak_memory_gib")
_SCRIPT = re.compile(
    r"(?:python[\d.]*\}?|torchrun|deepspeed|accelerate launch)(?: +[^\s;&|<>]+)*? +([\w./-]+\.py)(?!\S)"
)
_MODULE = re.compile(r"\{python\} +(?:-u +)?-m +([\w.]+)")
# After these, a name may mean another file or module than it does in the folder where the command starts.
_LEAVES_FOLDER = re.compile(r"\b(?:cd|pushd|source|PYTHONPATH|git|pip|cp|apptainer|singularity|docker)\b|> *\S+\.py")
_RANK_LABEL = re.compile(r"\[rank\d+@[^\]]*\] ")


class CommandOptions(Section):
    """For `trainer: command`."""

    command: str
    """**A shell command**, with `{name}` for any planned column of the run table and a few more."""
    pattern: str | None = None
    """A regular expression for a step's line. Without it, the log must be in a dialect that meshsweep knows."""
    per: Literal["rank", "node"] = "rank"
    """`rank` starts it once a GPU, with torchrun's variables. `node` is for a command with its own launcher."""
    workdir: ExistingPath | None = None
    """Where it starts. By default, where the workflow does."""

    @field_validator("command")
    @classmethod
    def _known_placeholders(cls, command: str) -> str:
        for name in _PLACEHOLDER.findall(command):
            if name not in _PLACEHOLDERS:
                raise ValueError(f"unknown placeholder {{{name}}}; {suggestion(name, _PLACEHOLDERS)}")
        return command

    @field_validator("pattern")
    @classmethod
    def _has_a_speed(cls, pattern: str) -> str:
        try:
            groups = re.compile(pattern).groupindex
        except re.error as error:
            raise ValueError(f"not a regular expression: {error}") from None
        for name in groups:
            if name not in _GROUPS:
                raise ValueError(f"unknown group {name}; {suggestion(name, _GROUPS)}")
        if not groups.keys() & _SPEEDS:
            raise ValueError(f"it needs a group such as (?P<step_time_s>...), named one of {', '.join(_SPEEDS)}")
        return pattern


def _unused(axis: str, experiment: Experiment) -> Rule:
    """Pins an axis that the command does not use, or two rows would claim different layouts for one command."""
    given = experiment.given(axis)
    listed = given.listed if isinstance(given, Counts) else given
    value = listed[0] if listed else AXES[axis].default
    allowed = (
        {value}
        if axis in ("tp", "pp", "cp", "ep", "expert_tp", "fp8", "micro_batch_size")
        else {value, AXES[axis].default}
    )
    return Rule(f"the command does not use {{{axis}}}", lambda run: getattr(run.layout, axis) in allowed)


class Command(Trainer):
    options = CommandOptions
    config_files = ("command.sh",)
    axes = frozenset(AXES)
    llama_options = frozenset(LLAMA_OPTIONS)

    placeholder_options: ClassVar = {"command": "/path/to/train {config}"}

    def rules(self, experiment: Experiment) -> Sequence[Rule]:
        used = set(_PLACEHOLDER.findall(experiment.trainer_options["command"]))
        if "batch_accumulation_per_replica" in used:
            used.add("micro_batch_size")
        axes = [axis for axis in AXES if axis not in ("dp", "batch_accumulation_per_replica", *used)]
        rules = [_unused(axis, experiment) for axis in axes]
        if experiment.longest and not used & {experiment.longest.axis, "seq_len"}:
            rules.append(Rule(f"the command does not use {{{experiment.longest.axis}}}", lambda run: False))
        return [] if used & {"config", "run_name"} else rules

    def needs(self, experiment: Experiment) -> Needs:
        """The Python scripts and modules that the command names, as long as it stays in its folder."""
        options = CommandOptions.model_validate(experiment.trainer_options)
        folder, command = Path(options.workdir or Path.cwd()), _LEAVES_FOLDER.split(options.command)[0]
        scripts = [str(folder / script) for script in _SCRIPT.findall(command)]
        return Needs(scripts, _MODULE.findall(command), [str(folder)])

    def program(self, training: Training, placement: Placement) -> Program:
        options = CommandOptions.model_construct(**training.options or {})
        values = training.run.to_row() | {name: getattr(training, name) for name in _SETTINGS}
        values |= {"gpus_per_node": placement.gpus_per_node, "device": placement.device}
        words = {
            name: shlex.quote("" if value is None else str(value)) for name, value in values.items()
        } | _FROM_THE_JOB
        command = _PLACEHOLDER.sub(lambda match: words.get(match[1], "''"), options.command.strip())
        script = f"cd {shlex.quote(options.workdir or str(Path.cwd()))} || exit\n{command}\n"
        return Program(script, options.per, options.pattern or ANY_STEP, {"command.sh": script})

    def export_options(self, run: Run, given: Mapping[str, Any], folder: Path | None) -> Mapping[str, Any]:
        defaults = {"command": f"{blanks.COMMAND} {{config}}"}
        if folder:
            # It started where its workflow did, which need not be where the export does.
            with contextlib.suppress(OSError, ValueError, IndexError):
                started_in = shlex.split((folder / "command.sh").read_text().partition(" || exit\n")[0])[1]
                defaults |= {"workdir": started_in} if Path(started_in).is_dir() else {}
        return {**defaults, **given}

    def export(self, real: RealTraining, placement: Placement) -> Exported:
        values: dict[str, Any] = {
            "steps": real.steps or blanks.STEPS,
            "learning_rate": real.learning_rate or blanks.LEARNING_RATE,
        }
        training = replace(real.training, **values)
        program = self.program(training, placement)
        used = set(_PLACEHOLDER.findall((training.options or {})["command"]))
        # Without the options, whose command would repeat its marks.
        config = {"config.yaml": Job(placement, replace(training, options=None)).to_yaml()} if "config" in used else {}
        note = "Your command is kept as it is. Take out what it has only for a benchmark, such as made-up data."
        has_command = blanks.COMMAND not in program.command
        return Exported(replace(program, files=program.files | config), [note] * has_command)

    def read_steps(self, log: Path, training: Training) -> list[Row]:
        pattern = (training.options or {}).get("pattern")
        if not pattern:
            return _timed(super().read_steps(log, training), training)
        steps: dict[float, Row] = {}
        lines_by_rank: Counter[str] = Counter()
        for block in line_blocks(log):
            for line in without_colour(block).decode(errors="replace").splitlines():
                label = _RANK_LABEL.match(line)
                if match := re.search(pattern, line[label.end() if label else 0 :]):
                    lines_by_rank[label[0] if label else ""] += 1
                    found = {
                        name: value for name, text in match.groupdict().items() if (value := number(text)) is not None
                    }
                    row = steps.setdefault(found.get("step", lines_by_rank[label[0] if label else ""]), {})
                    _add(row, found, training)
        return [steps[step] | {"step": count, "logged_step": step} for count, step in enumerate(sorted(steps), 1)]


def _timed(steps: list[Row], training: Training) -> list[Row]:
    """Turns a dialect's rate of all GPUs together into a time, and drops a mean that takes in the warm-up."""
    for step in steps:
        if rates := {name: step.pop(name) for name in step.keys() & {"tokens_per_s", "samples_per_s"}}:
            _add(step, rates, training)
    rated = [step for step in steps if step["trainer"] == "composer" and "tok/s/gpu" in step]
    # Composer gives no rate until its window is full, so the window is shorter than the first step with one.
    for step in rated:
        if step["step"] - (rated[0]["step"] - 1) < training.warmup_steps:
            del step["tok/s/gpu"]
    return steps


def _add(row: Row, found: dict[str, float], training: Training) -> None:
    """Merges one rank's figures into a step's row. A step lasts as long as its slowest rank."""
    run = training.run
    rate = found.get("tokens_per_s") or found.get("tokens_per_gpu_s", 0) * run.layout.gpus
    rate = rate or found.get("samples_per_s", 0) * run.tokens_per_step / run.layout.global_batch_size
    time_s = found.get("step_time_s") or found.get("step_time_ms", 0) / 1e3 or (rate and run.tokens_per_step / rate)
    if found.keys() & _SPEEDS:
        # An invalid time is kept, whatever the other ranks took, so that the run is doubted.
        times_s = [row.get("step_time_s", time_s), time_s]
        row["step_time_s"] = next((time for time in times_s if not is_a_time(time)), max(times_s))
    if found.get("peak_memory_gib", 0) > row.get("peak_memory_gib", 0):
        row["peak_memory_gib"] = found["peak_memory_gib"]
    for name in found.keys() & {"loss", "grad_norm"}:
        if name not in row or not math.isfinite(found[name]):
            row[name] = found[name]
