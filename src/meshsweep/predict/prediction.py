"""Step time and memory for runs on a system."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from meshsweep.files import GIB
from meshsweep.predict.correction import log_factor, model_offsets
from meshsweep.predict.figures import CHUNK
from meshsweep.predict.machine import HOST_MEMORY_SHARE, Machine, is_cpu, missing_for_time
from meshsweep.predict.memory import fit_chance, host_bytes, peak_bytes, used_bytes
from meshsweep.predict.runs import Runs, as_arrays
from meshsweep.predict.step_time import COMPUTE_TERMS, TERMS, WORKING_TERMS, step_terms
from meshsweep.spec.models.operations import Values
from meshsweep.spec.run import Row, Run
from meshsweep.spec.settings.system import System
from meshsweep.trainers import trainer_or_default

# Transfers and waiting are harder to foresee than compute, so the interval widens with their share.
_COMPUTE_DOUBT = 0.3
# Without a fit, the ends of the interval in log units: for a known trainer's dense model on a known generation of GPU,
# for anything else, and what they gain for each share of the step beyond the usual that goes to transfers and the host.
_FAMILIAR_INTERVAL, _UNFAMILIAR_INTERVAL = (-0.25, 0.36), (-0.5, 0.55)
UNCALIBRATED_INTERVAL = (-0.8, 1.6)
_USUAL_WAITING = 0.25
# What is left in doubt about a run's memory, in log units, once the peak of its tensors has been measured.
_DOUBT_OF_OVERHEAD = 0.03
# The doubt of a predicted speed ratio in log units, and its growth with the lead; from the published runs' contests.
_GAIN_DOUBT, _GAIN_DOUBT_OF_LEAD = 0.12, 0.5
_PROCESS_GIB = 4
_MAX_LAYERS = 100_000

# Seconds for the parts of some runs, as `step_terms` takes them.
Measured = Callable[[Sequence[Run]], Mapping[str, Values]]


@dataclass(frozen=True)
class Prediction:
    terms_s: dict[str, Values]
    memory_bytes: dict[str, Values]
    used_bytes: Values
    fit_chance: Values = None  # 1 where the device's memory is unknown
    host_bytes: Values = None  # what the fullest node's GPUs offload
    host_fullness: Values = None  # 0 where the host's memory is unknown

    @property
    def step_time_s(self) -> Values:
        return sum(self.terms_s.values())

    @property
    def doubt(self) -> Values:
        return (
            _COMPUTE_DOUBT
            + 1
            - sum(self.terms_s[name] for name in COMPUTE_TERMS) / sum(self.terms_s[name] for name in TERMS)
        )


def _evaluate_chunk(runs: Runs, machine: Machine, measured: Mapping[str, Values] | None) -> Prediction:
    memory = peak_bytes(runs, machine)
    used = used_bytes(memory, machine, runs)
    terms = step_terms(runs, machine, used, measured)
    chance = np.nan_to_num(fit_chance(np.log(used / machine.capacity_bytes), runs.habits.memory_doubt), nan=1)
    offloaded = np.broadcast_to(host_bytes(runs, machine), len(runs))
    fullness = np.nan_to_num(offloaded / machine.host_capacity_bytes)
    terms = {name: np.broadcast_to(value, len(runs)) for name, value in terms.items()}
    return Prediction(terms, memory, used, chance * (fullness <= 1), offloaded, fullness)


def evaluate(runs: Runs, machine: Machine, measured: Mapping[str, Values] | None = None) -> Prediction:
    if len(runs) <= CHUNK:
        return _evaluate_chunk(runs, machine, measured)
    parts = []
    for chunk in (slice(start, start + CHUNK) for start in range(0, len(runs), CHUNK)):
        parts.append(
            _evaluate_chunk(runs[chunk], machine[chunk], measured and {name: v[chunk] for name, v in measured.items()})
        )
    terms, memory = (
        {name: np.concatenate([getattr(part, field)[name] for part in parts]) for name in getattr(parts[0], field)}
        for field in ("terms_s", "memory_bytes")
    )
    others = ("used_bytes", "fit_chance", "host_bytes", "host_fullness")
    return Prediction(terms, memory, *(np.concatenate([getattr(part, field) for part in parts]) for field in others))


def machine_for(system: System, runs: Sequence[Run]) -> Machine:
    """The system as a machine, with each run's own peak FLOPs and, in a rack, its own fast domain."""
    machines = {dtype: Machine.of(system, dtype) for dtype in {run.dtype for run in runs}}
    machine = machines[runs[0].dtype]
    if system.has_racks:
        domains = {gpus: system.domain_for(gpus) for gpus in {run.layout.gpus for run in runs}}
        machine = replace(machine, fast_domain=np.array([domains[run.layout.gpus] for run in runs], float))
    return (
        replace(machine, peak_flops=np.array([machines[run.dtype].peak_flops for run in runs]))
        if len(machines) > 1
        else machine
    )


