"""nccl-tests in place of our own network bench."""

import shlex
from collections.abc import Sequence
from pathlib import Path

from meshsweep.errors import InputError
from meshsweep.files import write_atomic
from meshsweep.logs.nccl_tests import read_network
from meshsweep.results.attempt import LOG_FILE
from meshsweep.spec.job import NetworkScan, Placement, Program
from meshsweep.spec.run import Row
from meshsweep.spec.status import Verdict
from meshsweep.spec.tables.csv_files import to_csv
from meshsweep.spec.tables.measurements import NETWORK_COLUMNS, NETWORK_FILE


def program(scan: NetworkScan, placement: Placement) -> Program | None:
    """The nccl-tests commands, or None for our own bench. One process on each node drives that node's GPUs."""
    if not scan.nccl_tests:
        return None
    sizes = scan.sizes_bytes
    options = {"b": sizes[0], "e": sizes[-1], "f": sizes[1] // sizes[0] if len(sizes) > 1 else 2}
    options |= {"g": placement.gpus_per_node, "n": scan.iterations, "w": scan.warmup_iterations}
    arguments = " ".join(f"-{letter} {value}" for letter, value in options.items())
    binaries = [f"{collective.replace('all_to_all', 'alltoall')}_perf" for collective in scan.collectives]
    lines = [f"echo '# {name}' && {shlex.quote(str(Path(scan.nccl_tests, name)))} {arguments}" for name in binaries]
    return Program(" &&\n".join(lines), "node", r"^\s*\d+\s+\d+\s+\w+")


def harvest(folder: Path, placement: Placement) -> Verdict | None:
    if (folder / NETWORK_FILE).exists():
        return None
    try:
        rows = read_network(folder / LOG_FILE)
    except InputError as error:
        return Verdict.failure("error", str(error))
    if any(row["ranks"] != placement.gpus for row in rows):
        return Verdict.failure(
            "error", f"nccl-tests saw {rows[0]['ranks']} of {placement.gpus} GPUs; build it with MPI=1"
        )
    write_atomic(folder / NETWORK_FILE, to_csv(rows, list(NETWORK_COLUMNS)))
    return None


def saved_rows(paths: Sequence[str]) -> dict[int, list[Row]]:
    """The rows of saved nccl-tests output, by their number of ranks. A path may be a file or a folder."""
    by_ranks: dict[int, list[Row]] = {}
    for path in map(Path, paths):
        for file in sorted(filter(Path.is_file, path.iterdir())) if path.is_dir() else [path]:
            try:
                rows = read_network(file)
            except InputError as error:
                raise InputError(f"network_bench.saved: {error}") from None
            for row in rows:
                by_ranks.setdefault(row["ranks"], []).append(row | {"source": str(file)})
    return by_ranks
