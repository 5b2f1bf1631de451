"""The layouts that the predictor finds fastest, among far more than could be listed."""

import heapq
import itertools
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from meshsweep.errors import InputError
from meshsweep.files import GIB
from meshsweep.plan.partial_recompute import with_fewest_recomputed
from meshsweep.plan.space import Space
from meshsweep.predict.habits import habits_of
from meshsweep.predict.memory import margin_for
from meshsweep.predict.prediction import predict, why_unpredictable
from meshsweep.spec.layout import AXES, Layout
from meshsweep.spec.run import Run

# Each round rates the neighbours of `_BEAM` layouts. Few may share a mesh, which keeps the beam diverse.
_BEAM, _OF_ONE_MESH, _ROUNDS = 24, 2, 10
# For side questions, where a good layout is enough.
NARROW_BEAM = 4
# `refined` continues an earlier search with a smaller beam, and also starts from layouts that nearly fitted.
_SHORT_BEAM, _SHORT_ROUNDS, _NEAR_MISSES, _NEARLY_FITS = 6, 4, 300, 1.3
# A layout that does not fit may still lead to one that does. Each 1% of excess memory costs this many % of time.
_OVERFULL = 4
# Of two layouts that are equally fast, the one with fewer settings wins.
_SETTING_COST = 1e-4
# These dispatchers are predicted as fast as DeepEP, so ties go to the one that is easiest to install. HybridEP needs a
# build of its own to span nodes, and NCCL EP the newest stack.
_BUILD_EFFORT = {"hybridep": 1, "ncclep": 2}
# A shortlist spreads over at least this many meshes, and tries this many micro-batches on each.
_MESHES, _SIZES = 20, 5
_DETAILS = ("attention", "fused_loss", "compile", "fp8", "grad_dtype", "dispatcher", "attention_kernel", "cuda_graphs")
_OFFLOADS = ((1, "optimizer"), (3, "optimizer"), (3, "all"))
_SETTING_COSTS = tuple((axis.default, _SETTING_COST + axis.least_gain) for axis in AXES.values())
# This many layouts of each rated batch are also tried with only some layers recomputed.
_PARTLY_RECOMPUTED = 200
# A step's time without recomputation, as a rough share of its time with full recomputation.
_WITHOUT_RECOMPUTING = 0.75


class Rated(NamedTuple):
    run: Run
    step_time_s: float
    fullness: float  # needed memory over available memory, with the safety margin of `Space.least_fit_chance`

    @property
    def fits(self) -> bool:
        return self.fullness <= 1


def _mesh_of(layout: Layout) -> tuple[int, ...]:
    return layout.tp, layout.pp, layout.cp


def kind_of(layout: Layout) -> tuple[object, ...]:
    """Layouts of one kind differ only in details, so a list needs only the fastest of them."""
    # Twice the micro-batch on twice the context-parallel ranks leaves each GPU the same tokens.
    samples = layout.micro_batch_size / layout.cp
    return layout.tp, layout.pp, layout.ep, samples, layout.zero_stage, layout.recompute, layout.fp8, layout.offload


