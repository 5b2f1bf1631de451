"""Figures of a what-if study. All that they show is predicted."""

from collections.abc import Sequence

import numpy as np
from matplotlib.colors import LogNorm

from meshsweep.report.canvas import Picture, finish, log_axis, look, panels, short
from meshsweep.spec.run import Row
from meshsweep.spec.settings.study import Study

_WARNING = "predicted"


def middle_point(study: Study) -> Row:
    return {name: sorted(values)[len(values) // 2] for name, values in study.vary.items()}


def at_point(rows: Sequence[Row], point: Row) -> list[Row]:
    return [row for row in rows if all(row[name] == value for name, value in point.items())]


def scaling_curves(name: str, study: Study, rows: Sequence[Row]) -> Picture | None:
    point = middle_point(study)
    fitting = [row for row in at_point(rows, point) if "rank" in row]
    if not fitting:
        return None
    first = ("days_to_train", "days to train") if study.train_tokens else ("predicted_step_time_s", "step time (s)")
    # A study that an earlier release stored has no causal MFU.
    is_causal = all("predicted_mfu_causal" in row for row in fitting)
    second = ("predicted_mfu_causal", "causal MFU (%)") if is_causal else ("predicted_mfu", "MFU, all attention (%)")
    figure, all_axes = panels(2)
    for axes, (column, label) in zip(all_axes, (first, second), strict=True):
        for index, strategy in enumerate(study.strategies):
            if points := [(row["gpus"], row[column]) for row in fitting if row["strategy"] == strategy]:
                axes.plot(*zip(*sorted(points), strict=True), label=strategy, **look(index))
        log_axis(axes.xaxis)
        axes.set(xlabel="GPUs", ylabel=label)
    log_axis(all_axes[0].yaxis)
    all_axes[1].set_ylim(0)
    where = "".join(f" With {field} {value:g}." for field, value in point.items())
    return finish(
        figure,
        f"study_{name}_scaling",
        f"{short(name)}: scaling",
        f"The best layout of each strategy.{where}",
        _WARNING,
    )


def heat_maps(name: str, study: Study, rows: Sequence[Row]) -> Picture | None:
    """Step time over the first two varied figures at the largest GPU count, or over the only one and the GPU count."""
    varied = [field for field, values in study.vary.items() if len(values) > 1]
    if not varied:
        return None
    across, up = varied[:2] if len(varied) > 1 else ("gpus", varied[0])
    fixed = {
        field: value
        for field, value in (middle_point(study) | {"gpus": max(study.gpus.doublings())}).items()
        if field not in (across, up)
    }
    shown = at_point(rows, fixed)
    times_s = [row["predicted_step_time_s"] for row in shown if "rank" in row]
    if not times_s:
        return None
    xs, ys = (sorted({row[field] for row in shown}) for field in (across, up))
    figure, all_axes = panels(len(study.strategies), sharey=True)
    for axes, strategy in zip(all_axes, study.strategies, strict=True):
        grid = np.full((len(ys), len(xs)), np.nan)
        for row in (row for row in shown if row["strategy"] == strategy and "rank" in row):
            grid[ys.index(row[up]), xs.index(row[across])] = row["predicted_step_time_s"]
        image = axes.imshow(
            grid, origin="lower", aspect="auto", cmap="viridis_r", norm=LogNorm(min(times_s), max(times_s) * 1.001)
        )
        for axis, values in ((axes.xaxis, xs), (axes.yaxis, ys)):
            places = range(0, len(values), -(-len(values) // 5))
            axis.set_ticks(
                places,
                [f"{values[place]:,.0f}" if values[place] >= 100 else f"{values[place]:.3g}" for place in places],
            )
        axes.set(title=strategy, xlabel=across)
        axes.grid(False)
    all_axes[0].set_ylabel(up)
    bar = figure.colorbar(image, ax=all_axes, label="best step time (s)")
    marks = np.geomspace(min(times_s), max(times_s), 5)
    bar.set_ticks(list(marks), labels=[f"{mark:.3g}" for mark in marks])
    bar.minorticks_off()
    caption = "White is where nothing fits." + "".join(f" With {field} {value:g}." for field, value in fixed.items())
    return finish(figure, f"study_{name}_heat_map", f"{short(name)}: step time by system", caption, _WARNING)
