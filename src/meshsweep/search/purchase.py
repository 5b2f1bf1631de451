"""What to rent: the cheapest system and GPU count that meet a goal, and sizes nearby that waste less."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from meshsweep.errors import InputError
from meshsweep.plan.optimum import NARROW_BEAM, fastest
from meshsweep.plan.space import on_gpus
from meshsweep.predict.reasons import terms_of
from meshsweep.predict.step_time import COMPUTE_TERMS
from meshsweep.results.training_cost import days_in_all
from meshsweep.results.words import rounded
from meshsweep.search.best import Answer
from meshsweep.spec.run import Row
from meshsweep.spec.settings.values import parse_count

# Sizes nearby are tried where a step loses this share, and named where a GPU does this much more with them.
_WASTEFUL, _MUCH_BETTER = 0.25, 0.15


@dataclass(frozen=True)
class Goal:
    deadline_days: float | None = None
    budget: float | None = None  # in the currency of the prices

    @staticmethod
    def of(deadline_days: float | None, budget: float | str | None) -> "Goal":
        try:
            return Goal(deadline_days, parse_count(budget) if isinstance(budget, str) else budget)
        except ValueError as error:
            raise InputError(f"budget: {error}") from None

    def check(self, has_tokens: bool, has_prices: bool) -> None:
        for name, value in (("deadline_days", self.deadline_days), ("budget", self.budget)):
            if value is not None and not value > 0:
                raise InputError(f"{name}: expected a number above 0, not {value}")
            if value and not has_tokens:
                raise InputError(f"{name} needs the training's length; add --train-tokens, such as 1T")
        if self.budget and not has_prices:
            raise InputError("budget needs a price for every system; add --gpu-hour-price")

    def is_met(self, row: Row) -> bool:
        is_in_time = not self.deadline_days or days_in_all(row) <= self.deadline_days
        return is_in_time and (not self.budget or row.get("cost_to_train", float("inf")) <= self.budget)


def _would_finish(row: Row) -> bool:
    return bool(row.get("days_to_train")) and row.get("goodput") != 0


def _expense(row: Row) -> float:
    """The training's cost, or without a price its GPU-hours."""
    return float(row.get("cost_to_train") or days_in_all(row) * 24 * row["gpus"])


def _offer(row: Row) -> str:
    expense = (
        f"costs {rounded(row['cost_to_train'])}" if "cost_to_train" in row else f"{rounded(_expense(row))} GPU-hours"
    )
    days = f"{rounded(days_in_all(row))} days"
    if "tok/s/gpu" not in row:
        days += (
            f" (up to {rounded(days_in_all(row) * row['predicted_step_time_high_s'] / row['predicted_step_time_s'])})"
        )
    return f"{row['gpus']:,} x {row['system']} with a batch of {row['global_batch_size']:,}: {days}, {expense}"


def cheapest(winners: Sequence[Row], goal: Goal) -> list[Row]:
    """The cheapest row that meets the goal. Without prices, one for each system, since GPU-hours do not compare."""
    meeting = [row for row in winners if _would_finish(row) and goal.is_met(row)]
    if all("cost_to_train" in row for row in meeting):
        return [min(meeting, key=_expense)] if meeting else []
    systems = dict.fromkeys(row["system"] for row in meeting)
    return [min((row for row in meeting if row["system"] == system), key=_expense) for system in systems]


def purchase_words(winners: Sequence[Row], goal: Goal) -> list[str]:
    priced = [row for row in winners if _would_finish(row)]
    limits = [f"in {goal.deadline_days:g} day{'s' * (goal.deadline_days != 1)}"] if goal.deadline_days else []
    limits += [f"within a budget of {goal.budget:,.0f}"] if goal.budget else []
    if not priced or not (limits or len(priced) > 1):
        return []
    that = f" that is done {' and '.join(limits)}" * bool(limits)
    if not (chosen := cheapest(priced, goal)):
        is_too_dear = goal.budget and all(row["cost_to_train"] > goal.budget for row in priced)
        which, nearest = (
            ("cheapest", min(priced, key=_expense)) if is_too_dear else ("fastest", min(priced, key=days_in_all))
        )
        return [f"There is none{that}. The {which} is {_offer(nearest)}."]
    words = [f"The cheapest{' on its system' * (len(chosen) > 1)}{that} is {_offer(row)}." for row in chosen]
    quickest = min(filter(goal.is_met, priced), key=days_in_all)
    words += [f"The fastest{that} is {_offer(quickest)}."] if goal.budget and quickest not in chosen else []
    return words + ["To choose between the systems, add --gpu-hour-price for each."] * (len(chosen) > 1)


def _powers_around(count: int) -> set[int]:
    """The powers of two just below and above `count`. Empty if it is one itself."""
    below = 1 << count.bit_length() - 1
    return {below, 2 * below} if below != count else set()


def nearby_sizes(answer: Answer) -> str:
    """A batch or a GPU count near the question's on which each GPU is predicted to do much more."""
    (run, row), space = answer.ranking[0], answer.space
    gpus, samples, terms_s = run.layout.gpus, run.layout.global_batch_size, terms_of(run, space.system)
    useful_s = sum(terms_s[name] for name in COMPUTE_TERMS if name not in ("recompute", "optimizer"))
    is_wasteful = useful_s < (1 - _WASTEFUL) * sum(terms_s.values())
    # A batch that shares few factors with the GPU count rules out most degrees of data parallelism.
    is_awkward = 4 * math.gcd(samples, gpus) < min(samples, gpus)
    batches = (_powers_around(samples) if is_awkward else None) or ({2 * samples} if is_wasteful else set())
    counts = _powers_around(gpus) or ({gpus // 2} if is_wasteful and gpus > 1 else set())
    gains = {}
    for count, batch in [*((gpus, each) for each in batches), *((each, samples) for each in counts)]:
        ranking = fastest(
            replace(space, start=on_gpus(space.start, space.system, count, batch)), beam=NARROW_BEAM
        ).ranking
        if ranking and ranking[0].fits:
            gains[count, batch] = batch * run.seq_len / count / ranking[0].step_time_s / row["predicted_tok/s/gpu"] - 1
    phrases = []
    for keeps_gpus in (True, False):
        sizes = [size for size in gains if (size[0] == gpus) == keeps_gpus and gains[size] >= _MUCH_BETTER]
        if best := max(sizes, key=gains.__getitem__, default=None):
            what = (
                f"with a batch of {best[1]:,}, which changes what is learned" if keeps_gpus else f"on {best[0]:,} GPUs"
            )
            phrases.append(f"{gains[best]:.0%} more {what}")
    return f"Each GPU is predicted to do {'; and '.join(phrases)}." if phrases else ""
