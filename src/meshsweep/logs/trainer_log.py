"""Steps from the dictionaries that the transformers Trainer prints, also under TRL, LLaMA-Factory and ms-swift."""

import bisect
import itertools
import re
import statistics
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from meshsweep.logs.dialects import number
from meshsweep.spec.run import Row

KEYWORDS = (b"'loss': ", b"s/it", b"it/s")
TRAINERS = ("transformers", "swift")
_METRICS = re.compile(r"\{(?=[^{}]*'loss': )(?=[^{}]*'(?:epoch|learning_rate|elapsed_time)': )[^{}]*\}")
_PAIR = re.compile(r"'([^']+)': '?([^,'}]+)")
_BAR = re.compile(r"\| (\d{1,12})/(\d{1,12}) \[(\d{1,6}(?::\d\d){1,2})<[^,\]]*, *(\d+\.\d+|\?) ?(s/it|it/s)")
_STEP_NAMES = ("global_step/max_steps", "iteration", "global_step", "step")
_UNIT_S = {"d": 86400, "h": 3600, "m": 60, "s": 1}
# A clock that shows whole seconds needs this long a span to be right within 5%, or within 1%.
_SHORTEST_SPAN_S, _GOOD_SPAN_S = 20, 100
# tqdm's rate is a moving average, which has forgotten a slow first step by this one.
_SETTLED_STEP = 30


class _Clock(NamedTuple):
    step: int
    elapsed_s: float
    is_exact: bool = False
    recent_step_s: float | None = None


@dataclass
class _Bar:
    """The drawings of one progress bar. Evaluation and loading have bars of their own."""

    clocks: dict[int, _Clock] = field(default_factory=dict)
    redrawn: list[int] = field(default_factory=list)  # printing a line makes tqdm draw the same step again
    last: int = -1


class _Line(NamedTuple):
    values: dict[str, str]
    bars: list[_Bar]  # the latest of each length
    bar_step: int


class TrainerLines:
    """Collects a log's lines, since a dictionary's step may be known only from what follows it."""

    def __init__(self) -> None:
        self._lines: list[_Line] = []
        self._bars: dict[int, _Bar] = {}
        self._last_step = 0
        self._follows_metrics = False

    def add(self, line: str) -> None:
        metrics = _METRICS.search(line) if "'loss': " in line else None
        self._see_bars(line[: metrics.start()] if metrics else line)
        if metrics:
            values = dict(_PAIR.findall(metrics[0]))
            # Without a bar, each node prints the same dictionary.
            if not self._lines or values != self._lines[-1].values:
                self._lines.append(_Line(values, [*self._bars.values()], self._last_step))
                self._follows_metrics = True
            self._see_bars(line[metrics.end() :])

    def _see_bars(self, text: str) -> None:
        for done, total, clock, rate, unit in _BAR.findall(text):
            step, bar = int(done), self._bars.get(int(total))
            if not bar or step < bar.last:
                bar = self._bars[int(total)] = _Bar()
            if step == bar.last and step not in bar.redrawn[-1:]:
                bar.redrawn.append(step)
            elapsed_s = sum(int(part) * 60**place for place, part in enumerate(reversed(clock.split(":"))))
            speed = number(rate)
            bar.clocks.setdefault(
                step, _Clock(step, elapsed_s, False, speed and (speed if unit == "s/it" else 1 / speed))
            )
            if self._follows_metrics and step and _is_redrawn_at_once(bar, elapsed_s):
                # tqdm skips the drawing of a quick step, but not the one after a printed line.
                self._lines[-1] = self._lines[-1]._replace(bar_step=step)
            bar.last, self._last_step, self._follows_metrics = step, step, False

    def rows(self) -> Iterator[Row]:
        for run, lines in enumerate(self._runs(), 1):
            clocks: list[_Clock] = []
            bar = max(lines[-1].bars, key=lambda bar: (len(bar.redrawn), len(bar.clocks)), default=None)
            for line, step in zip(lines, _steps_of(lines, bar), strict=True):
                figures = {"loss": "loss", "grad_norm": "grad_norm", "reserved_gib": "memory(GiB)"}
                row: Row = {column: number(line.values.get(name)) for column, name in figures.items()}
                if step and (clock := _clock_of(line, step, bar)):
                    row["step_time_s"] = _step_time_s(clock, clocks)
                    clocks.append(clock)
                row |= {"step": step, "run": run, "trainer": TRAINERS["elapsed_time" in line.values]}
                yield {name: value for name, value in row.items() if value is not None}

    def _runs(self) -> Iterator[list[_Line]]:
        """A run ends where its step or its epoch goes back."""
        lines: list[_Line] = []
        for line in self._lines:
            if lines and _progress(line) < _progress(lines[-1]):
                yield lines
                lines = []
            lines.append(line)
        if lines:
            yield lines


