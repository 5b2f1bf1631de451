"""A system fitted to measurements, with its error on runs that the fit did not see."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import yaml

from meshsweep.errors import InputError
from meshsweep.predict import correction
from meshsweep.predict.evidence import Evidence
from meshsweep.predict.fitting import fit_system
from meshsweep.predict.machine import missing_for_time
from meshsweep.predict.prediction import UNCALIBRATED_INTERVAL, evaluate, machine_for
from meshsweep.predict.runs import Runs, as_arrays
from meshsweep.predict.time_fit import TimeFit, fit_time
from meshsweep.spec.models.operations import Values
from meshsweep.spec.run import Run
from meshsweep.spec.settings.system import System, system_as_typed
from meshsweep.spec.settings.tuning import Calibration

# With fewer runs a fit has no error on held-out ones, and keeps the interval of the defaults.
RUNS_FOR_AN_ERROR = 5
_NETWORK_ROWS = 5
_FOLDS = 5
_PLAUSIBLE_RATIOS = (0.1, 100)
_RUNS_FOR_CORRECTION = 50
# A correction is kept if it takes this share off the error on models that it never saw.
_WORTHWHILE_GAIN = 0.05


def _errors(system: System, times_s: Sequence[tuple[Run, float]]) -> tuple[Runs, Values, Values]:
    """The runs, log(measured / predicted) before any learned correction, and its doubt."""
    runs = [run for run, _ in times_s]
    arrays = as_arrays(runs, system)
    found = evaluate(arrays, machine_for(system, runs))
    own = correction.model_offsets(system.calibration.models, runs)
    return arrays, np.log(np.array([time_s for _, time_s in times_s]) / found.step_time_s) - own, found.doubt


def _with_models(fit: TimeFit, runs: int) -> System:
    models = [(*key, round(offset, 4)) for key, offset in (fit.offsets or {}).items()]
    return fit.system.model_copy(update={"calibration": Calibration(runs=runs, models=models), "base": None})


def _folds(evidence: Evidence) -> tuple[Values, bool]:
    """Each run's fold, and whether whole models are held out. That takes enough runs of other models."""
    models: dict[object, int] = {}
    folds = np.array([models.setdefault(run.shape, len(models)) for run, _ in evidence.times_s]) % _FOLDS
    is_by_model = len(folds) - np.bincount(folds).max() >= RUNS_FOR_AN_ERROR - 1
    # A run's repeats are held out with it.
    places: dict[object, int] = {}
    by_run = np.array([places.setdefault(run.identity, len(places)) for run, _ in evidence.times_s]) % _FOLDS
    return (folds if is_by_model else by_run), bool(is_by_model)


def _held_out(system: System, evidence: Evidence, folds: Values) -> Values:
    """Three rows, with a column a held-out run: its log error, that error after a correction, and its doubt."""
    found = []
    for fold in np.unique(folds):
        seen = [pair for pair, run_fold in zip(evidence.times_s, folds, strict=True) if run_fold != fold]
        unseen = [pair for pair, run_fold in zip(evidence.times_s, folds, strict=True) if run_fold == fold]
        fitted = _with_models(fit_time(system, replace(evidence, times_s=seen), by_model=True), len(seen))
        anchors = correction.learn(*_errors(fitted, seen)[:2])
        arrays, errors, doubts = _errors(fitted, unseen)
        found.append([errors, errors - correction.log_factor(anchors, arrays), doubts])
    return np.concatenate(found, axis=1)


def check_scale(system: System, evidence: Evidence) -> None:
    """Refuses step times too far off for any tuning to explain, such as those in another unit."""
    if evidence.times_s and not missing_for_time(system, evidence.times_s[0][0].dtype):
        ratio = float(np.exp(np.median(_errors(system, evidence.times_s)[1])))
        if not _PLAUSIBLE_RATIOS[0] < ratio < _PLAUSIBLE_RATIOS[1]:
            raise InputError(
                f"its steps take {ratio:.3g} times as long as on {system.name}; "
                "check that step_time_s is in seconds, and that this is the system that they ran on"
            )


def calibrate(system: System, evidence: Evidence) -> System:
    count = len(evidence.times_s)
    if not (count or evidence.trial_times_s or len(evidence.network) >= _NETWORK_ROWS):
        raise InputError("there is no completed run with a step time to fit; measure at least one")
    whole = fit_system(system, evidence, by_model=True)
    if not count:
        return whole.system.model_copy(update={"base": None})
    fitted = _with_models(whole.time, count)
    if evidence.distinct_runs < RUNS_FOR_AN_ERROR:
        return fitted
    folds, is_by_model = _folds(evidence)
    plain, corrected, doubts = _held_out(whole.memory.system, evidence, folds)
    gains = np.median(np.abs(corrected)) < (1 - _WORTHWHILE_GAIN) * np.median(np.abs(plain))
    is_corrected = is_by_model and count >= _RUNS_FOR_CORRECTION and gains
    errors = corrected if is_corrected else plain
    # With few runs, the next error may well be larger than any that was seen.
    margin = min(np.abs(errors / doubts).max(), UNCALIBRATED_INTERVAL[1]) * 2 / count
    low, high = np.quantile(errors / doubts, [0.05, 0.95])
    calibration = Calibration(
        runs=count,
        median_error=round(float(np.median(np.abs(np.expm1(-errors)))), 4),
        interval=(round(min(float(low - margin), -0.01), 3), round(max(float(high + margin), 0.01), 3)),
        correction=correction.learn(*_errors(fitted, evidence.times_s)[:2]) if is_corrected else (),
        models=fitted.calibration.models,
    )
    return fitted.model_copy(update={"calibration": calibration})


def roughly_fitted(system: System, evidence: Evidence) -> System:
    """A quick fit, which skips the held-out runs and so has no error estimate and no correction."""
    return _with_models(fit_system(system, evidence, by_model=True).time, len(evidence.times_s))


def as_yaml(system: System) -> str:
    plain = system_as_typed(system)
    sections = {name: plain.pop(name) for name in ("tuning", "habits", "calibration") if name in plain}
    anchors = sections.get("calibration", {}).pop("correction", [])
    models = sections.get("calibration", {}).pop("models", [])
    text = "# Written by meshsweep calibrate. config/README.md explains each key.\n"
    text += yaml.safe_dump(plain | sections, sort_keys=False)
    if models:
        text += "  models: # hidden size, heads, experts, the logarithm of a factor on the step time\n"
        text += "".join(f"  - {list(row)}\n" for row in models)
    if anchors:
        text += "  correction: # hidden size, tp, tokens in a micro-batch, pp, dp x cp, weight\n"
        text += "".join(f"  - [{', '.join(f'{size:.0f}' for size in row[:-1])}, {row[-1]:.4f}]\n" for row in anchors)
    return text
