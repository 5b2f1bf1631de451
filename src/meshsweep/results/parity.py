"""Whether each layout computed what a reference layout did."""

import math
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from meshsweep.files import write_atomic
from meshsweep.results.outcome import read_steps
from meshsweep.spec.models.shape import Precision
from meshsweep.spec.records import off_default
from meshsweep.spec.run import Row, Run
from meshsweep.spec.tables.csv_files import read_own_csv, to_csv
from meshsweep.spec.tables.measurements import FINGERPRINT_COLUMNS, FINGERPRINTS_FILE

# Relative differences in the loss and in the gradient norm. Layouts differ in the order in which they add.
TOLERANCES: dict[Precision, tuple[float, float]] = {
    "fp32": (1e-4, 1e-3),
    "fp16": (2e-3, 2e-2),
    "bf16": (1e-2, 5e-2),
    "fp8": (2e-2, 1.5e-1),
}
# Rounding differences grow as training goes on, and a fault shows at once.
COMPARED_STEPS = 8
PARITY_COLUMNS = ("experiment", "run_name", "parity", "parity_error", "parity_layer", "parity_reference")


def disagreement(steps: Sequence[Row], reference: Sequence[Row], dtype: Precision) -> float | None:
    """The largest difference, as a multiple of its tolerance. None if the logs have nothing to compare."""
    differences = [
        abs(step[name] - other[name]) / max(abs(other[name]), 1e-12) / tolerance
        for step, other in zip(steps[:COMPARED_STEPS], reference, strict=False)
        for name, tolerance in zip(("loss", "grad_norm"), TOLERANCES[dtype], strict=True)
        if name in step and name in other
    ]
    return max((math.inf if math.isnan(value) else value for value in differences), default=None)


def first_differing_layer(own: Sequence[Row], reference: Sequence[Row], dtype: Precision) -> str:
    """The first fingerprint, in the order of computation, on which two runs disagree. Empty if there is none."""
    found = {(row["kind"], row["layer"]): row for row in own}
    largest = max((row["norm"] for row in reference if row["kind"] == "gradient"), default=0.0)
    for expected in reference:
        row = found.get((expected["kind"], expected["layer"]))
        # A gradient that should be zero, such as that of the keys' bias, is nothing but rounding.
        allowed = TOLERANCES[dtype][1] * max(expected["norm"], 1e-3 * largest)
        # A projection errs by several times the norm's error.
        limits = {"norm": allowed, "projection": 4 * allowed}
        if row and not all(abs(row[name] - expected[name]) <= limit for name, limit in limits.items()):
            return f"{expected['kind']} of {expected['layer']}"
    return ""


def _complexity(run: Run) -> tuple[int, ...]:
    layout = run.layout
    splits = layout.tp * layout.pp * layout.cp * layout.ep * layout.expert_tp
    return layout.fp8 != "none", splits, layout.dp, len(off_default(layout)), layout.micro_batch_size


def parity(results: Mapping[Run, Row], root: Path) -> dict[Run, Row]:
    """One experiment's verdicts. Among runs of the same model and batches, the plainest is the reference."""
    groups: dict[object, list[Run]] = {}
    for run, row in results.items():
        if row.get("status") == "completed" and not row.get("imported"):
            groups.setdefault((run.workload, run.layout.global_batch_size, run.layout.routing), []).append(run)
    verdicts: dict[Run, Row] = {}
    for runs in groups.values():
        reference, *others = sorted(runs, key=_complexity)
        expected_steps, expected_layers = _records(root / reference.folder)
        verdicts[reference] = {"parity": "reference"}
        for run in others:
            steps, layers = _records(root / run.folder)
            excess = disagreement(steps, expected_steps, run.precision)
            layer = first_differing_layer(layers, expected_layers, run.precision)
            word = "unchecked" if excess is None else "match" if excess <= 1 and not layer else "mismatch"
            verdicts[run] = {
                "parity": word,
                "parity_error": excess,
                "parity_layer": layer,
                "parity_reference": reference.name,
            }
    return verdicts


def with_parity(results: Mapping[Run, Row], verified: Iterable[str], root: Path) -> dict[Run, Row]:
    """`verified` names the experiments whose layouts are compared."""
    results = dict(results)
    for name in verified:
        verdicts = parity({run: row for run, row in results.items() if run.experiment == name}, root)
        results |= {run: results[run] | verdict for run, verdict in verdicts.items()}
    return results


def write_parity(path: Path, results: Mapping[Run, Row], root: Path) -> int:
    """For one experiment. Gives the number of layouts that disagree with their reference."""
    rows = [run.to_row() | verdict for run, verdict in parity(results, root).items()]
    write_atomic(path, to_csv(rows, PARITY_COLUMNS))
    return sum(row["parity"] == "mismatch" for row in rows)


def _records(folder: Path) -> tuple[list[Row], list[Row]]:
    return read_steps(folder), read_own_csv(folder / FINGERPRINTS_FILE, FINGERPRINT_COLUMNS)
