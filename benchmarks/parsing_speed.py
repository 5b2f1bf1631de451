"""Traces beside HolisticTraceAnalysis (pip install HolisticTraceAnalysis==0.5.0), a 2 GB trace, and logs."""

import gzip
import importlib.util
import json
import logging
import multiprocessing
import statistics
import tempfile
import warnings
from pathlib import Path

from shared import best_time_s, data, run, show, under

from meshsweep.logs.steps import read_steps
from meshsweep.logs.verdict import read_verdict
from meshsweep.traces.breakdown import breakdown, read_trace

TRACE = data("traces/hta-a100-8rank/rank-3.json.gz")


def beside_hta():
    def ours():
        breakdown(read_trace(TRACE))

    if not importlib.util.find_spec("hta"):
        return show("a trace's breakdown (the peer is not installed)", f"{best_time_s(ours):.2f} s")
    from hta.trace_analysis import TraceAnalysis

    def theirs():
        analysis = TraceAnalysis(trace_dir=str(TRACE.parent))
        analysis.get_temporal_breakdown(visualize=False)
        analysis.get_comm_comp_overlap(visualize=False)

    logging.disable()
    warnings.simplefilter("ignore")
    # In turns, so that both meet the same machine.
    turns_s = [(best_time_s(ours, 1), best_time_s(theirs, 1)) for _ in range(7)]
    ours_s, theirs_s = map(statistics.median, zip(*turns_s, strict=True))
    show(
        f"a trace's breakdown, {ours_s:.2f} s against HTA's {theirs_s:.2f} s",
        f"{theirs_s / ours_s:.1f} times",
        "10 times faster",
        theirs_s > 10 * ours_s,
    )


def large_trace(folder):
    events = json.loads(gzip.decompress(TRACE.read_bytes()))["traceEvents"]
    span = max(event.get("ts", 0) for event in events) - min(event["ts"] for event in events if event.get("ts"))
    with (folder / "large.json").open("w") as stream:
        stream.write('{"traceEvents": [{}')
        while stream.tell() < 2e9:
            for event in events:
                event["ts"] = event.get("ts", 0) + span
            stream.write(",\n" + json.dumps(events)[1:-1])
        stream.write("]}")


def logs(folder):
    content = b"".join(path.read_bytes() for path in sorted(data("logs").glob("*.[lo]*")))
    log = folder / "large.log"
    log.write_bytes(content * (200_000_000 // len(content)))
    for name, read in (("steps", lambda: sum(1 for _ in read_steps(log))), ("verdict", lambda: read_verdict(log))):
        rate = log.stat().st_size / 1e6 / best_time_s(read)
        show(f"{name} of 200 MB of real logs", f"{rate:.0f} MB/s", "100 MB/s or more", rate >= 100)


with tempfile.TemporaryDirectory() as scratch:
    # In a process of its own, so that the measured one does not start from a parent that holds the events.
    writer = multiprocessing.Process(target=large_trace, args=(Path(scratch),))
    writer.start()
    writer.join()
    wall_s, _, megabytes = run("meshsweep", "parse", "trace", Path(scratch, "large.json"))
    under(f"a 2 GB trace, read in {wall_s:.0f} s", megabytes, 500, "MB")
    logs(Path(scratch))
beside_hta()
