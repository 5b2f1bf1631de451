"""Fits the defaults of each GPU generation and trainer across the published runs. --write puts them in the package."""

import argparse
import collections
import contextlib
import re
from dataclasses import fields, replace
from types import SimpleNamespace

import numpy as np
import yaml
from shared import FITTED_TRAINERS, published_runs

from meshsweep.predict.defaults import ANY_GENERATION, DEFAULTS_FILE, Defaults, fitted_defaults
from meshsweep.predict.evidence import step_time_of
from meshsweep.predict.figures import Adjustable, Figure, habit_figures
from meshsweep.predict.habits import ANY_TRAINER
from meshsweep.predict.machine import Machine
from meshsweep.predict.prediction import machine_for
from meshsweep.predict.robust_fit import RobustFit
from meshsweep.predict.runs import as_arrays
from meshsweep.predict.time_fit import log_time_model, time_figures
from meshsweep.spec.settings.system import load_system

TABLES = ("dense", "moe", "llm-foundry-h100", "playbook-h100", "simumax-b200", "selene-a100")
TRAINERS = (*FITTED_TRAINERS, ANY_TRAINER)
# These differ between generations. Every other figure of the tuning has one value for all.
BY_GENERATION = (
    *("matmul_efficiency", "matmul_half_outputs", "attention_efficiency", "fast_link_efficiency"),
    *("flash2_efficiency", "fp8_efficiency", "fine_fp8_efficiency", "expert_efficiency"),
)
# What a site has of its own, such as a power cap or a slow network, is fitted too, and left out of the defaults.
BY_SITE = {
    **{"matmul_efficiency": 0.1, "attention_efficiency": 0.2, "slow_link_efficiency": 0.7, "slow_link_decay": 1},
    **{"slow_latency_us": 3, "fast_latency_us": 1.5, "step_overhead_ms": 1.5, "crowding_slowdown": 1},
    **{"host_expert_us": 0.5, "all_to_all_efficiency": 0.3},
}
POWER_CAPPED = "h100-96gb-500w"
# Where the fit starts, from what is known of the kernels.
STARTS = Defaults(
    tuning={
        "ampere": {"flash2_efficiency": 1.0},
        **{name: {} for name in ("hopper", "grace-hopper")},
        **{name: {"flash2_efficiency": 0.4} for name in ("blackwell", "blackwell-ultra")},
    },
    habits={
        "megatron": {"merges_copies": 0.5},
        "torchtitan": {"uses_flash2": 0.8},
        "nanotron": {"uses_flash2": 1.0, "pipelined_tp_drift": 20},
        ANY_TRAINER: {"uses_flash2": 0.8, "merges_copies": 0.5},
    },
)
# However many runs a site has of one model, they count as this many at most.
RUNS_OF_A_MODEL = 8
HEADER = "# Written by benchmarks/fit_defaults.py. docs/benchmarks.md has the method and the sources.\n"


@contextlib.contextmanager
def using(defaults):
    """In place of those in the package."""
    before = Defaults(*map(dict, fitted_defaults()))

    def put(new):
        for section, content in zip(fitted_defaults(), new, strict=True):
            section.clear()
            section.update(content)

    put(defaults)
    try:
        yield
    finally:
        put(before)


def _machines(runs):
    each = [machine_for(run.system, [run.run]) for run in runs]

    def stacked(records, names):
        return {name: np.hstack([getattr(record, name) for record in records]).astype(float) for name in names}

    tuning = SimpleNamespace(**stacked([machine.tuning for machine in each], vars(each[0].tuning)))
    hardware = stacked(each, [field.name for field in fields(Machine) if field.name not in ("tuning", "is_cpu")])
    return Machine(**hardware, is_cpu=False, tuning=tuning)


def _with_dispatcher(published):
    """The tables have no column for it, but most rows' notes name it."""
    named = re.search("hybridep|deepep|alltoall|allgather", published.row.get("notes", "").lower())
    return published.run.with_layout(replace(published.run.layout, dispatcher=named[0] if named else ""))


