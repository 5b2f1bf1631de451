"""Writing a folder of generated files, without losing what its user has edited."""

import contextlib
import hashlib
import json
from collections.abc import Mapping
from pathlib import Path

from meshsweep.errors import InputError
from meshsweep.files import atomic_path

_MOST_NAMED = 8


def _hash(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _recorded(record: Path) -> dict[str, object]:
    """The recorded hash of each file. Empty if the record is unreadable, so that every file counts as edited."""
    try:
        hashes = json.loads(record.read_bytes())
    except (OSError, ValueError):
        return {}
    names = hashes if isinstance(hashes, dict) else ()
    return {name: hashes[name] for name in names if not Path(name).is_absolute() and ".." not in Path(name).parts}


def write_folder(folder: Path, files: Mapping[str, str], record_name: str, advice: str, force: bool = False) -> None:
    """Unedited files of an earlier call are replaced or removed. Other files, such as checkpoints, stay.

    The file `record_name` keeps the hash of each file as it was written. `advice` ends the refusal of an edited one.
    """
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder}: this is a file; name a folder")
    if taken := [name for name in files if (folder / name).exists() and not (folder / name).is_file()]:
        raise InputError(f"{folder / taken[0]}: this is no file, and its name is needed for one; name another folder")
    earlier, hashes = _recorded(folder / record_name), {name: _hash(text.encode()) for name, text in files.items()}
    found = {name: _hash((folder / name).read_bytes()) for name in {**earlier, **files} if (folder / name).is_file()}
    edited = [name for name in found if found[name] not in (earlier.get(name), hashes.get(name))]
    if edited and not force:
        named = ", ".join(edited[:_MOST_NAMED]) + (" and others" if len(edited) > _MOST_NAMED else "")
        raise InputError(f"{folder}: writing here would lose your changes to {named}; {advice}")
    # No file is renamed into place until all are written, and the record goes last.
    with contextlib.ExitStack() as stack:
        for name, text in reversed([*files.items(), (record_name, json.dumps(hashes, indent=1) + "\n")]):
            stack.enter_context(atomic_path(folder / name)).write_bytes(text.encode())
    for name in found.keys() - {*files, *edited}:
        (folder / name).unlink()
