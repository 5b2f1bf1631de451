"""Every layout of a study at one GPU count, as arrays."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from meshsweep.plan.axis_values import all_values, divisors
from meshsweep.plan.space import experiment_of
from meshsweep.predict.runs import Runs, as_arrays
from meshsweep.spec.layout import Layout
from meshsweep.spec.models.operations import Values
from meshsweep.spec.rules import first_broken
from meshsweep.spec.run import Run
from meshsweep.spec.settings.study import Strategy, Study
from meshsweep.spec.settings.system import System
from meshsweep.studies.rules import rules_of
from meshsweep.trainers import find_trainer

AXES = ("dp", "tp", "cp", "pp", "samples", "virtual", "zero_stage", "schedule", "recompute")
PLACED = ("tp", "cp", "dp", "pp")
# The axes that a study may list, besides those with an array of their own.
OTHER_AXES = tuple(name for name in Study.model_fields if name in vars(Layout()) and name not in (*AXES, "pp_schedule"))
_VIRTUAL_STAGES = {"interleaved": (2, 4)}


@dataclass(frozen=True)
class Layouts:
    columns: dict[str, Values]  # `schedule` and `recompute` index the study's lists, and `choice` indexes `choices`
    runs: Runs
    workload: Run
    choices: Sequence[Layout] = ()  # each is searched in every placement


def workload_of(study: Study) -> Run:
    return Run.from_row(
        vars(study.model.shape) | {"seq_len": study.seq_len, "dtype": study.dtype, "trainer": study.trainer}
    )


def _meshes(run: Run, gpus: int, batch: int, strategy: Strategy) -> list[tuple[int, int, int, int]]:
    """As (dp, tp, cp, pp), where cp is the second tensor axis."""
    shape, meshes = run.shape, []
    for tp, cp in itertools.product(divisors(gpus), [1] if strategy == "1d" or run.decoder_seq_len else divisors(gpus)):
        divides = shape.num_key_value_heads % tp == 0 and gpus % (tp * cp) == 0 and cp <= run.seq_len
        for pp in divisors(gpus // (tp * cp)) if divides and (strategy != "2d" or shape.hidden_size % cp == 0) else ():
            if pp <= shape.total_layers and batch % (dp := gpus // (tp * cp * pp)) == 0:
                meshes.append((dp, tp, cp, pp))
    return meshes


def _placements(degrees: dict[str, int], fast_domain: int) -> list[tuple[int, ...]]:
    """The ways to fill a fast domain with ranks of the axes."""
    ways: list[tuple[int, ...]] = [()]
    for axis in PLACED:
        ways = [
            (*way, share)
            for way in ways
            for share in divisors(degrees[axis])
            if np.prod(way, dtype=int) * share <= fast_domain
        ]
    sizes = [int(np.prod(way)) for way in ways]
    return [way for way, size in zip(ways, sizes, strict=True) if size == max(sizes)]


def _choices(study: Study, run: Run, dp: int, tp: int, cp: int, pp: int) -> Iterator[Layout]:
    share = study.global_batch_size // dp
    schedules = [
        (virtual, schedule)
        for schedule in study.pp_schedule[: None if pp > 1 else 1]
        for virtual in (_VIRTUAL_STAGES.get(schedule, (1,)) if pp > 1 else (1,))
        if pp * virtual <= run.shape.total_layers
    ]
    axes = {name: getattr(study, name) for name in ("zero_stage", "recompute", *OTHER_AXES)}
    for name in ("ep", "expert_tp"):
        axes[name] = axes[name].among(all_values(name, run.shape, dp * tp * cp)) if run.shape.num_experts else [1]
    for samples, (virtual, schedule), *values in itertools.product(divisors(share), schedules, *axes.values()):
        if virtual == 1 or share // samples % pp == 0:
            rest = dict(zip(axes, values, strict=True), pp_schedule=schedule, virtual_stages=virtual)
            yield Layout(dp, tp, pp, cp, samples, share // samples, cp_mode="ring", fused_loss=True, **rest)


def layouts_of(
    study: Study, gpus: int, strategy: Strategy, fast_domain: int, system: System | None = None
) -> Layouts | None:
    run, blocks = workload_of(study), []
    rules, trainer, experiment = rules_of(study, run), find_trainer(study.trainer), experiment_of(run)
    choices: list[Run] = []
    for dp, tp, cp, pp in _meshes(run, gpus, study.global_batch_size, strategy):
        # No trainer runs SUMMA, so its second axis is left aside here.
        layouts = (
            layout.collapsed(run.shape) for layout in _choices(study, run, dp, tp, 1 if strategy == "2d" else cp, pp)
        )
        distinct = dict.fromkeys(trainer.collapsed(run.with_layout(layout), experiment) for layout in layouts)
        # The fused loss is the study's assumption, and no choice that a trainer could refuse.
        planned = [
            each for each in distinct if not first_broken(rules, run.with_layout(replace(each, fused_loss=False)))
        ]
        placements = np.array(_placements({"dp": dp, "tp": tp, "cp": cp, "pp": pp}, fast_domain))
        index = np.repeat(np.arange(len(planned)) + len(choices), len(placements))
        blocks.append(np.column_stack([np.tile(placements, (len(planned), 1)), np.full(len(index), cp), index]))
        choices += map(run.with_layout, planned)
    if not choices:
        return None
    *fast, second_axis, index = np.ascontiguousarray(np.vstack(blocks).T)
    runs = replace(
        as_arrays(choices, system or study.system)[index],
        cp=second_axis.astype(float),
        is_summa=float(strategy == "2d"),
        fast={axis: near.astype(float) for axis, near in zip(PLACED, fast, strict=True)},
    )
    columns = {f"fast_{axis}": near for axis, near in zip(PLACED, fast, strict=True)} | {"choice": index}
    columns |= {name: np.broadcast_to(getattr(runs, name), len(index)) for name in AXES[:7]}
    for column, axis in (("schedule", "pp_schedule"), ("recompute", "recompute")):
        places = {value: place for place, value in enumerate(getattr(study, axis))}
        columns[column] = np.array([places.get(getattr(each.layout, axis), 0) for each in choices])[index]
    return Layouts(columns, runs, run, [each.layout for each in choices])