def _thinned(runs):
    """A seeded sample of the timed runs, with a weight for each."""
    groups, draw = collections.defaultdict(list), np.random.default_rng(0)
    for run in runs:
        if step_time_of(run.run, run.row):
            groups[run.site, run.family].append(run)
    samples = [[group[i] for i in draw.permutation(len(group))[: 5 * RUNS_OF_A_MODEL]] for group in groups.values()]
    weights = [min(1, RUNS_OF_A_MODEL / len(sample)) ** 0.5 for sample in samples for _ in sample]
    return [run for sample in samples for run in sample], np.array(weights)


def fit(runs):
    runs, weights = _thinned(runs)
    system = load_system("h100-sxm")
    with using(STARTS):
        arrays, machine = as_arrays(list(map(_with_dispatcher, runs)), system), _machines(runs)
        common, habits = time_figures(system, [], True), habit_figures(system, TRAINERS, of_memory=False)
    # Efficiencies differ more between generations than between sites, and overheads less. No link beats its datasheet.
    common = [
        figure._replace(
            leeway=0.15 if "efficiency" in figure.name else min(figure.leeway, 0.5),
            high=0.9 if "link_efficiency" in figure.name else figure.high,
        )
        for figure in common
    ]
    starts = {figure.name: figure.start for figure in common}
    generations, sites, trainers = (
        np.array(labels)
        for labels in zip(*((run.system.generation, run.site, run.run.trainer) for run in runs), strict=True)
    )
    groups = [(ANY_GENERATION, figure, np.full(len(runs), True)) for figure in common]
    # A variant, such as grace-hopper, also has what is fitted for the generation in its name.
    groups += [
        (generation, figure, np.char.find(generations, generation) >= 0)
        for generation in STARTS.tuning
        for figure in common
        if figure.name in BY_GENERATION
    ]
    groups += [(figure.trainer, figure, trainers == figure.trainer) for figure in habits]
    groups += [
        (None, Figure(name, starts[name], leeway * (4 if POWER_CAPPED in site else 1)), sites == site)
        for site in sorted(set(sites))
        for name, leeway in BY_SITE.items()
    ]
    owners, figures, applies = zip(*groups, strict=True)
    model, log_time = Adjustable(arrays, machine, figures, applies), log_time_model(arrays, machine)
    measured = np.log([step_time_of(run.run, run.row) for run in runs])
    steps, _ = RobustFit(
        figures,
        lambda steps: model.evaluate(log_time, steps[None])[0] - measured,
        lambda steps: model.slopes(log_time, steps)[1],
        weights,
    ).solve(tolerance=1e-3)
    tuning = {owner: dict(STARTS.tuning.get(owner, {})) for owner in (ANY_GENERATION, *STARTS.tuning)}
    found = Defaults(tuning, {trainer: dict(values) for trainer, values in STARTS.habits.items()})
    for owner, figure, step in zip(owners, figures, steps, strict=True):
        moved = [values for name, values in tuning.items() if owner == ANY_GENERATION or (owner and owner in name)]
        moved = [found.habits[owner]] if figure.trainer else moved
        for values in moved if abs(step) > 0.02 else ():
            value = figure._replace(start=values.get(figure.name, figure.start)).value(step)
            values[figure.name] = float(f"{np.clip(value, figure.low, figure.high):.3g}")
    for name in STARTS.tuning:
        tuning[name] = {key: value for key, value in tuning[name].items() if value != tuning[ANY_GENERATION].get(key)}
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--write", action="store_true")
    text = HEADER + yaml.safe_dump(fit(published_runs(*TABLES))._asdict(), sort_keys=False)
    DEFAULTS_FILE.write_text(text) if parser.parse_args().write else print(text, end="")


if __name__ == "__main__":
    main()
