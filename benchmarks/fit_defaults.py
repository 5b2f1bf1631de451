"""Fits the defaults of each GPU generation and trainer across the published runs. --write puts them in the package."""

import argparse
import collections
import contextlib
import functools
from dataclasses import fields
from types import SimpleNamespace

import numpy as np
import yaml
from shared import FITTED_TRAINERS, grouped, published_runs

from meshsweep.predict.defaults import ANY_GENERATION, DEFAULTS_FILE, Defaults, fitted_defaults
from meshsweep.predict.evidence import step_time_of
from meshsweep.predict.figures import Adjustable, Figure, habit_figures
from meshsweep.predict.habits import ANY_TRAINER
from meshsweep.predict.machine import Machine, generation_of
from meshsweep.predict.prediction import machine_for
from meshsweep.predict.robust_fit import RobustFit
from meshsweep.predict.runs import as_arrays
from meshsweep.predict.time_fit import log_time_model, time_figures
from meshsweep.spec.settings.system import load_system

TABLES = (
    *("dense", "moe", "llm-foundry-h100", "playbook-h100", "simumax-b200", "selene-a100"),
    *("internevo", "bloom", "lumi", "prime-rl", "hybrids", "nvidia-lora", "fms-fine-tuning"),
)
TRAINERS = (*FITTED_TRAINERS, "transformers", ANY_TRAINER)
# These differ between generations. Every other figure of the tuning has one value for all.
BY_GENERATION = (
    *("matmul_efficiency", "matmul_half_outputs", "attention_efficiency", "fast_link_efficiency"),
    *("flash2_efficiency", "fp8_efficiency", "fine_fp8_efficiency", "expert_efficiency"),
)
# What a site has of its own, such as a power cap or a slow network, is fitted too, and left out of the defaults.
BY_SITE = {
    **{"matmul_efficiency": 0.1, "attention_efficiency": 0.2, "slow_link_efficiency": 0.7, "slow_link_decay": 1},
    **{"slow_latency_us": 3, "fast_latency_us": 1.5, "step_overhead_ms": 1.5, "crowding_slowdown": 1},
    **{"host_expert_us": 0.5, "all_to_all_efficiency": 0.3, "straggler_share": 0.7},
}
# So are the habits of a source's unknown trainer, which shares no code with those of other sources.
HABITS_BY_SOURCE = {"accumulation_bytes": 0.7, "elementwise_passes": 1.0, "host_speed": 0.7}
# nccl-tests reach about three quarters of NVLink's rate on every generation.
KNOWN_CLOSELY = {"fast_link_efficiency": 0.04}
POWER_CAPPED = "h100-96gb-500w"
# Where the fit starts, from what is known of the kernels.
STARTS = Defaults(
    tuning={
        ANY_GENERATION: {"transfer_doubt": 0.5, "straggler_share": 0.007, "fast_link_efficiency": 0.75},
        # AMD's GPUs throttle far below their peak under dense multiplies, and their attention kernels are younger.
        "cdna": {
            "matmul_efficiency": 0.6,
            "attention_efficiency": 0.35,
            "fast_link_efficiency": 0.6,
            "flash2_efficiency": 1.0,
        },
        "ampere": {"flash2_efficiency": 1.0},
        **{name: {} for name in ("hopper", "grace-hopper")},
        **{name: {"flash2_efficiency": 0.4} for name in ("blackwell", "blackwell-ultra")},
    },
    habits={
        "megatron": {"merges_copies": 0.5},
        "torchtitan": {"uses_flash2": 0.8},
        "nanotron": {"uses_flash2": 1.0, "pipelined_tp_drift": 20},
        "transformers": {},
        ANY_TRAINER: {"uses_flash2": 0.8, "merges_copies": 0.5},
    },
)
GENERATIONS = [name for name in STARTS.tuning if name != ANY_GENERATION]
# However many runs a site has of one model, and of all its models, they count as this many at most.
RUNS_OF_A_MODEL, RUNS_OF_A_SITE = 8, 24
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


