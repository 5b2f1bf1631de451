"""What the benchmarks share: the real data, and how a result is shown."""

import os
import sys
import time
from pathlib import Path

ROOT = Path(__file__).parents[1]


def data(name):
    folder = Path(os.environ.get("MESHSWEEP_DATA", ROOT.parent / "shared" / "data"))
    if not (folder / name).exists():
        print(f"skipped: {name} is not in {folder}; set MESHSWEEP_DATA to the folder of the reference data")
        sys.exit(0)
    return folder / name


def measured_runs(name):
    from meshsweep.parse.run_table import read_run_table, runs_of

    sheet = read_run_table(data(f"runs/{name}.csv"))
    return list(zip(runs_of(sheet), sheet.rows, strict=True))


def show(what, figure, target="", is_met=None):
    verdict = "" if is_met is None else "met" if is_met else "MISSED"
    print(f"{what:<66} {figure:>22}   {target:<24} {verdict}".rstrip(), flush=True)


def best_time_s(function, repeats=3):
    times_s = []
    for _ in range(repeats):
        start = time.perf_counter()
        function()
        times_s.append(time.perf_counter() - start)
    return min(times_s)
