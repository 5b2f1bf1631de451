"""Results in words, for the terminal and the report."""

from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

from meshsweep.results.ranking import Contest, caveat, contests, unsound
from meshsweep.results.training_cost import COST_COLUMNS
from meshsweep.results.tree import Tree
from meshsweep.results.untried import PREDICTED, PREDICTED_OOM
from meshsweep.spec.layout import AXES
from meshsweep.spec.run import BUILT_IN_TRAINER, Row, contest_of
from meshsweep.spec.tables.columns import CONTEST
from meshsweep.spec.tables.csv_files import read_own_csv
from meshsweep.table.frames import grouped, to_frame

_DETAILS = {
    "seq_len": "sequence {}",
    "global_batch_size": "batch {}",
    "vocab_size": "vocabulary {}",
    "dtype": "{}",
    "decoder_seq_len": "decoder sequence {}",
    "patch_size": "patch {}",
    "system": "on {}",
    "num_hidden_layers": "{} layers",
    "hidden_size": "hidden size {}",
}
_NAMES = ["experiment", "model"]


def model_title(row: Row) -> str:
    return ", ".join(dict.fromkeys(str(row[name]) for name in _NAMES if row.get(name))) or "unnamed model"


def workload_titles(found: Sequence[Contest]) -> list[str]:
    """A name for each contest's workload, with as much as it takes to tell them apart."""
    firsts = [contest.rows[0] for contest in found]
    frame = to_frame([dict(zip(CONTEST, contest_of(row), strict=True)) for row in firsts], CONTEST)
    others = [name for name in CONTEST if name not in (*_NAMES, *_DETAILS, "gpus")]
    # The other columns of a shape are named only where the usual details leave two workloads alike.
    varies = frame.groupby(_NAMES, dropna=False)[list(_DETAILS)].transform("nunique", dropna=False) > 1
    varies[others] = frame.groupby([*_NAMES, *_DETAILS], dropna=False)[others].transform("nunique", dropna=False) > 1
    titles = []
    for row, flags in zip(firsts, varies.to_dict("records"), strict=True):
        named = (name for name in varies.columns if flags[name] and (row.get(name) is not None or name not in AXES))
        told = [_DETAILS.get(name, f"{name} {{}}").format(row.get(name)) for name in named]
        titles.append(", ".join([model_title(row), *told]))
    return titles


def origin(row: Row) -> str:
    """As `caveat`, for a prediction too."""
    return PREDICTED if row.get("status") in (PREDICTED, PREDICTED_OOM) else caveat(row)


def caveats(rows: Iterable[Row]) -> str:
    found = {origin(row) for row in rows if row.get("status") in ("completed", "oom", PREDICTED, PREDICTED_OOM)}
    named = ", ".join(sorted(found - {""}))
    return f"in part {named}" if named and "" in found else named


def layout_words(row: Row) -> str:
    """Such as `dp 2, tp 4, micro-batch 2 x 16, zero_stage 1`."""
    degrees = [f"{axis} {row[axis]}" for axis in ("dp", "tp", "pp", "cp") if row.get(axis, 1) > 1] or ["one device"]
    batch = f"micro-batch {row.get('micro_batch_size', '?')} x {row.get('batch_accumulation_per_replica', '?')}"
    others = [
        f"{name} {row[name]}"
        for name, axis in AXES.items()
        if not axis.is_splitting and row.get(name) not in (None, axis.default)
    ]
    return ", ".join([*degrees, batch, *others])


def status_counts(rows: Iterable[Row]) -> str:
    return ", ".join(
        f"{count} {status}" for status, count in Counter(row.get("status") or "not run" for row in rows).most_common()
    )


def rounded(value: float) -> str:
    """Three significant digits, which is all that a training's cost deserves."""
    return f"{float(f'{value:.3g}'):,.0f}" if value >= 100 else f"{value:.3g}"


