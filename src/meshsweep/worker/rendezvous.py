"""How the nodes of an attempt find each other and share news, through the job's folder."""

import os
import shutil
import socket
import sys
import time
from pathlib import Path

from meshsweep.files import write_atomic
from meshsweep.spec.measurements import HANG_MARK

_POLL_S = 0.1


def node_name() -> str:
    return os.environ.get("SLURMD_NODENAME") or socket.gethostname()


class Rendezvous:
    def __init__(self, attempt: str, node: int, nodes: int) -> None:
        self._folder = Path(f".rendezvous-{attempt}")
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

    def meet(self, timeout_s: float) -> dict[str, str]:
        """Waits for every node, and gives the variables that torch.distributed starts from."""
        own = f"{socket.gethostname()} {self._reservation.getsockname()[1]}"
        addresses = self._exchange(own, timeout_s) if self._nodes > 1 else [own]
        host, port = addresses[0].split()
        is_one_host = all(address.split()[0] == host for address in addresses)
        return {"MASTER_ADDR": "127.0.0.1" if is_one_host else host, "MASTER_PORT": port}

    def _exchange(self, own: str, timeout_s: float) -> list[str]:
        self.post(f"node-{self._node}", own)
        names = [f"node-{node}" for node in range(self._nodes)]
        deadline = time.monotonic() + timeout_s
        while missing := set(names) - self._posted():
            if time.monotonic() > deadline:
                sys.exit(f"{HANG_MARK} {len(missing)} of {self._nodes} nodes did not start in {timeout_s:g} s")
            time.sleep(_POLL_S)
        return [(self._folder / name).read_text() for name in names]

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
