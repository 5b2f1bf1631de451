"""The advice of `meshsweep advise`, in words."""

from meshsweep.advice.advice import Advice, unanchored_fit_chance
from meshsweep.files import GIB
from meshsweep.predict.prediction import predict
from meshsweep.predict.reasons import duration, terms_of
from meshsweep.report.answer_text import basis_of, devices_of
from meshsweep.results.words import layout_words, rounded
from meshsweep.spec.run import Row

_LARGEST_KINDS = 3
_NOTABLE = 0.01
# What a trace can tell apart, with its column there, and the predictor's terms within each.
_KINDS: dict[str, tuple[str, dict[str, tuple[str, ...]]]] = {
    "compute": (
        "compute_us",
        {
            "the model": ("matmul", "experts", "attention", "elementwise", "embedding_and_head", "correction"),
            "recomputation": ("recompute",),
            "the optimizer": ("optimizer",),
        },
    ),
    "transfers and waiting for other ranks": (
        "non_compute_us",
        {
            **{f"{name} parallelism": (f"{name}_parallel",) for name in ("tensor", "context", "expert", "data")},
            "the pipeline": ("pipeline_transfer", "pipeline_bubble"),
            "offloading": ("offload",),
            "stragglers": ("stragglers",),
        },
    ),
    "waiting for the host": ("idle_us", {"": ("host", "crowding")}),
}


def gain(ratio: float, largest: float = 0) -> str:
    """A speed ratio as a percentage, or as "N times" if it or `largest`, which it is shown beside, is 2 or more."""
    if max(ratio, largest) >= 2:
        return f"{ratio:.2f} times"
    return f"{ratio - 1:+.1%}" if abs(ratio - 1) < 0.1 else f"{ratio - 1:+.0%}"


def title(advice: Advice) -> str:
    run, site = advice.case.run, advice.case.site
    return f"{run.model} on {devices_of(run, site)} with {run.trainer}: {layout_words(advice.rows[0])}."


def memory(advice: Advice) -> list[str]:
    case = advice.case
    if not (capacity_gib := case.site.memory_gib):
        return []
    found, chance = predict([case.run], case.as_predicted, {}), unanchored_fit_chance(case)
    need = f"{rounded(float(found.used_bytes[0]) / GIB)} of {rounded(capacity_gib)} GiB"
    if case.measured_s:
        suspicion = ", so check that this is the system that it ran on" * (chance < 0.5)
        return [f"It fits, since it ran. It is predicted to need {need}{suspicion}."]
    if advice.fits:
        return [f"It is predicted to fit: it needs about {need}."]
    kinds = sorted(((float(size[0]) / GIB, kind) for kind, size in found.memory_bytes.items()), reverse=True)
    largest = ", ".join(f"{kind} {rounded(size_gib)}" for size_gib, kind in kinds[:_LARGEST_KINDS])
    verdict = "It ran out of memory" if case.is_out_of_memory else f"Its chance of fitting is {chance:.0%}"
    sentences = [f"{verdict}: it needs about {need} ({largest})."]
    if case.is_out_of_memory and chance >= 0.5:
        sentences = [f"{verdict}, though it is predicted to need only {need} ({largest}). The advice allows for that."]
    if advice.cure:
        sentences.append(f"The smallest change that is predicted to cure it: {advice.cure[1].changes}.")
    return sentences


def speed(advice: Advice) -> list[str]:
    """Sentences on the measured and the predicted step time, and on the likely causes of a slow job."""
    case, row = advice.case, advice.rows[0]
    predicted = duration(row["predicted_step_time_s"])
    ends = " to ".join(duration(row[f"predicted_step_time_{end}_s"]) for end in ("low", "high"))
    if not case.measured_s:
        return [f"A step is predicted to take {predicted} ({ends}).", *advice.symptoms]
    measured = f"A step takes {duration(case.measured_s)}, against a predicted {predicted} ({ends})."
    if not advice.is_far_slower:
        return [measured, *advice.symptoms]
    hint = "Nothing that was given shows why. Add the ranks' profiler traces, or the output of nccl-tests."
    times = case.measured_s / row["predicted_step_time_s"]
    return [f"It is {times:.1f} times as slow as predicted. {measured}", *(advice.symptoms or [hint])]


def verdict(advice: Advice) -> list[str]:
    failure = advice.case.row.get("status") in ("fail", "timeout", "oom") and not advice.case.is_out_of_memory
    ending = [f"Its log ends in a failure: {advice.case.row.get('cause')}."] * failure
    return (
        [*ending, *speed(advice), *memory(advice)]
        if advice.is_far_slower
        else [*ending, *memory(advice), *speed(advice)]
    )


def where_it_goes(advice: Advice) -> list[Row]:
    """Milliseconds by part of the step: as measured, as predicted, and under the first advised layout."""
    case, traced = advice.case, [rank for rank in advice.case.ranks if rank.get("steps")]
    columns = {"predicted ms": terms_of(case.run, case.as_it_is)}
    columns |= {"advised, predicted ms": terms_of(advice.runs[1], case.as_advised)} if advice.runs[1:] else {}
    rows: list[Row] = []
    for kind, (column, parts) in _KINDS.items():
        measured_ms = sum(rank[column] / rank["steps"] / 1e3 / len(traced) for rank in traced) if traced else None
        for part, terms in ({kind: sum(parts.values(), ())} | (parts if len(parts) > 1 else {})).items():
            row = {name: 1e3 * sum(own.get(term, 0) for term in terms) for name, own in columns.items()}
            if part == kind or any(row[name] > _NOTABLE * 1e3 * sum(columns[name].values()) for name in row):
                label = part if part == kind else f"- {part}"
                rows.append({"part": label, "measured ms": measured_ms if part == kind else None} | row)
    whole = {name: 1e3 * sum(own.values()) for name, own in columns.items()}
    rows.append({"part": "the whole step", "measured ms": case.measured_s and 1e3 * case.measured_s} | whole)
    names = [name for name in rows[0] if any(row[name] is not None for row in rows)]
    return [{name: _cell(row[name]) for name in names} for row in rows]


def _cell(value: str | float | None) -> str | int | None:
    return round(value) if isinstance(value, float | int) else value


def recommendation(advice: Advice) -> str:
    if len(advice.rows) == 1:
        return "No layout is predicted over 2% faster." if advice.fits else ""
    row = advice.rows[1]
    point, low, high = (gain(row[f"speed_ratio{end}"], row["speed_ratio_high"]) for end in ("", "_low", "_high"))
    anchor = "its measured step" if advice.case.measured_s else "its predicted step"
    return (
        f"The fastest layout with the same model, batch and numerics: {layout_words(row)}.\n"
        f"Its predicted gain is {point} ({low.removesuffix(' times')} to {high}), which takes {anchor} to "
        f"{duration(row['expected_step_time_s'])}."
    )


def closing(advice: Advice) -> list[str]:
    doubt = advice.case.row.get("doubt")
    return [
        *advice.remarks,
        *([f"In doubt: {doubt}."] if doubt else []),
        f"Predictions are {basis_of(advice.case.site)}.",
    ]
