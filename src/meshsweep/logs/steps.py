"""One row a step, from the log of any trainer that has a dialect."""

import math
import re
from collections.abc import Iterator
from pathlib import Path

from meshsweep.errors import InputError
from meshsweep.logs import trainer_log
from meshsweep.logs.dialects import DIALECTS, LISTINGS, MEMORY, MEMORY_KEYWORDS, Dialect, Listing
from meshsweep.spec.run import Row
from meshsweep.streams import line_blocks, line_starts, without_colour

STEP_LOG_COLUMNS = (
    *("step", "step_time_s", "tok/s/gpu", "loss", "grad_norm", "peak_memory_gib", "reserved_gib"),
    *("reported_tflops", "global_batch_size", "run", "trainer"),
    *("tokens_per_s", "samples_per_s"),  # of all GPUs together
)
# Steps that are held back, in case another rank's line for them is still to come.
WINDOW = 10_000
# Each form begins with a literal, which is found several times faster; a newline stands for the start.
_RANK = re.compile(r"\n *\d+: |rank[-_ ]?\d+|Rank[-_ ]?\d+|\[default\d+\]|\[\d+,\d+\]<|DP=\d+\|PP=\d+\|TP=\d+")
_LAUNCHER_LABEL = re.compile(r" *\d+: |\[(?:rank|default)\d+[^\]]*\]|\[\d+,\d+\]<")
_FORMS: tuple[Dialect | Listing, ...] = (*DIALECTS, *LISTINGS)
_ON_ALL_RANKS = {dialect.trainer for dialect in DIALECTS if dialect.logs_on_all_ranks}
_ONCE = {dialect.trainer for dialect in DIALECTS if dialect.logs_once}
_KEYWORDS = (
    *dict.fromkeys(form.keyword for form in _FORMS),
    *(name.encode() for listing in LISTINGS for name in listing.fields),
    *MEMORY_KEYWORDS,
    *trainer_log.KEYWORDS,
)


class _Steps:
    """Merges the ranks' lines for a step, and tells runs apart by the step number going back."""

    def __init__(self) -> None:
        self.run = 1
        self.count = 0
        self._rows: dict[int, Row] = {}
        self._recent: dict[str, tuple[int, int]] = {}
        self._last: Row = {}
        self._early_peak_gib = 0.0

    def add(self, step: int, rank: str, row: Row) -> list[Row]:
        """Gives the rows that are now complete."""
        before, last = self._recent.get(rank, (-1, -1))
        done = []
        may_lag = not rank and row["trainer"] in _ON_ALL_RANKS
        is_again = step == last and _is_another_try(row, self._rows.get(step, row))
        if step < (before if may_lag else last) or is_again or (self._last and row["trainer"] != self._last["trainer"]):
            done = self.flush()
            self.run, self._recent, before, last = self.run + 1, {}, -1, -1
        if step > last:
            self._recent[rank] = (last, step)
        # Every pipeline stage but the last prints a negative dummy.
        if row.get("loss", 0) < 0:
            del row["loss"]
        known = self._rows.get(step)
        if known is None:
            row["step"], row["run"] = step, self.run
            self._last = self._rows[step] = row
            self.count += 1
        else:
            reserved_gib = max(known.get("reserved_gib", 0), row.get("reserved_gib", 0))
            known.update(row | known if "loss" in known or "loss" not in row else row)
            known.update({"reserved_gib": reserved_gib} if reserved_gib else {})
        if self._early_peak_gib:
            self.add_peak(self._early_peak_gib, is_for_next=False)
            self._early_peak_gib = 0.0
        return done if len(self._rows) < 2 * WINDOW else [*done, *self.flush(WINDOW)]

    def add_peak(self, peak_gib: float, is_for_next: bool) -> None:
        if is_for_next or not self._last:
            self._early_peak_gib = max(self._early_peak_gib, peak_gib)
        else:
            self._last["peak_memory_gib"] = max(self._last.get("peak_memory_gib", 0.0), peak_gib)

    def flush(self, count: int | None = None) -> list[Row]:
        return [self._rows.pop(step) for step in sorted(self._rows)[:count]]


