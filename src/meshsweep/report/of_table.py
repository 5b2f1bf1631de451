"""The report of a run table from anywhere."""

from pathlib import Path

from meshsweep.errors import InputError
from meshsweep.parse.run_table import completed, read_run_table
from meshsweep.report.page import Report, write_report
from meshsweep.report.sections import sections_of
from meshsweep.spec.system import System


def write_table_report(table: Path, system: System | None, page: Path, figures: Path | None = None) -> None:
    if page.exists() and page.samefile(table):
        raise InputError(f"{page}: the page would replace its own table; choose another name")
    sheet = read_run_table(table).checked()
    sheet.require("gpus" if "gpus" in sheet.columns else "dp")
    rows = [{"gpus": 0} | completed(row, system) for row in sheet.rows]
    unplaced = [
        row for row in rows if row.get("status") == "completed" and not (row.get("device") or row.get("imported"))
    ]
    remarks = [f"{len(unplaced)} completed runs are as the table gives them: it does not say on what device they ran."]
    report = Report(f"From {table.name}.", rows, sections=sections_of(rows), remarks=remarks if unplaced else [])
    write_report(report, page, figures)
