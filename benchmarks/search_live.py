"""A guided and an exhaustive sweep of the same experiment, on CPU ranks."""

import tempfile

from shared import example, show, sweep

found = {}
for search in ("guided", "exhaustive"):
    config = example("examples/guided.yaml")
    config["experiments"]["guided"] |= {"search": search, "steps": 9} | (
        {"budget": None} if search == "exhaustive" else {}
    )
    with tempfile.TemporaryDirectory() as folder:
        (wall_s, _, _), rows = sweep(folder, config)
    found[search] = [row for row in rows if row["status"] == "completed"]
    show(f"{search}: {found[search][0]['run_name']}", f"{sum('attempts' in row for row in rows)} runs, {wall_s:.0f} s")
rates = {row["run_name"]: row["tok/s/gpu"] for row in found["exhaustive"]}
choice = found["guided"][0]["run_name"].replace("_repeat-1", "")
show("the guided choice, as the exhaustive sweep timed it", f"{rates[choice] / max(rates.values()):.0%} of the best")
