"""What each pipeline rank does for one micro-batch, and what it holds. The report simulates the step from this."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from meshsweep.files import GIB
from meshsweep.predict.memory import bytes_by_rank
from meshsweep.predict.prediction import machine_for
from meshsweep.predict.runs import as_arrays
from meshsweep.predict.step_time import COMPUTE_TERMS, pass_times
from meshsweep.spec.models.operations import Values
from meshsweep.spec.run import Run
from meshsweep.spec.settings.system import System

MAX_RANKS, MAX_PASSES = 64, 200_000
# These slow every part of a step alike.
_FACTORS = ("stragglers", "crowding", "correction")


class Schedule(NamedTuple):
    """A list has an entry for each pipeline rank. Its times are for one micro-batch, forward and backward."""

    order: str
    micro_batches: int
    virtual: int
    layers_s: list[float]  # without their transfers
    transfers_s: list[float]
    embedding_s: float
    head_s: float
    forward_share: float
    reduction_s: float  # after the last pass
    update_s: float
    lasting_gib: list[float]
    kept_gib: list[float]  # for each pass in flight
    peak_gib: list[float]


def _of_one_depth(runs: Sequence[Run], system: System, terms_s: Sequence[Mapping[str, float]]) -> list[Schedule]:
    arrays, machine = as_arrays(runs, system, every_rank=True), machine_for(system, runs)
    passes = pass_times(arrays, machine)

    def by_run(values: Values) -> Values:
        return np.broadcast_to(values, (runs[0].layout.pp, len(runs))).T

    def of_layers(is_compute: bool) -> Values:
        return sum(
            arrays.layers[kind].on_rank * time_s
            for kind, terms in passes.kinds.items()
            for name, time_s in terms.items()
            if (name in (*COMPUTE_TERMS, "host")) == is_compute
        )

    layers_s, transfers_s = by_run(of_layers(True)), by_run(of_layers(False) + passes.hop_s)
    embedding_s, head_s = (by_run(passes.ends[end])[:, 0] for end in ("embedding", "head"))
    sizes_gib = [by_run(size) / GIB for size in bytes_by_rank(arrays, machine)]
    schedules = []
    for index, (run, terms) in enumerate(zip(runs, terms_s, strict=True)):
        layout, ranks_s = run.layout, layers_s[index] + transfers_s[index]
        ranks_s[0] += embedding_s[index]
        ranks_s[-1] += head_s[index]
        plain_s = sum(time_s for name, time_s in terms.items() if name not in _FACTORS)
        scale, reduction_s = sum(terms.values()) / plain_s, terms.get("data_parallel", 0)
        pipeline_s = layout.batch_accumulation_per_replica * ranks_s.max() + terms.get("pipeline_bubble", 0)
        schedules.append(
            Schedule(
                layout.pp_schedule if layout.pp > 1 else "1f1b",
                layout.batch_accumulation_per_replica,
                layout.virtual_stages if layout.is_looped else 1,
                (scale * layers_s[index]).tolist(),
                (scale * transfers_s[index]).tolist(),
                float(scale * embedding_s[index]),
                float(scale * head_s[index]),
                1 / (3 + (layout.recompute == "full")),
                scale * reduction_s,
                float(scale * max(0, plain_s - pipeline_s - reduction_s)),
                *(size[index].tolist() for size in sizes_gib),
            )
        )
    return schedules


def schedules_of(runs: Sequence[Run], system: System, terms_s: Sequence[Mapping[str, float]]) -> list[Schedule | None]:
    """`terms_s` are the runs' predicted terms. A run with too many ranks or passes to draw gets None."""
    by_depth: dict[int, list[int]] = {}
    for index, layout in enumerate(run.layout for run in runs):
        passes = layout.pp * layout.virtual_stages * layout.batch_accumulation_per_replica
        if layout.pp <= MAX_RANKS and 2 * passes <= MAX_PASSES and np.isfinite(sum(terms_s[index].values())):
            by_depth.setdefault(layout.pp, []).append(index)
    found: dict[int, Schedule] = {}
    for indices in by_depth.values():
        own = _of_one_depth([runs[index] for index in indices], system, [terms_s[index] for index in indices])
        found.update(zip(indices, own, strict=True))
    return [found.get(index) for index in range(len(runs))]
