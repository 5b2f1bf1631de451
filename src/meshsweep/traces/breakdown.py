"""Where one rank's time went, from its profiler trace."""

import re
from array import array
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from meshsweep.errors import InputError
from meshsweep.spec.run import Row
from meshsweep.traces.events import pieces
from meshsweep.traces.intervals import Floats, Intervals
from meshsweep.traces.kinds import EXCHANGES, PHASES, Kind, collective_of, exchange_of, kind_of

TOP_KERNELS = 5
_EPOCH_LIKE_US = 1e9
_MAX_NAMES = 100_000
_ON_GPU = (Kind.KERNEL, Kind.COPY, Kind.COLLECTIVE)
_RANK_IN_NAME = re.compile(r"(?:rank|worker)[-_]?(\d+)", re.IGNORECASE)


@dataclass
class _Events:
    """Events of one kind. Three doubles an event keep a trace of gigabytes in little memory."""

    numbers: "array[float]" = field(default_factory=lambda: array("d"))
    time_by_name: Counter[str] = field(default_factory=Counter)
    # The numbers of the piece being read, since a list grows much faster than an array.
    fresh: list[float] = field(default_factory=list)

    def column(self, index: int) -> Floats:
        return np.frombuffer(self.numbers, np.float64)[index::3]

    @property
    def starts(self) -> Floats:
        return self.column(0)

    @property
    def correlations(self) -> Floats:
        return self.column(2)

    def busy(self, chosen: slice | np.ndarray = slice(None)) -> Intervals:
        return Intervals.merged(self.starts[chosen], self.starts[chosen] + self.column(1)[chosen])


@dataclass
class Trace:
    path: Path
    rank: int | None = None
    world_size: int | None = None
    events: dict[Kind, _Events] = field(default_factory=lambda: {kind: _Events() for kind in Kind})
    # These are among the collectives too.
    exchange_kernels: dict[str, _Events] = field(default_factory=lambda: {name: _Events() for name in EXCHANGES})

    @property
    def is_gpu(self) -> bool:
        return any(self.events[kind].numbers for kind in _ON_GPU)


def read_trace(path: Path) -> Trace:
    trace = Trace(path)
    named = [trace.events[kind] for kind in (Kind.KERNEL, Kind.COLLECTIVE, Kind.CPU_COLLECTIVE, Kind.STEP)]
    ignored, operators = trace.events[Kind.IGNORED], trace.events[Kind.CPU_OPERATOR]
    known: dict[tuple[str, str], tuple[_Events, bool, _Events | None]] = {}
    origin, has_events = None, False
    for piece in pieces(path):
        if piece.distributed:
            trace.rank, trace.world_size = piece.distributed.rank, piece.distributed.world_size
        has_events = has_events or any(event.name for event in piece.events)
        if origin is None:
            origin = max((event.ts for event in piece.events if event.dur is not None), default=None)
        if len(known) > _MAX_NAMES:
            known.clear()
        for event in piece.events:
            # The profiler sometimes loses an event's start or end, and writes 0 in its place.
            if event.dur is None or event.dur < 0 or (not event.ts and (origin or 0) > _EPOCH_LIKE_US):
                continue
            found = known.get((event.cat, event.name))
            if found is None:
                kind = kind_of(event.cat, event.name)
                events = trace.events[kind]
                is_named = any(events is other for other in [*named, operators])
                exchange = trace.exchange_kernels.get(exchange_of(event.name)) if kind is Kind.COLLECTIVE else None
                found = known[event.cat, event.name] = events, is_named, exchange
            events, is_named, exchange = found
            if events is ignored:
                continue
            arguments = event.args
            events.fresh += (event.ts - (origin or 0), event.dur, arguments.correlation if arguments else 0)
            if exchange:
                exchange.numbers.extend(events.fresh[-3:])
            if is_named:
                events.time_by_name[(arguments and arguments.collective) or event.name] += event.dur  # type: ignore[assignment]
        for events in trace.events.values():
            events.numbers.fromlist(events.fresh)
            events.fresh.clear()
        if trace.is_gpu:
            del operators.numbers[:]
    if not has_events:
        raise InputError(f"{path}: not a profiler trace: it holds no event")
    if trace.rank is None and (in_name := _RANK_IN_NAME.search(path.name)):
        trace.rank = int(in_name[1])
    return trace


