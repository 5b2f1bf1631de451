"""The predictor against real GPU runs. No tested row was fitted, and the defaults never saw its model."""

import argparse
import functools
from dataclasses import replace

import fit_defaults
import numpy as np
from shared import FITTED_TRAINERS, published_runs, show

from meshsweep.predict.calibration import calibrate
from meshsweep.predict.evidence import Evidence
from meshsweep.predict.prediction import predict_rows


@functools.cache
def defaults_without(model):
    """`model` is a family's name, or its beginning."""
    return fit_defaults.fit(
        [each for each in published_runs(*fit_defaults.TABLES) if not each.family.startswith(model)]
    )


def predicted(tested, fitted=(), unseen=None):
    """On one system."""
    with fit_defaults.using(defaults_without(unseen or tested[0].family)):
        evidence = Evidence.of((each.run, each.row) for each in fitted)
        system = calibrate(tested[0].system, evidence) if evidence.times_s else tested[0].system
        found = predict_rows([each.run for each in tested], system)
    return [each.row | own for each, own in zip(tested, found, strict=True)]


def by_model(runs, is_fitted):
    """Fitted on the system's other models, or on nothing."""
    rows = []
    for system, family in dict.fromkeys((each.system.name, each.family) for each in runs):
        of_system = [each for each in runs if each.system.name == system]
        others = [each for each in of_system if each.family != family and is_fitted]
        rows += predicted([each for each in of_system if each.family == family], others)
    return rows


def on_unseen_defaults(table):
    runs = published_runs(table)
    with fit_defaults.using(fit_defaults.without_source(runs[0].source)):
        return [each.row | predict_rows([each.run], each.system)[0] for each in runs]


def by_share(runs, parts, unseen):
    order = np.random.default_rng(0).permutation(len(runs))
    cut = len(runs) // parts
    return predicted([runs[i] for i in order[cut:]], [runs[i] for i in order[:cut]], unseen)


def errors(rows, measured="step_time_s", prediction="predicted_step_time_s"):
    return np.array([abs(row[prediction] / row[measured] - 1) for row in rows if measured in row])


def at_most(what, figure, limit):
    show(what, f"{figure:.2%}", f"at most {limit:.2%}", figure <= limit)


def at_least(what, figure, limit):
    show(what, f"{figure:.2%}", f"at least {limit:.2%}", figure >= limit)


def right(rows):
    return np.mean([row["predicted_fits"] == (row["status"] == "completed") for row in rows])


def refused(rows):
    return np.mean([not row["predicted_fits"] for row in rows if row["status"] == "completed"])


def held(rows):
    timed = [row for row in rows if "step_time_s" in row]
    return np.mean(
        [row["predicted_step_time_low_s"] <= row["step_time_s"] <= row["predicted_step_time_high_s"] for row in timed]
    )


def chances(name, rows):
    """A calibrated chance is the share of such runs that fit."""
    for low, high in ((0, 0.1), (0.1, 0.5), (0.5, 0.9), (0.9, 1.01)):
        if group := [row for row in rows if low <= row["predicted_fit_chance"] < high]:
            said, seen = np.mean([(row["predicted_fit_chance"], row["status"] == "completed") for row in group], 0)
            show(f"{name}: {len(group)} runs with a mean chance of {said:.1%}", f"{seen:.1%} fitted")


def playbook():
    runs = published_runs("playbook-h100")
    rows = by_model(runs, is_fitted=True)
    at_least("playbook: fits or not, right", right(rows), 0.99)
    at_most("playbook: completed runs called out of memory", refused(rows), 0.005)
    at_most(
        "playbook: median error, MFU 20 or more", np.median(errors([r for r in rows if r.get("mfu", 0) >= 20])), 0.06
    )
    at_most("playbook: median error, all", np.median(errors(rows)), 0.15)
    show("playbook: inside their 90% interval", f"{held(rows):.1%}")
    chances("playbook", rows)
    rows = by_model(runs, is_fitted=False)
    show("playbook, unfitted: inside their interval", f"{held(rows):.1%}")
    show("playbook, unfitted: fits or not, right", f"{right(rows):.1%}")


def blind():
    runs = [each._replace(run=replace(each.run, trainer="command")) for each in published_runs("playbook-h100")]
    rows = by_model(runs, is_fitted=True)
    at_least("playbook, blind: fits or not, right", right(rows), 0.985)
    at_most("playbook, blind: completed runs called out of memory", refused(rows), 0.01)
    show(
        "playbook, blind: median error, MFU 20 or more",
        f"{np.median(errors([r for r in rows if r.get('mfu', 0) >= 20])):.2%}",
    )
    chances("playbook, blind", rows)


