"""What would help where no candidate fits, or where a closed axis hides a faster layout."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from meshsweep.files import GIB
from meshsweep.plan.optimum import NARROW_BEAM, Found, Rated, fastest, refined
from meshsweep.plan.space import Space, experiment_of, on_gpus
from meshsweep.predict.machine import is_cpu, missing_for_time
from meshsweep.predict.prediction import predict, why_unpredictable
from meshsweep.spec.layout import AXES, FREE_AXES
from meshsweep.spec.run import FINE_TUNING_TRAINER, Run, contest_of
from meshsweep.spec.settings.config import Config
from meshsweep.spec.settings.experiment import Experiment
from meshsweep.spec.settings.system import System
from meshsweep.trainers import find_trainer

_MAX_GPUS = 2**17
_STARTS = 5
# A plan gets advice on this many models and GPU counts, where it would gain this much.
_ADVISED, _WORTH_SAYING = 3, 0.05
# Gradients in bf16 are named from this gain on.
_WORTH_NAMING = 0.01
# Between two powers of two, at most this many GPU counts are tried, each by a quick search.
_COUNTS_BETWEEN = 16
_OTHER_TRAININGS: tuple[dict[str, Any], ...] = (
    *({"optimizer": "adamw_bf16"}, {"optimizer": "adamw_8bit"}, {"master_weights": False}),
    *({"lora_rank": 16}, {"lora_rank": 16, "frozen_bits": 4}),
)
_SAVING_AXES = sorted((name for name in AXES if AXES[name].remedy), key=lambda name: AXES[name].remedy)


def fewest_gpus(space: Space) -> Rated | None:
    """A layout that fits on the fewest GPUs above the space's own. Above one node, it tries whole nodes."""

    def fitting(gpus: int) -> Rated | None:
        ranking = fastest(replace(space, start=on_gpus(space.start, space.system, gpus)), beam=NARROW_BEAM).ranking
        return ranking[0] if ranking and ranking[0].fits else None

    too_few, node = space.start.layout.gpus, space.system.gpus_per_node or 1
    for enough in (2**power for power in range(too_few.bit_length(), _MAX_GPUS.bit_length())):
        if found := fitting(enough):
            step = 1 if enough <= node else node * max(1, enough // node // 2 // _COUNTS_BETWEEN)
            between = range(too_few // step * step + step, enough, step)
            return next(filter(None, map(fitting, between)), found)
        too_few = enough
    return None


def bf16_gain(space: Space, found: Found) -> float:
    """How much faster than the best of `found` a layout could be, if the space allowed gradients in bf16."""
    is_closed = "grad_dtype" not in space.experiment.model_fields_set and space.start.dtype == "bf16"
    if not (is_closed and found.ranking and found.ranking[0].fits):
        return 0.0
    wider = replace(space, open_axes=[*space.open_axes, "grad_dtype"], limits={**space.limits, "grad_dtype": ("bf16",)})
    ranking = refined(wider, found, grad_dtype="bf16")
    best = next((rated for rated in ranking if rated.fits and rated.run.layout.grad_dtype == "bf16"), None)
    return found.ranking[0].step_time_s / best.step_time_s - 1 if best else 0.0


def numerics_that_fit(space: Space) -> str:
    """Another trainer, and the settings that a search never chooses, with which a layout would fit here."""
    start, found, same = space.start, [], ""
    if start.trainer != FINE_TUNING_TRAINER and not is_cpu(space.system):
        run = replace(start, trainer=FINE_TUNING_TRAINER)
        ranking = fastest(Space(run, space.system, experiment_of(run)), beam=NARROW_BEAM).ranking
        if ranking and ranking[0].fits and ranking[0].run.layout.offload != "none":
            same = f"; trainer: {FINE_TUNING_TRAINER} would fit here with offload: {ranking[0].run.layout.offload}"
    for changes in _OTHER_TRAININGS:
        layout = replace(start.layout, **changes)
        if layout == start.layout or (start.layout.lora_rank and "frozen_bits" not in changes):
            continue
        layout = replace(layout, lora_rank=start.layout.lora_rank or layout.lora_rank)
        for trainer in dict.fromkeys((start.trainer, FINE_TUNING_TRAINER)):
            run = replace(start, layout=layout, trainer=trainer)
            other = (
                replace(space, start=run) if trainer == start.trainer else Space(run, space.system, experiment_of(run))
            )
            is_possible = changes.keys() <= find_trainer(trainer).axes
            if is_possible and (ranking := fastest(other, beam=NARROW_BEAM).ranking) and ranking[0].fits:
                named = (name for name in changes if getattr(layout, name) != getattr(start.layout, name))
                values = " and ".join(f"{name}: {str(getattr(layout, name)).lower()}" for name in named)
                found.append(values + f" (trainer: {trainer})" * (trainer != start.trainer))
                break
        if found and "lora_rank" in found[-1]:
            break
    return same + f"; it would also fit with {', or '.join(found)}, which changes what is learned" * bool(found)


def new_values(found: Run, runs: Sequence[Run]) -> str:
    """The values of its axes that none of the runs has, as they would stand in a config."""
    values = {name: getattr(found.layout, name) for name in FREE_AXES}
    return ", ".join(
        f"{name}: {str(value).lower()}"
        for name, value in values.items()
        if all(getattr(run.layout, name) != value for run in runs)
    )


def _with_fewest_changes(space: Space, found: Run, start: Run, longest_s: float = math.inf) -> Run:
    """Each axis goes back to its value in `start`, if the run then still fits and its step is short enough."""
    for name in (name for name in FREE_AXES if getattr(found.layout, name) != getattr(start.layout, name)):
        layout = space.changed(found.layout, **{name: getattr(start.layout, name)})
        planned = space.as_planned(space.run_of(layout)) if layout else ""
        if isinstance(planned, Run):
            outlook = predict([planned], space.system, {})
            found = planned if outlook.fit_chance[0] >= 0.5 and outlook.step_time_s[0] <= longest_s else found
    return found


def why_nothing_fits(runs: Sequence[Run], system: System, experiment: Experiment | None = None) -> str:
    """A sentence on what would fit, given the candidates of one model and GPU count, of which none does."""
    used_gib = predict(runs, system, {}).used_bytes / GIB
    smallest = [runs[index] for index in np.argsort(used_gib)[:_STARTS]]
    run, starts = smallest[0], [each.layout for each in smallest]
    experiment = experiment or experiment_of(run)
    problem = (
        f"no layout of {run.model or 'the model'} fits on {run.layout.gpus} GPUs: "
        f"the smallest needs about {used_gib.min():,.0f} GiB of {system.memory_gib:g}"
    )
    spaces = (Space(run, system, experiment, axes) for axes in (*([axis] for axis in _SAVING_AXES), FREE_AXES))
    rankings = (fastest(space, starts).ranking for space in spaces)
    fitting = next((ranking[0] for ranking in rankings if ranking and ranking[0].fits), None)
    numerics = "" if fitting else numerics_that_fit(Space(run, system, experiment))
    if not (best := fitting or fewest_gpus(Space(run, system, experiment))):
        return f"{problem}; no other axis and no GPU count helps{numerics}"
    values = new_values(_with_fewest_changes(Space(best.run, system, experiment), best.run, run), runs)
    remedies = ["" if fitting else f"on {best.run.layout.gpus} GPUs", values and f"with {values}"]
    remedy = " ".join(filter(None, remedies)) or "with those values in another combination"
    return f"{problem}; it would fit {remedy}{numerics}"


def _faster_elsewhere(runs: Sequence[Run], best: Run, time_s: float, system: System, experiment: Experiment) -> str:
    space = Space(best, system, experiment)
    rated = fastest(space, [best.layout], NARROW_BEAM).ranking[0]
    if not rated.fits or time_s < rated.step_time_s * (1 + _WORTH_SAYING):
        return ""
    found = _with_fewest_changes(space, rated.run, best, rated.step_time_s * 1.005)
    gain, values = time_s / predict([found], system, {}).step_time_s[0] - 1, new_values(found, runs)
    where = f"{best.model} on {best.layout.gpus} GPUs"
    is_left_out = any(f"{name}:" in values for name in FREE_AXES if name not in experiment.model_fields_set)
    hint = "all_axes: true opens every axis that you do not give" if is_left_out else "all opens an axis"
    return values and f"{where} is predicted {gain:.0%} faster with {values}; {hint}"


def closed_axes(config: Config, runs: Sequence[Run]) -> list[str]:
    """Where the experiments' axes hide a faster layout or the only ones that fit. The worst cases come first."""
    system = config.system
    if is_cpu(system) or not system.memory_gib:
        return []
    chosen = {
        name: each for name, each in config.experiments.items() if not (each.longest or each.limit or each.verify)
    }
    dtypes = {dtype for dtype in {run.dtype for run in runs} if not missing_for_time(system, dtype)}
    runs = [run for run in runs if run.experiment in chosen and run.dtype in dtypes and not why_unpredictable(run)]
    if not runs:
        return []
    outlook = predict(runs, system, {})
    times_s = np.where(outlook.fit_chance >= 0.5, outlook.step_time_s, math.inf)
    groups: dict[object, list[int]] = {}
    for index, run in enumerate(runs):
        groups.setdefault(contest_of(run), []).append(index)
    lines = []
    for group in sorted(
        groups.values(), key=lambda group: (times_s[group].min() < math.inf, -runs[group[0]].layout.gpus)
    )[:_ADVISED]:
        members, best = [runs[index] for index in group], group[times_s[group].argmin()]
        experiment = chosen[runs[best].experiment]
        if times_s[best] == math.inf:
            advice = why_nothing_fits(members, system, experiment)
        else:
            advice = _faster_elsewhere(members, runs[best], times_s[best], system, experiment)
        lines += [f"experiments.{runs[best].experiment}: {advice}."] if advice else []
        if experiment.all_axes and times_s[best] < math.inf:
            ranking = [Rated(runs[i], times_s[i], 0.0) for i in sorted(group, key=times_s.__getitem__)]
            if (gain := bf16_gain(Space.of(runs[best], system, experiment), Found(ranking, ""))) >= _WORTH_NAMING:
                lines.append(
                    f"experiments.{runs[best].experiment}: on {runs[best].layout.gpus} GPUs, gradients in bf16 are "
                    f"predicted {gain:.0%} faster, but change the numerics; grad_dtype: all allows them."
                )
    return lines
