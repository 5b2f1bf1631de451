"""The layouts that keep a job's model, batch and numerics: the fastest, the nearest that fits, and the way there."""

import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from meshsweep.advice.case import Case
from meshsweep.plan.optimum import fastest, kind_of
from meshsweep.plan.space import Space, as_its_trainer_runs, experiment_of
from meshsweep.plan.validity import general_rules, rules_for
from meshsweep.predict.prediction import predict, why_unpredictable
from meshsweep.spec.layout import AXES, FREE_AXES, Layout
from meshsweep.spec.rules import Rule
from meshsweep.spec.run import Run
from meshsweep.spec.settings.values import Counts
from meshsweep.spec.soundness import LIKELY_TO_FIT
from meshsweep.trainers import trainer_or_default

# The least gain for which a layout is advised, and the least for which one more setting is changed.
_WORTH_ADVISING, _WORTH_CHANGING = 0.02, 0.005
# Each of these does nothing, or is not valid, without the axis that it stands under.
_COMPANIONS = {
    "pp_schedule": ("virtual_stages",),
    "cp": ("cp_mode", "ulysses_degree", "packed_qkv"),
    "recompute": ("recompute_layers", "recompute_modules"),
    "zero_stage": ("zero_group_size",),
}
_GROUPS = [
    (name, *_COMPANIONS.get(name, ()))
    for name in FREE_AXES
    if not any(name in companions for companions in _COMPANIONS.values())
]
Group = tuple[str, ...]


class Outlook(NamedTuple):
    run: Run
    step_time_s: float
    fit_chance: float

    @property
    def fits(self) -> bool:
        return self.fit_chance >= LIKELY_TO_FIT


def allowed_values(case: Case) -> dict[str, Sequence[Any] | None]:
    """The values that each free axis may take for this job. None stands for any."""
    run = case.run
    generic = dict.fromkeys(FREE_AXES if trainer_or_default(run.trainer).habits else ("micro_batch_size", "recompute"))
    opened = case.format.open_axes(case.job, run) if case.format else generic
    return {name: opened.get(name, (getattr(run.layout, name),)) for name in FREE_AXES}


def canonical(run: Run) -> Run:
    """The run as a plan would spell it."""
    return as_its_trainer_runs(run.with_layout(run.layout.collapsed(run.shape)), experiment_of(run))


def broken_rules(case: Case, run: Run | None = None) -> list[Rule]:
    """The trainer's rules that a run does not keep. By default, that is the job itself."""
    experiment = experiment_of(case.run)
    rules = rules_for(experiment, case.site.device, case.site)
    run = as_its_trainer_runs(run or case.run, experiment)
    return [
        rule for rule in rules if rule not in trainer_or_default(run.trainer).benchmark_rules and not rule.holds(run)
    ]


