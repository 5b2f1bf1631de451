"""Every layout of a study at one GPU count, as arrays."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from meshsweep.plan.axis_values import all_values, divisors
from meshsweep.plan.space import Space, as_its_trainer_runs, experiment_of, on_gpus
from meshsweep.predict.runs import Runs, as_arrays
from meshsweep.spec.layout import Layout
from meshsweep.spec.models.operations import Values
from meshsweep.spec.rules import first_broken
from meshsweep.spec.run import Row, Run
from meshsweep.spec.settings.study import Strategy, Study
from meshsweep.spec.settings.system import System
from meshsweep.spec.settings.values import Counts
from meshsweep.studies.rules import rules_of

_AXES_OF_RUNS = ("dp", "tp", "cp", "pp", "samples", "virtual", "zero_stage")
AXES = (*_AXES_OF_RUNS, "schedule", "recompute")
PLACED = ("tp", "cp", "dp", "pp")
# The axes that a study may list, besides those with an array of their own.
OTHER_AXES = tuple(name for name in Study.model_fields if name in vars(Layout()) and name not in (*AXES, "pp_schedule"))
_VIRTUAL_STAGES = (1, 2, 4)  # 1 is for the schedules that do not interleave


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


def _space(study: Study, run: Run, system: System, gpus: int, has_cp: bool) -> Space:
    limits = {name: getattr(study, name) for name in ("zero_stage", "pp_schedule", "recompute", *OTHER_AXES)}
    limits |= {
        "micro_batch_size": Counts(tuple(divisors(study.global_batch_size))),
        "virtual_stages": Counts(_VIRTUAL_STAGES if "interleaved" in study.pp_schedule else (1,)),
    }
    limits |= {} if has_cp else {"cp": Counts((1,))}
    for name in ("ep", "expert_tp"):
        # Listed values stay open under a trainer that lacks the axis, and only lends the study its habits.
        degrees = limits[name].among(all_values(name, run.shape, gpus)) if run.shape.num_experts else [1]
        limits[name] = Counts(tuple(degrees)) if degrees else limits[name]
    start = on_gpus(run.with_layout(Layout(cp_mode="ring", fused_loss=True)), system, gpus, study.global_batch_size)
    return Space(start, system, experiment_of(run), ("tp", "pp", "cp", *limits), limits)


def _is_studied(layout: Layout, run: Run) -> bool:
    stages = layout.virtual_stages
    is_whole = layout.pp * stages <= run.shape.total_layers
    is_in_rounds = stages == 1 or layout.batch_accumulation_per_replica % layout.pp == 0
    return is_whole and is_in_rounds and (stages > 1) == (layout.pp_schedule == "interleaved")


def _meshes(study: Study, run: Run, system: System, gpus: int, strategy: Strategy) -> Iterator[tuple[Space, Row, int]]:
    """The strategy's meshes, each with its space and the degree of its second tensor axis."""
    is_flat = strategy == "1d" or bool(run.decoder_seq_len)
    # No trainer runs SUMMA, so its spaces leave the second axis aside, and have that many times fewer GPUs.
    asides = divisors(math.gcd(gpus, run.shape.hidden_size)) if strategy == "2d" and not is_flat else [1]
    for aside in (each for each in asides if each <= run.seq_len):
        space = _space(study, run, system, gpus // aside, has_cp=strategy == "2d-seqp" and not is_flat)
        for mesh in (mesh for mesh in space.meshes() if run.shape.num_key_value_heads % mesh["tp"] == 0):
            yield space, mesh, aside * mesh["cp"]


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


def layouts_of(study: Study, gpus: int, strategy: Strategy, fast_domain: int, system: System) -> Layouts | None:
    run, blocks = workload_of(study), []
    rules = rules_of(study, run)
    choices: list[Run] = []
    for space, mesh, cp in _meshes(study, run, system, gpus, strategy):
        studied = (run.with_layout(layout) for layout in space.layouts(mesh) if _is_studied(layout, run))
        distinct = dict.fromkeys(as_its_trainer_runs(each, space.experiment).layout for each in studied)
        # The fused loss is the study's assumption, and no choice that a trainer could refuse.
        planned = [
            each for each in distinct if not first_broken(rules, run.with_layout(replace(each, fused_loss=False)))
        ]
        if not planned:
            continue
        placements = np.array(_placements(mesh | {"dp": planned[0].dp, "cp": cp}, fast_domain))
        index = np.repeat(np.arange(len(planned)) + len(choices), len(placements))
        blocks.append(np.column_stack([np.tile(placements, (len(planned), 1)), np.full(len(index), cp), index]))
        choices += map(run.with_layout, planned)
    if not choices:
        return None
    *fast, second_axis, index = np.ascontiguousarray(np.vstack(blocks).T)
    runs = replace(
        as_arrays(choices, system)[index],
        cp=second_axis.astype(float),
        is_summa=float(strategy == "2d"),
        fast={axis: near.astype(float) for axis, near in zip(PLACED, fast, strict=True)},
    )
    columns = {f"fast_{axis}": near for axis, near in zip(PLACED, fast, strict=True)} | {"choice": index}
    columns |= {name: np.broadcast_to(getattr(runs, name), len(index)) for name in _AXES_OF_RUNS}
    for column, axis in (("schedule", "pp_schedule"), ("recompute", "recompute")):
        places = {value: place for place, value in enumerate(getattr(study, axis))}
        columns[column] = np.array([places.get(getattr(each.layout, axis), 0) for each in choices])[index]
    return Layouts(columns, runs, run, [each.layout for each in choices])
