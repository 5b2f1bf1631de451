"""What stands behind a row: its results folder, its config and its experiment."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from meshsweep.errors import InputError, suggestion
from meshsweep.launch.resolved import settled_cluster
from meshsweep.results.tree import Tree
from meshsweep.spec.run import Run
from meshsweep.spec.settings.config import Config
from meshsweep.spec.settings.experiment import Experiment
from meshsweep.spec.settings.validation import validate
from meshsweep.spec.settings.yaml_file import read_mapping
from meshsweep.trainers import find_trainer

# A run's own result.csv lies this far below its results folder.
_DEEPEST_TABLE = 4


def tree_around(path: Path) -> Tree | None:
    """The results folder at or above `path`. It must have a plan too, since any config may be named sweep.yaml."""
    folders = [path] if path.is_dir() else path.resolve().parents[:_DEEPEST_TABLE]
    return next((tree for tree in map(Tree, folders) if tree.config.is_file() and tree.plan.is_file()), None)


def config_behind(tree: Tree | None, path: Path | None, scheduler: str) -> Config | None:
    """The sweep's config, with each section that the file at `path` has in place of its own."""
    stored = tree.read_config() if tree else None
    if not path:
        return stored
    given = read_mapping(path, keeps_text=True)
    try:
        # A file that only describes the cluster is enough here, though it gives a sweep nothing to do.
        config = validate(Config, {"health": {}} | given, path.parent)
        sections: dict[str, Any] = {
            "cluster": settled_cluster(config.cluster, scheduler),
            "experiments": {name: _checked(name, each, path.parent) for name, each in config.experiments.items()},
            "system": config.system,
        }
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    return (stored or config).model_copy(update={name: sections[name] for name in sections.keys() & given.keys()})


def _checked(name: str, experiment: Experiment, folder: Path) -> Experiment:
    try:
        options = checked_options(experiment.trainer, experiment.trainer_options, folder)
    except InputError as error:
        raise InputError(f"experiments.{name}.trainer_options: {error}") from None
    return experiment.model_copy(update={"trainer_options": options})


def checked_options(trainer: str, given: Mapping[str, Any], folder: Path | None) -> dict[str, Any]:
    """The trainer's options, validated, with each config file that they name replaced by its content."""
    return validate(find_trainer(trainer).options, given, folder).model_dump(mode="json", exclude_defaults=True)


def has_model(experiment: Experiment, run: Run) -> bool:
    return any(model.shape == run.shape for model in experiment.model)


def experiment_for(run: Run, experiments: Mapping[str, Experiment], chosen: str | None) -> Experiment | None:
    """The experiment whose trainer options apply: the chosen one, the run's own, or else one with its trainer."""
    if chosen and chosen not in experiments:
        fix = suggestion(chosen, experiments) if experiments else "give --config"
        raise InputError(f"--experiment: no config has the experiment {chosen}; {fix}")
    fitting = {name: experiment for name, experiment in experiments.items() if experiment.trainer == run.trainer}
    if chosen and chosen not in fitting:
        raise InputError(f"--experiment: {chosen} is for {experiments[chosen].trainer}, and the row for {run.trainer}")
    if found := fitting.get(chosen or run.experiment):
        return found
    fitting = {name: experiment for name, experiment in fitting.items() if has_model(experiment, run)} or fitting
    first = next(iter(fitting.values()), None)
    if first and any(experiment.trainer_options != first.trainer_options for experiment in fitting.values()):
        raise InputError(
            f"several experiments have options for {run.trainer}; give --experiment {' or '.join(fitting)}"
        )
    return first


def own_experiment(run: Run, experiments: Mapping[str, Experiment], chosen: str | None) -> Experiment | None:
    """The experiment that describes this run's training: the chosen one, the run's own, or else one with its model."""
    if not chosen and run.experiment in experiments:
        return experiments[run.experiment]
    found = experiment_for(run, experiments, chosen)
    return found if found and (chosen or has_model(found, run)) else None