def _is_another_try(row: Row, known: Row) -> bool:
    pairs = [(row[name], known[name]) for name in ("step_time_s", "global_batch_size") if name in row and name in known]
    return row["trainer"] in _ONCE and not all(math.isclose(*pair, rel_tol=0.05) for pair in pairs)


def _rank(before_step: str) -> str:
    return "".join(_RANK.findall("\n" + before_step))


class _Listings:
    """Gives each value to the heading that its rank wrote last."""

    def __init__(self, steps: _Steps) -> None:
        self._steps = steps
        self._headings: dict[str, tuple[Listing, int]] = {}

    def add(self, line: str) -> list[Row]:
        # Only a launcher labels every line. A logger's own label is on the heading alone.
        label = _LAUNCHER_LABEL.match(line)
        rank = label[0] if label else ""
        for listing in LISTINGS:
            if heading := listing.heading.search(line):
                self._headings[rank] = (listing, int(heading[1]))
                return []
        if rank not in self._headings:
            return []
        listing, step = self._headings[rank]
        row = listing.values(line)
        return self._steps.add(step, rank, row | {"trainer": listing.trainer}) if row else []


def _best_of(trainer_rows: list[Row], library_rows: list[Row]) -> list[Row]:
    """Under the transformers Trainer, DeepSpeed's timer may have the only speeds."""
    return trainer_rows if any("step_time_s" in row for row in trainer_rows) else library_rows or trainer_rows


def read_steps(path: Path) -> Iterator[Row]:
    """A row for each step in the log. Its column `run` numbers the runs within the file."""
    steps, field_count, dialects = _Steps(), 0, list(DIALECTS)
    listings, fallback, dictionaries = _Listings(steps), _Steps(), trainer_log.TrainerLines()
    fallback_rows: list[Row] = []
    for block in line_blocks(path):
        is_open = block[-1:] != b"\n"
        lines = [block[start : block.find(b"\n", start) + 1 or None] for start in line_starts(block, _KEYWORDS)]
        # Latin-1 takes any byte, and numbers are ASCII.
        pending = without_colour(b"".join(lines)).decode("latin-1").split("\n")[::-1]
        while pending:
            line = pending.pop()
            for dialect in dialects:
                if match := dialect.line.search(line):
                    break
            else:
                if memory := MEMORY.search(line):
                    steps.add_peak(float(memory[2]) / 1024, is_for_next=bool(memory[1]))
                elif not is_open:
                    yield from listings.add(line)
                if not steps.count:
                    dictionaries.add(line)
                continue
            if dialect is not dialects[0]:
                dialects.insert(0, dialects.pop(dialects.index(dialect)))
            step, rest = match.groups()
            if dialect.is_fallback:
                if not steps.count and len(step) < 19:
                    row = dialect.values(rest) | {"trainer": dialect.trainer}
                    fallback_rows += fallback.add(int(step), _rank(line[: match.start()]), row)
                continue
            count = rest.count(dialect.separator)
            if count > field_count and (joined := dialect.line.search(rest)):
                # Two processes wrote into one line.
                pending += [rest[joined.start() :], line[: match.start(2) + joined.start()]]
                continue
            is_short = count < field_count
            if (is_open and is_short) or ((is_open or is_short) and not dialect.ending.search(rest)):
                # Its last number may be cut, and a line that the log ends in is not to be trusted at all.
                rest = "" if is_open else rest[: max(rest.rfind("|"), rest.rfind("  "), 0)]
            row, field_count = dialect.values(rest), count
            if row and len(step) < 19:
                if (size := row.pop("global_batch_size", 0)) and size < 1e18:
                    row["global_batch_size"] = int(size)
                row["trainer"] = dialect.trainer
                yield from steps.add(int(step), _rank(line[: match.start()]), row)
    rows = steps.flush() if steps.count else _best_of(list(dictionaries.rows()), [*fallback_rows, *fallback.flush()])
    yield from rows
    if not steps.count and not rows:
        trainers = ", ".join(dict.fromkeys([*(form.trainer for form in _FORMS), *trainer_log.TRAINERS]))
        raise InputError(f"{path}: no training step was found, in the dialect of {trainers}")
