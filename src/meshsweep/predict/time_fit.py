"""Fitting a system's tuning, and its trainers' habits of speed, to measured times."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import scipy

from meshsweep.predict.correction import ModelKey, model_key
from meshsweep.predict.evidence import RING_PASSES, Evidence
from meshsweep.predict.figures import Adjustable, Figure, Model, habit_figures, with_figures
from meshsweep.predict.machine import Machine, is_cpu, missing_for_time, tuning_of
from meshsweep.predict.memory import peak_bytes, used_bytes
from meshsweep.predict.network import group
from meshsweep.predict.prediction import machine_for
from meshsweep.predict.robust_fit import RobustFit
from meshsweep.predict.runs import Runs, as_arrays
from meshsweep.predict.step_time import COMPUTE_TERMS, WORKING_TERMS, step_terms
from meshsweep.spec.models.operations import Values
from meshsweep.spec.run import Row
from meshsweep.spec.settings.system import System
from meshsweep.spec.settings.tuning import Calibration

# How far each figure may stray from its start before that costs as much as one badly missed run, in log units.
LEEWAY = {
    "matmul_efficiency": 0.12,
    "matmul_half_outputs": 0.5,
    "matmul_half_depth": 0.5,
    "attention_efficiency": 0.2,
    "memory_efficiency": 0.2,
    "score_efficiency": 0.4,
    "fast_link_efficiency": 0.4,
    "slow_link_efficiency": 1.0,
    "slow_link_decay": 1.0,
    "collective_us": 1.0,
    "fast_latency_us": 1.0,
    "slow_latency_us": 2.0,
    "host_layer_us": 1.0,
    "host_tp_us": 1.0,
    "pipelined_tp_us": 3.0,
    "pipeline_hop_us": 1.5,
    "step_overhead_ms": 1.5,
    "overlap_efficiency": 0.4,
    "crowding_slowdown": 1.5,
    "crowding_share": 0.05,
    "flash2_efficiency": 0.2,
    "fp8_efficiency": 0.15,
    "fine_fp8_efficiency": 0.15,
    "host_update_ns": 0.7,
    "transfer_doubt": 0.5,
    "straggler_share": 0.7,
    # These are held closer. Runs with experts also differ in kernels that no column describes, and would mislead them.
    "expert_efficiency": 0.1,
    "expert_half_rows": 0.4,
    "permute_passes": 0.3,
    "all_to_all_efficiency": 0.2,
    "expert_imbalance": 0.3,
    "host_expert_us": 0.3,
}
_SHARES = ("matmul_efficiency", "attention_efficiency", "overlap_efficiency")
_NETWORK_RUNS = 10
# So few runs cannot show which is an outlier, or how much of an error is the run's own. This much is assumed.
_FEW_RUNS, _OWN_ERROR = 4, 0.09
# All runs of a model share the errors of its kernels, which say nothing of other models. This is how large those are,
# in log units, for a dense model and for one with experts.
_MODEL_LEEWAYS = (0.03, 0.15)
_WAITING_POWER, _MANY_RUNS = 3, 20


class TimeFit(NamedTuple):
    system: System
    score: float = 0.0  # a log-likelihood
    steps: Mapping[Figure, float] | None = None
    offsets: Mapping[ModelKey, float] | None = None  # log(measured / predicted) that is left to each model


def _network_errors(rows: Sequence[Row], machine: Machine, node_gpus: Values) -> Values:
    ranks, size_bytes, time_us = (
        np.array([row[name] for row in rows], float) for name in ("ranks", "bytes", "time_us")
    )
    per_node = ranks / np.array([row.get("nnodes") or 1 for row in rows])
    # Where NVLink spans a rack, ranks of other nodes are near too.
    near = np.minimum(np.where(machine.fast_domain > node_gpus, ranks, per_node), machine.fast_domain)
    passes = np.array([RING_PASSES[row["collective"]] for row in rows])
    return np.log(passes * group(machine, ranks, near).pass_s(size_bytes) / (time_us * 1e-6))


def log_time_model(runs: Runs, machine: Machine, is_trial: Values = False) -> Model:
    """The log step time, as a model for `Adjustable`. Memory is worked out once: no figure of time moves it."""
    used = used_bytes(peak_bytes(runs, machine), machine, runs)

    def log_time(runs: Runs, machine: Machine) -> Values:
        terms = step_terms(runs, machine, used)
        return np.log(np.where(is_trial, sum(terms[name] for name in (*COMPUTE_TERMS, "host")), sum(terms.values())))

    return log_time


def time_figures(system: System, trainers: Sequence[str], is_described: bool) -> list[Figure]:
    start = tuning_of(system).model_dump()
    # Without a generation's defaults, the start is little more than a guess.
    wider = 1 if system.generation else 2
    leeway = {name: wider * width if is_described else max(2 * width, 1.0) for name, width in LEEWAY.items()}
    if is_cpu(system):
        leeway = {name: width for name, width in leeway.items() if "crowding" not in name} | {"cores": 1.0}
    # No efficiency may exceed the datasheet.
    highs = {name: max(1.0, start[name]) for name in _SHARES if is_described}
    figures = [
        Figure(name, start[name], width, high=highs.get(name, np.inf)) for name, width in leeway.items() if start[name]
    ]
    return figures + habit_figures(system, trainers, of_memory=False)


def _error_scales(runs: Runs, machine: Machine, log_times: Values) -> Values:
    """A divisor for each run's error, which gives less weight to runs that mostly waited.

    Such a run is far noisier than one that mostly computed, and is never the one to choose. Among few runs, though,
    it may be the only sign of a slow network.
    """
    terms = step_terms(runs, machine, 0.0)
    busy = sum(terms[name] for name in WORKING_TERMS) / np.exp(log_times)
    return np.maximum(np.quantile(busy, 0.8) / busy, 1) ** (_WAITING_POWER * min(len(runs) / _MANY_RUNS, 1))


def fit_time(
    system: System, evidence: Evidence, learns_habits: bool = True, like: TimeFit | None = None, by_model: bool = False
) -> TimeFit:
    """Fits the logarithm of the time. A figure that the evidence says nothing about stays where it is.

    `like` is a fit of nearly the same system to the same evidence, from which this one starts. With `by_model`, each
    model gets a factor of its own, so that the system's figures move only as far as the models agree.
    """
    timed, network = [*evidence.times_s, *evidence.trial_times_s], evidence.network
    runs = [run for run, _ in timed]
    if not (runs or network):
        return TimeFit(with_figures(system, [], []))
    unfitted = system.model_copy(update={"calibration": Calibration()})
    is_described = not missing_for_time(unfitted, runs[0].dtype if runs else "bf16")
    if is_cpu(system) and runs and not system.tuning.cores:
        cores = max(run.layout.gpus for run in runs) / 1.1
        system = system.model_copy(update={"tuning": system.tuning.model_copy(update={"cores": cores})})
    figures = time_figures(system, sorted({run.trainer for run in runs}) if learns_habits else [], is_described)
    machine = machine_for(system, runs) if runs else Machine.of(system, "bf16")
    if runs:
        arrays, log_times = as_arrays(runs, system), np.log([time_s for _, time_s in timed])
        log_time = log_time_model(arrays, machine, np.arange(len(runs)) >= len(evidence.times_s))
        model = Adjustable.of(runs, arrays, machine, figures)
        matters = np.abs(model.slopes(log_time, np.zeros(len(figures)), 1.0)[1]).max(0) > 1e-3
        is_of_network = [bool(network) and each.trainer is None for each in figures]
        model = model.only(matters | is_of_network | [each.name == "cores" for each in figures])
        figures = list(model.figures)

        scales = _error_scales(arrays, machine, log_times)

    def network_errors(steps: Values) -> Values:
        moved = {each.name: each.value(step) for each, step in zip(figures, steps, strict=True) if each.trainer is None}
        domains = np.array([system.domain_for(row["ranks"]) or row["ranks"] for row in network], float)
        tuned = replace(machine, fast_domain=domains, tuning=SimpleNamespace(**vars(machine.tuning) | moved))
        return _network_errors(network, tuned, system.gpus_per_node or domains)

    def errors(steps: Values) -> Values:
        of_runs = (model.evaluate(log_time, steps[None])[0] - log_times) / scales if runs else []
        return np.concatenate([of_runs, network_errors(steps) if network else []])

    def slopes(steps: Values) -> Values:
        of_runs = [model.slopes(log_time, steps)[1] / scales[:, None]] if runs else []
        of_network = [np.atleast_2d(scipy.optimize.approx_fprime(steps, network_errors))] if network else []
        return np.vstack(of_runs + of_network)

    weights = np.repeat([1.0, min(1.0, _NETWORK_RUNS / max(len(network), 1)) ** 0.5], [len(runs), len(network)])
    keys, count = [model_key(run.shape) for run in runs], len(figures)
    own = {key: Figure(str(key), 1.0, _MODEL_LEEWAYS[key.experts > 0]) for key in keys if by_model}
    shifts = np.zeros((len(weights), len(own)))
    for column, (key, figure) in enumerate(own.items()):
        shifts[: len(runs), column] = np.array([each == key for each in keys]) * figure.leeway / scales
    moved = [*figures, *own.values()]
    start = np.array([like.steps.get(each, 0.0) for each in moved]) if like and like.steps else None
    fit = RobustFit(
        moved,
        lambda steps: errors(steps[:count]) + shifts @ steps[count:],
        lambda steps: np.hstack([slopes(steps[:count]), shifts]),
        weights,
    )
    is_few = by_model and is_described and len(runs) <= _FEW_RUNS and not network
    steps, score = fit.solve_for_error(_OWN_ERROR) if is_few else fit.solve(start)
    offsets = {key: float(step * own[key].leeway) for key, step in zip(own, steps[count:], strict=True)}
    return TimeFit(with_figures(system, figures, steps[:count]), score, dict(zip(moved, steps, strict=True)), offsets)
