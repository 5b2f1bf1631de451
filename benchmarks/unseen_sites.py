"""The predictor, the search and calibration at a site that the defaults never saw.

Each source of runs is left out in turn, with all its systems, and the defaults are fitted on the rest.
"""

import argparse
import collections
import functools

import fit_defaults
import numpy as np
from prediction_accuracy import at_least, at_most, errors, held
from search_replay import SOLVED, guided, shortfalls
from shared import grouped, published_runs, show

from meshsweep.predict.calibration import calibrate
from meshsweep.predict.evidence import Evidence
from meshsweep.predict.prediction import gain_interval, predict_rows
from meshsweep.spec.run import contest_of
from meshsweep.spec.soundness import LIKELY_TO_FIT

WITH_CELLS = ("internevo", "bloom", "playbook-h100")
# A site with fewer timed runs has no median worth the name.
LEAST_RUNS = 5
MOST_FITTED = 40
# A rival is close if its predicted time is within this of the first pick's, in log units.
CLOSE = 0.25


@functools.cache
def all_runs():
    return [each.described for each in published_runs(*fit_defaults.TABLES, "vtrain-a100-one-node")]


def predicted(runs, fitted=()):
    """Of one source on one system."""
    with fit_defaults.using(fit_defaults.without_source(runs[0].source)):
        system = calibrate(runs[0].system, Evidence.of((e.run, e.row) for e in fitted)) if fitted else runs[0].system
        return [each.row | own for each, own in zip(runs, predict_rows([e.run for e in runs], system), strict=True)]


def sites():
    return grouped(all_runs(), lambda each: (each.source, each.system.name))


def step_times():
    medians, inside, every = [], [], []
    for (source, system), runs in sites().items():
        rows = [row for row in predicted(runs) if "step_time_s" in row and row.get("predicted_step_time_s")]
        every += rows
        if len(rows) >= LEAST_RUNS:
            medians.append(np.median(errors(rows)))
            inside.append(held(rows))
            bias = np.median([row["predicted_step_time_s"] / row["step_time_s"] - 1 for row in rows])
            show(
                f"{source} on {system}, {len(rows)} runs",
                f"{medians[-1]:.1%} ({bias:+.0%})",
                f"{inside[-1]:.0%} inside",
            )
    at_most(f"the mean over {len(medians)} sites of the median error", np.mean(medians), 0.14)
    at_least("inside the 90% interval, the mean over sites", np.mean(inside), 0.85)
    at_least("  at the worst site", min(inside), 0.7)
    ends = [
        [row[f"predicted_step_time_{end}_s"] / row["predicted_step_time_s"] - 1 for end in ("low", "high")]
        for row in every
    ]
    show("  its median ends", "{:+.0%} to {:+.0%}".format(*np.median(ends, 0)))


def fitting():
    """Only at sites that publish their failures too."""
    rows = [row for runs in sites().values() if any(e.row["status"] == "oom" for e in runs) for row in predicted(runs)]
    rows = [row for row in rows if row["status"] in ("completed", "oom") and "predicted_fit_chance" in row]
    for low, high in ((0, 0.1), (0.1, 0.5), (0.5, 0.9), (0.9, 1.01)):
        group = [row for row in rows if low <= row["predicted_fit_chance"] < high]
        said, seen = np.mean([(row["predicted_fit_chance"], row["status"] == "completed") for row in group], 0)
        what = f"{len(group)} runs with a mean chance of fitting of {said:.0%}"
        show(what, f"{seen:.0%} fitted", "within 10 points", abs(said - seen) <= 0.1)


def cells(table):
    """The runs of one workload on one GPU count, where there is a choice."""
    runs = [each.described for each in published_runs(table)]
    found = grouped(runs, lambda each: (each.run.model, each.run.layout.gpus)).values()
    return [cell for cell in found if len(cell) > 1 and any(each.row["status"] == "completed" for each in cell)]


def first_pick(cell):
    """Its speed over the best's. As in `best`, it is likely to fit, and keeps tp within a node if it can."""

    def preference(row):
        is_within_node = row["tp"] <= cell[0].system.gpus_per_node
        return min(row["predicted_fit_chance"], LIKELY_TO_FIT), is_within_node, row["predicted_tok/s/gpu"]

    rows = predicted(cell)
    return max(rows, key=preference).get("tok/s/gpu", 0) / max(row.get("tok/s/gpu", 0) for row in rows)


