"""One contest as a map of tp against pp: the best run of each square, and where memory runs out."""

from collections.abc import Sequence
from typing import Any

from meshsweep.report.run_cards import NUMBER, source_of
from meshsweep.results.untried import PREDICTED, is_too_large, is_untried
from meshsweep.spec.run import Row


def _place(row: Row) -> tuple[int, int]:
    return row.get("tp", 1), row.get("pp", 1)


def _square(rows: Sequence[Row], best: Row | None, winner: Row | None) -> dict[str, Any]:
    failed = [row for row in rows if row.get("status") == "oom"]
    too_large = [row for row in rows if is_untried(row) and is_too_large(row)]
    counts = [f"{len(failed)} of {len(rows)} out of memory"] if failed else []
    counts += [f"{len(too_large)} of {len(rows)} predicted too large"] if too_large else []
    if best and winner:
        share = best["tok/s/gpu"] / winner["tok/s/gpu"]
        kind = "predicted" if best["status"] == PREDICTED else "result"
        found = {"kind": kind, "text": f"{best['tok/s/gpu']:,.0f}", "share": share}
        # The map's caption gives the winner's source.
        notes = [source_of(best)] if source_of(best) != source_of(winner) else []
        notes += [f"with ep {best['ep']}"] if best.get("ep", 1) > 1 else []
        return found | {"notes": notes + counts}
    if len(failed) + len(too_large) == len(rows):
        kind, text = ("oom", "out of memory") if failed else ("oom predicted", "predicted too large")
        counts = counts if failed and too_large else [f"all {len(rows)} runs"] * (len(rows) > 1)
        return {"kind": kind, "text": text, "notes": counts}
    other = next(row for row in rows if row.get("status") != "oom" and not (is_untried(row) and is_too_large(row)))
    text = "not run" if is_untried(other) else "unsound" if other["status"] == "completed" else other["status"]
    return {"kind": "none", "text": text, "notes": counts}


def layout_map(rows: Sequence[Row], candidates: Sequence[Row]) -> list[dict[str, Any]]:
    """`candidates` are in the order of preference, so that a square shows a prediction only where it has no result."""
    bests = {_place(row): row for row in reversed(candidates)}
    squares: dict[tuple[int, int], list[Row]] = {}
    for row in rows:
        squares.setdefault(_place(row), []).append(row)
    winner = candidates[0] if candidates else None
    places = {row[NUMBER]: place for place, row in enumerate(candidates)}
    return [
        {"tp": tp, "pp": pp, "runs": sorted((row[NUMBER] for row in group), key=lambda n: places.get(n, len(places)))}
        | _square(group, bests.get((tp, pp)), winner)
        for (tp, pp), group in squares.items()
    ]
