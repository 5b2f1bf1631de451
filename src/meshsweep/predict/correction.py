"""A learned factor on the physical model, for what it cannot know, such as the kernel that a size gets."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from meshsweep.predict.runs import Runs
from meshsweep.spec.models.operations import Values
from meshsweep.spec.models.shape import Shape
from meshsweep.spec.run import Run

MAX_ANCHORS = 64
# Hidden size, tp, tokens in a micro-batch, pp and replicas: the doublings over which a correction fades.
_REACH = np.array([0.8, 0.8, 0.8, 3.0, 3.0])
_RIDGE = 0.5
_LARGEST_LOG = 0.3

# A row for each anchor: the five sizes of `sizes_of`, and a weight.
Anchors = Sequence[Any]


class ModelKey(NamedTuple):
    """Models that agree in these run the same kernels, however many layers they have."""

    hidden: int
    heads: int
    experts: int


def model_key(shape: Shape) -> ModelKey:
    return ModelKey(shape.hidden_size, shape.num_attention_heads, shape.num_experts)


def model_offsets(models: Sequence[Any], runs: Sequence[Run]) -> Values:
    """The logarithm of each run's factor in `calibration.models`, or 0 for a model that is not there."""
    known = {ModelKey(*key): offset for *key, offset in models}
    return np.array([known.get(model_key(run.shape), 0.0) for run in runs])


def sizes_of(runs: Runs) -> Values:
    columns = (runs.hidden, runs.tp, runs.tokens, runs.pp, runs.dp * runs.cp)
    return np.stack([np.broadcast_to(column, len(runs)) for column in columns], 1)


def likeness(left: Values, right: Values) -> Values:
    """A Gaussian kernel between rows that are already scaled."""
    return np.exp(np.minimum(left @ right.T - (left**2).sum(1)[:, None] / 2 - (right**2).sum(1) / 2, 0))


def _scaled(sizes: Values) -> Values:
    return np.log2(sizes) / _REACH


def log_factor(anchors: Anchors, runs: Runs) -> Values:
    """The logarithm of each run's correction, which fades to 0 away from the measured sizes."""
    table = np.array(anchors, float)
    return np.clip(
        likeness(_scaled(sizes_of(runs)), _scaled(table[:, :-1])) @ table[:, -1], -_LARGEST_LOG, _LARGEST_LOG
    )


def learn(runs: Runs, log_errors: Values) -> Anchors:
    """Kernel ridge regression on a few anchors, each as far from the others as can be."""
    sizes = sizes_of(runs)
    places = _scaled(sizes)
    chosen: list[int] = []
    distances = np.full(len(places), np.inf)
    while len(chosen) < MAX_ANCHORS and distances.max() > 0.1:
        chosen.append(int(distances.argmax()))
        distances = np.minimum(distances, ((places - places[chosen[-1]]) ** 2).sum(1))
    trust = 1 / (1 + (log_errors / _LARGEST_LOG) ** 4)
    basis = likeness(places, places[chosen])
    normal = basis.T @ (basis * trust[:, None]) + _RIDGE * basis[chosen] + 1e-2 * np.eye(len(chosen))
    weights = np.linalg.solve(normal, basis.T @ (trust * log_errors))
    return [[*map(int, sizes[index]), round(float(weight), 4)] for index, weight in zip(chosen, weights, strict=True)]
