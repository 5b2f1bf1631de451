"""The runs that a config asks for."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

from meshsweep.errors import InputError
from meshsweep.plan.enumeration import OUTSIDE_NNODES, LeftOut, combinations
from meshsweep.plan.space import Space
from meshsweep.spec.run import Run, contest_of
from meshsweep.spec.settings.config import Config
from meshsweep.trainers import find_trainer

MAX_COMBINATIONS = 500_000
_OUTSIDE_LIMIT = "outside the limit"


@dataclass
class Candidates:
    runs: list[Run] = field(default_factory=list)
    left_out: list[LeftOut] = field(default_factory=list)

    @property
    def reasons(self) -> list[tuple[str, int]]:
        return Counter(left.reason for left in self.left_out).most_common()

    @property
    def gaps(self) -> list[str]:
        """A line for each model and GPU count that was asked for and has no valid layout."""
        planned = {(run.experiment, run.model, run.layout.gpus) for run in [*self.runs, *self.outside_limit]}
        reasons: dict[tuple[str, str, int], Counter[str]] = {}
        for left in (left for left in self.left_out if left.reason != OUTSIDE_NNODES):
            if left.cell not in planned:
                reasons.setdefault(left.cell, Counter())[left.reason] += 1
        return [
            f"experiments.{name}: {model} has no valid layout on {gpus} GPUs: {counts.most_common(1)[0][0]}"
            for (name, model, gpus), counts in reasons.items()
        ]

    @property
    def outside_limit(self) -> list[Run]:
        return [left.axes for left in self.left_out if left.reason == _OUTSIDE_LIMIT and isinstance(left.axes, Run)]


def find_candidates(config: Config) -> Candidates:
    """The runs of all experiments, ordered by GPU count. `config.system.device` must not be `auto`."""
    found = Candidates()
    for name in config.experiments:
        try:
            of_experiment = _of_experiment(name, config, config.max_runs - len(found.runs))
        except InputError as error:
            is_about_key = str(error).partition(":")[0] in type(config.experiments[name]).model_fields
            raise InputError(f"experiments.{name}{'.' if is_about_key else ': '}{error}") from None
        found.runs += of_experiment.runs
        found.left_out += of_experiment.left_out
    found.runs.sort(key=lambda run: run.layout.gpus)
    return found


def with_measured(found: Candidates, config: Config, measured: Iterable[Run]) -> Candidates:
    """Adds the measured runs of `all_axes` experiments, which a new system or release may drop from the shortlist."""
    starts = {contest_of(run): run for run in found.runs if config.experiments[run.experiment].all_axes}
    spaces = [Space.of(run, config.system, config.experiments[run.experiment]) for run in starts.values()]
    adopted = (space.adopted(run) for run in measured for space in spaces if not run.repeat)
    runs = dict.fromkeys([*found.runs, *filter(None, adopted)]) if spaces else found.runs
    return Candidates(sorted(runs, key=lambda run: run.layout.gpus), found.left_out)


def _of_experiment(name: str, config: Config, room: int) -> Candidates:
    experiment = config.experiments[name]
    too_many = InputError(f"the plan has more than {config.max_runs:,} runs; narrow the axes, or raise max_runs")
    found = Candidates()
    for count, combination in enumerate(combinations(name, experiment, config.system)):
        if isinstance(combination, LeftOut):
            found.left_out.append(combination)
        else:
            found.runs.append(combination)
        if len(found.runs) > room and not experiment.limit:
            raise too_many
        if count > MAX_COMBINATIONS:
            raise InputError(f"the axes have more than {MAX_COMBINATIONS:,} combinations; narrow them, or set all_axes")
    if not found.runs:
        reasons = "; ".join(f"{reason} ({count})" for reason, count in found.reasons[:4])
        raise InputError(f"no valid layout: {reasons or 'no value lies in the ranges'}; change those axes")

    # Small micro-batches go first, so that one that runs out of memory spares the larger ones.
    # A shortlist keeps its order, the most promising first.
    found.runs.sort(key=lambda run: (run.layout.gpus, experiment.all_axes or run.layout.micro_batch_size))
    kept = range(len(found.runs))[experiment.kept]
    if not kept:
        raise InputError(f"limit: {experiment.limit} keeps none of the {len(found.runs)} runs; lower it")
    if len(kept) > room:
        raise too_many
    found.left_out += [LeftOut(run, _OUTSIDE_LIMIT) for index, run in enumerate(found.runs) if index not in kept]
    found.runs = found.runs[experiment.kept]
    if conflicts := find_trainer(experiment.trainer).conflicts(found.runs, experiment.trainer_options):
        raise InputError(f"trainer_options: {'; '.join(conflicts)}; remove these arguments, or set those keys to agree")
    return found
