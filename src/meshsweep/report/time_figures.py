"""Figures on where a step's time goes, and how well it was foreseen."""

import statistics
from collections.abc import Sequence

from matplotlib.ticker import FuncFormatter

from meshsweep.report.canvas import COLOURS, Picture, finish, log_axis, look, panels, short
from meshsweep.report.run_cards import PHASES
from meshsweep.results.ranking import Contest
from meshsweep.results.words import caveats, layout_words
from meshsweep.spec.run import Row
from meshsweep.spec.tables.measurements import NETWORK_COLUMNS
from meshsweep.table.frames import to_frame

_MAX_BARS = 16


def step_breakdown(found: Sequence[Contest]) -> Picture | None:
    profiled = [[row for row in contest.ranking if row.get("forward_ms")] for contest in found]
    rows = [row for of_contest in profiled for row in of_contest[: max(1, _MAX_BARS // len(found))]][:_MAX_BARS]
    if not rows:
        return None
    figure, (axes,) = panels(height_in=1.2 + 0.32 * len(rows))
    left = [0.0] * len(rows)
    for phase, colour in zip(PHASES, COLOURS, strict=False):
        times_ms = [row.get(f"{phase}_ms") or 0.0 for row in rows]
        axes.barh(range(len(rows)), times_ms, left=left, color=colour, label=phase)
        left = [start + time_ms for start, time_ms in zip(left, times_ms, strict=True)]
    if talking := [(row["communication_ms"], place) for place, row in enumerate(rows) if row.get("communication_ms")]:
        axes.plot(*zip(*talking, strict=True), "D", color="black", label="communication, within and between them")
    routing_ms = [row.get("dispatch_ms", 0) + row.get("combine_ms", 0) for row in rows]
    if routed := [(time_ms, place) for place, time_ms in enumerate(routing_ms) if time_ms]:
        axes.plot(
            *zip(*routed, strict=True), "o", color="black", markerfacecolor="white", label="tokens to experts and back"
        )
    labels = [short(f"{short(row.get('model', ''), 16)}, {row['gpus']} GPUs: {layout_words(row)}", 70) for row in rows]
    axes.set_yticks(range(len(rows)), labels, fontsize=8)
    axes.set(xlabel="ms a step", ylim=(len(rows) - 0.4, -0.6))
    caption = "The fastest runs, on their slowest profiled rank. Profiled steps are slower than timed ones."
    return finish(figure, "step_breakdown", "Where a step's time goes", caption, caveats(rows))


def predicted_and_measured(rows: Sequence[Row]) -> Picture | None:
    units = {
        ("step_time_s", "predicted_step_time_s"): "step time (s)",
        ("peak_memory_gib", "predicted_memory_gib"): "memory (GiB)",
    }
    completed = [row for row in rows if row.get("status") == "completed"]
    pairs = {unit: [(r[x], r[y]) for r in completed if r.get(x) and r.get(y)] for (x, y), unit in units.items()}
    pairs = {unit: points for unit, points in pairs.items() if points}
    if not pairs:
        return None
    figure, all_axes = panels(len(pairs), height_in=4.0)
    for axes, (unit, points) in zip(all_axes, pairs.items(), strict=True):
        ends = [min(map(min, points)) / 1.5, max(map(max, points)) * 1.5]
        axes.plot(ends, ends, ":", color="grey")
        axes.plot(*zip(*points, strict=True), ".", color=COLOURS[0], alpha=0.6)
        log_axis(axes.xaxis)
        log_axis(axes.yaxis)
        error = statistics.median(abs(predicted / measured - 1) for measured, predicted in points)
        axes.set(title=f"median error {error:.1%}", xlabel=f"measured {unit}", ylabel=f"predicted {unit}")
    caption = "On the dotted line the two agree. A model that was fitted to these runs does better here than on others."
    return finish(figure, "predicted_and_measured", "Predicted against measured", caption, caveats(completed))


def _size_words(size_bytes: float, _: object) -> str:
    power = min(3, max(0, (int(size_bytes).bit_length() - 1) // 10))
    return f"{size_bytes / 1024**power:g} {('B', 'KiB', 'MiB', 'GiB')[power]}"


def network_bandwidth(rows: Sequence[Row], warning: str) -> Picture | None:
    points = to_frame(rows, NETWORK_COLUMNS, NETWORK_COLUMNS).fillna({"nnodes": 1, "ranks": 0}).query("bytes > 0")
    if points.empty:
        return None
    points["style"] = points.groupby(["nnodes", "ranks"]).ngroup()
    collectives = points.groupby("collective", sort=False)
    figure, all_axes = panels(len(collectives), height_in=2.7)
    for axes, (collective, measured) in zip(all_axes, collectives, strict=True):
        for (nnodes, ranks), curve in measured.groupby(["nnodes", "ranks"]):
            label = f"{ranks} ranks " + ("within a node" if nnodes == 1 else f"across {nnodes} nodes")
            style = look(curve["style"].iloc[0])
            style.update(linestyle="-" if nnodes == 1 else "--", markersize=4)
            bandwidth_gbs = curve.groupby("bytes")["busbw_gbs"].first()
            axes.plot(bandwidth_gbs.index.tolist(), bandwidth_gbs.tolist(), label=label, **style)
        axes.set_xscale("log", base=32)
        axes.xaxis.set_major_formatter(FuncFormatter(_size_words))
        axes.minorticks_off()
        axes.set(title=short(collective), xlabel="message size", ylabel="bus bandwidth (GB/s)", ylim=0)
    caption = "Bus bandwidth is nccl-tests' measure: the rate that the slowest link must have carried."
    return finish(figure, "network", "Network bandwidth", caption, warning)
