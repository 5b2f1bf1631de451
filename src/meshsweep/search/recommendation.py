"""The answer for each model and GPU count, and the trade between GPU counts."""

import math
from collections.abc import Hashable, Mapping
from statistics import NormalDist

from meshsweep.predict.evidence import Evidence
from meshsweep.predict.prediction import on_system, why_unpredictable
from meshsweep.results.ranking import Contest, caveat, contests, noise
from meshsweep.results.training_cost import COST_COLUMNS, cost_of_run, days_in_all, is_on_system
from meshsweep.results.words import layout_words
from meshsweep.search.belief import Belief
from meshsweep.search.choice import WINNING_MARGIN, prospects
from meshsweep.search.guided import gpu_hours_of, without_risky
from meshsweep.spec.run import Row, Run, contest_of
from meshsweep.spec.settings.config import Config
from meshsweep.trainers import find_trainer

RECOMMENDATION_COLUMNS: dict[str, type] = {
    **{"experiment": str, "model": str, "seq_len": int, "global_batch_size": int, "gpus": int},
    **{"run_name": str, "layout": str, "tok/s/gpu": float, "origin": str, "confidence_pct": float, "runners_up": str},
    **{"runs_spent": int, "runs_untried": int, "gpu_hours_spent": float, "gpu_hours_saved": float},
    **{"days_to_train": float, "gpu_hours_to_train": float, "meets_deadline": bool, "is_cheapest": bool, "config": str},
    "system": str,
    **COST_COLUMNS,
    "cost_remark": str,
}
_RIVALS = 10
# Certainty takes a measurement of every candidate.
_MOST_CHANCE_BY_PREDICTION = 0.99


def _is_untried(row: Row) -> bool:
    return row.get("status") == "skipped" and "attempts" not in row


def _chance_against_measured(contest: Contest) -> float:
    best, *others = contest.ranking[:_RIVALS]
    # A difference of the noise's size is taken for two standard deviations.
    leads = (
        (math.log(best["tok/s/gpu"] / row["tok/s/gpu"]) + WINNING_MARGIN) / (noise(best, row) / 2) for row in others
    )
    return math.prod(NormalDist().cdf(lead) for lead in leads)


def recommendations(config: Config, results: Mapping[Run, Row], evidence: Evidence) -> list[Row]:
    """A row for the winner of each contest on each system.

    `confidence_pct` is the chance that no candidate, measured or not, is over 2% faster. It errs on the low side.
    """
    here = on_system(results, config.system)
    # A layout that was measured on another system is untried on this one.
    untried = [run for run, row in results.items() if (_is_untried(row) or run not in here) and not run.repeat]
    bars = without_risky(evidence, results)
    rivals = prospects(Belief(config.system, evidence), bars, untried, contest_of, _RIVALS) if untried else {}
    groups: dict[Hashable, dict[object, dict[Run, Row]]] = {}
    for run, row in results.items():
        if not config.experiments[run.experiment].longest:
            groups.setdefault(contest_of(run), {}).setdefault(row.get("system"), {})[run] = row
    rows, open_contests = [], set(map(contest_of, untried))
    unforeseen = {contest_of(run) for run in untried if why_unpredictable(run)}
    for key, by_system in groups.items():
        for contest_results in by_system.values():
            if not (contest := contests(contest_results.values())[0]).best:
                continue
            is_here, chance = next(iter(contest_results)) in here, _chance_against_measured(contest)
            if is_here and key in open_contests:
                chance *= math.prod(1 - rival.chance_of_winning for rival in rivals.get(key, []))
                chance = min(chance, _MOST_CHANCE_BY_PREDICTION)
            # A run that failed for another reason than memory might have won, and so might one that no model foresees.
            is_complete = all(row["status"] in ("completed", "oom", "skipped") for row in contest_results.values())
            is_known = is_complete and (key not in unforeseen if is_here else len(by_system) == 1)
            confidence = {"confidence_pct": round(100 * chance) if is_known else None}
            rows.append(_row(config, contest, contest_results) | confidence)
    _mark_cheapest(rows)
    return rows


def _row(config: Config, contest: Contest, contest_results: Mapping[Run, Row]) -> Row:
    best = contest.ranking[0]
    run = next(run for run in contest_results if run.name == best["run_name"])
    experiment = config.experiments[run.experiment]
    untried = {other: row for other, row in contest_results.items() if _is_untried(row)}
    spent = [row for row in contest_results.values() if row.get("attempts")]
    files = () if best.get("imported") else find_trainer(run.trainer).config_files_of(experiment.training(run))
    saved = (
        gpu_hours_of(
            other,
            row.get("predicted_step_time_s") or 0 if row.get("predicted_fits", True) else 0,
            experiment,
            config.system,
        )
        for other, row in untried.items()
    )
    row: Row = {name: best.get(name) for name in RECOMMENDATION_COLUMNS} | {
        "layout": layout_words(best),
        "origin": caveat(best) or "measured",
        "runners_up": "; ".join(
            f"{layout_words(r)} ({r['tok/s/gpu'] / best['tok/s/gpu'] - 1:+.1%})" for r in contest.ranking[1:3]
        ),
        "runs_spent": len(spent),
        "runs_untried": len(untried),
        "gpu_hours_spent": sum(row["gpu_hours"] for row in spent),
        "gpu_hours_saved": float(sum(saved)),
        "config": "; ".join(str(run.folder / name) for name in files),
    }
    row |= cost_of_run(best, experiment.train_tokens, config.system if is_on_system(best, config.system) else None)
    if experiment.deadline_days:
        row["meets_deadline"] = days_in_all(row) <= experiment.deadline_days
    return row


def _mark_cheapest(rows: list[Row]) -> None:
    """Marks each model's GPU count that meets the deadline for the fewest GPU-hours in all."""
    groups: dict[object, list[Row]] = {}
    for row in (row for row in rows if row["gpu_hours_to_train"]):
        groups.setdefault((row["experiment"], row["system"], row["run_name"].rpartition("_")[2]), []).append(row)
    for of_workload in groups.values():
        in_time = [row for row in of_workload if row["meets_deadline"] is not False and row["goodput"] != 0]
        cheapest = min(in_time, key=lambda row: days_in_all(row) * row["gpus"], default=None)
        for row in of_workload:
            row["is_cheapest"] = row is cheapest