def count_words(count: int) -> str:
    """As a config would give it, such as `15T`."""
    for size, suffix in ((10**12, "T"), (10**9, "B"), (10**6, "M")):
        if count >= size and count % (size // 100) == 0:
            return f"{count / size:g}{suffix}"
    return f"{count:,}"


def cost_words(cost: Row) -> str:
    """Such as `12.1 days to train; 12.9 days with restarts; costs 153,000; 53.5 MWh`."""
    phrases = {
        "days_to_train": "{} days to train",
        "days_with_restarts": "{} days with restarts",
        "cost_to_train": "costs {}",
        "energy_mwh": "{} MWh",
        "checkpoint_interval_min": "checkpoint every {} min",
    }
    said = [phrase.format(rounded(cost[name])) for name, phrase in phrases.items() if cost.get(name)]
    said += [f"goodput {cost['goodput']:.1%}"] if "goodput" in cost else []
    said += ["misses the deadline"] if cost.get("meets_deadline") is False else []
    return "; ".join(said)


def _largest_that_fit(rows: Sequence[Row]) -> list[str]:
    fitting = (row for row in rows if row.get("probes") and row["status"] == "completed" and not row.get("doubt"))
    largest = (max(group, key=lambda row: row[row["probes"]]) for group in grouped(fitting, "experiment", "gpus"))
    return [f"{row['experiment']}, {row['gpus']} GPUs: {row['probes']} {row[row['probes']]:,} fits" for row in largest]


def mixed_hardware(rows: Iterable[Row]) -> list[str]:
    """A sentence, if runs were measured on more than one system, partition or kind of device."""
    measured = [row for row in rows if row.get("status") == "completed" and not row.get("imported")]
    nouns = {"system": "systems", "partition": "partitions", "device_name": "devices"}
    found = {noun: sorted({row[name] for row in measured if row.get(name)}) for name, noun in nouns.items()}
    mixed = [f"the {noun} {' and '.join(values[:5])}" for noun, values in found.items() if len(values) > 1]
    advice = "Compare only runs of one kind, and give other hardware its own results folder."
    return [f"These results mix hardware: {'; '.join(mixed)}. {advice}"] if mixed else []


def mfu_words(row: Row) -> str:
    """Prefers causal MFU, since plain MFU counts work that no kernel does. An imported row may have only plain MFU."""
    if row.get("mfu_causal"):
        return f"causal MFU {row['mfu_causal']:.1f}%"
    return f"MFU {row['mfu']:.1f}% with attention in full" if row.get("mfu") else ""


def retries_words(row: Row) -> str:
    return f"slowed by {row['alloc_retries']} allocator retries" if row.get("alloc_retries") else ""


def fairness_warnings(rows: Sequence[Row]) -> list[str]:
    """What, besides their layouts, may set runs apart."""
    warnings = mixed_hardware(rows)
    if slowed := [row.get("run_name", "?") for row in rows if row.get("alloc_retries")]:
        warnings.append(
            f"In {len(slowed)} of the runs, such as {slowed[0]}, memory was so full that the allocator had to free its "
            "cache during timed steps (alloc_retries). Such a run is slowed by it, and is close to running out."
        )
    native = [row for row in rows if (row.get("trainer"), row.get("status")) == (BUILT_IN_TRAINER, "completed")]
    # 0.1.0 did not record the kernel.
    old = sum(not row.get("attention_backend") for row in native)
    if 0 < old < len(native):
        warnings.append(
            f"{old} runs were measured with the slower built-in trainer of meshsweep 0.1.0, and rank too low beside "
            "the others; '--forcerun train' measures all runs again."
        )
    return warnings


def closing_words(rows: Sequence[Row], report: Path) -> str:
    """The text printed at the end of a sweep. Its costs come from the recommendations beside the report."""

    def place(row: Row) -> tuple[object, ...]:
        return tuple(map(row.get, ("experiment", "system", "run_name")))

    recommended = read_own_csv(Tree(report.parent).recommendations, COST_COLUMNS | {"meets_deadline": bool})
    costs = {place(row): cost_words(row) for row in recommended}
    found = contests(row for row in rows if not row.get("probes"))
    lines, previous = ["", *(["Best layout for each GPU count"] if found else [])], None
    for title, contest in sorted(zip(workload_titles(found), found, strict=True), key=lambda pair: pair[0]):
        lines += [f"  {title}"] if title != previous else []
        previous, best = title, contest.best
        gpus = f"{contest.rows[0]['gpus']:>6} GPUs: "
        if best:
            figures = [f"{best['tok/s/gpu']:,.0f} tok/s/GPU", mfu_words(best), retries_words(best)]
            lines.append(
                f"{gpus}{best['run_name']}  {'; '.join(filter(None, [*figures, contest.certainty, caveat(best)]))}"
            )
            lines += [" " * len(gpus) + cost] if (cost := costs.get(place(best))) else []
        else:
            why = next((f": {row['evidence']}" for row in contest.rows if row.get("evidence")), "")
            lines.append(f"{gpus}no run to recommend ({status_counts(contest.rows)}){why[:160]}")
    lines += [*_largest_that_fit(rows), *unsound(rows), *fairness_warnings(rows)]
    lines += dict.fromkeys(row["cost_remark"] for row in recommended if "cost_remark" in row)
    if any(row.get("rehearsal") for row in rows):
        lines.append("A CPU rehearsal's ranks shared cores: its timings say nothing about GPUs.")
    return "\n".join([*lines, f"{len(rows)} runs: {status_counts(rows)}", f"Report: {report}", ""])
