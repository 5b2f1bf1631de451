"""For one model and GPU count: the winner, what it costs, and why it beats the runner-up."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from meshsweep.files import digest
from meshsweep.predict.machine import is_cpu
from meshsweep.predict.reasons import what_limits, why_faster
from meshsweep.report.breakdowns import Breakdown
from meshsweep.report.layout_map import layout_map
from meshsweep.report.run_cards import NUMBER, card, source_of
from meshsweep.results.ranking import NOISE_FLOOR, Contest, noise
from meshsweep.results.training_cost import days_in_all
from meshsweep.results.untried import PREDICTED, is_too_large, is_untried
from meshsweep.results.words import count_words, layout_words, mfu_words, model_title, rounded, status_counts
from meshsweep.spec.run import Row, contest_of
from meshsweep.spec.soundness import LIKELY_TO_FIT

# A prediction explains a measured lead if it is within this factor of it.
_EXPLAINS = 2
# Beyond this error on the winner's step, its terms are only a rough guide.
_FAR_OFF = 0.25


class Tile(NamedTuple):
    label: str
    value: str
    note: str = ""


@dataclass(frozen=True)
class Decision:
    title: str
    contest: Contest
    predicted: Sequence[Row]  # the untried runs that should fit, fastest first
    cost: Row  # of training with the winner

    @property
    def candidates(self) -> list[Row]:
        """A result comes before any prediction."""
        return [*self.contest.ranking, *self.predicted]

    @property
    def best(self) -> Row | None:
        return self.contest.best or next(iter(self.predicted), None)

    @property
    def model(self) -> str:
        return model_title(self.contest.rows[0])

    @property
    def gpus(self) -> int:
        return int(self.contest.rows[0].get("gpus") or 0)

    @property
    def certainty(self) -> str:
        if self.contest.best:
            return self.contest.certainty
        lead = Contest((), self.predicted).lead
        return "the only predicted layout" if lead is None else f"predicted {lead:.1%} ahead"

    @property
    def obstacle(self) -> str:
        rows = self.contest.rows
        return (
            "all are predicted too large"
            if all(is_untried(r) and is_too_large(r) for r in rows)
            else status_counts(rows)
        )


def _size_words(size_gib: float) -> str:
    return f"{rounded(size_gib)} GiB" if size_gib >= 1 else f"{rounded(size_gib * 1024)} MiB"


def _speed_tiles(best: Row) -> list[Tile]:
    rate, is_predicted = best["tok/s/gpu"], best["status"] == PREDICTED
    spread = mfu_words(best)
    ends_s = [best.get(f"predicted_step_time_{end}_s") for end in ("high", "low")]
    if is_predicted and best.get("step_time_s") and all(ends_s):
        spread += "; " * bool(spread) + " to ".join(rounded(rate * best["step_time_s"] / end_s) for end_s in ends_s)
    tiles = [Tile("Tokens/s per GPU", f"{rate:,.0f}", spread)]
    peak_gib = None if is_predicted else best.get("peak_memory_gib")
    if size_gib := peak_gib or best.get("predicted_memory_gib"):
        notes = [f"of {_size_words(best['capacity_gib'])}"] if best.get("capacity_gib") else []
        if is_predicted and "predicted_fit_chance" in best:
            notes.append(f"{min(best['predicted_fit_chance'], 0.99):.0%} likely to fit")
        tiles.append(Tile("Memory" if peak_gib else "Memory, predicted", _size_words(size_gib), "; ".join(notes)))
    return tiles


def tokens_of(cost: Row, best: Row) -> str:
    """The tokens that the days and the cost are for, in words. If `cost` lacks them, they follow from GPU-hours."""
    tokens = cost.get("train_tokens") or cost.get("gpu_hours_to_train", 0) * 3600 * best["tok/s/gpu"]
    return f"{count_words(int(float(f'{tokens:.3g}')))} tokens" if 1 <= tokens < math.inf else "the table's tokens"


def _cost_tiles(cost: Row, tokens: str) -> list[Tile]:
    said = {name: rounded(value) for name, value in cost.items() if isinstance(value, float)}
    tiles = []
    if cost.get("goodput") == 0:
        return [Tile("Days to train", "never ends", "too many failures")]
    if "days_with_restarts" in said:
        without = f"with restarts; {said['days_to_train']} without" if "days_to_train" in said else "with restarts"
        tiles.append(Tile("Days to train", said["days_with_restarts"], f"on {tokens}, {without}"))
    elif "days_to_train" in said:
        tiles.append(Tile("Days to train", said["days_to_train"], f"on {tokens}, without restarts"))
    else:
        tiles.append(Tile("Days and cost", "unknown", "needs the tokens to train on"))
    hours = cost.get("gpu_hours_to_train", 0) / cost.get("goodput", 1)
    if "cost_to_train" in said:
        tiles.append(Tile("Cost", said["cost_to_train"], f"for {rounded(hours)} GPU-hours" if hours else ""))
    elif hours:
        tiles.append(Tile("Cost in GPU-hours", rounded(hours), "no price is known"))
    if "energy_mwh" in said:
        tiles.append(Tile("Energy", f"{said['energy_mwh']} MWh", "in the GPUs alone"))
    if "goodput" in said:
        interval = (
            f"checkpoint every {said['checkpoint_interval_min']} min" if "checkpoint_interval_min" in said else ""
        )
        tiles.append(Tile("Goodput", f"{cost['goodput']:.1%}", interval))
    return tiles


def _lead_words(best: Row, rival: Row, lead: float) -> str:
    if best["status"] == PREDICTED:
        return "Its lead is too small for a prediction to be sure of." if lead < NOISE_FLOOR else ""
    if rival["status"] == PREDICTED:
        return "No other layout has a sound result, so the runner-up is a prediction."
    ran, limit = f"It ran {lead:.1%} faster than the runner-up", noise(best, rival)
    if lead > limit:
        return f"{ran}, which is beyond noise of {limit:.0%}."
    return f"{ran}, which is within noise of {limit:.0%}, so measure both again before you rely on it."


def _unexplained(best: Row, rival: Row, lead: float, predicted_lead: float) -> str:
    """A sentence if the predicted lead is far from the measured one. `why_faster` covers a predicted lead of zero."""
    if PREDICTED in (best["status"], rival["status"]) or predicted_lead < 0.001:
        return ""
    if lead > noise(best, rival) and predicted_lead * _EXPLAINS < lead:
        return "That is under half of the real lead; the predictor cannot explain the rest."
    is_overstated = predicted_lead > _EXPLAINS * lead and predicted_lead - lead > noise(best, rival)
    return "The runs show far less of a gap, so the predictor overstates this." if is_overstated else ""


def _why(pair: Sequence[Row], found: Sequence[Breakdown], has_reasons: bool) -> list[str]:
    best, ours = pair[0], found[0]
    sentences = []
    if len(pair) > 1:
        rival, theirs = pair[1], found[1]
        lead = best["tok/s/gpu"] / rival["tok/s/gpu"] - 1
        sentences.append(_lead_words(best, rival, lead))
        # A result can rank above a prediction that is faster, and then it has no lead to explain.
        if has_reasons and lead >= 0 and ours.time_s and theirs.time_s and ours.run and theirs.run and ours.system:
            sentences.append(why_faster(ours.run, theirs.run, ours.system))
            sentences.append(_unexplained(best, rival, lead, theirs.step_time_s / ours.step_time_s - 1))
    else:
        sentences.append("It has no runner-up.")
    if has_reasons and ours.time_s and ours.run and ours.system:
        sentences.append(what_limits(ours.run, ours.system))
    if ours.time_s and best.get("step_time_s") and abs(error := ours.step_time_s / best["step_time_s"] - 1) > _FAR_OFF:
        sentences.append(f"The predicted step is {error:+.0%} off the real one, so take its terms as a rough guide.")
    return [*filter(None, sentences)]


def _cautions(decision: Decision, best: Row, breakdown: Breakdown) -> list[str]:
    cautions = [decision.cost["cost_remark"]] if decision.cost.get("cost_remark") else []
    if best["status"] == PREDICTED and breakdown.system and is_cpu(breakdown.system):
        cautions.append("This is a prediction for CPU ranks, which says nothing about GPUs.")
    if best["status"] == PREDICTED and best.get("predicted_fit_chance", 1) < LIKELY_TO_FIT:
        safe = next((row for row in decision.predicted if row.get("predicted_fit_chance", 0) >= LIKELY_TO_FIT), None)
        slower = f"{1 - safe['tok/s/gpu'] / best['tok/s/gpu']:.1%} slower: {layout_words(safe)}" if safe else ""
        cautions.append("It may not fit." + (f" The first that is likely to is {slower}." if safe else ""))
    if decision.contest.best and decision.predicted:
        # Beating the winner's own prediction too rules out a predictor that is merely optimistic.
        untried, bar = decision.predicted[0], max(best["tok/s/gpu"], best.get("predicted_tok/s/gpu") or 0)
        if (lead := untried["tok/s/gpu"] / bar - 1) > NOISE_FLOOR:
            cautions.append(f"A layout that was not run is predicted {lead:.0%} faster: {layout_words(untried)}.")
    return cautions


def _figures(decision: Decision, best: Row) -> dict[str, Any]:
    """The figures with which the page compares a winner with those of other systems and GPU counts."""
    cost, work = decision.cost, contest_of(best | dict.fromkeys(("system", "gpus", "experiment", "global_batch_size")))
    figures = {"system": best.get("system") or best.get("predicted_system") or "", "rate": best["tok/s/gpu"]}
    figures |= {"work": digest(work, 8), "batch": best.get("global_batch_size"), "cost": cost.get("cost_to_train")}
    if "days_to_train" in cost and cost.get("goodput") != 0:
        figures |= {"days": days_in_all(cost), "tokens": tokens_of(cost, best)}
    return figures


def panel(decision: Decision, breakdowns: Sequence[Breakdown], has_reasons: bool) -> dict[str, Any]:
    """What the page's script draws. The reasons take three predictions, so a page with very many does without."""
    candidates = decision.candidates
    shown = {"title": decision.title, "model": decision.model, "gpus": decision.gpus}
    shown["map"] = layout_map(decision.contest.rows, candidates)
    if not candidates:
        return shown | {"why": [f"Nothing to recommend: {decision.obstacle}."]}
    best, pair = candidates[0], candidates[:2]
    found = [breakdowns[row[NUMBER]] for row in pair]
    return shown | {
        "source": source_of(best),
        "pair": [*map(card, pair, found)],
        **_figures(decision, best),
        "tiles": [*_speed_tiles(best), *_cost_tiles(decision.cost, tokens_of(decision.cost, best))],
        "why": _why(pair, found, has_reasons),
        "cautions": _cautions(decision, best, found[0]),
    }
