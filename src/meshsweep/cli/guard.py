"""Keeps every command from replacing a file that it reads."""

import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from typer.core import TyperCommand

from meshsweep.errors import InputError
from meshsweep.files import refuse_to_overwrite

_running_outputs: list[Path] = []


class _Refusal(BaseException):
    """No reader catches this, as it would an InputError about one bad file among several."""


def _refuse_to_read_an_output(event: str, details: tuple[Any, ...]) -> None:
    """An audit hook. It sees every file that is opened, also one that a config names or a folder holds."""
    if event == "open" and _running_outputs and not isinstance(details[0], int):
        name, _, flags = details
        if flags & os.O_ACCMODE == os.O_RDONLY:
            try:
                refuse_to_overwrite(_running_outputs[-1], Path(os.fsdecode(name)))
            except InputError as error:
                raise _Refusal(error) from None


def _paths_among(values: Any) -> Iterator[Path]:
    for value in values:
        if isinstance(value, list | tuple):
            yield from _paths_among(value)
        elif isinstance(value, str | Path) and os.path.isfile(value):  # noqa: PTH113 (Path raises for a long text)
            yield Path(value)


class GuardedCommand(TyperCommand):
    """A command writes its output last, so a refusal at any read leaves the file as it was."""

    def invoke(self, ctx: Any) -> Any:
        output = Path(ctx.params.get("output") or "")
        if not output.is_file():
            return super().invoke(ctx)
        refuse_to_overwrite(output, *_paths_among(value for name, value in ctx.params.items() if name != "output"))
        sys.addaudithook(_refuse_to_read_an_output)
        _running_outputs.append(output)
        try:
            return super().invoke(ctx)
        except _Refusal as refusal:
            raise InputError(str(refusal)) from None
        finally:
            _running_outputs.pop()
