"""Figures on how speed follows from the GPU count and the layout."""

from collections.abc import Callable, Sequence

import pandas as pd

from meshsweep.report.canvas import COLOURS, MAX_SERIES, Picture, finish, log_axis, look, panels, short
from meshsweep.results.ranking import Contest
from meshsweep.results.words import caveats, model_title, origin, workload_titles
from meshsweep.spec.layout import AXES
from meshsweep.spec.run import Row, contest_of
from meshsweep.table.frames import by_key, to_frame

# dp and the number of micro-batches follow from the others.
_AXES = (*(name for name in AXES if name not in ("dp", "batch_accumulation_per_replica")), "trainer")


def _series(found: Sequence[Contest], key: Callable[[Row], object]) -> list[list[Row]]:
    """The best runs of the contests, each with its `title`, as lines over the GPU count. The longest are kept."""
    titled = zip(workload_titles(found), found, strict=True)
    bests = [contest.best | {"title": title} for title, contest in titled if contest.best and contest.best["gpus"]]
    lines = by_key(bests, [(key(row), origin(row)) for row in bests])
    longest = sorted(sorted(range(len(lines)), key=lambda index: -len(lines[index]))[:MAX_SERIES])
    return [sorted(lines[index], key=lambda row: row["gpus"]) for index in longest]


def _label(title: str, row: Row) -> str:
    return short(title) + (" (imported)" if row.get("imported") else "")


def best_mfu(found: Sequence[Contest]) -> Picture | None:
    bests = [contest.best for contest in found if contest.best and contest.best["gpus"]]
    if not bests:
        return None
    units = {"mfu_causal": "causal MFU (%)", "mfu": "MFU with attention in full (%)", "tok/s/gpu": "tokens/s per GPU"}
    # A slower GPU often has the higher MFU.
    if has_systems := len({row.get("system") for row in bests}) > 1:
        units = {"tok/s/gpu": units["tok/s/gpu"]}
    column, unit = next(pair for pair in units.items() if all(row.get(pair[0]) for row in bests))
    by_nodes = not has_systems and all(row.get("nnodes") for row in bests) and len({row["nnodes"] for row in bests}) > 1
    size = "nnodes" if by_nodes else "gpus"

    def name(row: Row) -> str:
        return model_title(row) + (f" on {row['system']}" if has_systems and "system" in row else "")

    figure, (axes,) = panels()
    for index, line in enumerate(_series(found, name)):
        points = to_frame(line, (size, column)).groupby(size)[column].max()
        axes.plot(points.index.tolist(), points.tolist(), label=_label(name(line[0]), line[0]), **look(index))
    log_axis(axes.xaxis, ticks={row[size] for row in bests})
    axes.set(xlabel="nodes" if by_nodes else "GPUs", ylabel=f"best {unit}", ylim=(0, axes.get_ylim()[1] * 1.05))
    caption = f"The fastest layout at each size, for up to {MAX_SERIES} models."
    return finish(figure, "best_mfu", "The best that each size reaches", caption, caveats(bests))


def scaling(found: Sequence[Contest]) -> Picture | None:
    def workload(row: Row) -> tuple[object, ...]:
        return contest_of(row | {"gpus": None, "global_batch_size": None})

    kinds: dict[str, Callable[[Row], object]] = {
        "strong: the same global batch": lambda row: (workload(row), row.get("global_batch_size")),
        "weak: the same batch per GPU": lambda row: (workload(row), row.get("global_batch_size", 0) / row["gpus"]),
    }
    drawn = {kind: [line for line in _series(found, key) if len(line) > 1] for kind, key in kinds.items()}
    drawn = {kind: groups for kind, groups in drawn.items() if groups}
    if not drawn:
        return None
    figure, all_axes = panels(len(drawn))
    labels: dict[str, int] = {}
    for axes, (kind, groups) in zip(all_axes, drawn.items(), strict=True):
        for group in groups:
            first, title = group[0], group[0]["title"]
            label = _label(title, first) if kind.startswith("strong") else _label(f"from {title}", first)
            efficiency = [100 * row["tok/s/gpu"] / first["tok/s/gpu"] for row in group]
            axes.plot(
                [row["gpus"] for row in group],
                efficiency,
                label=label,
                **look(labels.setdefault(label, len(labels))),
            )
        axes.axhline(100, color="grey", linestyle=":")
        log_axis(axes.xaxis, ticks={row["gpus"] for group in groups for row in group})
        axes.set(title=kind, xlabel="GPUs", ylabel="efficiency (%)", ylim=(0, axes.get_ylim()[1] * 1.05))
    caption = "Throughput per GPU of the best layout, against that at the smallest GPU count of the same line."
    return finish(figure, "scaling", "Scaling efficiency", caption, caveats(c.best for c in found if c.best))


def _shares(found: Sequence[Contest]) -> dict[str, "pd.Series[float]"]:
    """By axis and value: the percent of each contest's best throughput that holding the axis there leaves."""
    ranked = [row | {"contest": index} for index, contest in enumerate(found) for row in contest.ranking]
    runs = to_frame(ranked, ("contest", "tok/s/gpu", *_AXES))
    runs["share"] = 100 * runs["tok/s/gpu"] / runs.groupby("contest")["tok/s/gpu"].transform("max")
    shares = {}
    for axis in _AXES:
        varied = runs[runs.groupby("contest")[axis].transform("nunique") > 1]
        if len(varied):
            shares[axis] = varied.groupby([axis, "contest"])["share"].max().droplevel("contest")
    return shares


def axis_effects(found: Sequence[Contest]) -> Picture | None:
    effects = _shares(found)
    if not effects:
        return None
    figure, all_axes = panels(len(effects), height_in=2.6, sharey=True)
    for index, (axes, (axis, shares)) in enumerate(zip(all_axes, effects.items(), strict=True)):
        medians = shares.groupby(level=0).median()
        axes.bar(range(len(medians)), medians, color=COLOURS[4], label="median")
        places = medians.index.get_indexer(shares.index)
        axes.plot(places, shares.to_numpy(), ".", color="black", markersize=3, label="one model and GPU count")
        labels = [short(value, 14) for value in medians.index]
        axes.set_xticks(range(len(medians)), labels, fontsize=8 if len(medians) > 6 else 10)
        axes.set(xlabel=axis, ylabel="" if index % 3 else "% of the best throughput", ylim=(0, 105))
    caption = "What is left of the best throughput when one axis is held at a value and the others are chosen freely."
    return finish(
        figure, "axis_effects", "The effect of each axis", caption, caveats(r for c in found for r in c.ranking)
    )