def _thinned(runs):
    """A seeded sample of the timed runs, with a weight for each."""
    draw, sample, weights = np.random.default_rng(0), [], []
    for own in grouped((each for each in runs if step_time_of(each.run, each.row)), lambda each: each.site).values():
        own = [own[index] for index in draw.permutation(len(own))[: 5 * RUNS_OF_A_SITE]]
        counts = collections.Counter(each.family for each in own)
        shares = np.array([min(1, RUNS_OF_A_MODEL / counts[each.family]) for each in own])
        sample += own
        weights += list(shares * min(1, RUNS_OF_A_SITE / shares.sum()))
    return sample, np.sqrt(weights)


def fit(runs):
    runs, weights = _thinned(runs)
    system = load_system("h100-sxm")
    with using(STARTS):
        arrays, machine = as_arrays([each.described.run for each in runs], system), _machines(runs)
        common, habits = time_figures(system, [], True), habit_figures(system, TRAINERS, of_memory=False)
    # Efficiencies differ more between generations than between sites, and overheads less. No link beats its datasheet.
    common = [
        figure._replace(
            leeway=KNOWN_CLOSELY.get(figure.name, 0.15 if "efficiency" in figure.name else min(figure.leeway, 0.5)),
            high=0.9 if "link_efficiency" in figure.name else figure.high,
            # Elementwise kernels do reach this. Where a trainer is slower, it makes more passes, which is its habit.
            low=0.65 if figure.name == "memory_efficiency" else figure.low,
        )
        for figure in common
    ]
    # The published rows that leave these switches unsaid are too few to tell how often they are on.
    habits = [figure for figure in habits if figure.name != "tunes_experts"]
    starts = {figure.name: figure.start for figure in common}
    generations, sites, trainers = (
        np.array(labels)
        for labels in zip(*((generation_of(run.system), run.site, run.run.trainer) for run in runs), strict=True)
    )
    groups = [(ANY_GENERATION, figure, np.full(len(runs), True)) for figure in common]
    # A variant, such as grace-hopper, also has what is fitted for the generation in its name.
    groups += [
        (generation, figure, np.char.find(generations, generation) >= 0)
        for generation in GENERATIONS
        for figure in common
        if figure.name in BY_GENERATION
    ]
    groups += [(figure.trainer, figure, trainers == figure.trainer) for figure in habits]
    groups += [
        (None, Figure(name, starts[name], leeway * (4 if POWER_CAPPED in site else 1)), sites == site)
        for site in sorted(set(sites))
        for name, leeway in BY_SITE.items()
    ]
    sources = np.array([run.source if run.run.trainer == ANY_TRAINER else "" for run in runs])
    groups += [
        (None, figure._replace(leeway=HABITS_BY_SOURCE[figure.name]), sources == source)
        for source in sorted(set(sources) - {""})
        for figure in habits
        if figure.trainer == ANY_TRAINER and figure.name in HABITS_BY_SOURCE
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
    tuning = {owner: STARTS.tuning[ANY_GENERATION] | values for owner, values in STARTS.tuning.items()}
    found = Defaults(tuning, {trainer: dict(values) for trainer, values in STARTS.habits.items()})
    for owner, figure, step in zip(owners, figures, steps, strict=True):
        moved = [values for name, values in tuning.items() if owner == ANY_GENERATION or (owner and owner in name)]
        moved = [found.habits[owner]] if figure.trainer and owner else moved
        for values in moved if abs(step) > 0.02 else ():
            value = figure._replace(start=values.get(figure.name, figure.start)).value(step)
            values[figure.name] = float(f"{np.clip(value, figure.low, figure.high):.3g}")
    for name in GENERATIONS:
        tuning[name] = {key: value for key, value in tuning[name].items() if value != tuning[ANY_GENERATION].get(key)}
    return found


@functools.cache
def without_source(source):
    return fit([each for each in published_runs(*TABLES) if each.source != source])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--write", action="store_true")
    text = HEADER + yaml.safe_dump(fit(published_runs(*TABLES))._asdict(), sort_keys=False)
    DEFAULTS_FILE.write_text(text) if parser.parse_args().write else print(text, end="")


if __name__ == "__main__":
    main()
