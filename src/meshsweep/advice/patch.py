"""A job's files with another layout, checked by reading them again, and their diff."""

import difflib
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from meshsweep.advice.layouts import canonical
from meshsweep.errors import InputError
from meshsweep.importing.jobs import JobRow
from meshsweep.jobs.entries import Edit
from meshsweep.jobs.flags import is_label, key_of
from meshsweep.spec.run import Run
from meshsweep.spec.secrets import secret_spans
from meshsweep.table.run_table import run_if_described
from meshsweep.text import read_text

Texts = dict[Path, str]
Read = Callable[[Mapping[Path, str]], JobRow]
# A value that follows from an edited one is put right in the next round.
_ROUNDS = 6


def _applied(edits: Iterable[Edit]) -> Texts:
    """Of two edits that overlap, the later waits for the next round."""
    texts: Texts = {}
    ends: dict[Path, int] = {}
    for (file, start, end), new in sorted(set(edits), key=lambda edit: (-edit.span.start, -edit.span.end, edit.text)):
        if end <= ends.get(file.path, len(file.text)):
            text = texts.get(file.path, file.text)
            texts[file.path], ends[file.path] = text[:start] + new + text[end:], start
    return texts


def _empty_words(read: JobRow) -> int:
    return sum(not word for words in read.job.flags.words.values() for word in words)


def _is_right(before: JobRow, after: JobRow, changes: Mapping[str, Any], new: Run) -> bool:
    run = run_if_described(after.row)
    if run and new.layout.attention == before.row["attention"]:
        # A script that loses its only flag of an old release still runs under that release's attention.
        run = run.with_layout(replace(run.layout, attention=new.layout.attention))
    if after.unsettled or not run or canonical(run).identity != canonical(new).identity or after.job.differing(changes):
        return False
    # A variable that was edited may set something else too, or make the script give up.
    entries = ((key, old, after.job.entry(key)) for key, old in before.job.flags.entries.items() if not is_label(key))
    moved = {key for key, old, own in entries if not (own and own.text.text == old.text.text)}
    is_as_sure = len(after.script_doubts) <= len(before.script_doubts) and _empty_words(after) <= _empty_words(before)
    return moved <= set(map(key_of, changes)) and is_as_sure


def patched(read: Read, changes: Mapping[str, Any], new: Run) -> Texts:
    """Each value is changed where it is set, or else, if that would change more, where it is used."""
    before = read({})
    # The batch's other sizes may follow from the same variables.
    held = {
        key: entry.value for key, entry in before.job.flags.entries.items() if "batch_size" in key and not entry.unknown
    }
    held = {key: held[key] for key in held.keys() - set(map(key_of, changes))}
    for at_use in (False, True):
        texts, job = Texts(), before.job
        try:
            for _ in range(_ROUNDS):
                if not (edits := job.edits(held | dict(changes), at_use)):
                    break
                # Arithmetic may come right by itself, once the values that it uses have changed.
                texts |= _applied([edit for edit in edits if not edit.span.text.startswith("$((")] or edits)
                job = read(texts).job
            if _is_right(before, read(texts), changes, new):
                return texts
        except InputError:
            continue
    raise InputError(
        "no edit of the job's files was found that gives exactly the advised layout; make the changes by hand"
    )


def _lines(path: Path, new: str) -> tuple[list[bytes], list[bytes]]:
    """The file's own bytes stay, whatever its encoding and its byte-order mark."""
    content = path.read_bytes()
    if b"\0" in content:
        raise InputError(f"{path} is saved as UTF-16, which patch cannot edit; save it as UTF-8")
    old = content.splitlines(keepends=True)
    known = dict(zip(read_text(path, limit_mib=1).encode().splitlines(keepends=True), old, strict=True))
    return old, [known.get(line, line) for line in new.encode().splitlines(keepends=True)]


def diff(texts: Texts) -> tuple[bytes, Path]:
    """A unified diff, and the folder from which `patch -p1` applies it: this one, if the files lie in it."""
    here = Path.cwd().resolve()
    is_here = all(path.is_relative_to(here) for path in texts)
    root = here if is_here else Path(os.path.commonpath([path.parent for path in texts]))
    lines: list[bytes] = []
    for path, text in texts.items():
        name, (old, new) = os.fsencode(path.relative_to(root)), _lines(path, text)
        name += b"\t" * (b" " in name)
        # A diff is passed around, so it shows fewer of the lines nearby if they hold a credential.
        for count in (3, 2, 1, 0):
            own = list(difflib.diff_bytes(difflib.unified_diff, old, new, b"a/" + name, b"b/" + name, n=count))
            if not secret_spans(b"".join(own).decode("latin-1")):
                break
        lines += own
    return b"".join(
        line if line.endswith(b"\n") else line + b"\n\\ No newline at end of file\n" for line in lines
    ), root
