"""The fastest layouts of one workload on one system and GPU count, from predictions and what was measured."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from meshsweep.files import GIB
from meshsweep.plan.fallback import is_too_large
from meshsweep.plan.optimum import fastest, kind_of, refined
from meshsweep.plan.pruning import MemoryProofs
from meshsweep.plan.space import Space
from meshsweep.predict.prediction import as_trained, predict, predict_rows, with_predictions
from meshsweep.predict.reasons import TIE, what_limits, why_faster
from meshsweep.results.ranking import caveat, contests
from meshsweep.results.training_cost import training_cost
from meshsweep.results.words import layout_words
from meshsweep.search.choice import WINNING_MARGIN
from meshsweep.search.remedies import bf16_gain, fewest_gpus, numerics_that_fit
from meshsweep.spec.run import Row, Run
from meshsweep.spec.soundness import UNLIKELY_TO_FIT

_TRIED = ("completed", "oom", "fail", "timeout")
_FOLLOW_SPEED = (
    *("predicted_tok/s/gpu", "predicted_mfu", "predicted_mfu_causal"),
    *("predicted_step_time_s", "predicted_step_time_low_s", "predicted_step_time_high_s"),
)


def known_speed(row: Row) -> float:
    """Tokens a second and GPU: as measured, or else as predicted."""
    return float(row.get("tok/s/gpu") or row["predicted_tok/s/gpu"])


def speed_ratio(row: Row, other: Row) -> float:
    """The ratio of the two whole jobs' throughputs."""
    return float(known_speed(row) * row["gpus"] / known_speed(other) / other["gpus"])


@dataclass(frozen=True)
class Answer:
    space: Space
    ranking: list[tuple[Run, Row]]  # all that were found likely to fit, best first
    obstacle: str = ""  # why the ranking is empty, if it is
    is_runnable: bool = True  # whether the trainer has any valid layout, fitting or not
    riskier: tuple[Run, Row] | None = None  # less likely to fit than the first, and clearly faster
    bf16_gain: float = 0.0  # of the best layout with gradients in bf16, where they were not allowed

    def rows(self, count: int) -> list[Row]:
        system, train_tokens = self.space.system, self.space.experiment.train_tokens
        return [
            row | {"rank": rank} | training_cost(known_speed(row), row["gpus"], train_tokens, system)
            for rank, (_, row) in enumerate(self.ranking[:count], 1)
        ]

    def reasons(self, shown: int) -> list[str]:
        """Why the first wins, and what limits it. Layouts after the first `shown` are spelled out."""
        run, row = self.ranking[0]
        sentences = [self._lead(shown), what_limits(run, self.space.system)]
        if self.riskier:
            other = self.riskier[1]
            sentences.append(
                f"A riskier layout is predicted {known_speed(other) / known_speed(row) - 1:.1%} faster, with a "
                f"{other['predicted_fit_chance']:.0%} chance of fitting: {layout_words(other)}."
            )
        if self.bf16_gain >= TIE:
            sentences.append(
                f"Gradients in bf16 would be {self.bf16_gain:.1%} faster, but change the numerics; "
                "to allow them, add --axis grad_dtype=bf16."
            )
        return sentences

    def _named(self, index: int, shown: int) -> str:
        return f"number {index + 1}" + (f" ({layout_words(self.ranking[index][1])})" if index >= shown else "")

    def _lead(self, shown: int) -> str:
        (run, row), system = self.ranking[0], self.space.system
        if len(self.ranking) == 1:
            return "The first is the only layout that was found likely to fit."
        leads = [known_speed(row) / known_speed(other) - 1 for _, other in self.ranking]
        is_measured = "tok/s/gpu" in row
        place = 1 if is_measured else next((index for index, lead in enumerate(leads) if lead >= TIE), 1)
        rival, why = self._named(place, shown), why_faster(run, self.ranking[place][0], system)
        if not is_measured:
            level = f"The first {place} are level. " if place > 1 else ""
            return f"{level}The first leads {rival}. {why}"
        if leads[1] < 0:
            return f"The first was measured. The predicted lead of {rival} is within its interval."
        against = rival if "tok/s/gpu" in self.ranking[1][1] else f"the prediction for {rival}"
        return f"The first was measured {leads[1]:.1%} faster than {against}. {why}"


def _of_space(space: Space, results: Mapping[Run, Row]) -> dict[Run, Row]:
    labels = {"experiment": space.start.experiment, "model": space.start.model}
    return {own: row | labels for run, row in results.items() if (own := space.adopted(run))}


def _from_balanced(space: Space, results: Mapping[Run, Row]) -> dict[Run, Row]:
    """What runs under forced balance show of the same layouts with a real router, as columns of a prediction."""
    balanced = {run: row for run, row in results.items() if as_trained(run) != run and not space.adopted(run)}
    rows = with_predictions(balanced, space.system)
    sound = {row["run_name"]: row for contest in contests(rows.values()) for row in contest.ranking}
    found: dict[Run, Row] = {}
    for run, row in rows.items():
        if not (twin := space.adopted(as_trained(replace(run, repeat=0)))):
            continue
        if _is_ruled_out(row) or row.get("status") == "completed":
            found.setdefault(twin, {"predicted_fit_chance": row.get("predicted_natural_fit_chance", 1.0)})
        if _is_ruled_out(row):
            found[twin] = {"predicted_fit_chance": 0.0}
        elif (timed := sound.get(run.name)) and timed.get("predicted_tok/s/gpu"):
            found[twin]["speed_over_prediction"] = timed["tok/s/gpu"] / timed["predicted_tok/s/gpu"]
    return found


