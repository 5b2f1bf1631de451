"""What an adapter for a trainer provides. A plug-in needs to import nothing else."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from meshsweep.errors import InputError
from meshsweep.logs.steps import read_steps
from meshsweep.spec.habits import Habits
from meshsweep.spec.job import Job, Placement, Program, Training
from meshsweep.spec.layout import AXES, Layout
from meshsweep.spec.models.constants import UNKNOWN
from meshsweep.spec.rules import Rule, only
from meshsweep.spec.run import Row, Run
from meshsweep.spec.settings.experiment import Experiment
from meshsweep.spec.settings.system import System
from meshsweep.spec.settings.validation import Section
from meshsweep.trainers import blanks
from meshsweep.trainers.hardware import dispatcher_rules
from meshsweep.trainers.job_format import JobFormat

__all__ = [
    "ADAMW",
    "FIRST_AXES",
    "PYTHON",
    "RUN_FOLDER",
    "SEQUENCE_BALANCE_LOSS",
    "Exported",
    "Habits",
    "Needs",
    "Placement",
    "Program",
    "RealTraining",
    "Row",
    "Rule",
    "Run",
    "Section",
    "Trainer",
    "Training",
    "Weights",
    "blanks",
    "only",
]

# For a program's command: the worker's own Python, which is the one inside a container, and the run's folder.
PYTHON = '"$MESHSWEEP_PYTHON"'
RUN_FOLDER = '"$MESHSWEEP_RUN_DIR"'


# The axes that a trainer passes on, unless it declares its own.
FIRST_AXES = frozenset(
    {
        *("dp", "tp", "pp", "cp", "micro_batch_size", "batch_accumulation_per_replica", "zero_stage"),
        *("zero_group_size", "tp_mode", "cp_mode", "ulysses_degree", "packed_qkv", "pp_schedule", "virtual_stages"),
        *("recompute", "attention", "fused_loss", "compile"),
    }
)


class Needs(NamedTuple):
    """What a trainer's command needs in the job's environment."""

    files: Sequence[str] = ()
    modules: Sequence[str] = ()
    module_paths: Sequence[str] = ()  # folders that the command puts on Python's path
    # Python source that runs there too, with those folders on its path. What it prints is a problem, such as a version.
    check: str = ""


class Weights(NamedTuple):
    """The checkpoint that a training starts from."""

    path: str  # as the job sees it
    is_hugging_face: bool | None  # None where the folder cannot be read from here
    model_type: str = ""  # from its config.json; it decides the names of its tensors
    revision: str = ""  # where `path` is an id on the Hugging Face hub


class AdamW(NamedTuple):
    beta1: float = 0.9
    beta2: float = 0.95
    eps: float = 1e-8
    weight_decay: float = 0.1


# The optimizer's settings in an export, unless the user's own config has others.
ADAMW = AdamW()
# The weight of the loss that balances the experts within each sequence, beside the bias of a sigmoid router.
SEQUENCE_BALANCE_LOSS = 1e-4


class RealTraining(NamedTuple):
    """What `meshsweep export` asks of a trainer. A None is left to the user's config, or becomes a mark."""

    training: Training  # as a benchmark would have it, but with no profiler and no forced balance
    steps: int | None = None
    learning_rate: float | None = None
    weights: Weights | None = None  # only for a trainer with `loads_weights`


class Exported(NamedTuple):
    program: Program
    notes: Sequence[str] = ()  # sentences for the user


class NoOptions(Section):
    """This trainer has no options."""


