"""Going through every combination of an experiment's axes."""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from meshsweep.errors import InputError
from meshsweep.plan.axis_values import all_values, divisors, within_fast_domain
from meshsweep.plan.space import Space, as_its_trainer_runs, on_gpus, trainings_of
from meshsweep.plan.validity import rules_for
from meshsweep.spec.layout import AXES, LOOPED_SCHEDULES, Axis, Layout
from meshsweep.spec.models.families import FAMILIES
from meshsweep.spec.models.shape import Shape
from meshsweep.spec.rules import first_broken
from meshsweep.spec.run import Row, Run
from meshsweep.spec.settings.experiment import Experiment
from meshsweep.spec.settings.system import System
from meshsweep.spec.settings.values import MAX_COUNT, Counts
from meshsweep.trainers import find_trainer

MAX_GPUS = 2**20
OUTSIDE_NNODES = "outside the nnodes axis"
_UNEVEN_BATCH = "seq_len must divide global_batch_tokens (1M is 10^6; 1Mi is 2^20)"
_OF_BATCH = ("micro_batch_size", "batch_accumulation_per_replica")
_ANY = Counts(low=1)


@dataclass(frozen=True)
class LeftOut:
    """A combination that is not run. `axes` has the values that were fixed when it was given up."""

    axes: Row | Run
    reason: str

    @property
    def cell(self) -> tuple[str, str, int]:
        """Its experiment, model and GPU count."""
        if isinstance(self.axes, Run):
            return self.axes.experiment, self.axes.model, self.axes.layout.gpus
        return self.axes["experiment"], self.axes["model"], self.axes["gpus"]

    def to_row(self) -> Row:
        return (self.axes.to_row() if isinstance(self.axes, Run) else self.axes) | {"reason": self.reason}


def combinations(name: str, experiment: Experiment, system: System) -> Iterator[Run | LeftOut]:
    """Each combination as a run or as left out, ordered by GPU count. `system.device` must not be `auto`."""
    rules = rules_for(experiment, system.device, system)
    variants_of = functools.cache(functools.partial(_variants, experiment))
    counts, workloads = gpu_counts(experiment, system), workloads_of(name, experiment, system)
    # Two names for one shape would share a folder.
    first_names = {workload.name: workload.model for workload in reversed(workloads)}
    for gpus, workload in itertools.product(counts, workloads):
        nnodes = system.nodes_for(gpus)
        known = {"experiment": name, "model": workload.model, "seq_len": workload.seq_len, "gpus": gpus}
        if nnodes not in (experiment.nnodes or _ANY):
            yield LeftOut(known, OUTSIDE_NNODES)
            continue
        if (first_name := first_names[workload.name]) != workload.model:
            yield LeftOut(known, f"the same shape as {first_name}")
            continue
        if experiment.all_axes:
            for training in trainings_of(workload, experiment):
                yield from _shortlisted(experiment, system, training, known)
            continue
        seen, variants = set(), variants_of(workload.shape, gpus)
        for split in _splits(experiment, system, workload.seq_len, known):
            if isinstance(split, LeftOut):
                yield split
                continue
            for variant in variants:
                layout = Layout(**split, **variant)
                run = as_its_trainer_runs(workload.with_layout(layout.collapsed(workload.shape), nnodes), experiment)
                if run.layout in seen:
                    yield LeftOut(run.with_layout(layout), "the same as another run: a setting cannot matter here")
                    continue
                seen.add(run.layout)
                reason = first_broken(rules, run)
                yield LeftOut(run, reason) if reason else run


