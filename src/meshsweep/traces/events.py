"""Decoding a PyTorch profiler trace piece by piece, so that its size does not matter."""

import codecs
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from meshsweep.errors import InputError
from meshsweep.files import MIB
from meshsweep.streams import chunks

PIECE_BYTES = MIB
# No single event, and nothing before or after the list of events, may be larger.
MAX_PIECE_BYTES = 64 * MIB
_EVENTS_KEY = re.compile(rb'"traceEvents"\s*:\s*\[')
_BETWEEN_OBJECTS = re.compile(rb"\}\s*,\s*(?=\{)")
_UNESCAPED = re.compile(rb'(\\["\\/bfnrt]|\\u[0-9a-fA-F]{4})|((?<=: )-?(?i:nan|inf|infinity)(?=\s*[,}]))|[\\\x00-\x1f]')
_CUTS_TO_TRY = 4


class Arguments(msgspec.Struct, gc=False, rename={"collective": "Collective name"}):
    correlation: int = 0
    collective: str = ""


class Event(msgspec.Struct, gc=False):
    cat: str = ""
    name: str = ""
    # Some versions write numbers as text, which the lax decoder accepts.
    ts: float = 0.0
    dur: float | None = None
    args: Arguments | None = None


class _Distributed(msgspec.Struct):
    rank: int | None = None
    world_size: int | None = None


class Piece(msgspec.Struct, rename={"events": "traceEvents", "distributed": "distributedInfo"}):
    events: list[Event]
    distributed: _Distributed | None = None


_DECODER = msgspec.json.Decoder(Piece, strict=False)


def pieces(path: Path) -> Iterator[Piece]:
    """Each piece is made a whole document: a stretch of events between an opening and a closing."""
    text = b""
    is_bare_list = None
    failed_bytes = 0
    for chunk in chunks(path, PIECE_BYTES):
        text += chunk
        if is_bare_list is None:
            text = text.removeprefix(codecs.BOM_UTF8).lstrip()
            is_bare_list = text.startswith(b"[")
            text = b'{"traceEvents":' + text if is_bare_list else text
            if not text.startswith(b"{"):
                raise InputError(f"{path}: not a profiler trace: it is not JSON")
        if len(chunk) < PIECE_BYTES or len(text) < min(2 * failed_bytes, MAX_PIECE_BYTES):
            continue
        if cut := _cut(text):
            piece, end = cut
            text, failed_bytes = b'{"traceEvents":[' + text[end:], 0
            yield piece
        elif (failed_bytes := len(text)) > MAX_PIECE_BYTES:
            raise InputError(f"{path}: not a profiler trace: no event ends within {MAX_PIECE_BYTES // MIB} MiB")
    try:
        yield _decode(text + b"}" if is_bare_list else text)
    except msgspec.ValidationError as error:
        raise InputError(f"{path}: not a profiler trace: {error}") from None
    except msgspec.DecodeError as error:
        cause = "it is cut short" if "truncated" in str(error) else str(error).partition(" (byte")[0]
        raise InputError(f"{path}: the trace cannot be read: {cause}") from None
    except RecursionError:
        raise InputError(f"{path}: not a profiler trace: it is nested too deeply") from None


def _decode(text: Any) -> Piece:
    try:
        return _DECODER.decode(text)
    except UnicodeDecodeError:
        return _decode(text.decode(errors="replace").encode())
    except msgspec.DecodeError as error:
        # The profiler copies names and shapes into its file without escaping them.
        mended = (
            _UNESCAPED.sub(lambda match: match[1] or (b"null" if match[2] else b" "), text)
            if "invalid" in str(error)
            else text
        )
        if mended == text:
            raise
        return _decode(mended)


def _cut(text: bytes) -> tuple[Piece, int] | None:
    """A cut inside a string or a nested list fails to decode, and an earlier one is tried."""
    events = _EVENTS_KEY.search(text)
    for window_bytes in (2**12, 2**16, 2**20, len(text)) if events else ():
        assert events
        places = list(_BETWEEN_OBJECTS.finditer(text, max(events.end(), len(text) - window_bytes)))
        # Every event has this key, and an object inside one hardly ever does.
        places.sort(key=lambda place: b'"ph"' in text[place.end() : place.end() + 200])
        for place in reversed(places[-_CUTS_TO_TRY:]):
            try:
                return _decode(b"".join([memoryview(text)[: place.start()], b"}]}"])), place.end()
            except (msgspec.DecodeError, RecursionError):
                continue
    return None