def _starts(space: Space) -> Iterator[Layout | None]:
    """The layouts that a search starts from: each mesh with a few usual settings, from fast to memory-saving."""

    def wish(**axes: Any) -> dict[str, Any]:
        return {name: value for name, value in axes.items() if value in space.values(name)}

    layers, domain = space.start.shape.total_layers, space.system.domain_for(space.start.layout.gpus) or 1
    for mesh in space.meshes():
        ranks = space.start.layout.gpus // mesh["pp"]
        spreads = [ep for ep in space.values("ep") if ranks % ep == 0] or [1]
        within = max((ep for ep in spreads if ep <= domain), default=spreads[0])
        schedules = [wish(pp_schedule="1f1b")]
        if 1 < mesh["pp"] <= layers // 2:
            schedules.append(wish(pp_schedule="interleaved", virtual_stages=min(4, layers // mesh["pp"])))
        modes = ("ring", "ulysses") if mesh["cp"] > 1 else ("ring",)
        ways = ((1, "none"), (3, "none"), (1, "full"), (3, "full"))
        usual = [
            schedule | wish(ep=ep, cp_mode=mode, zero_stage=stage, recompute=recompute)
            for ep, schedule, mode, (stage, recompute) in itertools.product(
                {within, spreads[-1]}, schedules, modes, ways
            )
        ]
        usual += [
            wish(ep=within, zero_stage=stage, recompute="full", offload=place)
            for stage, place in _OFFLOADS
            if place in space.values("offload")
        ]
        # A user's own command may take none of those settings.
        for rest in (*usual, wish()):
            sizes = space.values("micro_batch_size")
            layouts = (space.changed(space.start.layout, **mesh | rest, micro_batch_size=size) for size in sizes)
            yield next(filter(None, layouts), None)


def _worth_recomputing(rated: Sequence[Rated]) -> list[Run]:
    """The fastest runs that are too large without recomputation, or that may recompute more layers than needed."""
    hopes = [
        (time_s * (_WITHOUT_RECOMPUTING if run.layout.recompute == "full" else 1), run)
        for run, time_s, fullness in rated
        if run.layout.recompute == ("full" if fullness <= 1 else "none") or run.layout.recompute_layers
    ]
    return [run for _, run in heapq.nsmallest(_PARTLY_RECOMPUTED, hopes, key=lambda pair: pair[0])]


@dataclass
class _Walk:
    space: Space
    seen: set[Layout] = field(default_factory=set)
    queue: list[tuple[float, int, Rated]] = field(default_factory=list)
    valid: dict[Layout, tuple[float, Rated]] = field(default_factory=dict)
    refusals: Counter[str] = field(default_factory=Counter)
    unpredictable: Counter[str] = field(default_factory=Counter)

    def rate(self, layouts: Iterable[Layout | None], tries_fewer_layers: bool = True) -> None:
        new = dict.fromkeys(layout for layout in layouts if layout and layout not in self.seen)
        first = len(self.seen)
        self.seen.update(new)
        reasons = [(run, why_unpredictable(run)) for run in map(self.space.run_of, new)]
        self.unpredictable.update(reason for _, reason in reasons if reason)
        if not (runs := [run for run, reason in reasons if not reason]):
            return
        found = predict(runs, self.space.system, {})
        doubt = habits_of(self.space.start.trainer, self.space.system).memory_doubt
        room_bytes = (self.space.system.memory_gib or math.inf) * GIB / margin_for(self.space.least_fit_chance, doubt)
        fullness = found.used_bytes / room_bytes
        fullness = np.where(found.host_fullness > 1, np.maximum(fullness, found.host_fullness), fullness)
        costs = np.log(found.step_time_s) + _OVERFULL * np.log(np.maximum(fullness, 1)) + 0.05 * (fullness > 1)
        figures = zip(runs, costs.tolist(), found.step_time_s.tolist(), fullness.tolist(), strict=True)
        rated: list[Rated] = []
        for number, (run, cost, time_s, share) in enumerate(figures, first):
            pairs = zip(vars(run.layout).values(), _SETTING_COSTS, strict=True)
            cost += sum(price for value, (default, price) in pairs if value != default)
            cost += _SETTING_COST * _BUILD_EFFORT.get(run.layout.dispatcher, 0)
            rated.append(Rated(run, time_s, share))
            heapq.heappush(self.queue, (cost, number, rated[-1]))
        if tries_fewer_layers and self.space.chooses_recomputed_layers and (hopeful := _worth_recomputing(rated)):
            self.rate(with_fewest_recomputed(hopeful, self.space.system, room_bytes), tries_fewer_layers=False)

    def take(self, count: int, of_one_mesh: float, kinds: set[tuple[object, ...]] | None = None) -> list[Layout]:
        """The best valid layouts of the queue. The rules take longer than a prediction, so they are asked only here.

        With `kinds`, layouts of those kinds are passed over, and the kind of each one taken is added to the set.
        """
        taken: list[Layout] = []
        put_off, meshes = [], Counter[tuple[int, ...]]()
        while self.queue and len(taken) < count:
            cost, _, rated = entry = heapq.heappop(self.queue)
            layout = rated.run.layout
            if meshes[_mesh_of(layout)] >= of_one_mesh or (kinds and kind_of(layout) in kinds):
                put_off.append(entry)
            elif isinstance(planned := self.space.as_planned(rated.run), str):
                self.refusals[planned] += 1
            elif planned.layout != layout:
                self.rate([planned.layout])
            else:
                self.valid[layout] = cost, rated
                meshes[_mesh_of(layout)] += 1
                taken.append(layout)
                if kinds is not None:
                    kinds.add(kind_of(layout))
        for entry in put_off:
            heapq.heappush(self.queue, entry)
        return taken


class Found(NamedTuple):
    ranking: list[Rated]  # the fastest that fit first, and then the others from the smallest
    refusal: str  # the most common reason why a layout was not valid
    near_misses: Sequence[Layout] = ()  # fast ones that are a little too large, and may not be valid


def _refusal(walk: _Walk) -> str:
    reasons = walk.refusals or walk.unpredictable
    return max(reasons, key=reasons.__getitem__, default="no mesh divides the GPUs and the global batch")


def _needed(walk: _Walk) -> list[tuple[float, Rated]]:
    """The valid layouts, without those that recompute some layers although they would fit with none."""
    fitting = {layout for layout, (_, rated) in walk.valid.items() if rated.fits}
    return [
        pair
        for layout, pair in walk.valid.items()
        if not (layout.recompute_layers and replace(layout, recompute="none", recompute_layers=0) in fitting)
    ]


def _ranked(walk: _Walk) -> list[Rated]:
    ranking = sorted(_needed(walk), key=lambda pair: (0, pair[0]) if pair[1].fits else (1, pair[1].fullness))
    return [rated for _, rated in ranking]


def _walked(space: Space, starts: Iterable[Layout], beam: int) -> _Walk:
    walk = _Walk(space)
    walk.rate([*starts, *_starts(space)])
    for _ in range(_ROUNDS):
        walk.rate(neighbour for layout in walk.take(beam, _OF_ONE_MESH) for neighbour in space.neighbours(layout))
    return walk


def fastest(space: Space, starts: Iterable[Layout] = (), beam: int = _BEAM) -> Found:
    """A beam search. It rates thousands of layouts, and may miss one that none of them leads to."""
    walk = _walked(space, starts, beam)
    walk.take(4 * beam, math.inf)
    # With a little more room, these would be the fastest.
    tight = (rated for _, _, rated in walk.queue if 1 < rated.fullness < _NEARLY_FITS)
    near_misses = heapq.nsmallest(_NEAR_MISSES, tight, key=lambda rated: rated.step_time_s)
    return Found(_ranked(walk), _refusal(walk), [rated.run.layout for rated in near_misses])


def refined(space: Space, found: Found, **changes: Any) -> list[Rated]:
    """A short search of a space much like the one that gave `found`, from its layouts with these `changes`."""
    walk = _Walk(space)
    walk.rate(
        space.changed(layout, **changes)
        for layout in (*(rated.run.layout for rated in found.ranking), *found.near_misses)
    )
    for _ in range(_SHORT_ROUNDS):
        walk.rate(other for layout in walk.take(_SHORT_BEAM, _OF_ONE_MESH) for other in space.neighbours(layout))
    walk.take(_SHORT_BEAM, math.inf)
    return _ranked(walk)


def shortlist(space: Space, count: int) -> Found:
    """The most promising layouts, each of another kind. Some may not fit, since the prediction could be wrong."""
    if space.system.device != "cpu" and not space.system.memory_gib:
        raise InputError("all_axes: it must know what fits; name a preset as the system, or give system.memory_gib")
    walk = _walked(space, (), _BEAM)
    if walk.valid:
        # The details that serve the fastest layout mostly serve the others too.
        best = min(walk.valid.values(), key=lambda pair: pair[0])[1].run.layout
        details = {name: getattr(best, name) for name in _DETAILS}
        sizes = space.values("micro_batch_size")[:_SIZES]
        walk.rate(
            space.changed(start, **details, micro_batch_size=size, **change)
            for start in dict.fromkeys(filter(None, _starts(space)))
            for size in sizes
            for change in ({}, *([{"tp_overlap": True}] if True in space.values("tp_overlap") else []))
        )
    kinds = {kind_of(layout) for layout in walk.valid}
    walk.take(count, max(_OF_ONE_MESH, count // _MESHES), kinds)
    best_of_kind: dict[object, Rated] = {}
    for _, rated in sorted(_needed(walk), key=lambda pair: pair[0]):
        best_of_kind.setdefault(kind_of(rated.run.layout), rated)
    return Found(list(best_of_kind.values())[:count], _refusal(walk))