def predict(runs: Sequence[Run], system: System, measured: Mapping[str, Values]) -> Prediction:
    """The runs' time and memory, with the system's learned correction except where layers were measured."""
    arrays = as_arrays(runs, system)
    found = evaluate(arrays, machine_for(system, runs), measured)
    learned = system.calibration
    if learned.correction or learned.models:
        own = model_offsets(learned.models, runs)
        growth = np.expm1(own + (log_factor(learned.correction, arrays) if learned.correction else 0))
        found.terms_s["correction"] = found.step_time_s * growth * (found.terms_s["measured_layers"] == 0)
    return found


def why_unpredictable(run: Run) -> str:
    """Why this run cannot be predicted. Trainers get round the other rules of planning, by padding or repeating."""
    if (expert_ranks := run.layout.ep * run.layout.expert_tp) > 1:
        if not run.shape.num_experts:
            return "ep and expert_tp need a model with experts"
        if run.shape.num_experts % run.layout.ep or run.layout.replicas * run.layout.tp % expert_ranks:
            return "ep must divide the experts, and ep x expert_tp x pp the GPU count"
    if run.shape.total_layers > _MAX_LAYERS:
        return f"more than {_MAX_LAYERS:,} layers"
    if run.layout.tp > 1 and run.shape.num_attention_heads % run.layout.tp:
        return "tp must divide the attention heads"
    ends = trainer_or_default(run.trainer).stages_without_layers
    if run.layout.pp * (run.layout.virtual_stages if run.layout.pp > 1 else 1) > run.shape.total_layers + ends:
        return "more pipeline stages than this trainer can fill"
    return "zero_group_size must divide dp x cp" if run.layout.replicas % run.layout.zero_shards else ""


def _log_interval(runs: Sequence[Run], system: System, found: Prediction) -> tuple[Values, Values]:
    """The ends of each step time's interval, in log units. A fit's holds only for trainers and kinds it saw."""
    waiting = 1 - sum(found.terms_s[name] for name in WORKING_TERMS) / sum(found.terms_s[name] for name in TERMS)
    is_known_gpu = bool(system.generation) and not is_cpu(system)
    is_familiar = np.array(
        [
            is_known_gpu and trainer_or_default(run.trainer).has_published_runs and not run.shape.num_experts
            for run in runs
        ]
    )
    # Dense runs say little of experts, and the other way round.
    kinds = {experts > 0 for _, _, experts, _ in system.calibration.models} or {False, True}
    is_fitted = np.array(
        [(run.trainer in system.habits or not system.habits) and (run.shape.num_experts > 0) in kinds for run in runs]
    )

    def end(side: int) -> Values:
        unfitted = np.where(is_familiar, _FAMILIAR_INTERVAL[side], _UNFAMILIAR_INTERVAL[side])
        unfitted = unfitted + UNCALIBRATED_INTERVAL[side] * np.maximum(waiting - _USUAL_WAITING, 0)
        fitted = system.calibration.interval
        return np.where(is_fitted, fitted[side] * found.doubt, unfitted) if fitted else unfitted

    return end(0), end(1)


def gain_interval(ratio: Values) -> tuple[Values, Values]:
    """The 90% interval of a predicted ratio of two layouts' speeds at one site, where most of their error cancels."""
    doubt = _GAIN_DOUBT + _GAIN_DOUBT_OF_LEAD * np.minimum(np.abs(np.log(ratio)), 1)
    return ratio * np.exp(-doubt), ratio * np.exp(doubt)


def as_trained(run: Run) -> Run:
    """The run with the routing of a real training, which does not force equal loads on the experts."""
    return run.with_layout(replace(run.layout, routing="natural")) if run.shape.num_experts else run


def _is_balanced(run: Run) -> bool:
    """Whether the run forces equal loads on experts that are spread over ranks, unlike a real training."""
    return run.layout.ep > 1 and run.layout.routing == "balanced" and not why_unpredictable(run)


def predict_rows(runs: Sequence[Run], system: System, measured: Measured | None = None) -> list[Row]:
    """The `predicted_*` columns of each run."""
    rows = _own_columns(runs, system, measured)
    if balanced := [index for index, run in enumerate(runs) if _is_balanced(run)]:
        forced = [runs[index] for index in balanced]
        before, after = predict(forced, system, {}), predict([*map(as_trained, forced)], system, {})
        figures = zip(balanced, (after.step_time_s / before.step_time_s).tolist(), after.fit_chance, strict=True)
        for index, slowdown, chance in figures:
            rows[index]["predicted_natural_slowdown"] = slowdown
            rows[index] |= {"predicted_natural_fit_chance": float(chance)} if system.memory_gib else {}
    return rows


