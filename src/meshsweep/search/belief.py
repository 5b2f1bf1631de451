"""What the measurements so far say about every layout: the predictor, and a Gaussian process on its errors."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import scipy

from meshsweep.predict.correction import likeness
from meshsweep.predict.evidence import Evidence
from meshsweep.predict.figures import Adjustable, Figure
from meshsweep.predict.fitting import fit_system
from meshsweep.predict.machine import missing_for_time
from meshsweep.predict.memory import fit_chance
from meshsweep.predict.prediction import evaluate, machine_for
from meshsweep.predict.runs import as_arrays
from meshsweep.predict.step_time import WORKING_TERMS
from meshsweep.predict.time_fit import log_time_model, time_figures
from meshsweep.spec.models.operations import Values
from meshsweep.spec.run import BUILT_IN_TRAINER, Run
from meshsweep.spec.settings.system import System

# All in units of the logarithm of the step time.
NOISE = 0.015
_SHARED, _OWN, _OFFSET, _UNIQUE = 0.025, 0.02, 0.05, 0.012
# A run that met a slow network is this far off, and tells little.
_OUTLIER = 0.25
# Bounds the time that the process takes.
_MAX_KNOWN = 1500
_LEAST_MEMORY_DOUBT = 0.08
# Errors grow by this factor in a run that only waits for transfers and the host.
_WAITING_DOUBT = 8
_COMPUTE_DOUBT = 0.15
# The share of each figure's leeway that stays in doubt after the fit.
_LEEWAY_SHARE = 0.5
# The share of data-parallel time that is in doubt, for other trainers and for the built-in one.
_ZERO_DOUBT, _OWN_ZERO_DOUBT = 1.0, 0.2
# The distance between two layouts that differ only in this quantity of `Runs`.
_SWITCHES = {
    **dict.fromkeys(("zero_stage", "is_full", "is_selective", "is_looped", "is_gpipe", "is_plain"), 1.0),
    **dict.fromkeys(("is_compiled", "is_fused_loss", "is_fp8", "is_fine_fp8", "is_merging", "is_gathering"), 1.0),
    **{"is_sequence_parallel": 0.5, "is_tp_overlapped": 0.7, "grad_dtype_bytes": 0.15},
    **dict.fromkeys(("offloads_optimizer", "offloads_weights", "offloads_activations", "has_kernel", "is_flash2"), 1.0),
    **dict.fromkeys(("is_graphed", "is_ep_overlapped", "repeats_mlp"), 1.0),
}
_NUDGE = 0.1


@dataclass(frozen=True)
class _Described:
    log_time: Values
    sensitivity: Values  # to each fitted figure, over that figure's leeway
    layout: Values
    size: Values
    doubt: Values
    cell: Values
    own_variance: Values  # what it shares with no other run

    def covariance(self, other: "_Described") -> Values:
        """Errors are alike for like layouts: of any model, and more so within one model and GPU count."""
        is_same = self.cell[:, None] == other.cell
        alike = likeness(self.layout, other.layout) * np.outer(self.doubt, other.doubt)
        shared = _SHARED**2 * likeness(self.size, other.size) + _OWN**2 * is_same
        return self.sensitivity @ other.sensitivity.T + alike * shared + _OFFSET**2 * is_same


class Belief:
    def __init__(self, system: System, evidence: Evidence) -> None:
        self._is_described = not missing_for_time(system, evidence.times_s[0][0].dtype if evidence.times_s else "bf16")
        fitted = fit_system(system, evidence)
        self.system, self._memory = fitted.system, fitted.memory
        self._cells: dict[object, int] = {}
        self._figures: list[Figure] = []
        # The fastest per GPU say most about other fast runs.
        known = sorted(
            evidence.times_s,
            key=lambda pair: pair[1] * pair[0].layout.gpus / pair[0].tokens_per_step / pair[0].flops_per_token(),
        )
        known = known[:_MAX_KNOWN]
        self._known = self._describe([run for run, _ in known]) if known else None
        if self._known:
            errors = np.log([time_s for _, time_s in known]) - self._known.log_time
            noise = NOISE**2 + self._known.own_variance + errors**2 * (errors / (_OUTLIER * self._known.doubt)) ** 2
            self._factor = scipy.linalg.cho_factor(self._known.covariance(self._known) + np.diag(noise), lower=True)[0]
            self._whitened = scipy.linalg.solve_triangular(self._factor, errors, lower=True)

    def _describe(self, runs: Sequence[Run]) -> _Described:
        arrays, machine = as_arrays(runs, self.system), machine_for(self.system, runs)
        found = evaluate(arrays, machine)
        # One trainer's habits stand for all, so that every call has the same figures.
        self._figures = self._figures or time_figures(self.system, [runs[0].trainer], is_described=True)
        model = Adjustable(arrays, machine, self._figures, [np.full(len(runs), True)] * len(self._figures))
        log_time, slopes = model.slopes(log_time_model(arrays, machine), np.zeros(len(self._figures)), _NUDGE)
        degrees = [(arrays.tp, 1.2), (arrays.pp, 1.5), (arrays.cp, 1.2), (arrays.tokens / arrays.tp, 2.0)]
        degrees += [(arrays.ep, 1.5), (arrays.expert_tp, 1.2), (arrays.virtual, 4.0)]
        features = [np.log2(axis) / reach for axis, reach in degrees]
        features += [getattr(arrays, name) * weight for name, weight in _SWITCHES.items()]
        sizes = np.log2(arrays.hidden) / 2, np.log2(arrays.gpus) / 2
        layout, size = (np.stack(np.broadcast_arrays(log_time, *each)[1:], 1) for each in (features, sizes))
        cell = np.array([self._cells.setdefault((run.workload, run.layout.gpus), len(self._cells)) for run in runs])
        # Whether a nearly full device is slowed is as doubtful as its memory.
        crowded = 0.0 if machine.is_cpu else -np.log1p(-found.terms_s["crowding"] / found.step_time_s) / 2
        working = sum(found.terms_s[name] for name in WORKING_TERMS) / found.step_time_s
        doubt = 1 + _WAITING_DOUBT * (1 - working)
        # No figure can make a run faster than its compute allows, whatever its slope here.
        sensitivity = slopes * (_LEEWAY_SHARE if self._is_described else 1.5)
        # Each stage of ZeRO is other code, whose transfers may be quicker or slower than the rest.
        stages = np.broadcast_to(arrays.zero_stage, len(runs))[:, None] == np.arange(4)
        doubts = np.array([_OWN_ZERO_DOUBT if run.trainer == BUILT_IN_TRAINER else _ZERO_DOUBT for run in runs])
        reducing = doubts * found.terms_s["data_parallel"] / found.step_time_s
        sensitivity = np.hstack([sensitivity, reducing[:, None] * stages])
        most = (_COMPUTE_DOUBT if self._is_described else 1.0) - np.log(working) / 2
        sensitivity *= np.minimum(most / np.linalg.norm(sensitivity, axis=1), 1)[:, None]
        own_variance = (_UNIQUE * doubt) ** 2 + crowded**2
        return _Described(log_time - crowded, sensitivity, layout, size, doubt, cell, own_variance)

    def outlook(self, runs: Sequence[Run]) -> tuple[Values, Values]:
        """The predicted step time and the chance of fitting, quickly, for any number of runs."""
        arrays, machine = as_arrays(runs, self.system), machine_for(self.system, runs)
        found = evaluate(arrays, machine)
        # The doubt is generous, since `chances` judges the runs that are kept more exactly.
        doubt = np.maximum(arrays.habits.memory_doubt, _LEAST_MEMORY_DOUBT)
        return found.step_time_s, np.nan_to_num(
            fit_chance(np.log(found.used_bytes / machine.capacity_bytes), doubt), nan=1
        )

    def chances(self, runs: Sequence[Run]) -> Values:
        """Each run's chance of fitting, with all that is in doubt about the trainer's habits."""
        return self._memory.chances(runs)

    def log_times(self, groups: Sequence[Sequence[Run]]) -> Iterator[tuple[Values, Values]]:
        """For each group of runs, the mean and the covariance of the logarithms of their step times."""
        if not groups:
            return
        together = self._describe([run for runs in groups for run in runs])
        ends = np.cumsum([0, *map(len, groups)])
        shared = (
            scipy.linalg.solve_triangular(self._factor, self._known.covariance(together), lower=True)
            if self._known
            else None
        )
        for part in (slice(start, end) for start, end in itertools.pairwise(ends)):
            group = _Described(**{name: values[part] for name, values in vars(together).items()})
            mean, covariance = group.log_time, group.covariance(group) + np.diag(group.own_variance)
            if shared is not None:
                mean, covariance = (
                    mean + shared[:, part].T @ self._whitened,
                    covariance - shared[:, part].T @ shared[:, part],
                )
            yield mean, covariance
