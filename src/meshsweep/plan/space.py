"""All the layouts of one workload on one GPU count, for a search among them."""

import functools
import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from meshsweep.errors import InputError
from meshsweep.plan.axis_values import all_values, divisors, within_fast_domain
from meshsweep.plan.validity import rules_for
from meshsweep.predict.habits import habits_of
from meshsweep.spec.layout import AXES, FOLLOWING_AXES, FREE_AXES, LOOPED_SCHEDULES, TRAINING_AXES, Layout
from meshsweep.spec.rules import Rule, first_broken
from meshsweep.spec.run import Run, contest_of
from meshsweep.spec.settings.experiment import Experiment
from meshsweep.spec.settings.model_source import Model
from meshsweep.spec.settings.system import System
from meshsweep.spec.settings.values import Counts
from meshsweep.trainers import find_trainer

_DEGREES = ("tp", "pp", "cp")
_SMALL_MICRO_BATCH = 8


def experiment_of(run: Run) -> Experiment:
    """An experiment that could have planned the run. A trainer that is not installed gets only the general rules."""
    try:
        name, options = run.trainer, find_trainer(run.trainer).placeholder_options
    except InputError:
        name, options = "command", find_trainer("command").placeholder_options
    model = Model(run.model, run.shape, constants=run.constants)
    return Experiment.model_construct(model=(model,), trainer=name, trainer_options=dict(options), tp_within_node=False)


def on_gpus(run: Run, system: System, gpus: int, samples: int | None = None) -> Run:
    """The run's workload on that many GPUs, by default with its global batch. It is only the start of a `Space`."""
    count = samples or run.layout.global_batch_size
    layout = replace(run.layout, dp=1, tp=1, pp=1, cp=gpus, micro_batch_size=1, batch_accumulation_per_replica=count)
    return run.with_layout(layout, system.nodes_for(gpus))


def trainings_of(workload: Run, experiment: Experiment) -> list[Run]:
    """The workload with each combination of the axes that decide what is trained. Each is a contest of its own."""
    given = ((name, experiment.given(name)) for name in TRAINING_AXES)
    values = [each.among(AXES[name].values) if isinstance(each, Counts) else each for name, each in given]
    changes = (dict(zip(TRAINING_AXES, each, strict=True)) for each in itertools.product(*values))
    runs = (workload.with_layout(replace(workload.layout, **change).collapsed(workload.shape)) for change in changes)  # type: ignore[arg-type]
    return list({contest_of(run): run for run in runs}.values())


def _fullest_stage(run: Run) -> int:
    """The number of layers in the pipeline stage that has the most."""
    stages = run.layout.pp * run.layout.virtual_stages
    if stages > run.shape.total_layers:
        return 1
    return max(map(len, habits_of(run.trainer).splitter(run.shape, run.seq_len, stages, run.decoder_seq_len)))


def as_its_trainer_runs(run: Run, experiment: Experiment) -> Run:
    """The run with a canonical layout, so that layouts which its trainer runs identically compare equal."""
    if run.layout.recompute_layers and run.layout.recompute_layers >= _fullest_stage(run):
        run = run.with_layout(replace(run.layout, recompute_layers=0))
    if run.layout.document_len >= run.seq_len:
        run = run.with_layout(replace(run.layout, document_len=0))
    same = find_trainer(experiment.trainer).collapsed(run, experiment)
    return run if same is run.layout else run.with_layout(same.collapsed(run.shape))


