"""Which nodes have been shown to be bad."""

import re
from collections.abc import Callable, Sequence
from pathlib import Path

from meshsweep.files import write_atomic
from meshsweep.spec.status import Verdict
from meshsweep.spec.tables.csv_files import read_own_csv, to_csv

FAULTS_TO_EXCLUDE = 2
_COLUMNS = ("node", "cause", "job", "evidence")
_NAMED_NODE = re.compile(r"\[rank\d+@([^\]]+)\]|Node failure on (\S+)|failed on node ([^\s:]+)")


def blame(verdict: Verdict, nodes: Sequence[str], broken: Callable[[Sequence[str]], list[str]]) -> tuple[str, ...]:
    """The nodes at fault. Among several, only those that the scheduler marks as broken or that the error names.

    A lost connection shows on the healthy nodes too, so the node that a network error names is not blamed.
    """
    if verdict.cause not in ("node_failure", "device_error", "network_error") or not nodes:
        return ()
    if len(nodes) == 1:
        return (nodes[0],)
    match = _NAMED_NODE.search(verdict.evidence) if verdict.cause != "network_error" else None
    named = [name for name in match.groups() if name in nodes] if match else []
    return tuple(broken(nodes) or named)


class NodeFaults:
    """The faults of nodes, kept in a file that outlasts the workflow. Deleting the file forgives every node."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._rows = read_own_csv(path, {})

    def add(self, nodes: Sequence[str], verdict: Verdict, job: str) -> None:
        if nodes:
            self._rows += [{"node": node, **vars(verdict), "job": job} for node in nodes]
            write_atomic(self._path, to_csv(self._rows, _COLUMNS))

    def excluded(self) -> list[str]:
        nodes_of: dict[tuple[str, str], set[str]] = {}
        for row in self._rows:
            nodes_of.setdefault((row["job"], row["cause"]), set()).add(row["node"])
        # A job that fails alike on other nodes is itself at fault. It cannot make a node go down, though.
        proven = [
            row["node"]
            for row in self._rows
            if row["cause"] == "node_failure" or len(nodes_of[row["job"], row["cause"]]) == 1
        ]
        return sorted({node for node in proven if proven.count(node) >= FAULTS_TO_EXCLUDE})
