"""Sections that any run table may call for."""

from collections.abc import Sequence

from meshsweep.report.page import Section
from meshsweep.report.tables import table_of
from meshsweep.spec.run import Row


def parity_section(rows: Sequence[Row]) -> Section | None:
    checked = [row for row in rows if row.get("parity")]
    if not checked:
        return None
    wrong = [row for row in checked if row["parity"] == "mismatch"]
    matching = sum(row["parity"] == "match" for row in checked)
    text = f"{matching} layouts gave the losses and gradient norms of their reference layout, and {len(wrong)} did not."
    if wrong:
        text += " Those are never recommended. parity_error is the largest difference, as a multiple of the tolerance."
    columns = ("experiment", "model", "gpus", "run_name", "parity_error", "parity_layer", "parity_reference")
    return Section("parity", "Parity", text, [table_of(wrong, columns)] if wrong else [])


def sections_of(rows: Sequence[Row]) -> list[Section]:
    return [section for section in (parity_section(rows),) if section]
