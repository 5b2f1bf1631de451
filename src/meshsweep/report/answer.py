"""The best layout of each contest, and whether its lead is real."""

import itertools
import math
import re
import statistics
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from meshsweep.spec.columns import CONTEST
from meshsweep.spec.layout import ALWAYS_NAMED, Layout
from meshsweep.spec.run import Row

# Two measurements of one layout differ by this much on a quiet cluster, however steady their steps.
NOISE_FLOOR = 0.03


def noise(*rows: Row) -> float:
    """The relative difference between runs that means nothing."""
    return max(NOISE_FLOOR, *(row.get("step_time_spread") or 0.0 for row in rows))


def _flaw(row: Row) -> str:
    if not math.isfinite(row.get("loss") or 0.0):
        return "the loss is not finite"
    if row.get("parity") == "mismatch":
        return "the losses disagree with the reference layout's"
    return "the column doubt gives a reason" if row.get("doubt") else ""


def is_recommendable(row: Row) -> bool:
    return row.get("status") == "completed" and bool(row.get("tok/s/gpu")) and not _flaw(row)


def unsound(rows: Iterable[Row]) -> list[str]:
    """A sentence for each reason why completed runs are never recommended."""
    flaws = Counter(_flaw(row) for row in rows if row.get("status") == "completed")
    return [f"Left out, since {flaw}: {count} of the completed runs." for flaw, count in flaws.items() if flaw]


@dataclass(frozen=True)
class Contest:
    rows: Sequence[Row]
    ranking: Sequence[Row]  # those that can be recommended, fastest first

    @property
    def best(self) -> Row | None:
        return self.ranking[0] if self.ranking else None

    @property
    def lead(self) -> float | None:
        """Over the runner-up, as a fraction."""
        return self.ranking[0]["tok/s/gpu"] / self.ranking[1]["tok/s/gpu"] - 1 if len(self.ranking) > 1 else None

    @property
    def is_clear(self) -> bool:
        return self.lead is not None and self.lead > noise(*self.ranking[:2])

    @property
    def certainty(self) -> str:
        if self.lead is None:
            return f"the only {'sound' if unsound(self.rows) else 'completed'} layout"
        return f"{self.lead:.1%} ahead, {'beyond' if self.is_clear else 'within'} noise"


def _with_repeats_pooled(rows: Iterable[Row]) -> list[Row]:
    groups: dict[object, list[Row]] = {}
    for index, row in enumerate(rows):
        name = re.sub(r"_repeat-\d+", "", row["run_name"]) if "run_name" in row else index
        groups.setdefault((name, caveat(row), *map(row.get, Layout.__dataclass_fields__)), []).append(row)
    pooled = []
    for own in groups.values():
        first = min(own, key=lambda row: row.get("repeat") or 0)
        if len(own) > 1:
            rates = [row["tok/s/gpu"] for row in own]
            spread = max(noise(*own) / len(own) ** 0.5, (max(rates) - min(rates)) / statistics.fmean(rates))
            scale = statistics.fmean(rates) / first["tok/s/gpu"]
            first = (
                first
                | {name: first[name] * scale for name in ("tok/s/gpu", "mfu") if name in first}
                | {"step_time_spread": spread}
            )
        pooled.append(first)
    return pooled


def contests(rows: Iterable[Row]) -> list[Contest]:
    groups: dict[tuple[object, ...], list[Row]] = {}
    for row in rows:
        groups.setdefault(tuple(row.get(column) for column in CONTEST), []).append(row)
    return [
        Contest(own, sorted(_with_repeats_pooled(filter(is_recommendable, own)), key=lambda row: -row["tok/s/gpu"]))
        for own in groups.values()
    ]