class Trainer:
    # Validates an experiment's `trainer_options`. Its dump is `Training.options`, and a change repeats the runs.
    options: ClassVar[type[Section]] = NoOptions
    # The files of `program` that a user would train with.
    config_files: ClassVar[Sequence[str]] = ()
    # The axes that `program` passes on to the trainer. Planning keeps every other axis at its default.
    axes: ClassVar[frozenset[str]] = FIRST_AXES
    # The optional shape columns that it passes on. Planning leaves out a model that has any other.
    llama_options: ClassVar[frozenset[str]] = frozenset()

    # Planning's general rules that it gets round, such as `LAYER_ON_EVERY_STAGE`.
    waived_rules: ClassVar[Collection[Rule]] = ()
    # The columns that its log states reliably. A run whose log contradicts its row gets a doubt.
    logged_columns: ClassVar[Sequence[str]] = ()
    # Whether it can make the trials of `dry_run: device`, by `trial_program`.
    has_trials: ClassVar[bool] = False
    # Stand-ins for the options that a user must give, for questions that run nothing.
    placeholder_options: ClassVar[Mapping[str, Any]] = {}
    # The rules that only a benchmark's stand-ins need, such as its tokenizer. An export ignores them.
    benchmark_rules: ClassVar[Collection[Rule]] = ()
    # The options of an export that has no experiment behind it.
    assumed_options: ClassVar[Mapping[str, Any]] = {}
    # Whether `export` can start a training from `RealTraining.weights`.
    loads_weights: ClassVar[bool] = False
    # Whether the weights may be an id on the Hugging Face hub. Such a trainer takes the model's constants from them.
    loads_from_hub: ClassVar[bool] = False

    # What it keeps, recomputes and overlaps, and how it cuts stages. Without them, predictions are far less sure.
    habits: ClassVar[Habits | None] = None
    # Whether the predictor's defaults were fitted to runs of it.
    has_published_runs: ClassVar[bool] = False
    # The pipeline stages that may hold only the embedding or the head.
    stages_without_layers: ClassVar[int] = 2
    # Whether every layout starts from the same weights, as `verify` needs.
    starts_layouts_alike: ClassVar[bool] = True
    # `settings_in_log` gets the lines that hold one of these.
    log_keywords: ClassVar[Sequence[bytes]] = ()
    # The ways in which users write its jobs, for `import` and `advise`.
    job_formats: ClassVar[Sequence[JobFormat]] = ()

    def settings_in_log(self, lines: str) -> Row:
        """The columns that the trainer's own account of its settings gives."""
        return {}

    def rules(self, experiment: Experiment) -> Sequence[Rule]:
        """What a run must satisfy. Planning leaves the others out, with the reason."""
        return ()

    def gpu_rules(self) -> Sequence[Rule]:
        """The rules that hold only on GPUs."""
        return ()

    def cpu_rules(self) -> Sequence[Rule]:
        """The rules that hold only on CPU ranks."""
        return ()

    def system_rules(self, experiment: Experiment, system: System) -> Sequence[Rule]:
        """The rules that depend on the GPUs and their network.

        An unknown trainer may bring its own DeepEP, so only a search over `all_axes` keeps to the usual one's limits.
        """
        return dispatcher_rules(system) if experiment.all_axes else ()

    def unbuildable(self, run: Run, options: Mapping[str, Any]) -> Sequence[str]:
        """The run's constants that the trainer cannot give a model. Such a run can be timed, but not exported."""
        return ()

    def as_timed(self, training: Training) -> Training:
        """The training as a benchmark runs it: with the trainer's own constants, if it cannot build the model's."""
        if self.unbuildable(training.run, training.options or {}):
            return replace(training, run=replace(training.run, constants=UNKNOWN))
        return training

    def collapsed(self, run: Run, experiment: Experiment) -> Layout:
        """The one layout that stands for all that the trainer would run just like this one."""
        return run.layout

    def doubts(self, training: Training) -> Sequence[str]:
        """The user's own settings that change the model or the precision, and that no column describes."""
        return ()

    def conflicts(self, runs: Sequence[Run], options: Mapping[str, Any]) -> Sequence[str]:
        """The user's own settings that contradict one of an experiment's runs."""
        return ()

    def can_try(self, training: Training) -> bool:
        """Whether `trial_program` can make this run's trial. A run without one goes ahead."""
        return self.has_trials

    def config_files_of(self, training: Training) -> Sequence[str]:
        """The files of `config_files` that this run has, for a trainer that does not always write them all."""
        return self.config_files

    def trial_program(self, training: Training, placement: Placement, rank: int) -> Program:
        """One process as this rank of the run, on one device, with the trainer's own fake process group.

        `placement` is the whole run's. The command sets its rank and world size, and its log must suit `read_steps`.
        """
        raise NotImplementedError

    def needs(self, experiment: Experiment) -> Needs:
        """The files and modules that `meshsweep doctor` looks for in the job's environment."""
        return Needs()

    def program(self, training: Training, placement: Placement) -> Program | None:
        """The trainer's files and its command. Without one, the worker trains the model itself."""
        return None

    def read_steps(self, log: Path, training: Training) -> list[Row]:
        """A row a step, counted from 1, with `step_time_s` or `tok/s/gpu`; if known, `loss` and `grad_norm` too."""
        steps = list(read_steps(log))
        if steps[0]["trainer"] == "transformers":
            raise InputError(
                "the Trainer's progress bar is too coarse to time a run; print each step's time for a pattern"
            )
        counts_from_zero = steps[0]["step"] == 0
        return [step | {"step": step["step"] + counts_from_zero} for step in steps]

    def export_options(self, run: Run, given: Mapping[str, Any], folder: Path | None) -> Mapping[str, Any]:
        """Its options for an export, with marks for those that are not given. `folder` is the run's, if it has one."""
        return given

    def export(self, real: RealTraining, placement: Placement) -> Exported | None:
        """The files and the command of a real training, with marks from `blanks`. By default, the benchmark's."""
        training = replace(real.training, steps=real.steps or real.training.steps, options=real.training.options or {})
        if not (program := self.program(training, placement)):
            return None
        remarks = [f"{blanks.REVIEW}: {blanks.HINTS[blanks.REVIEW]}"]
        if not real.steps:
            remarks.append(f"{blanks.STEPS}: they make {training.steps} steps; change that, and delete this line")
        command = "".join(f"# {remark}\n" for remark in remarks) + program.command
        files = {name: text for name, text in program.files.items() if text != program.command}
        # A benchmark's folder has this file, so the program may read it.
        files = {"config.yaml": Job(placement, training).to_yaml()} | files
        return Exported(replace(program, command=command, files=files))

    def layout_flags(self, training: Training) -> str:
        """Only the layout, as the trainer spells it. By default, `axis=value` for each axis in the run's name."""
        values = vars(training.run.layout)
        return " ".join(
            f"{name}={values[name]}"
            for name, axis in AXES.items()
            if axis.is_always_named or values[name] != axis.default
        )