def first_picks():
    shares = []
    for table in WITH_CELLS:
        own = list(map(first_pick, cells(table)))
        shares += own
        right = sum(share >= 1 - SOLVED for share in own)
        show(
            f"{table}: the first pick is within 2% in {right} of {len(own)} cells",
            f"mean {np.mean(own):.1%}",
            f"worst {min(own):.0%}",
        )
    at_least("the first pick over the best, on average", np.mean(shares), 0.97)
    show("first picks that ran out of memory", f"{shares.count(0)} of {len(shares)}", "none", 0 not in shares)


def contests():
    """For each site, the logarithms of the predicted and the measured times in each contest, from the first pick on."""
    for runs in sites().values():
        pairs = zip(runs, predicted(runs), strict=True)
        timed = [(each.run, row) for each, row in pairs if row.get("step_time_s") and row.get("predicted_step_time_s")]
        found = grouped(timed, lambda pair: contest_of(pair[0])).values()
        times = [sorted((row["predicted_step_time_s"], row["step_time_s"]) for _, row in each) for each in found]
        if times := [np.log(each).T for each in times if len(each) > 1]:
            yield times


def gains():
    """How far a predicted lead is real, and what a layout loses for having been picked as the fastest."""
    flattered, inside = [], []
    for site in contests():
        leads, real = np.concatenate([times[:, 1:] - times[:, :1] for times in site], axis=1)
        low, high = gain_interval(np.exp(leads))
        inside.append(np.mean((low <= np.exp(real)) & (np.exp(real) <= high)))
        close = [times[:, times[0] < times[0, 0] + CLOSE] for times in site]
        if own := [(m - p)[0] - np.median((m - p)[1:]) for p, m in close if len(p) > 1]:
            flattered.append(np.mean(own))
    doubt = np.std(flattered, ddof=1) / np.sqrt(len(flattered))
    show(
        f"the first pick's error beyond its close rivals', {len(flattered)} sites",
        f"{np.mean(flattered):+.1%}",
        f"+-{doubt:.1%}",
    )
    at_least(f"gains inside their interval, the mean over {len(inside)} sites", np.mean(inside), 0.85)
    show("  at the worst site", f"{min(inside):.0%}")


def searches():
    curves = []
    for table in WITH_CELLS:
        for cell in cells(table):
            pairs = [(each.run, each.row) for each in cell]
            with fit_defaults.using(fit_defaults.without_source(cell[0].source)):
                curves.append(shortfalls(pairs, guided(pairs, [], cell[0].system)))
    for budget, share in ((3, 0.9), (5, 1)):
        solved = np.array(curves)[:, budget - 1] <= SOLVED
        at_least(
            f"cold guided search, {solved.sum()} of {len(curves)} cells solved in {budget} runs", solved.mean(), share
        )


def subsets(runs, draw):
    """Of a site's timed runs, by name."""
    by_size = sorted(runs, key=lambda each: each.run.shape.hidden_size * each.run.layout.gpus)
    yield "only experts", [each for each in runs if each.run.shape.num_experts]
    yield "only dense", [each for each in runs if not each.run.shape.num_experts]
    yield "only small", by_size[: len(runs) // 4]
    for count in (1, 3, 8):
        yield f"{count} at random", [runs[index] for index in draw.permutation(len(runs))[:count]]


def calibrations():
    changes, draw = collections.defaultdict(list), np.random.default_rng(0)
    for (source, system), runs in sites().items():
        runs = [each for each in runs if "step_time_s" in each.row and each.row["status"] == "completed"]
        for name, subset in subsets(runs, draw):
            known = set(map(id, subset))
            tested = [each for each in runs if id(each) not in known]
            if subset and len(tested) >= LEAST_RUNS:
                fitted = [subset[index] for index in draw.permutation(len(subset))[:MOST_FITTED]]
                before, after = (np.median(errors(predicted(tested, seen))) for seen in ((), fitted))
                changes[name].append((before, after))
                if after > before + 0.02:
                    show(f"  {source} on {system}, {name}", f"{before:.1%} to {after:.1%}")
    for name, pairs in changes.items():
        show(
            f"fitted on {name}: mean held-out median at {len(pairs)} sites",
            "{:.1%} to {:.1%}".format(*np.mean(pairs, 0)),
        )
    losses = np.array([after - before for pairs in changes.values() for before, after in pairs])
    at_most(
        f"the most that a fit lost; {(losses > 0.02).sum()} of {len(losses)} lost over 2 points", losses.max(), 0.02
    )


if __name__ == "__main__":
    parts = {part.__name__: part for part in (step_times, fitting, first_picks, gains, searches, calibrations)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(parts)}; by default all")
    for name in parser.parse_args().parts or parts:
        parts[name]()
