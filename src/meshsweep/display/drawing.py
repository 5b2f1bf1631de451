"""An overview of a sweep, drawn for a terminal. `run` and `status` show the same one."""

import datetime
import itertools
from collections import Counter
from collections.abc import Iterable, Sequence

from rich.console import Group, RenderableType
from rich.progress_bar import ProgressBar
from rich.table import Column, Table
from rich.text import Text

from meshsweep.display.overview import (
    IN_FLIGHT,
    UNDER_WAY,
    JobState,
    Overview,
    devices,
    mismatch_words,
    printable,
    throughput,
)
from meshsweep.results.words import layout_words
from meshsweep.spec.run import Row

_WORDS = {"init": "to do", "pending": "queued"}
_STYLES = {"completed": "green", "running": "cyan", "oom": "yellow", "timeout": "red", "fail": "red"}
_LATEST = 3
_BAR_WIDTH = 16
Cells = Sequence[RenderableType]


def _text(content: object, style: str = "") -> Text:
    """One line, which is never read as markup."""
    return Text(printable(content), style, no_wrap=True, overflow="ellipsis")


def _status(status: str, before: str = "") -> Text:
    return _text(before + _WORDS.get(status, status), _STYLES.get(status, ""))


def _grid(rows: Iterable[Cells], columns: str) -> Table:
    """A letter for each column: l and r keep their width and are set left or right, and s shrinks to fit."""
    kinds = [Column(justify="right" if kind == "r" else "left", no_wrap=kind != "s") for kind in columns]
    rows = list(rows)
    # Empty columns are dropped, such as the job ids of a local sweep.
    is_used = [any(cell != _text("") for cell in column) for column in zip(*rows, strict=True)]
    table = Table.grid(*itertools.compress(kinds, is_used), padding=(0, 2))
    for cells in rows:
        table.add_row(*itertools.compress(cells, is_used))
    return table


def _progress(kind: str, statuses: Counter[str]) -> Cells:
    total = statuses.total()
    ended = total - sum(statuses[status] for status in UNDER_WAY)
    words = _text(", ").join(
        _status(status, f"{count:,} ") for status, count in statuses.most_common() if status != "init"
    )
    bar = ProgressBar(total, ended, width=_BAR_WIDTH, complete_style="cyan", finished_style="green")
    return _text(kind.capitalize(), "bold"), bar, _text(f"{ended:,}/{total:,}"), words


def _in_flight(job: JobState, now: float) -> Cells:
    is_running = job.status == "running"
    age_s = job.running_s(now) if is_running else max(0.0, now - job.submitted_at)
    age = _text(datetime.timedelta(seconds=int(age_s)))
    return _text(job.job_id), _status(job.status), age, _text(job.name), _text(job.detail, "dim")


def _speed(row: Row) -> str:
    """The throughput without its remark on CPU ranks, which the column of devices already makes."""
    return throughput(row).removesuffix(" (CPU ranks)")


def _shares(wanted: Sequence[int], lines: int) -> list[int]:
    """Short lists are shown whole, and the long ones share what is left."""
    shares = [0] * len(wanted)
    for place, index in enumerate(sorted(range(len(wanted)), key=wanted.__getitem__)):
        shares[index] = min(wanted[index], max(0, lines) // (len(wanted) - place))
        lines -= shares[index]
    return shares


def draw(overview: Overview, height: int, latest: Sequence[JobState] = (), activity: str = "") -> Group:
    """In at most `height` lines, however large the sweep is. `latest` holds jobs in the order in which they ended."""
    counts, standings = overview.counts(), overview.standings
    summary = [overview.cost_words() if counts else "", overview.time_left_words(), activity]
    parts: list[RenderableType] = [_grid(map(_progress, counts, counts.values()), "llrs")] if counts else []
    words = "; ".join(filter(None, summary))
    parts.append(_text(words[:1].upper() + words[1:]))

    in_flight = sorted(
        (job for job in overview.jobs if job.status in IN_FLIGHT), key=lambda job: job.status, reverse=True
    )
    last, mismatches = latest[-_LATEST:][::-1], standings.mismatches
    best = (
        (_text(title), _text(devices(row)), _text(layout_words(row)), _text(_speed(row), "green"))
        for title, row in standings.best
    )
    ended = ((_text(job.job_id), _status(job.status), _text(job.name), _text(job.detail)) for job in last)
    sections: list[tuple[str, int, Iterable[Cells], str]] = [
        ("Best so far", len(standings.best), best, "srsr"),
        ("Parity mismatches", len(mismatches), ((_text(mismatch_words(row), "red"),) for row in mismatches), "s"),
        ("Running and queued", len(in_flight), (_in_flight(job, overview.now) for job in in_flight), "rlrss"),
        ("Last ended", len(last), ended, "rlss"),
    ]
    sections = [section for section in sections if section[1]]
    # Each section has a blank line and a heading.
    shares = _shares([count for _, count, _, _ in sections], height - len(counts) - 1 - 2 * len(sections))
    for (heading, count, rows, columns), share in zip(sections, shares, strict=True):
        if share:
            parts += [_text(""), _text(heading + (f" ({share} of {count:,})" if share < count else ""), "bold")]
            parts.append(_grid(itertools.islice(rows, share), columns))
    return Group(*parts)
