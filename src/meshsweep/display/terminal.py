"""A live display at the foot of a terminal. Whatever this process and its children print appears above it."""

import contextlib
import os
import select
import sys
import threading
from collections.abc import Callable

from rich.console import Console, RenderableType
from rich.live import Live
from rich.text import Text

from meshsweep.display.overview import printable

_FRAME_S = 1.0
# Room for the ^C that a terminal echoes. If that wrapped, a line of the display would stay behind.
_MARGIN = 3
_STREAMS = (1, 2)


def _is_in_background(descriptor: int) -> bool:
    try:
        return os.tcgetpgrp(descriptor) != os.getpgrp()
    except OSError:
        # It is not the terminal of our session, so no shell shares it with us.
        return False


def can_draw() -> bool:
    return all(map(os.isatty, _STREAMS)) and Console().is_interactive and not _is_in_background(1)


class Terminal:
    """`frame` is given the lines that it may fill, and is called in a thread of this class."""

    def __init__(self, frame: Callable[[int], RenderableType]) -> None:
        self._frame = frame
        self._saved = [os.dup(stream) for stream in _STREAMS]
        self._console = Console(file=os.fdopen(self._saved[0], "w", errors="replace", closefd=False))
        self._live = Live(
            console=self._console, auto_refresh=False, transient=True, redirect_stdout=False, redirect_stderr=False
        )
        # The scripts of rules inherit these streams, so replacing sys.stderr would not be enough.
        self._printed, self._inlet = os.pipe()
        self._is_closing = False
        self._thread = threading.Thread(target=self._work, daemon=True)
        self._redirect([self._inlet, self._inlet])
        self._thread.start()

    def close(self) -> None:
        """Takes the display away, and gives the streams back."""
        self._redirect(self._saved)
        self._is_closing = True
        os.write(self._inlet, b"\n")
        self._thread.join()

    @staticmethod
    def _redirect(targets: list[int]) -> None:
        for stream, descriptor, target in zip((sys.stdout, sys.stderr), _STREAMS, targets, strict=True):
            with contextlib.suppress(OSError):
                stream.flush()
            os.dup2(target, descriptor)

    def _work(self) -> None:
        rest, is_last = b"", False
        while not is_last:
            is_last = self._is_closing
            while select.select([self._printed], [], [], 0)[0]:
                rest += os.read(self._printed, 2**16)
            *lines, rest = rest.split(b"\n")
            # The sweep goes on when its terminal is gone.
            with contextlib.suppress(OSError):
                self._show(lines, is_last)
            select.select([self._printed], [], [], 0 if self._is_closing else _FRAME_S)

    def _show(self, lines: list[bytes], is_last: bool) -> None:
        columns, rows = os.get_terminal_size(self._saved[0])
        self._console.size = ((columns or 80) - _MARGIN, rows or 24)
        for line in filter(None, lines):
            self._console.print(Text(printable(line.decode(errors="replace"))), soft_wrap=True)
        if is_last or _is_in_background(self._saved[0]):
            self._live.stop()
        elif not self._is_closing:
            if not self._live.is_started:
                self._live.start()
                # No way of ending, not even a kill, may leave the cursor hidden.
                self._console.show_cursor()
            self._live.update(self._next_frame(), refresh=True)

    def _next_frame(self) -> RenderableType:
        try:
            return self._frame(self._console.height - 1)
        except Exception as error:
            # If this thread died, the pipe would fill and stop the sweep.
            return Text(printable(f"The sweep goes on, but cannot be shown: {error!r}"))