@dataclass(frozen=True)
class Neighbourhood:
    case: Case
    space: Space

    @staticmethod
    def of(case: Case, waived: Iterable[Rule]) -> "Neighbourhood":
        run, system, trainer = case.run, case.as_advised, trainer_or_default(case.run.trainer)
        experiment = experiment_of(run)
        skipped = {rule.reason for rule in (*waived, *trainer.benchmark_rules) if rule not in general_rules(trainer)}
        rules = [rule for rule in rules_for(experiment, system.device, system) if rule.reason not in skipped]
        rules += case.format.rules(case.job, run) if case.format else ()
        limits = {
            name: Counts(tuple(values)) if AXES[name].kind is int else values
            for name, values in allowed_values(case).items()
            if values
        }
        searched = experiment.model_copy(update={"tp_within_node": None})
        return Neighbourhood(case, Space(run, system, searched, FREE_AXES, limits, LIKELY_TO_FIT, rules))

    @property
    def _own(self) -> Layout:
        """The job's layout as a search would spell it."""
        return as_its_trainer_runs(
            self.space.run_of(self.case.run.layout.collapsed(self.case.run.shape)), self.space.experiment
        ).layout

    def _outlooks(self, layouts: Iterable[Layout | None]) -> list[Outlook]:
        """The predicted step time and chance of fitting of each valid layout."""
        planned = (self.space.as_planned(self.space.run_of(layout)) for layout in dict.fromkeys(layouts) if layout)
        runs = list(dict.fromkeys(run for run in planned if isinstance(run, Run) and not why_unpredictable(run)))
        if not runs:
            return []
        found = predict(runs, self.space.system, {})
        return list(map(Outlook, runs, found.step_time_s.tolist(), found.fit_chance.tolist()))

    @staticmethod
    def _groups(one: Layout, other: Layout) -> list[Group]:
        return [group for group in _GROUPS if any(getattr(one, name) != getattr(other, name) for name in group)]

    def _taking(self, layout: Layout, other: Layout, groups: Iterable[Group]) -> Layout | None:
        return self.space.changed(layout, **{name: getattr(other, name) for group in groups for name in group})

    def _with_fewest_changes(self, found: Outlook) -> Outlook:
        longest_s = found.step_time_s * (1 + _WORTH_CHANGING)
        while True:
            layout = found.run.layout
            undone = self._outlooks(self._taking(layout, self._own, [each]) for each in self._groups(layout, self._own))
            count = len(self._groups(layout, self._own))
            simpler = [each for each in undone if len(self._groups(each.run.layout, self._own)) < count]
            if not (good := [each for each in simpler if each.fits and each.step_time_s <= longest_s]):
                return found
            found = min(good, key=lambda each: each.step_time_s)

    def fastest(self, count: int, own_s: float | None) -> list[Outlook] | None:
        """The fastest fitting layouts, one of each `kind_of`, that beat any `own_s`. None if no layout is valid."""
        if not (ranking := fastest(self.space, [self._own]).ranking):
            return None
        kinds = {kind_of(rated.run.layout): rated.run.layout for rated in ranking[::-1] if rated.fits}
        fitting = sorted(self._outlooks(kinds.values()), key=lambda each: each.step_time_s)
        simple = sorted(map(self._with_fewest_changes, fitting[: 2 * count]), key=lambda each: each.step_time_s)
        first = {kind_of(each.run.layout): each for each in simple[::-1]}
        longest_s = own_s / (1 + _WORTH_ADVISING) if own_s else math.inf
        return [each for each in simple if first[kind_of(each.run.layout)] is each and each.step_time_s < longest_s][
            :count
        ]

    def nearest_that_fits(self, fitting: Sequence[Outlook]) -> Outlook | None:
        """The fitting layout that differs from the job in the fewest ways, and the fastest if several do."""
        near = list(dict.fromkeys(self.space.neighbours(self._own)))
        found = [each for each in self._outlooks(near) if each.fits]
        if not found:
            valid = (each.run.layout for each in self._outlooks(near))
            found = [
                each for each in self._outlooks(far for one in valid for far in self.space.neighbours(one)) if each.fits
            ]
        return min(
            [*found, *fitting],
            key=lambda each: (len(self._groups(each.run.layout, self._own)), each.step_time_s),
            default=None,
        )

    def way_to(self, goal: Outlook, own_s: float | None) -> list[Outlook]:
        """Layouts that each fit, and each add the change that then brings most.

        Changes that need each other come as one. Without `own_s` the job does not fit, and the first step cures that.
        """
        way: list[Outlook] = []
        layout, time_s = self._own, own_s or 10 * goal.step_time_s
        while left := self._groups(layout, goal.run.layout):
            useful: dict[tuple[Group, ...], Outlook] = {}
            for size in (1, 2, 3):
                # Changes come together only if none of them helps alone.
                choices = [
                    each
                    for each in itertools.combinations(left, size)
                    if not any(set(part) <= set(each) for part in useful)
                ]
                layouts = {each: self._taking(layout, goal.run.layout, each) for each in choices}
                found = {each.run.layout: each for each in self._outlooks(layouts.values()) if each.fits}
                useful |= {
                    groups: found[after]
                    for groups, after in layouts.items()
                    if after in found and goal.step_time_s <= found[after].step_time_s < time_s
                }
            gains = {each: math.log(time_s / each.step_time_s) / len(groups) for groups, each in useful.items()}
            way.append(max(gains, key=gains.__getitem__, default=goal))
            layout, time_s = way[-1].run.layout, way[-1].step_time_s
        return way or [goal]