def _corrected(row: Row, known: Row) -> Row:
    """A prediction, with what the same layout showed under forced balance."""
    if not known:
        return row
    factor = known.get("speed_over_prediction", 1)
    powers = {name: -1 if name.endswith("_s") else 1 for name in _FOLLOW_SPEED if row.get(name)}
    scaled = {name: row[name] * factor**power for name, power in powers.items()}
    chance = {"predicted_fit_chance": known["predicted_fit_chance"], "predicted_fits": True}
    return row | scaled | chance | {"origin": "predicted from a run under forced balance"}


def _is_ruled_out(row: Row) -> bool:
    return is_too_large(row) or row.get("dry_run_fits") is False


def predicted_rows(runs: list[Run], space: Space) -> dict[Run, Row]:
    system = space.system
    if not runs:
        return {}
    headrooms_gib = (system.memory_gib or float("nan")) - predict(runs, system, {}).used_bytes / GIB
    origin = "predicted for CPU ranks" if system.device == "cpu" else "predicted"
    return {
        run: {"predicted_fit_chance": 1.0}
        | run.to_row()
        | {"system": system.name, "origin": origin}
        | prediction
        | ({"predicted_headroom_gib": headroom_gib} if system.memory_gib else {})
        for run, prediction, headroom_gib in zip(runs, predict_rows(runs, system), headrooms_gib.tolist(), strict=True)
    }


def _obstacle(space: Space, refusal: str, riskier: Row | None) -> str:
    where = f"{space.start.model} on {space.start.layout.gpus:,} x {space.system.name}"
    if refusal:
        return f"{space.start.trainer} has no valid layout for {where}: {refusal}"
    found = fewest_gpus(space)
    remedy = f"the smallest count that fits is {found.run.layout.gpus} GPUs" if found else "no larger count helps"
    remedy += numerics_that_fit(space)
    if not riskier:
        return f"no layout of {where} is predicted to fit in {space.system.memory_gib:g} GiB; {remedy}"
    return (
        f"no layout of {where} is {space.least_fit_chance:.0%} likely to fit in {space.system.memory_gib:g} GiB; "
        f"{remedy}. Here, the fastest that may fit has a {riskier['predicted_fit_chance']:.0%} chance; "
        f"to see such layouts, add --min-fit-chance {UNLIKELY_TO_FIT}"
    )


def _with_measured(ranking: list[tuple[Run, Row]], measured: Mapping[Run, Row], space: Space) -> list[tuple[Run, Row]]:
    """Inserts the measured runs. Each goes before a prediction, unless even the slow end of its interval wins."""
    ranking, rows = list(ranking), predicted_rows(list(measured), space)
    for run, result in sorted(measured.items(), key=lambda pair: known_speed(pair[1])):
        proof = {"predicted_fits": True, "predicted_fit_chance": 1.0, "origin": caveat(result) or "measured"}
        row = result | rows[run] | proof
        time_s = run.tokens_per_step / run.layout.gpus / known_speed(row)
        beaten = (
            i
            for i, (_, other) in enumerate(ranking)
            if "tok/s/gpu" in other or other["predicted_step_time_high_s"] >= time_s
        )
        ranking.insert(next(beaten, len(ranking)), (run, row))
    return ranking


def best_layouts(space: Space, results: Mapping[Run, Row]) -> Answer:
    """The fastest layouts that have the space's chance of fitting, or were seen to fit."""
    twins, results, proofs = _from_balanced(space, results), _of_space(space, results), MemoryProofs()
    for run in (run for run, row in results.items() if _is_ruled_out(row)):
        proofs.add(run)
    by_name = {row["run_name"]: run for run, row in results.items()}
    measured = {by_name[row["run_name"]]: row for contest in contests(results.values()) for row in contest.ranking}
    # A run that failed is not offered again.
    tried = {run.layout for run, row in results.items() if row.get("status") in _TRIED or _is_ruled_out(row)}

    def predicted(runs: list[Run], least_chance: float) -> list[tuple[Run, Row]]:
        """The fastest of each kind, fastest first. `runs` come in that order too."""
        chances = {run: known["predicted_fit_chance"] for run, known in twins.items()}
        kept: dict[object, Run] = {}
        for run in [*twins, *runs]:
            if run.layout not in tried and not proofs.against(run) and chances.get(run, 1) >= least_chance:
                kept.setdefault(run if run in twins else kind_of(run.layout), run)
        rows = predicted_rows(list(kept.values()), space)
        pairs = ((run, _corrected(row, twins.get(run, {}))) for run, row in rows.items())
        return sorted(pairs, key=lambda pair: -known_speed(pair[1]))

    found = fastest(space, [run.layout for run in (*measured, *twins)])
    safe = predicted([rated.run for rated in found.ranking if rated.fits], space.least_fit_chance)
    ranking = _with_measured(safe, measured, space)
    riskier = None
    if found.ranking and space.least_fit_chance > UNLIKELY_TO_FIT:
        bolder = refined(replace(space, least_fit_chance=UNLIKELY_TO_FIT), found)
        riskier = next(iter(predicted([rated.run for rated in bolder if rated.fits], UNLIKELY_TO_FIT)), None)
    if not ranking:
        obstacle = _obstacle(space, "" if found.ranking else found.refusal, riskier[1] if riskier else None)
        return Answer(space, [], obstacle, bool(found.ranking))
    is_worth_it = (
        riskier
        and riskier[1]["predicted_fit_chance"] < space.least_fit_chance
        and known_speed(riskier[1]) > known_speed(ranking[0][1]) * (1 + WINNING_MARGIN)
    )
    return Answer(space, ranking, riskier=riskier if is_worth_it else None, bf16_gain=bf16_gain(space, found))
