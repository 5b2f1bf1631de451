"""What a log, the traces and a network bench show of why a job is slow."""

import re
import statistics
from collections.abc import Iterator
from pathlib import Path

from meshsweep.advice.case import Case
from meshsweep.predict.evidence import RING_PASSES
from meshsweep.predict.machine import Machine
from meshsweep.predict.network import group
from meshsweep.spec.run import Row
from meshsweep.streams import line_at, line_blocks, line_starts

# A share of the step from which on a cause is named.
_NOTABLE = 0.1
_SLOW_LINK, _LARGE_MESSAGE_BYTES = 1.5, 2**26
_TIMER = re.compile(r"batch[- ]generator[ .]*: *(?:\([\d.]+, *)?(\d{1,9}(?:\.\d+)?)")


def _of_log(log: Path, case: Case, step_s: float) -> Iterator[str]:
    keywords = (b"batch-generator", b"batch generator", b"Using network Socket")
    lines = [line_at(block, start) for block in line_blocks(log) for start in line_starts(block, keywords)[:1000]]
    waits_s = [float(match[1]) / 1e3 for line in lines if (match := _TIMER.search(line))]
    if waits_s and (share := statistics.median(waits_s) / step_s) > _NOTABLE:
        yield f"The data loader is slow: the log's timer batch-generator takes {share:.0%} of a step."
    if case.run.nnodes > 1 and any("Using network Socket" in line for line in lines):
        yield "The link between nodes is slow: the log shows that NCCL uses TCP sockets, and not InfiniBand or RoCE."


def _of_traces(ranks: list[Row]) -> Iterator[str]:
    def worst(column: str) -> tuple[Row, float]:
        rank = max(ranks, key=lambda rank: rank.get(column, 0) / rank["span_us"])
        return rank, rank.get(column, 0) / rank["span_us"]

    (hungry, waiting), (idle, idleness) = worst("data_wait_us"), worst("idle_us")
    if waiting > _NOTABLE:
        yield f"The data loader is slow: rank {hungry['rank'] or 0} waits for it for {waiting:.0%} of its trace."
    elif idleness > 2 * _NOTABLE:
        yield f"The host holds the job up: rank {idle['rank'] or 0} is idle for {idleness:.0%} of its trace."
    if last := next((rank for rank in ranks if rank.get("straggler")), None):
        others_us = statistics.median(rank.get("communication_us", 0) for rank in ranks if rank is not last)
        if (share := (others_us - last["communication_us"]) / last["span_us"]) > _NOTABLE:
            yield f"Rank {last['rank']} is a straggler: the others wait for it for {share:.0%} of the time."


def _of_network(case: Case) -> Iterator[str]:
    """Each collective's largest message against the time that predictions assume."""
    machine, largest = Machine.of(case.site, case.run.dtype), dict[tuple[object, ...], Row]()
    for row in sorted(case.network, key=lambda row: row["bytes"]):
        if row["collective"] in RING_PASSES and (row.get("ranks") or 0) > 1 and row["bytes"] >= _LARGE_MESSAGE_BYTES:
            largest[row["collective"], row["ranks"]] = row
    slowdowns = []
    for row in largest.values():
        near = row["ranks"] // (row.get("nnodes") or case.site.nodes_for(row["ranks"]))
        expected_s = RING_PASSES[row["collective"]] * group(machine, row["ranks"], near).pass_s(row["bytes"])
        slowdowns.append((row["time_us"] / 1e6 / float(expected_s), row["collective"], row["ranks"], row["busbw_gbs"]))
    if slowdowns and (found := max(slowdowns))[0] > _SLOW_LINK:
        yield (
            f"A link is slow: {found[1]} over {found[2]} ranks reaches {found[3]:.3g} GB/s in the network bench, "
            f"and takes {found[0]:.1f} times as long as expected of {case.site.name}."
        )


def symptoms(case: Case) -> list[str]:
    found = list(_of_log(case.log, case, case.measured_s)) if case.log and case.measured_s else []
    if (spread := case.row.get("step_time_spread") or 0) > 2 * _NOTABLE:
        found.append(f"Its steps vary by {spread:.0%}, as they do with a slow data loader or a shared network.")
    if case.row.get("alloc_retries"):
        found.append("Its memory is nearly full: the allocator frees its cache and tries again, which stalls a step.")
    if ranks := [rank for rank in case.ranks if rank.get("span_us")]:
        found += _of_traces(ranks)
    return [*found, *_of_network(case)]
