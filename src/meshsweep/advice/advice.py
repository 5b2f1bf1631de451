"""The advice on one job: whether it fits, how fast it is, and what to change."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from meshsweep.advice.case import Case
from meshsweep.advice.layouts import Neighbourhood, Outlook, broken_rules
from meshsweep.advice.symptoms import symptoms
from meshsweep.plan.optimum import NARROW_BEAM, fastest
from meshsweep.plan.space import Space, experiment_of
from meshsweep.predict.prediction import gain_interval, predict_rows
from meshsweep.search.best import predicted_rows
from meshsweep.search.remedies import fewest_gpus
from meshsweep.spec.run import Row, Run
from meshsweep.spec.soundness import LIKELY_TO_FIT
from meshsweep.spec.tables.columns import RESULT

ADVICE_COLUMNS: dict[str, type] = {
    **{"rank": int, "origin": str, "predicted_headroom_gib": float},
    **dict.fromkeys(("speed_ratio", "speed_ratio_low", "speed_ratio_high", "expected_step_time_s"), float),
    "changes": str,
}
# A job is far slower than predicted beyond its interval, or else from this ratio on.
_FAR_SLOWER = 1.5


class Step(NamedTuple):
    changes: str
    speed_ratio: float  # over the step before


@dataclass(frozen=True)
class Advice:
    case: Case
    rows: list[Row]  # the job, and then the advised layouts
    runs: list[Run]
    steps: list[Step]  # from the job to the first advised layout
    cure: tuple[Run, Step] | None  # the smallest change with which a job fits
    is_far_slower: bool
    symptoms: list[str]
    remarks: list[str]

    @property
    def fits(self) -> bool:
        return bool(self.rows[0]["predicted_fit_chance"] >= LIKELY_TO_FIT)


def _job_row(case: Case) -> Row:
    space = Space(case.run, case.as_it_is, experiment_of(case.run))
    row = predicted_rows([case.run], space)[case.run] | {
        name: case.row[name] for name in case.row.keys() & RESULT.keys()
    }
    if case.measured_s or case.is_out_of_memory:
        row |= {"predicted_fits": not case.is_out_of_memory, "predicted_fit_chance": float(not case.is_out_of_memory)}
        row["origin"] = "from its log" if case.log else "from its trace" if case.ranks else "imported"
    return row | {
        "rank": 0,
        "speed_ratio": 1.0,
        "expected_step_time_s": case.measured_s or row["predicted_step_time_s"],
    }


def _other_remedies(space: Space) -> str:
    """A remark on what else would help a job that no change of its own settings makes fit."""
    remedies: list[str] = []
    for axis in (axis for axis in ("zero_stage", "offload", "tp", "pp") if axis in space.limits and not remedies):
        wider = replace(space, limits={name: values for name, values in space.limits.items() if name != axis})
        if (ranking := fastest(wider, beam=NARROW_BEAM).ranking) and ranking[0].fits:
            remedies.append(f"with {axis}: {getattr(ranking[0].run.layout, axis)}, which you must set up yourself")
    remedies += [f"on {enough.run.layout.gpus} GPUs"] if (enough := fewest_gpus(space)) else []
    others = f"It would fit {'; or '.join(remedies)}" if remedies else "Nor does a larger GPU count help"
    return f"No change of the job's own settings is likely to make it fit. {others}."


def advise(case: Case, count: int) -> Advice:
    own = _job_row(case)
    own_s, measured_s, fits = (
        own["predicted_step_time_s"],
        case.measured_s,
        own["predicted_fit_chance"] >= LIKELY_TO_FIT,
    )
    is_far_slower = bool(measured_s and measured_s > min(own["predicted_step_time_high_s"], _FAR_SLOWER * own_s))
    # Time that the prediction does not explain is taken to stay, whatever the layout.
    unexplained_s = measured_s - own_s if measured_s and is_far_slower else 0.0

    def ratio(before_s: float, after_s: float) -> float:
        return float((before_s + unexplained_s) / (after_s + unexplained_s))

    # A rule of ours does not bind a job that has run, nor one whose script may do more than our own.
    broken, is_sound = broken_rules(case), bool(measured_s or (case.format and case.format.has_own_limits))
    near = Neighbourhood.of(case, waived := broken if is_sound else [])
    if (found := near.fastest(count, own_s if fits else None)) is None and broken:
        near = Neighbourhood.of(case, waived := broken)
        found = near.fastest(count, own_s if fits else None)
    found = found or []
    whose = "and so may the advised layouts" if waived else "which the advised layouts keep"
    remarks = [] if is_sound else [f"The job breaks a rule, {whose}: {rule.reason}." for rule in broken]

    def step(before: Outlook, after: Outlook) -> Step:
        return Step(case.spelled(case.changes(before.run, after.run)), ratio(before.step_time_s, after.step_time_s))

    start, rows = Outlook(case.run, own_s, own["predicted_fit_chance"]), [own]
    predicted = predicted_rows([each.run for each in found], near.space)
    for rank, each in enumerate(found, 1):
        changes, gain = step(start, each)
        ends = gain_interval(own_s / each.step_time_s)
        low, high = (ratio(own_s, own_s / end) for end in ends)
        # At best the unexplained time shrinks with the rest, as that of a slow GPU or link would.
        high = max(high, float(ends[1]))
        figures = {"speed_ratio": gain, "speed_ratio_low": low, "speed_ratio_high": high, "changes": changes}
        rows.append(
            predicted[each.run] | figures | {"rank": rank, "expected_step_time_s": own["expected_step_time_s"] / gain}
        )
    way = near.way_to(found[0], own_s if fits else None) if found else []
    cure = None if fits else near.nearest_that_fits(found)
    remarks += [] if fits or cure else [_other_remedies(near.space)]
    if found and case.format and case.job.path:
        remarks += filter(None, [case.format.checkpoint_remark(case.job, case.run, found[0].run)])
    steps = list(map(step, [start, *way], way))
    runs = [case.run, *(each.run for each in found)]
    return Advice(
        case, rows, runs, steps, cure and (cure.run, step(start, cure)), is_far_slower, symptoms(case), remarks
    )


def unanchored_fit_chance(case: Case) -> float:
    """The job's chance of fitting as predicted without its log."""
    return float(predict_rows([case.run], case.as_predicted)[0].get("predicted_fit_chance", 1))