def _shortlisted(experiment: Experiment, system: System, workload: Run, known: Row) -> Iterator[Run | LeftOut]:
    from meshsweep.plan.optimum import shortlist

    for tokens in filter(None, batch_tokens(experiment, workload.seq_len)):
        batch, (samples, spare) = known | {"global_batch_tokens": tokens}, divmod(tokens, workload.seq_len)
        if spare:
            yield LeftOut(batch, _UNEVEN_BATCH)
            continue
        space = Space.of(on_gpus(workload, system, known["gpus"], samples), system, experiment)
        found, first = shortlist(space, experiment.shortlist), space.first_runs()
        yield from (LeftOut(run, f"first_layouts: {reason}") for run, reason in first.items() if reason)
        yield from dict.fromkeys([*(run for run in first if not first[run]), *(rated.run for rated in found.ranking)])
        if not found.ranking:
            yield LeftOut(batch, found.refusal)


def _bounded(key: str, counts: Counts, of: int = 1) -> Sequence[int]:
    if counts.is_all:
        raise InputError(f"{key}: all needs {'gpus or nnodes' if key not in _OF_BATCH else 'a global batch'}")
    if not counts.listed and counts.high == MAX_COUNT:
        raise InputError(f"{key}: the range has no end; give it a max")
    values = counts.doublings(of)
    if not values:
        raise InputError(f"{key}: no doubling of {of} lies in the range; give it a step, or list the values")
    return values


def gpu_counts(experiment: Experiment, system: System) -> Sequence[int]:
    if experiment.gpus:
        counts = _bounded("gpus", experiment.gpus)
    elif experiment.nnodes:
        if not system.gpus_per_node:
            raise InputError("nnodes: the size of a node is unknown; give system.gpus_per_node, or gpus")
        counts = [nodes * system.gpus_per_node for nodes in _bounded("nnodes", experiment.nnodes)]
    else:
        counts = [1]
        for axis in ("dp", "tp", "pp", "cp"):
            degrees = _bounded(axis, experiment.given(axis) or Counts((1,)))
            counts = sorted({count * degree for count in counts[:1000] for degree in degrees})
    if counts[-1] > MAX_GPUS:
        raise InputError(f"gpus: {counts[-1]:,} is over the limit of {MAX_GPUS:,}")
    return counts


def workloads_of(name: str, experiment: Experiment, system: System) -> list[Run]:
    sizes = ("vocab_size", "image_size", "patch_size", "seq_len", "decoder_seq_len")
    axes: dict[str, Sequence[Any]] = {
        "model": experiment.model,
        **{key: _bounded(key, getattr(experiment, key)) for key in sizes if getattr(experiment, key)},
        "dtype": experiment.dtype or ["bf16" if system.device == "cuda" else "fp32"],
    }
    if math.prod(map(len, axes.values())) > 100_000:
        raise InputError("model: over 100,000 combinations of model, sizes and dtype; narrow them")
    workloads: dict[tuple[str, str], Run] = {}
    for values in itertools.product(*axes.values()):
        row = dict(zip(axes, values, strict=True))
        model = row.pop("model")
        if FAMILIES[model.shape.family].reads_images:
            row.pop("seq_len", None)
            if row.get("image_size", model.shape.image_size) < row.get("patch_size", model.shape.patch_size):
                continue
        labels = {"experiment": name, "model": model.name or name, "trainer": experiment.trainer}
        run = Run.from_row(vars(model.shape) | row | labels | {"constants": model.constants.text})
        workloads.setdefault((run.name, run.model), run)
    return list(workloads.values())


def _values_of(axis: Axis, experiment: Experiment, shape: Shape, gpus: int) -> Sequence[Any]:
    given = experiment.given(axis.name)
    if given is None:
        return [axis.default]
    if not isinstance(given, Counts):
        return list(dict.fromkeys(given))
    if given.is_all:
        is_supported = axis.name in find_trainer(experiment.trainer).axes
        return all_values(axis.name, shape, gpus) if is_supported else [axis.default]
    return given.among(axis.values) if axis.values else _bounded(axis.name, given)


