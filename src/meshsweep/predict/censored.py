"""Bayesian linear regression where most observations say only "above" or "below", by expectation propagation."""

from typing import NamedTuple

import numpy as np
import scipy

from meshsweep.spec.models.operations import Values

_PASSES = 200


class Posterior(NamedTuple):
    mean: Values
    covariance: Values
    score: float  # the log-likelihood of each observation given the others, added up


def posterior(slopes: Values, offsets: Values, signs: Values, noise: Values, outliers: Values) -> Posterior:
    """The posterior of standard normal steps. Each value is its offset, plus its slopes times the steps.

    A sign of 1 or -1 says on which side of zero the value lies, and a sign of 0 that it is zero. `outliers` is the
    chance that an observation means nothing.
    """
    precisions, shifts = np.zeros(len(offsets)), np.zeros(len(offsets))
    mean, is_exact = np.zeros(slopes.shape[1]), signs == 0
    move, damping = mean, 0.6
    for number in range(_PASSES):
        covariance = np.linalg.inv(np.eye(len(mean)) + (slopes.T * precisions) @ slopes)
        mean, before = covariance @ (slopes.T @ shifts), mean
        # All observations pull at once, so many that agree overshoot. The steps shrink until they stop swinging.
        move, last_move = mean - before, move
        damping *= 0.6 if move @ last_move < 0 else 1.1 if damping < 0.5 else 1
        variances = np.maximum(((slopes @ covariance) * slopes).sum(1), 1e-12)
        # What the other observations say about each value.
        others = 1 / np.maximum(1 / variances - precisions, 1e-3)
        centres = others * (slopes @ mean / variances - shifts)
        spread = np.sqrt(others + noise**2)
        z = np.clip((offsets + centres) / spread, -30, 30)
        density = (1 - outliers) * np.exp(-(z**2) / 2) / np.sqrt(2 * np.pi) / spread
        likelihood = outliers + np.where(is_exact, density, (1 - outliers) * scipy.special.ndtr(signs * z)) + 1e-300
        if number > 2 and np.abs(move).max(initial=0) < 5e-3 * damping:
            break
        # The first two derivatives of the log-likelihood.
        share = density / likelihood
        pull = np.where(is_exact, -z / spread, signs) * share
        curve = np.where(is_exact, share * (1 - (1 - share) * z**2) / spread**2, pull * (pull + z / spread))
        curve = np.clip(curve, 0, 1 / spread**2)
        precisions += damping * (curve / (1 - others * curve) - precisions)
        shifts += damping * ((pull + centres * curve) / (1 - others * curve) - shifts)
    return Posterior(mean, covariance, float(np.log(likelihood).sum()))
