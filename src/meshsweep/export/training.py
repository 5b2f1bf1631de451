"""From a benchmark's run to a real training, for a trainer that can make it."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from meshsweep.errors import InputError
from meshsweep.export.origin import checked_options, experiment_for, own_experiment
from meshsweep.plan.validity import rules_for
from meshsweep.predict.prediction import as_trained, host_need_gib
from meshsweep.spec.job import DeviceType, Placement
from meshsweep.spec.layout import Layout
from meshsweep.spec.rules import first_broken
from meshsweep.spec.run import Row, Run
from meshsweep.spec.settings.experiment import Experiment
from meshsweep.spec.settings.model_source import Model
from meshsweep.spec.settings.system import System
from meshsweep.spec.settings.validation import TRUSTED_PATHS
from meshsweep.trainers import find_trainer
from meshsweep.trainers.base import RealTraining, Weights

_BENCHMARK_RATE = Experiment.model_fields["learning_rate"].default


def device_of(run: Run, row: Row, system: System) -> DeviceType:
    if system.device != "auto":
        return system.device
    # Planning chooses fp32 for CPU ranks.
    return "cpu" if row.get("device", "cpu" if run.dtype == "fp32" else "cuda") == "cpu" else "cuda"


def placement_of(run: Run, row: Row, system: System) -> Placement:
    """Places the job on the row's number of nodes, or on more if the system's nodes have fewer GPUs."""
    gpus = run.layout.gpus
    if not (system.gpus_per_node or row.get("nnodes") or gpus == 1):
        raise InputError("the row says neither its nnodes nor a known system; give --system")
    nnodes = max(row.get("nnodes") or 1, system.nodes_for(gpus))
    if gpus % nnodes:
        raise InputError(f"{gpus} GPUs do not spread evenly over {nnodes} nodes; give a --system on which they do")
    device = device_of(run, row, system)
    segment, gpu_model = system.segment_for(nnodes) * (device != "cpu"), system.gpu_model or row.get("device_name", "")
    host_gib = host_need_gib(run, system)
    return Placement(
        device, gpus, nnodes, gpu_model, threads=system.threads_per_rank, segment=segment, host_gib=host_gib
    )


def settled_experiment(
    run: Run, experiments: Mapping[str, Experiment], chosen: str | None, options: Mapping[str, Any], folder: Path | None
) -> Experiment:
    """An experiment for just this run's model. `options` override its trainer options; missing ones become marks."""
    trainer, found = find_trainer(run.trainer), experiment_for(run, experiments, chosen)
    given = trainer.export_options(
        run, {**(found.trainer_options if found else trainer.assumed_options), **options}, folder
    )
    try:
        # The files of a finished sweep may be gone.
        checked = checked_options(run.trainer, given, TRUSTED_PATHS if found and not options else None)
    except InputError as error:
        raise InputError(f"{run.trainer}'s options: {error} (with --option KEY=VALUE, or in --config)") from None
    # The length of another model's training says nothing about this one's.
    own = own_experiment(run, experiments, chosen)
    changes: dict[str, Any] = {
        "model": (Model(run.model, run.shape, constants=run.constants),),
        "trainer": run.trainer,
        "trainer_options": checked,
    }
    changes |= {"tp_within_node": False, "longest": None, "profiler": None, "verify": False}
    changes["train_tokens"] = own and own.train_tokens
    return found.model_copy(update=changes) if found else Experiment.model_construct(**changes)


def as_trainer_runs_it(run: Run, experiment: Experiment, system: System, device: DeviceType) -> Run:
    """The run with the layout that planning would give it. Raises InputError if planning would leave it out."""
    trainer = find_trainer(run.trainer)
    run = run.with_layout(run.layout.collapsed(run.shape))
    run = run.with_layout(trainer.collapsed(run, experiment).collapsed(run.shape))
    rules = [rule for rule in rules_for(experiment, device, system) if rule not in trainer.benchmark_rules]
    if reason := first_broken(rules, run):
        is_about_layout = first_broken(rules, run.with_layout(Layout(), 1)) != reason
        advice = f"; 'meshsweep best' with --trainer {run.trainer} looks for a layout that it can" * is_about_layout
        raise InputError(f"{run.trainer} cannot run this row: {reason}{advice}")
    return run


def real_training(run: Run, experiment: Experiment, steps: int | None, weights: Weights | None = None) -> RealTraining:
    run = as_trained(run) if "routing" in find_trainer(run.trainer).axes else run
    if experiment.train_tokens and not steps:
        steps = -(-experiment.train_tokens // run.tokens_per_step)
    # A stored config spells out its defaults, so only another value shows that the user chose one.
    rate = experiment.learning_rate if experiment.learning_rate != _BENCHMARK_RATE else None
    return RealTraining(experiment.training(run), steps, rate, weights)
