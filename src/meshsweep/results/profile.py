"""Turning a run's profiler traces into its table of ranks."""

from pathlib import Path

from meshsweep.files import write_atomic
from meshsweep.results.attempt import CONFIG_FILE
from meshsweep.spec.job import read_training
from meshsweep.spec.tables.csv_files import to_csv
from meshsweep.spec.tables.measurements import PROFILE_COLUMNS, PROFILE_FILE, TRACE_FOLDER, trace_columns_for
from meshsweep.traces.ranks import per_step, read_ranks, trace_files


def parse_traces(folder: Path) -> str:
    """A trace that cannot be read costs the run its breakdown, and nothing else."""
    training = read_training(folder / CONFIG_FILE)
    remarks: list[object] = []
    traces = trace_files(folder / TRACE_FOLDER) if (folder / TRACE_FOLDER).exists() else []
    if not traces and (folder / PROFILE_FILE).exists():
        return "the traces have been deleted; their table is kept"
    rows = [per_step(row, training.profiled_steps) for row in read_ranks(traces, remarks.append, remarks.append)]
    write_atomic(folder / PROFILE_FILE, to_csv(rows, trace_columns_for(rows, PROFILE_COLUMNS)))
    return "\n".join([f"{len(rows)} traces", *map(str, remarks)])