def _is_redrawn_at_once(bar: _Bar, elapsed_s: int) -> bool:
    """Whether steps are so quick that the bar before a line may lag behind it."""
    before = bar.clocks.get(bar.last)
    return bool(before and elapsed_s - before.elapsed_s <= 1 and (before.recent_step_s or 0) < 0.2)


def _own_step(line: _Line) -> int | None:
    given = next((line.values[name] for name in _STEP_NAMES if name in line.values), "").partition("/")[0]
    return int(given) if re.fullmatch(r"\d{1,12}", given) else None


def _progress(line: _Line) -> float:
    return _own_step(line) or number(line.values.get("epoch")) or 0


def _steps_of(lines: list[_Line], bar: _Bar | None) -> list[int | None]:
    """None where the log does not show it, as in a standard output without the bar."""
    if all(own := [_own_step(line) for line in lines]):
        return own
    steps = [line.bar_step for line in lines]
    if all(earlier < later for earlier, later in itertools.pairwise([0, *steps])):
        return [*steps]
    # A buffered standard output arrives late, but the bar still shows at which steps it was printed.
    redrawn = bar.redrawn if bar else []
    interval = (
        statistics.mode(later - earlier for earlier, later in itertools.pairwise([0, *redrawn])) if redrawn else 0
    )
    regular = [step for step in redrawn if interval and step % interval == 0]
    for candidates in (regular, sorted({*regular, *({1} & set(redrawn))})):
        if len(candidates) == len(lines):
            return [*candidates]
    return [None] * len(lines)


def _clock_of(line: _Line, step: int, bar: _Bar | None) -> _Clock | None:
    values = line.values
    if "elapsed_time" not in values:
        return bar.clocks.get(step) if bar else None
    elapsed_s = sum(
        int(count) * _UNIT_S[unit] for count, unit in re.findall(r"(\d{1,9})([dhms])", values["elapsed_time"])
    )
    # ms-swift's mean since the start has six decimals, and so gives the time exactly unless the run was resumed.
    rate = number(values.get("train_speed(iter/s)"))
    exact_s = step / rate if rate else step * (number(values.get("train_speed(s/it)")) or 0)
    return _Clock(step, exact_s, True) if exact_s and abs(exact_s - elapsed_s) < 2 else _Clock(step, elapsed_s)


def _step_time_s(clock: _Clock, earlier: list[_Clock]) -> float | None:
    """The mean since an earlier logged step. The first has none, as its time takes in the start."""
    span_s = 0 if clock.is_exact else _SHORTEST_SPAN_S
    place = bisect.bisect_right(earlier, clock.elapsed_s - span_s, key=lambda each: each.elapsed_s)
    since = earlier[place - 1] if place and earlier[place - 1].step < clock.step else None
    is_coarse = not since or clock.elapsed_s - since.elapsed_s < _GOOD_SPAN_S
    if is_coarse and clock.recent_step_s and clock.step >= _SETTLED_STEP:
        return clock.recent_step_s
    return round((clock.elapsed_s - since.elapsed_s) / (clock.step - since.step), 6) if since else None
