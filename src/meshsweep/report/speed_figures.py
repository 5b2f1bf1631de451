"""Figures on how speed follows from the GPU count and the layout."""

import statistics
from collections.abc import Callable, Sequence

from meshsweep.report.answer import Contest, caveat, caveats, workload_titles
from meshsweep.report.canvas import COLOURS, MAX_SERIES, Picture, finish, log_axis, look, panels, short
from meshsweep.spec.columns import CONTEST
from meshsweep.spec.run import Row

_AXES = (
    *("tp", "pp", "cp", "micro_batch_size", "zero_stage", "zero_group_size", "tp_mode", "cp_mode", "pp_schedule"),
    *("virtual_stages", "recompute", "attention", "fused_loss", "compile", "trainer"),
)


def _series(found: Sequence[Contest], key: Callable[[Row], object]) -> dict[object, list[tuple[str, Row]]]:
    """The best runs of the contests, with their titles, in groups. The largest groups are kept."""
    groups: dict[object, list[tuple[str, Row]]] = {}
    for title, contest in zip(workload_titles(found), found, strict=True):
        if contest.best and contest.best["gpus"]:
            groups.setdefault((key(contest.best), caveat(contest.best)), []).append((title, contest.best))
    largest = sorted(groups, key=lambda name: -len(groups[name]))[:MAX_SERIES]
    return {name: sorted(group, key=lambda pair: pair[1]["gpus"]) for name, group in groups.items() if name in largest}


def _label(title: str, row: Row) -> str:
    return short(title) + (" (imported)" if row.get("imported") else "")


def _name(row: Row) -> str:
    return ", ".join(dict.fromkeys(str(row[key]) for key in ("experiment", "model") if row.get(key))) or "unnamed model"


def best_mfu(found: Sequence[Contest]) -> Picture | None:
    bests = [contest.best for contest in found if contest.best and contest.best["gpus"]]
    if not bests:
        return None
    column, unit = ("mfu", "MFU (%)") if all(row.get("mfu") for row in bests) else ("tok/s/gpu", "tokens/s per GPU")
    by_nodes = all(row.get("nnodes") for row in bests) and len({row["nnodes"] for row in bests}) > 1
    size = "nnodes" if by_nodes else "gpus"
    figure, (axes,) = panels()
    for index, group in enumerate(_series(found, _name).values()):
        points = {
            count: max(row[column] for _, row in group if row[size] == count) for count in (r[size] for _, r in group)
        }
        axes.plot(list(points), list(points.values()), label=_label(_name(group[0][1]), group[0][1]), **look(index))
    log_axis(axes.xaxis, ticks={row[size] for row in bests})
    axes.set(xlabel="nodes" if by_nodes else "GPUs", ylabel=f"best {unit}", ylim=(0, axes.get_ylim()[1] * 1.05))
    caption = f"The fastest layout at each size, for up to {MAX_SERIES} models. MFU counts attention in full."
    return finish(figure, "best_mfu", "The best that each size reaches", caption, caveats(bests))


def scaling(found: Sequence[Contest]) -> Picture | None:
    def workload(row: Row) -> tuple[object, ...]:
        return tuple(row.get(name) for name in CONTEST if name not in ("gpus", "global_batch_size"))

    kinds: dict[str, Callable[[Row], object]] = {
        "strong: the same global batch": lambda row: (workload(row), row.get("global_batch_size")),
        "weak: the same batch per GPU": lambda row: (workload(row), row.get("global_batch_size", 0) / row["gpus"]),
    }
    drawn = {kind: [g for g in _series(found, key).values() if len(g) > 1] for kind, key in kinds.items()}
    drawn = {kind: groups for kind, groups in drawn.items() if groups}
    if not drawn:
        return None
    figure, all_axes = panels(len(drawn))
    labels: dict[str, int] = {}
    for axes, (kind, groups) in zip(all_axes, drawn.items(), strict=True):
        for group in groups:
            title, first = group[0]
            label = _label(title, first) if kind.startswith("strong") else _label(f"from {title}", first)
            efficiency = [100 * row["tok/s/gpu"] / first["tok/s/gpu"] for _, row in group]
            axes.plot(
                [row["gpus"] for _, row in group],
                efficiency,
                label=label,
                **look(labels.setdefault(label, len(labels))),
            )
        axes.axhline(100, color="grey", linestyle=":")
        log_axis(axes.xaxis, ticks={row["gpus"] for group in groups for _, row in group})
        axes.set(title=kind, xlabel="GPUs", ylabel="efficiency (%)", ylim=(0, axes.get_ylim()[1] * 1.05))
    caption = "Throughput per GPU of the best layout, against that at the smallest GPU count of the same line."
    return finish(figure, "scaling", "Scaling efficiency", caption, caveats(c.best for c in found if c.best))


def _shares(found: Sequence[Contest], axis: str) -> dict[object, list[float]]:
    """For each value, what fixing the axis at it leaves of each contest's best throughput, in percent."""
    shares: dict[object, list[float]] = {}
    for contest in found:
        fastest = {row[axis]: row["tok/s/gpu"] for row in reversed(contest.ranking) if row.get(axis) is not None}
        for value, rate in fastest.items() if len(fastest) > 1 else ():
            shares.setdefault(value, []).append(100 * rate / contest.ranking[0]["tok/s/gpu"])
    return dict(sorted(shares.items(), key=lambda item: str(item[0]).zfill(12)))


def axis_effects(found: Sequence[Contest]) -> Picture | None:
    effects = {axis: shares for axis in _AXES if (shares := _shares(found, axis))}
    if not effects:
        return None
    figure, all_axes = panels(len(effects), height_in=2.6, sharey=True)
    for index, (axes, (axis, shares)) in enumerate(zip(all_axes, effects.items(), strict=True)):
        medians = [statistics.median(values) for values in shares.values()]
        axes.bar(range(len(shares)), medians, color=COLOURS[4], label="median")
        dots = [(place, value) for place, values in enumerate(shares.values()) for value in values]
        axes.plot(*zip(*dots, strict=True), ".", color="black", markersize=3, label="one model and GPU count")
        axes.set_xticks(
            range(len(shares)), [short(value, 14) for value in shares], fontsize=8 if len(shares) > 6 else 10
        )
        axes.set(xlabel=axis, ylabel="" if index % 3 else "% of the best throughput", ylim=(0, 105))
    caption = "What is left of the best throughput when one axis is held at a value and the others are chosen freely."
    return finish(
        figure, "axis_effects", "The effect of each axis", caption, caveats(r for c in found for r in c.ranking)
    )
