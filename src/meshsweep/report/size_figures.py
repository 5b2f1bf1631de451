"""Figures on sizes: the largest that fits, a layer's costs, and the GPU count to train on."""

from collections.abc import Sequence

import numpy as np

from meshsweep.costs.model import CostModel
from meshsweep.report.canvas import COLOURS, MAX_SERIES, Picture, finish, log_axis, look, panels, short
from meshsweep.results.training_cost import days_in_all
from meshsweep.spec.run import Row
from meshsweep.table.frames import grouped

_MAX_BARS = 30


def longest(name: str, rows: Sequence[Row]) -> Picture | None:
    found = sorted((row for row in rows if "largest_that_fits" in row), key=lambda row: (row["model"], row["gpus"]))[
        :_MAX_BARS
    ]
    if not found:
        return None
    figure, (axes,) = panels(height_in=1.2 + 0.32 * len(found))
    bars = axes.barh(range(len(found)), [row["largest_that_fits"] for row in found], color=COLOURS[0])
    axes.bar_label(bars, [f" {row['largest_that_fits']:,}" + ("+" if row.get("remark") else "") for row in found])
    axes.set_yticks(
        range(len(found)), [short(f"{row['gpus']} GPUs: {row['strategy']}", 70) for row in found], fontsize=8
    )
    units = {"seq_len": "tokens", "image_size": "pixels along a side", "micro_batch_size": "samples"}
    axes.set(xlabel=f"{found[0]['axis']} ({units[found[0]['axis']]})", ylim=(len(found) - 0.4, -0.6))
    axes.margins(x=0.1)
    warning = "CPU ranks" if found[0].get("device") == "cpu" else ""
    return finish(
        figure,
        f"longest_{name}",
        f"{short(name)}: the largest that fits",
        "A plus marks a search that ended early.",
        warning,
    )


def layer_costs(name: str, model: CostModel) -> Picture | None:
    layers = [row for row in model.points if row["part"] == "layer"]
    if not any(row["status"] == "completed" for row in layers):
        return None
    tp, recompute = next((row["tp"], row["recompute"]) for row in layers if row["status"] == "completed")
    shown = [row for row in layers if (row["tp"], row["recompute"]) == (tp, recompute)]
    sizes, lengths = (sorted({row[key] for row in shown}) for key in ("micro_batch_size", "seq_len"))
    figure, (time_axes, memory_axes, frontier) = panels(3)
    between = np.geomspace(lengths[0], lengths[-1], 60)
    for index, size in enumerate(sizes[:: -(-len(sizes) // MAX_SERIES)]):
        costs = model.part("layer", size, between, tp=tp, recompute=recompute)
        measured = [row for row in shown if row["micro_batch_size"] == size and row["status"] == "completed"]
        for axes, names in ((time_axes, ("forward_ms", "backward_ms")), (memory_axes, ("stored_mib",))):
            axes.plot(between, sum(getattr(costs, key) for key in names), color=look(index)["color"], linewidth=1)
            values = [sum(row[key] for key in names) for row in measured]
            axes.plot(
                [row["seq_len"] for row in measured], values, linestyle="", label=f"micro-batch {size}", **look(index)
            )
    for label, statuses, marker, colour in (
        ("fits", ("completed",), "o", "grey"),
        ("out of memory", ("oom", "skipped"), "X", COLOURS[5]),
    ):
        if points := [(row["seq_len"], row["micro_batch_size"]) for row in shown if row["status"] in statuses]:
            frontier.plot(*zip(*points, strict=True), marker, color=colour, label=label)
    for axes, label in zip(
        figure.axes, ("forward and backward (ms)", "stored activations (MiB)", "micro-batch (samples)"), strict=True
    ):
        log_axis(axes.xaxis)
        log_axis(axes.yaxis)
        axes.set(xlabel="sequence (tokens)", ylabel=label)
    caption = f"One layer at tp {tp} with recompute {recompute}. Points are measured; lines are the cost model."
    return finish(
        figure,
        f"layer_costs_{name}",
        f"{short(name)}: one layer",
        caption,
        "CPU ranks" if model.about["device"] == "cpu" else "",
    )


def training_trade(rows: Sequence[Row]) -> Picture | None:
    ending = [row for row in rows if "days_to_train" in row and row.get("goodput") != 0]
    totals = [row | {"days": days_in_all(row), "hours": 24 * days_in_all(row) * row["gpus"]} for row in ending]
    groups = grouped(totals, "experiment", "model", "seq_len")
    if not groups:
        return None
    figure, (axes,) = panels()
    for index, line in enumerate(groups[:MAX_SERIES]):
        label = short(f"{line[0]['experiment']}, {line[0]['model']}, sequence {line[0]['seq_len']}")
        line.sort(key=lambda row: row["gpus"])
        axes.plot(
            [row["days"] for row in line],
            [row["hours"] for row in line],
            label=label,
            **look(index),
        )
        for row in line:
            words = f" {row['gpus']} GPUs" + (
                ", the cheapest in time" if row.get("is_cheapest") and row.get("meets_deadline") else ""
            )
            axes.annotate(words, (row["days"], row["hours"]), fontsize=8, va="bottom")
    axes.margins(0.15)
    axes.set(xlabel="days to train", ylabel="GPU-hours to train")
    restarts = "restarts" if any("days_with_restarts" in row for row in ending) else "no restarts"
    warning = ", ".join(sorted({row["origin"] for line in groups for row in line} - {"measured"}))
    return finish(
        figure,
        "training_trade",
        "Days against GPU-hours",
        f"At the recommended layout's rate, with {restarts}.",
        warning,
    )