def breakdown(trace: Trace) -> Row:
    """Idle, compute and non-compute add up to the span. On a CPU rank, operators stand in for kernels."""
    events = trace.events
    kernels, collectives = (
        (events[Kind.KERNEL], events[Kind.COLLECTIVE])
        if trace.is_gpu
        else (events[Kind.CPU_OPERATOR], events[Kind.CPU_COLLECTIVE])
    )
    compute, communication = kernels.busy(), collectives.busy()
    either = compute | communication
    active = either | events[Kind.COPY].busy()
    row: Row = {"file": str(trace.path), "rank": trace.rank, "device": "gpu" if trace.is_gpu else "cpu"}
    if not len(active.starts):
        return row
    span_us, exposed_us = float(active.ends[-1] - active.starts[0]), either.total - compute.total
    row |= {
        "span_us": span_us,
        "compute_us": compute.total,
        "non_compute_us": active.total - compute.total,
        "idle_us": span_us - active.total,
        "overlap_pct": 100 * (1 - exposed_us / communication.total) if communication.total else None,
        "communication_us": communication.total,
        "exposed_communication_us": exposed_us,
        "data_wait_us": (active | events[Kind.DATA_LOADER].busy()).total - active.total,
        "steps": _step_count(events[Kind.STEP]),
        **_phase_times_us(trace),
        **_exchange_times_us(trace),
    }
    for name, time_us in collectives.time_by_name.items():
        column = f"{collective_of(name)}_us"
        row[column] = row.get(column, 0.0) + time_us
    top = kernels.time_by_name.most_common(TOP_KERNELS)
    row["top_kernels"] = "; ".join(f"{_short(name)} ({time_us:.0f} us)" for name, time_us in top)
    return {name: round(value, 3) + 0.0 if isinstance(value, float) else value for name, value in row.items()}


def _step_count(steps: _Events) -> int | None:
    # Our `train_step` mark may lie inside a ProfilerStep, and each step is then marked twice.
    return len(steps.starts) // (2 if "train_step" in steps.time_by_name and len(steps.time_by_name) > 1 else 1) or None


def _launched_within(trace: Trace, mark: Kind) -> Floats:
    """The correlation numbers of the kernel launches within the marks of this kind."""
    launches = trace.events[Kind.LAUNCH]
    if not launches.numbers or not trace.events[mark].numbers:
        return np.empty(0)
    launched = launches.correlations[trace.events[mark].busy().holds(launches.starts)]
    return launched[launched > 0]


def _marked(trace: Trace, mark: Kind) -> Intervals:
    """On a GPU, the kernels that were launched within a mark; they run long after it has ended."""
    if not trace.is_gpu:
        return trace.events[mark].busy()
    launched = _launched_within(trace, mark)
    kernel, copy, collective = (
        events.busy(np.isin(events.correlations, launched)) for events in (trace.events[kind] for kind in _ON_GPU)
    )
    return kernel | copy | collective


def _phase_times_us(trace: Trace) -> Row:
    if trace.is_gpu and not trace.events[Kind.LAUNCH].numbers:
        return {}
    return {f"{phase}_us": _marked(trace, mark).total for phase, mark in PHASES.items() if trace.events[mark].numbers}


def _exchange_times_us(trace: Trace) -> Row:
    """A mark overrules a kernel's name, since the backward pass of a dispatch runs a combine kernel."""
    marked = np.concatenate([_launched_within(trace, mark) for mark in EXCHANGES.values()])
    times_us = {}
    for name, mark in EXCHANGES.items():
        kernels = trace.exchange_kernels[name]
        busy = kernels.busy(~np.isin(kernels.correlations, marked))
        times_us[f"{name}_us"] = (busy | _marked(trace, mark) if trace.events[mark].numbers else busy).total
    return {column: time_us for column, time_us in times_us.items() if time_us}


def _short(kernel: str) -> str:
    return re.split(r"[<(]", kernel.removeprefix("void ").replace("(anonymous namespace)::", ""))[0][:80]