def workload_titles(found: Sequence[Contest]) -> list[str]:
    """A name for each contest's workload, with as much as it takes to tell them apart."""
    firsts = [contest.rows[0] for contest in found]
    details = {"seq_len": "sequence {}", "global_batch_size": "batch {}", "vocab_size": "vocabulary {}", "dtype": "{}"}
    details |= {"decoder_seq_len": "decoder sequence {}", "patch_size": "patch {}", "system": "on {}"}
    details |= {"num_hidden_layers": "{} layers", "hidden_size": "hidden size {}"}
    values: dict[tuple[object, ...], set[object]] = {}
    for row, key in itertools.product(firsts, details):
        values.setdefault((row.get("experiment"), row.get("model"), key), set()).add(row.get(key))
    titles = []
    for row in firsts:
        names = [row.get("experiment"), row.get("model")]
        told = [text.format(row.get(key)) for key, text in details.items() if len(values[*names, key]) > 1]
        titles.append(", ".join([*dict.fromkeys(str(name) for name in names if name), *told]) or "unnamed model")
    return titles


def caveat(row: Row) -> str:
    """Why a row is not this cluster's measurement on GPUs."""
    if row.get("imported"):
        return "imported"
    return "CPU rehearsal" if row.get("rehearsal") else "CPU ranks" if row.get("device") == "cpu" else ""


def caveats(rows: Iterable[Row]) -> str:
    found = {caveat(row) for row in rows if row.get("status") in ("completed", "oom")}
    named = ", ".join(sorted(found - {""}))
    return f"in part {named}" if named and "" in found else named


def layout_words(row: Row) -> str:
    """Such as `dp 2, tp 4, micro-batch 2 x 16, zero_stage 1`."""
    degrees = [f"{axis} {row[axis]}" for axis in ("dp", "tp", "pp", "cp") if row.get(axis, 1) > 1] or ["one device"]
    batch = f"micro-batch {row.get('micro_batch_size', '?')} x {row.get('batch_accumulation_per_replica', '?')}"
    others = [
        f"{axis} {row[axis]}"
        for axis, default in vars(Layout()).items()
        if axis not in (*ALWAYS_NAMED, "cp") and row.get(axis) not in (None, default)
    ]
    return ", ".join([*degrees, batch, *others])


def status_counts(rows: Iterable[Row]) -> str:
    return ", ".join(
        f"{count} {status}" for status, count in Counter(row.get("status") or "not run" for row in rows).most_common()
    )


def _largest_that_fit(rows: Sequence[Row]) -> list[str]:
    largest: dict[tuple[str, int, str], int] = {}
    for row in (row for row in rows if row.get("probes") and row["status"] == "completed"):
        key = (row["experiment"], row["gpus"], row["probes"])
        largest[key] = max(largest.get(key, 0), row[row["probes"]])
    return [f"{name}, {gpus} GPUs: {axis} {size:,} fits" for (name, gpus, axis), size in largest.items()]


def closing_words(rows: Sequence[Row], report: Path) -> str:
    found = contests(row for row in rows if not row.get("probes"))
    lines, previous = ["", *(["Best layout for each GPU count"] if found else [])], None
    for title, contest in sorted(zip(workload_titles(found), found, strict=True), key=lambda pair: pair[0]):
        lines += [f"  {title}"] if title != previous else []
        previous, best = title, contest.best
        gpus = f"{contest.rows[0]['gpus']:>6} GPUs: "
        if best:
            figures = [f"{best['tok/s/gpu']:,.0f} tok/s/GPU", f"MFU {best['mfu']:.1f}%" if best.get("mfu") else ""]
            lines.append(
                f"{gpus}{best['run_name']}  {'; '.join(filter(None, [*figures, contest.certainty, caveat(best)]))}"
            )
        else:
            why = next((f": {row['evidence']}" for row in contest.rows if row.get("evidence")), "")
            lines.append(f"{gpus}no run to recommend ({status_counts(contest.rows)}){why[:160]}")
    lines += [*_largest_that_fit(rows), *unsound(rows)]
    if any(row.get("rehearsal") for row in rows):
        lines.append("A CPU rehearsal's ranks shared cores: its timings say nothing about GPUs.")
    return "\n".join([*lines, f"{len(rows)} runs: {status_counts(rows)}", f"Report: {report}", ""])
