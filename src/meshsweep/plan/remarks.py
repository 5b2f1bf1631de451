"""What a config's models have that its runs will not time."""

from meshsweep.spec.layout import Layout
from meshsweep.spec.run import BUILT_IN_TRAINER, Run
from meshsweep.spec.settings.config import Config
from meshsweep.spec.settings.experiment import Experiment
from meshsweep.trainers import find_trainer
from meshsweep.trainers.native import left_out_of


def untimed_of(experiment: Experiment, name: str = "the model") -> list[str]:
    """Warnings about how the experiment's models differ from what is timed, predicted or exported."""
    lines, trainer = [], find_trainer(experiment.trainer)
    for model in experiment.model if experiment.trainer != "command" else ():
        title, constants = model.name or name, model.constants
        parts = [
            *model.left_out,
            *(left_out_of(model.shape, constants) if experiment.trainer == BUILT_IN_TRAINER else ()),
        ]
        lines += [f"{title} is timed without {'; '.join(parts)}"] if parts else []
        lines += [f"{title} is predicted as if its dense layers came first"] if constants.dense_layers else []
        run = Run(model.shape, Layout(), 1, trainer=experiment.trainer, constants=constants)
        if lacking := trainer.unbuildable(run, experiment.trainer_options):
            lines.append(f"{title} can be timed but not exported, since {run.trainer} has no {', no '.join(lacking)}")
    return lines


def untimed_parts(config: Config) -> list[str]:
    experiments = config.experiments.items()
    return [f"experiments.{name}: {line}" for name, experiment in experiments for line in untimed_of(experiment, name)]
