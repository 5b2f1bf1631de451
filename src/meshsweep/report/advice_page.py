"""The advice on a job, as a page."""

from pathlib import Path
from typing import Any

from meshsweep.advice.advice import Advice
from meshsweep.files import write_atomic
from meshsweep.report import advice_text
from meshsweep.report.breakdowns import MEANINGS, breakdowns
from meshsweep.report.page import packed, render
from meshsweep.report.run_cards import NUMBER, card, timeline
from meshsweep.spec.run import Row
from meshsweep.spec.settings.system import System


def _card(row: Row, system: System) -> dict[str, Any]:
    (found,) = breakdowns([row], [system])
    labels = {"status": row.get("status"), "imported": True, "capacity_gib": system.memory_gib, NUMBER: 0}
    return card(row | labels, found) | timeline(found)


def write_advice_page(advice: Advice, path: Path) -> None:
    case = advice.case
    runs = list(map(_card, advice.rows[:2], (case.as_it_is, case.as_advised)))
    page = render(
        "advice.html",
        {"gain": advice_text.gain},
        advice=advice,
        words=advice_text,
        parts=advice_text.where_it_goes(advice) if case.ranks else [],
        data=packed({"runs": runs, "meanings": MEANINGS}),
    )
    write_atomic(path, page)
