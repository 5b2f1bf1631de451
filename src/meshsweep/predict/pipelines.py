"""The length of a pipelined step in closed form. tests/predict/test_pipelines.py holds it against a simulation."""

import numpy as np

from meshsweep.predict.runs import Runs
from meshsweep.spec.models.operations import Values

# Zero-bubble schedules fill two thirds of the bubble with the weights' gradients.
_ZERO_BUBBLE_LEFT = 1 / 3


def bubble_and_pace_s(runs: Runs, rank_s: Values, before_s: Values, all_ranks_s: Values) -> tuple[Values, Values]:
    """How much longer the step takes than the busiest rank's own work, and the mean time between two micro-batches.

    The times are for one micro-batch: on each rank of `Runs.rank`, on the ranks before each, and on all ranks.
    """
    busiest_s, count = rank_s.max(0), runs.micro_batches
    # Every other rank's turn at one micro-batch is spent waiting.
    waiting_s = (all_ranks_s - busiest_s) / runs.virtual * (1 - (1 - _ZERO_BUBBLE_LEFT) * runs.is_zero_bubble)
    is_1f1b = (runs.pp > 1) * (1 - runs.is_gpipe) * (1 - runs.is_looped)
    if not np.any(is_1f1b):
        return waiting_s, busiest_s
    # Under 1F1B a rank works ahead while its first micro-batch passes through the later ranks, and catches up while
    # its last one does. Only what that work does not cover is idle.
    after_s, ahead = all_ranks_s - before_s - rank_s, np.minimum(runs.pp - 1 - runs.rank, count - 1)
    forward_s = rank_s / (3 + runs.is_full)
    filling_s = np.maximum(after_s - ahead * forward_s, 0)
    draining_s = np.maximum(after_s - ahead * (rank_s - forward_s), 0) * (count > runs.pp - runs.rank)
    ends_s = before_s + count * rank_s + filling_s + draining_s
    bubble_s = np.where(is_1f1b, ends_s.max(0) - count * busiest_s, waiting_s)
    return bubble_s, busiest_s - (waiting_s - bubble_s) / count
