"""The files that a job consists of."""

from collections.abc import Mapping
from pathlib import Path

from meshsweep.errors import InputError
from meshsweep.shell.traced import File, Traced
from meshsweep.text import read_text

MAX_CHARACTERS = 2**18
MAX_FILES = 50
_FOLDERS_ABOVE = 4


class Files:
    def __init__(self, changed: Mapping[Path, str] | None = None) -> None:
        """`changed` has texts that stand in for what is on the disk."""
        self._changed = changed or {}
        self._read: dict[Path, Traced] = {}

    def read(self, path: Path) -> Traced:
        path = path.resolve()
        if path not in self._read:
            text = self._changed[path] if path in self._changed else read_text(path, limit_mib=1)
            if len(text) > MAX_CHARACTERS or len(self._read) >= MAX_FILES:
                raise InputError(f"{path}: a job may have {MAX_FILES} files of {MAX_CHARACTERS:,} characters each")
            self._read[path] = Traced.of_file(File(path, text))
        return self._read[path]

    @property
    def paths(self) -> list[Path]:
        return list(self._read)


def locate(name: Traced, folder: Path) -> Path | None:
    """The existing path that `name` refers to, or None. A job is often started a few folders above its script."""
    if name.unknown or not name.text or "\0" in name.text:
        return None
    path, home = Path(name.text), name.start.file.path.parent if name.start else folder
    # $PWD stands for the folder in which we run, which need not be the job's.
    relative = path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path
    candidates = [folder / path, *(each / relative for each in (home, *home.parents[:_FOLDERS_ABOVE], Path.cwd()))]
    try:
        return next((each.resolve() for each in candidates if each.exists()), None)
    except OSError:
        return None