def foundry():
    runs = published_runs("llm-foundry-h100")
    at_most("llm-foundry: median error, defaults that saw no MPT", np.median(errors(predicted(runs, (), "mpt"))), 0.2)
    at_most("llm-foundry: median error, fitted on a fifth", np.median(errors(by_share(runs, 5, "mpt"))), 0.04)


def dense():
    runs = published_runs("dense")
    rows = by_model(runs, is_fitted=False)
    at_most("dense: median error, defaults", np.median(errors(rows)), 0.12)
    at_most("dense: completed runs called out of memory, defaults", refused(rows), 0.03)
    known = [row for row in rows if row["trainer"] in FITTED_TRAINERS]
    at_least("dense, known trainers: inside their unfitted interval", held(known), 0.85)
    ends = [
        (row[f"predicted_step_time_{end}_s"] / row["predicted_step_time_s"] - 1)
        for row in known
        for end in ("low", "high")
    ]
    at_least("dense, known trainers: intervals within 30%", np.mean(np.abs(ends).reshape(-1, 2).max(1) <= 0.3), 1)
    # NVIDIA's recipes sum gradients in bf16, which their rows leave unsaid.
    recipes = [
        each._replace(run=each.run.with_layout(replace(each.run.layout, grad_dtype="bf16")))
        if "recipe" in each.row.get("notes", "")
        else each
        for each in runs
    ]
    show("  called out of memory, with bf16 gradients in NVIDIA's recipes", f"{refused(by_model(recipes, False)):.2%}")
    rows = by_model(runs, is_fitted=True)
    at_most("dense: median error, fitted on the system's other models", np.median(errors(rows)), 0.08)
    at_most("dense: completed runs called out of memory, fitted", refused(rows), 0.03)


def moe():
    runs = published_runs("moe")
    for is_fitted, how, limit in ((False, "defaults", 0.2), (True, "fitted on the system's other models", 0.12)):
        rows = by_model(runs, is_fitted)
        at_most(f"moe: median error, {how}", np.median(errors(rows)), limit)
        at_least(f"moe: fits or not, {how}", right(rows), 0.9)
        show(f"moe: inside their interval, {how}", f"{held(rows):.1%}")


def simumax():
    runs = published_runs("simumax-b200")
    experts = [each for each in published_runs("moe") if each.row["published_in"] == "SimuMax"]
    memory = ("peak_memory_gib", "predicted_memory_gib")
    at_most("simumax: mean memory error, unfitted (SimuMax: 1.4%)", errors(by_model(runs, False), *memory).mean(), 0.03)
    at_most("simumax, MoE: mean memory error, unfitted", errors(predicted(experts), *memory).mean(), 0.02)
    at_most("simumax, MoE: mean time error, fitted on its dense rows", errors(predicted(experts, runs)).mean(), 0.0657)


def a100():
    rows = by_share(published_runs("vtrain-a100-one-node"), 10, "vtrain")
    at_most("vtrain: mean error, fitted on a random tenth (vTrain: 8.37%)", errors(rows).mean(), 0.06)
    show("vtrain: inside their 90% interval", f"{held(rows):.1%}")
    rows = by_model(published_runs("selene-a100"), is_fitted=True)
    at_most("selene: mean error, each model left out (Calculon: 3.65%)", errors(rows).mean(), 0.0365)


def other_sites():
    """The defaults saw none of these sites."""
    rows = on_unseen_defaults("fms-fine-tuning")
    memory = ("peak_memory_gib", "predicted_memory_gib")
    at_least("fms: fits or not, right", right(rows), 0.93)
    at_most("fms: completed runs called out of memory", refused(rows), 0.03)
    at_most("fms: median error of the peak", np.median(errors(rows, *memory)), 0.07)
    show("  without a fused loss", f"{np.median(errors([r for r in rows if not r['fused_loss']], *memory)):.2%}")
    at_most("fms: median error of the time", np.median(errors(rows)), 0.15)
    for table, limit in (("prime-rl", 0.18), ("nvidia-lora", 0.18), ("hybrids", 0.2)):
        rows = on_unseen_defaults(table)
        at_most(f"{table}: completed runs called out of memory", refused(rows), 0.05)
        at_most(f"{table}: median error of the time", np.median(errors(rows)), limit)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (playbook, blind, foundry, dense, moe, simumax, a100, other_sites)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(parts)}; by default all")
    for name in parser.parse_args().parts or parts:
        parts[name]()