def _variants(experiment: Experiment, shape: Shape, gpus: int) -> list[dict[str, Any]]:
    """The combinations of the axes that leave the GPUs and the batch as they are."""
    # `limit` counts runs in this order, so it must stay: numbers vary more slowly than choices.
    ordered = sorted(AXES.values(), key=lambda axis: (axis.kind is not int, not axis.values))
    axes = {axis.name: _values_of(axis, experiment, shape, gpus) for axis in ordered if not axis.is_splitting}
    if math.prod(map(len, axes.values())) > 100_000:
        raise InputError("the axes have too many combinations; narrow them, or set all_axes")
    variants = [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]
    if not (stages := experiment.given("virtual_stages")):
        # With one stage a rank there would be nothing to interleave.
        return [
            variant | {"virtual_stages": 2 if variant["pp_schedule"] == "interleaved" else 1} for variant in variants
        ]
    if stages.is_all:
        return [each for each in variants if each["virtual_stages"] == 1 or each["pp_schedule"] in LOOPED_SCHEDULES]
    return variants


def _splits(experiment: Experiment, system: System, seq_len: int, known: Row) -> Iterator[Row | LeftOut]:
    """The ways to divide the GPUs among the axes, and the global batch among replicas and micro-batches."""
    gpus = known["gpus"]
    degrees = [(experiment.given(axis) or _ANY).among(divisors(gpus)) for axis in ("tp", "pp", "cp")]
    if (experiment.given("tp") or _ANY).is_all and experiment.tp_within_node is None:
        degrees[0] = within_fast_domain(degrees[0], system, gpus)
    for tokens in batch_tokens(experiment, seq_len):
        batch = known | {"global_batch_tokens": tokens}
        if tokens and tokens % seq_len:
            yield LeftOut(batch, _UNEVEN_BATCH)
            continue
        for tp, pp, cp in itertools.product(*degrees):
            dp, spare = divmod(gpus, tp * pp * cp)
            mesh = {"tp": tp, "pp": pp, "cp": cp}
            if spare:
                yield LeftOut(batch | mesh, "tp x pp x cp must divide the GPU count")
                continue
            mesh["dp"] = dp
            if dp not in (experiment.given("dp") or _ANY):
                yield LeftOut(batch | mesh, "outside the dp axis")
            elif tokens and tokens // seq_len % dp:
                yield LeftOut(batch | mesh, "dp must divide the global batch")
            else:
                for micro, reason in _micro_batches(experiment, tokens // seq_len // dp if tokens else None):
                    yield LeftOut(batch | mesh | micro, reason) if reason else mesh | micro


def batch_tokens(experiment: Experiment, seq_len: int) -> Sequence[int | None]:
    if experiment.global_batch_tokens:
        return _bounded("global_batch_tokens", experiment.global_batch_tokens, of=seq_len)
    if experiment.global_batch_size:
        return [samples * seq_len for samples in _bounded("global_batch_size", experiment.global_batch_size)]
    return [None]


def _micro_batches(experiment: Experiment, samples: int | None) -> Iterator[tuple[Row, str]]:
    """`samples` is one replica's share of the global batch, where that is fixed."""
    sizes, counts = (
        experiment.given("micro_batch_size") or _ANY,
        experiment.given("batch_accumulation_per_replica") or _ANY,
    )
    if samples is None:
        axes = _bounded("micro_batch_size", sizes), _bounded("batch_accumulation_per_replica", counts)
        for size, count in itertools.product(*axes):
            yield {"micro_batch_size": size, "batch_accumulation_per_replica": count}, ""
        return
    natural = {1 << exponent for exponent in range(samples.bit_length()) if samples % (1 << exponent) == 0}
    natural |= {samples // count for count in counts.listed if samples % count == 0}
    chosen = divisors(samples) if sizes.is_all else sizes.among(sorted(natural))
    if not chosen:
        yield {}, "no micro-batch in the range divides a replica's share of the global batch"
    for size in chosen:
        count, spare = divmod(samples, size)
        if spare:
            yield {"micro_batch_size": size}, "the micro-batch must divide a replica's share of the global batch"
        else:
            reason = "" if count in counts else "outside the batch_accumulation_per_replica axis"
            yield {"micro_batch_size": size, "batch_accumulation_per_replica": count}, reason
