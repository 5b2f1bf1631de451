"""How the nodes of an attempt find each other and share news, through the job's folder."""

import json
import shutil
import socket
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from meshsweep.files import write_atomic
from meshsweep.spec.tables.measurements import ATTEMPT_FILE, HANG_MARK

_POLL_S = 0.1


def torch_variables(
    places: Sequence[Mapping[str, Any]], node: int, per_node: int, master_addr: str = ""
) -> dict[str, str]:
    """The variables that torchrun would set for every rank of this node. `master_addr` is the config's pattern."""
    is_one_host = len({place["host"] for place in places}) == 1
    host = places[0]["host"]
    chosen = master_addr.format(host=host, short_host=host.partition(".")[0]) if len(places) > 1 else ""
    variables = {
        "MASTER_ADDR": chosen or ("127.0.0.1" if is_one_host else host),
        "MASTER_PORT": places[0]["port"],
        "WORLD_SIZE": len(places) * per_node,
        "LOCAL_WORLD_SIZE": per_node,
        "NODE_RANK": node,
        "GROUP_RANK": node,
    }
    return {name: str(value) for name, value in variables.items()}


class Rendezvous:
    def __init__(self, attempt: str, node: int, nodes: int) -> None:
        self._folder = Path(f".rendezvous-{attempt}")
        self._attempt = attempt
        self._node = node
        self._nodes = nodes
        self._reservation = socket.socket()

    def __enter__(self) -> "Rendezvous":
        # While it is bound but not listening, the kernel gives its port to nobody else, yet rank 0 can take it.
        self._reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self._reservation.bind(("", 0))
        return self

    def __exit__(self, *exception: object) -> None:
        self._reservation.close()
        if self._node == 0:
            shutil.rmtree(self._folder, ignore_errors=True)

    def meet(self, place: Mapping[str, Any], timeout_s: float) -> list[dict[str, Any]]:
        """Waits for every node, and gives their places, each with a free port."""
        announced = json.dumps({**place, "port": self._reservation.getsockname()[1]})
        return [json.loads(text) for text in (self._exchange(announced, timeout_s) if self._nodes > 1 else [announced])]

    def is_superseded(self) -> bool:
        """A job on a node that was given up for dead may run on, and must not write into the next attempt."""
        try:
            return bool(self._attempt) and self._attempt not in Path(ATTEMPT_FILE).read_text()
        except OSError:
            return False

    def _exchange(self, announced: str, timeout_s: float) -> list[str]:
        self.post(f"node-{self._node}", announced)
        places = [(self._folder / name).read_text() for name in self._wait_for_all("node", timeout_s)]
        # Node 0 removes the folder when its ranks end, which may be before a slow node has read it.
        self.post(f"met-{self._node}", "yes")
        if self._node == 0:
            self._wait_for_all("met", timeout_s)
        return places

    def _wait_for_all(self, kind: str, timeout_s: float) -> list[str]:
        """Waits until every node has made its post of this kind, and gives their names."""
        names = [f"{kind}-{node}" for node in range(self._nodes)]
        deadline = time.monotonic() + timeout_s
        while missing := set(names) - self._posted():
            if time.monotonic() > deadline:
                sys.exit(f"{HANG_MARK} {len(missing)} of {self._nodes} nodes did not start in {timeout_s:g} s")
            time.sleep(_POLL_S)
        return names

    def have_all_left(self) -> bool:
        """Whether every node has called `leave`. Node 0 removes the folder when it goes."""
        try:
            return self._nodes == 1 or sum(name.startswith("left-") for name in self._posted()) == self._nodes
        except OSError:
            return True

    def leave(self) -> None:
        self.post(f"left-{self._node}", "yes")

    def _posted(self) -> set[str]:
        # Listing the folder, unlike asking for a file, gets past NFS's cache of missing names.
        return {path.name for path in self._folder.iterdir()}

    def post(self, name: str, text: str) -> None:
        if self._nodes > 1:
            write_atomic(self._folder / name, text)

    def read(self, name: str) -> str:
        """What any node last posted under this name."""
        try:
            return (self._folder / name).read_text() if self._nodes > 1 and name in self._posted() else ""
        except OSError:
            return ""
