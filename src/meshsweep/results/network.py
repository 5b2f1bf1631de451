"""The table and the log of the network bench at one GPU count."""

from collections.abc import Sequence
from pathlib import Path

from meshsweep.files import write_atomic
from meshsweep.results.attempt import LOG_FILE
from meshsweep.results.outcome import status_row
from meshsweep.spec.run import Row
from meshsweep.spec.tables.csv_files import read_own_csv, to_csv
from meshsweep.spec.tables.measurements import NETWORK_COLUMNS, NETWORK_FILE


def write_network(table: Path, log: Path, bench: Path | None, saved: Sequence[Row]) -> str:
    """Writes the `saved` rows of nccl-tests if there are any, and otherwise the bench's, even if it failed."""
    rows, text, status = saved, b"One device has no network to measure.\n", "nothing to measure"
    if saved:
        sources = dict.fromkeys(row["source"] for row in saved)
        text, status = "".join(f"Imported from {source}\n" for source in sources).encode(), "imported"
    elif bench:
        rows = read_own_csv(bench / NETWORK_FILE, NETWORK_COLUMNS)
        text = (bench / LOG_FILE).read_bytes() if (bench / LOG_FILE).exists() else b""
        status = status_row(bench, 1)["status"]
    write_atomic(log, text)
    write_atomic(table, to_csv(rows, list(NETWORK_COLUMNS)))
    return f"{status}; {len(rows)} rows"