def _own_columns(runs: Sequence[Run], system: System, measured: Measured | None) -> list[Row]:
    rows: list[Row] = [{"predicted_reason": reason} if (reason := why_unpredictable(run)) else {} for run in runs]
    possible = [run for run, row in zip(runs, rows, strict=True) if not row]
    if not possible:
        return rows
    parts = measured(possible) if measured else {}
    found = predict(possible, system, parts)
    low, high = _log_interval(possible, system, found)
    rate = np.array([run.tokens_per_step / run.layout.gpus for run in possible]) / found.step_time_s
    of_time = {
        "predicted_step_time_s": found.step_time_s,
        "predicted_step_time_low_s": found.step_time_s * np.exp(low),
        "predicted_step_time_high_s": found.step_time_s * np.exp(high),
        "predicted_tok/s/gpu": rate,
    }
    columns: dict[str, Values] = of_time | {"predicted_memory_gib": sum(found.memory_bytes.values()) / GIB}
    if system.memory_gib:
        columns |= {"predicted_fits": found.fit_chance >= 0.5, "predicted_fit_chance": found.fit_chance}
    missing = {precision: missing_for_time(system, precision) for precision in {run.precision for run in possible}}
    is_timed = ~np.equal(found.terms_s["measured_layers"], 0)
    values = zip(*(column.tolist() for column in columns.values()), strict=True)
    for row, run, has_layers, figures in zip([row for row in rows if not row], possible, is_timed, values, strict=True):
        row.update(zip(columns, figures, strict=True), predicted_system=system.name)
        if missing[run.precision] and not has_layers:
            row.update(
                dict.fromkeys(of_time), predicted_reason=f"no step time: the system lacks {missing[run.precision]}"
            )
        elif peak_tflops := system.described_peak_tflops(run.precision):
            share = row["predicted_tok/s/gpu"] / peak_tflops / 1e10
            row["predicted_mfu"] = share * run.flops_per_token()
            row["predicted_mfu_causal"] = share * run.flops_per_token(causal=True)
    own_rows = [row for row in rows if "predicted_system" in row]
    for index in np.flatnonzero(found.host_bytes).tolist():
        own_rows[index]["predicted_host_memory_gib"] = float(found.host_bytes[index]) / GIB
        if found.host_fullness[index] > 1:
            own_rows[index]["predicted_reason"] = f"it offloads too much for a host of {system.host_memory_gib:g} GiB"
    return rows


def _natural_fit_chances(completed: Mapping[Run, Row], system: System) -> list[float]:
    """The chance that each fits with a real router, given that it did under forced balance and with its peak."""
    runs, capacity_bytes = list(completed), (system.memory_gib or 0) * GIB
    before, after = predict(runs, system, {}), predict([*map(as_trained, runs)], system, {})
    peaks_bytes = np.array([row.get("peak_memory_gib") or np.nan for row in completed.values()]) * GIB
    error_bytes = np.nan_to_num(peaks_bytes - sum(before.memory_bytes.values()))
    doubt = np.where(np.isnan(peaks_bytes), as_arrays(runs, system).habits.memory_doubt, _DOUBT_OF_OVERHEAD)
    # A run that completed took no more than there is, whatever the model says.
    used_bytes = np.minimum(before.used_bytes + error_bytes, capacity_bytes)
    did, would = (
        fit_chance(np.log((used_bytes + more) / capacity_bytes), doubt)
        for more in (0, after.used_bytes - before.used_bytes)
    )
    return list((would / did).tolist())


def with_predictions(results: Mapping[Run, Row], system: System) -> dict[Run, Row]:
    runs = list(on_system(results, system))
    predictions = dict(zip(runs, predict_rows(runs, system), strict=True))
    for run in (
        run for run in runs if results[run].get("status") == "completed" and "predicted_fits" in predictions[run]
    ):
        predictions[run] |= {"predicted_fits": True, "predicted_fit_chance": 1.0}
    balanced = {run: results[run] for run in runs if results[run].get("status") == "completed" and _is_balanced(run)}
    if balanced and system.memory_gib:
        # A measurement of the same layout with a real router settles the matter.
        outcomes = {run.identity: results[run].get("status") for run in runs if run.layout.routing == "natural"}
        for run, chance in zip(balanced, _natural_fit_chances(balanced, system), strict=True):
            known = {"completed": 1.0, "oom": 0.0}.get(outcomes.get(as_trained(run).identity) or "", chance)
            predictions[run]["predicted_natural_fit_chance"] = known
    elsewhere = {"predicted_reason": f"it was measured on another system than {system.name}"}
    return {run: row | predictions.get(run, elsewhere) for run, row in results.items()}


def on_system(results: Mapping[Run, Row], system: System) -> dict[Run, Row]:
    """The results without the runs that were measured before the config named another system."""
    return {
        run: row for run, row in results.items() if row.get("imported") or row.get("system", system.name) == system.name
    }


def host_need_gib(run: Run, system: System) -> float:
    """What to ask of a node for a run that offloads, with room for its processes. 0 for any other run."""
    if run.layout.offload == "none" or why_unpredictable(run):
        return 0.0
    ranks = run.layout.gpus // system.nodes_for(run.layout.gpus)
    needed_gib = float(predict([run], system, {}).host_bytes[0]) / GIB / HOST_MEMORY_SHARE + _PROCESS_GIB * ranks
    return round(min(needed_gib, system.host_memory_gib or needed_gib), 1)
