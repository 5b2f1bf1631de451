"""The fewest layers that a run must recompute in order to fit."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from meshsweep.predict.memory import peak_bytes, used_bytes
from meshsweep.predict.prediction import machine_for
from meshsweep.predict.runs import as_arrays
from meshsweep.spec.layout import Layout
from meshsweep.spec.models.operations import Values
from meshsweep.spec.run import Run
from meshsweep.spec.settings.system import System


def with_fewest_recomputed(runs: Sequence[Run], system: System, room_bytes: Values) -> list[Layout]:
    """Each layout with `recompute: full` on as few layers as keep it within `room_bytes`, or else on all."""
    arrays, machine = replace(as_arrays(runs, system), is_full=1.0, is_selective=0.0), machine_for(system, runs)
    most = np.ceil(arrays.rank_layers.max(0) / arrays.virtual)
    too_few, enough = np.zeros(len(runs)), most
    while np.any(enough - too_few > 1):
        middle = np.ceil((too_few + enough) / 2)
        tried = replace(arrays, recompute_layers=middle)
        fits = used_bytes(peak_bytes(tried, machine), machine, tried) <= room_bytes
        too_few, enough = np.where(fits | (middle == enough), too_few, middle), np.where(fits, middle, enough)
    counts = np.where(enough < most, enough, 0).astype(int).tolist()
    return [replace(run.layout, recompute="full", recompute_layers=n) for run, n in zip(runs, counts, strict=True)]
