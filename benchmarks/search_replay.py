"""Replays the Ultra-Scale Playbook's runs: a result is revealed only once a search has asked for it."""

import argparse
import math
from dataclasses import replace

import fit_defaults
import numpy as np
from prediction_accuracy import defaults_without
from shared import measured_runs, show

from meshsweep.report.canvas import finish, look, panels, styled
from meshsweep.search.suggestion import suggestions
from meshsweep.spec.settings.system import load_system

BUDGET = 6
SOLVED = 0.02


def guided(cell, known, system=None, budget=BUDGET):
    system, found = system or load_system("h100-sxm"), []
    best = max(row.get("tok/s/gpu", 0.0) for _, row in cell)
    # Once the best is found, more runs change nothing here.
    while len(found) < budget and not any(row.get("tok/s/gpu") == best for _, row in found):
        if not (chosen := suggestions([run for run, _ in cell], [*known, *found], system, 1).indices):
            break
        found.append(cell[chosen[0]])
    return found


def replayed(cells, runs, is_warm, trainer):
    """With defaults that never saw the cell's model."""
    curves = []
    for (model, _), cell in cells.items():
        cell, known = ([(replace(run, trainer=trainer), row) for run, row in part] for part in (cell, runs))
        with fit_defaults.using(defaults_without(model)):
            curves.append(
                shortfalls(cell, guided(cell, [pair for pair in known if is_warm and pair[0].model != model]))
            )
    return curves


def rule_of_thumb(cell):
    """The least TP within a node that fits, then the least PP, then the largest micro-batch. It stops at a fit."""
    order = sorted(
        cell,
        key=lambda pair: (
            pair[0].layout.tp,
            pair[0].layout.pp,
            -pair[0].layout.micro_batch_size,
            -pair[0].layout.zero_stage,
        ),
    )
    fitting = next(index for index, (_, row) in enumerate(order) if row["status"] == "completed")
    return order[: fitting + 1][:BUDGET]


def shortfalls(cell, found):
    """After each run, how far the best so far is below the cell's true best."""
    rates = [row.get("tok/s/gpu", 0.0) for _, row in found] + [0.0] * (BUDGET - len(found))
    return 1 - np.maximum.accumulate(rates) / max(row.get("tok/s/gpu", 0.0) for _, row in cell)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--figure", default="search_replay.png")
    runs, cells = measured_runs("playbook-h100"), {}
    for run, row in runs:
        cells.setdefault((run.model, run.layout.gpus), []).append((run, row))
    cells = {key: cell for key, cell in cells.items() if any(row["status"] == "completed" for _, row in cell)}
    draw = np.random.default_rng(0)
    methods = {
        "guided, warm": replayed(cells, runs, True, "nanotron"),
        "guided, cold": replayed(cells, runs, False, "nanotron"),
        "guided, cold and blind": replayed(cells, runs, False, "command"),
        "rule of thumb": [shortfalls(cell, rule_of_thumb(cell)) for cell in cells.values()],
        "random": [
            shortfalls(cell, [cell[i] for i in draw.permutation(len(cell))[:BUDGET]])
            for cell in cells.values()
            for _ in range(200)
        ],
    }
    methods = {name: np.array(curves) for name, curves in methods.items()}
    targets = {
        ("guided, warm", 3): (17, math.inf),
        ("guided, warm", 4): (18, math.inf),
        ("guided, cold and blind", 5): (17, math.inf),
        ("guided, cold", 6): (17, math.inf),
    }
    for name, curves in methods.items():
        for budget in (3, 4, 5, 6):
            solved, worst = (curves[:, budget - 1] <= SOLVED).mean() * len(cells), curves[:, budget - 1].max()
            least, limit = targets.get((name, budget), (None, None))
            target = f"{least} solved" + (f", worst {limit:.0%}" if limit < 1 else "") if least else ""
            is_met = least and round(solved) >= least and worst <= limit
            show(f"{name}, {budget} runs a cell", f"{solved:.3g} of {len(cells)}, worst {worst:.1%}", target, is_met)
    for name in ("guided, warm", "guided, cold", "guided, cold and blind"):
        late = {
            key: int((curve > SOLVED).sum()) + 1
            for key, curve in zip(cells, methods[name], strict=True)
            if curve[2] > SOLVED
        }
        print(f"{name}, runs needed where over 3: {late}")
    with styled():
        figure, (axes,) = panels()
        for index, (name, curves) in enumerate(methods.items()):
            axes.plot(range(1, BUDGET + 1), 100 * (1 - curves.mean(0)), label=name, **look(index))
        axes.set(xlabel="runs spent on a cell", ylabel="best found (% of the true best, mean)")
        with open(parser.parse_args().figure, "wb") as file:  # noqa: PTH123
            file.write(finish(figure, "", "Best found against runs spent", "", "a replay of published runs").png)


if __name__ == "__main__":
    main()