@dataclass(frozen=True)
class Space:
    """Its layouts share the GPU count and the global batch of `start`, and differ from it only in the open axes."""

    start: Run
    system: System
    experiment: Experiment
    open_axes: Collection[str] = FREE_AXES
    limits: Mapping[str, Any] = field(default_factory=dict)  # by axis, as `Experiment.given` has them
    least_fit_chance: float = 0.5  # below this, a layout counts as too large
    rules: Sequence[Rule] | None = None  # in place of the experiment's

    @staticmethod
    def of(start: Run, system: System, experiment: Experiment) -> "Space":
        """The layouts that an experiment with `all_axes` may search, of those that train what `start` does."""
        limits = {name: given for name in AXES if name not in TRAINING_AXES and (given := experiment.given(name))}
        open_axes = [name for name in AXES if name not in (*FOLLOWING_AXES, *TRAINING_AXES)]
        return Space(start, system, experiment, open_axes, limits)

    @functools.cached_property
    def _rules(self) -> Sequence[Rule]:
        device = "cpu" if self.system.device == "cpu" else "cuda"
        return rules_for(self.experiment, device, self.system) if self.rules is None else self.rules

    def _values_of(self, name: str) -> Sequence[Any]:
        layout, limit = self.start.layout, self.limits.get(name)
        if isinstance(limit, Counts) and limit.listed:
            return limit.listed
        if name == "recompute_layers":
            # A search works out the one number that is worth trying.
            return [0]
        if name == "micro_batch_size":
            # Large sizes must be powers of two, unless the number of micro-batches is limited too.
            most = layout.global_batch_size if "batch_accumulation_per_replica" in self.limits else _SMALL_MICRO_BATCH
            values: Sequence[Any] = [n for n in divisors(layout.global_batch_size) if n <= most or n.bit_count() == 1]
        else:
            values = all_values(name, self.start.shape, layout.gpus)
        if name in ("tp", "expert_tp") and not (self.limits and self.experiment.tp_within_node is False):
            # Beyond the fast network these two hardly ever pay.
            values = within_fast_domain(values, self.system, layout.gpus)
        default = AXES[name].default
        is_open = limit is None or (isinstance(limit, Counts) and limit.is_all)
        values = values if is_open else [value for value in values if value in self.limits[name]]
        is_closed = name not in find_trainer(self.experiment.trainer).axes
        is_closed |= name == "offload" and not self.system.host_memory_gib
        # Where the default is ruled out, the rules will say that the trainer lacks the axis.
        return [default] if is_closed and default in values else values

    @functools.cached_property
    def chooses_recomputed_layers(self) -> bool:
        name, limit = "recompute_layers", self.limits.get("recompute_layers")
        is_open = name in self.open_axes and name in find_trainer(self.experiment.trainer).axes
        return is_open and not (limit and limit.listed) and "full" in self.values("recompute")

    @functools.cached_property
    def _values(self) -> dict[str, Sequence[Any]]:
        return {name: self._values_of(name) for name in AXES if name in self.open_axes}

    @functools.cached_property
    def _stand_ins(self) -> dict[str, Any]:
        """The first allowed value of each open axis whose default is not allowed."""
        return {name: values[0] for name, values in self._values.items() if values and AXES[name].default not in values}

    def values(self, axis: str) -> Sequence[Any]:
        return self._values.get(axis, [getattr(self.start.layout, axis)])

    def changed(self, layout: Layout, **changes: Any) -> Layout | None:
        """The changed layout, with `dp` and the micro-batch count set to keep the GPUs and the batch, or None."""
        axes = vars(layout) | changes
        axes |= {name: value for name, value in self._stand_ins.items() if axes[name] not in self._values[name]}
        dp, spare = divmod(self.start.layout.gpus, axes["tp"] * axes["pp"] * axes["cp"])
        if spare:
            return None
        count, spare = divmod(self.start.layout.global_batch_size, dp * axes["micro_batch_size"])
        following = dict(zip(FOLLOWING_AXES, (dp, count), strict=True))
        if spare or any(value not in self.limits[name] for name, value in following.items() if name in self.limits):
            return None
        return Layout(**axes | following).collapsed(self.start.shape)

    def adopted(self, run: Run) -> Run | None:
        """The run with this space's experiment and model names, or None if it lies outside the space."""
        start, layout = self.start, run.layout
        if (run.workload, layout.gpus) != (start.workload, start.layout.gpus) or self.changed(layout) != layout:
            return None
        own = self.run_of(layout)
        if contest_of(own) != contest_of(start):
            return None
        values = ((name, getattr(layout, name)) for name in self.limits)
        is_allowed = all(value == AXES[name].default or value in self.limits[name] for name, value in values)
        return replace(own, repeat=run.repeat) if is_allowed and self.as_planned(own) == own else None

    def first_runs(self) -> dict[Run, str]:
        """The experiment's `first_layouts` for this GPU count and batch, each with any reason why it cannot run."""
        runs: dict[Run, str] = {}
        sizes = self.start.layout.gpus, self.start.layout.global_batch_size
        for given in self.experiment.first_layouts:
            layout = Layout(**given.model_dump(exclude_none=True))
            if (layout.gpus, layout.global_batch_size) == sizes:
                # An axis that it leaves out takes the experiment's value.
                named = {name: value for name, value in self._stand_ins.items() if getattr(given, name) is None}
                named |= {name: getattr(self.start.layout, name) for name in TRAINING_AXES}
                run = self.run_of(replace(layout, **named).collapsed(self.start.shape))
                planned = self.as_planned(run)
                runs |= {run: planned} if isinstance(planned, str) else {planned: ""}
        return runs

    def meshes(self) -> Iterator[dict[str, int]]:
        gpus, layers = self.start.layout.gpus, self.start.shape.total_layers
        for tp, pp, cp in itertools.product(*map(self.values, _DEGREES)):
            if gpus % (tp * pp * cp) == 0 and pp <= layers + 2 and cp <= self.start.seq_len:
                yield {"tp": tp, "pp": pp, "cp": cp}

    def layouts(self, mesh: Mapping[str, int]) -> list[Layout]:
        """Every layout with these degrees, for an exhaustive search."""
        axes = {name: values for name, values in self._values.items() if name not in mesh}
        changes = (dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values()))
        found = (self.changed(self.start.layout, **mesh, **change) for change in changes)
        return list(dict.fromkeys(filter(None, found)))

    def neighbours(self, layout: Layout) -> Iterator[Layout]:
        """The layouts that differ in one axis, or in two that only work together."""
        changes = [{name: value} for name, values in self._values.items() for value in values]
        for schedule, stages in itertools.product(self.values("pp_schedule"), self.values("virtual_stages")):
            if layout.pp > 1 and schedule in LOOPED_SCHEDULES and schedule != layout.pp_schedule:
                changes.append({"pp_schedule": schedule, "virtual_stages": stages})
        for other, size in itertools.product(("recompute", "zero_stage"), self.values("micro_batch_size")):
            if size in (layout.micro_batch_size * 2, layout.micro_batch_size // 2):
                changes += [{other: value, "micro_batch_size": size} for value in self.values(other)]
        return filter(None, (self.changed(layout, **change) for change in changes))

    def run_of(self, layout: Layout) -> Run:
        return self.start.with_layout(layout)

    def as_planned(self, run: Run) -> Run | str:
        """The run as its trainer would make it, or why it cannot."""
        run = as_its_trainer_runs(run, self.experiment)
        return first_broken(self._rules, run) or run
