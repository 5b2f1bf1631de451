"""The closed form of a pipeline's length, against a plain simulation of each schedule."""

import functools
import random
from types import SimpleNamespace

import numpy as np
import pytest

from meshsweep.predict.pipelines import bubble_and_pace_s

pytestmark = pytest.mark.slow
_TORCH_NAMES = {"interleaved": "Interleaved1F1B", "zero_bubble": "InterleavedZeroBubble"}


@functools.cache
def orders(schedule, pp, count, virtual):
    """Each rank's passes as (stage, kind, micro-batch). B is a whole backward pass, and I and W are its two halves."""
    if schedule in _TORCH_NAMES:
        from torch.distributed.pipelining._schedule_visualizer import get_schedule_ops

        ranks = get_schedule_ops(_TORCH_NAMES[schedule], pp, count, virtual)
        return [[(a.stage_index, a.computation_type.value, a.microbatch_index) for a in own if a] for own in ranks]
    ranks = []
    for rank in range(pp):
        ahead = count if schedule == "gpipe" else min(pp - rank, count)
        passes = [(rank, "F", index) for index in range(ahead)]
        for index in range(count):
            passes += [(rank, "B", index)] + [(rank, "F", index + ahead)] * (index + ahead < count)
        ranks.append(passes)
    return ranks


def simulated_s(ranks, stages_s):
    """A pass starts when its rank is free and its input is there. A forward pass is a third of its stage's time."""
    waiting, clocks, ends = [list(reversed(passes)) for passes in ranks], [0.0] * len(ranks), {}
    while any(waiting):
        for rank, passes in enumerate(waiting):
            while passes:
                stage, kind, index = passes[-1]
                needed = (stage - 1, "F", index) if kind == "F" else (stage + 1, "B", index)
                if kind != "W" and 0 <= needed[0] < len(stages_s) and needed not in ends:
                    break
                start_s = max(clocks[rank], ends.get(needed, 0) * (kind != "W"))
                clocks[rank] = start_s + stages_s[stage] * (2 if kind == "B" else 1) / 3
                ends[stage, "B" if kind == "I" else kind, index] = clocks[rank]
                passes.pop()
    return max(clocks)


def closed_form_s(schedule, pp, count, virtual, stages_s):
    rank_s = np.array([sum(stages_s[rank::pp]) for rank in range(pp)])
    kinds = {"is_gpipe": schedule == "gpipe", "is_looped": schedule in _TORCH_NAMES, "is_full": 0}
    kinds["is_zero_bubble"] = schedule == "zero_bubble"
    runs = SimpleNamespace(pp=pp, virtual=virtual, micro_batches=count, rank=np.arange(pp), **kinds)
    return count * rank_s.max() + bubble_and_pace_s(runs, rank_s, rank_s.cumsum() - rank_s, rank_s.sum())[0]


def errors(schedule, unevenness, rounds):
    draw, found = random.Random(0), []
    for _ in range(60):
        pp, virtual = draw.choice((2, 4, 8)), draw.choice((2, 4)) if schedule in _TORCH_NAMES else 1
        sizes = schedule, pp, int(pp * draw.choice(rounds)), virtual
        stages_s = [1 + draw.uniform(-unevenness, unevenness) for _ in range(pp * virtual)]
        found.append(closed_form_s(*sizes, stages_s) / simulated_s(orders(*sizes), stages_s) - 1)
    return np.abs(found)


@pytest.mark.parametrize("schedule", ["gpipe", "1f1b"])
def test_one_stage_a_rank_is_within_2_percent_on_uneven_stages(schedule):
    assert errors(schedule, 0.3, (0.5, 1, 2, 4, 8)).max() < 0.02


@pytest.mark.parametrize("schedule", _TORCH_NAMES)
def test_a_looped_schedule_is_within_2_percent_on_even_stages_and_typically_on_uneven_ones(schedule):
    """Its closed form sees only each rank's sum, and not how the rank's stages differ."""
    assert errors(schedule, 0, (1, 2, 4, 8)).max() < 0.02
    uneven = errors(schedule, 0.3, (1, 2, 4, 8))
    assert np.median(uneven) < 0.02
