"""Reading large files in constant memory, whether plain or gzipped."""

import codecs
import functools
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from meshsweep.errors import InputError
from meshsweep.files import GIB, MIB

# Jobs judge their own logs, with a Python in which nothing may be installed. Both libraries only add speed.
try:
    from ahocorasick_rs import BytesAhoCorasick, MatchKind
    from isal import igzip as gzip
    from isal.isal_zlib import error as ZlibError
except ImportError:
    import gzip  # type: ignore[no-redef]
    from zlib import error as ZlibError  # type: ignore[assignment]

    BytesAhoCorasick = None  # type: ignore[assignment,misc]

# Logs and traces shrink 5 to 50 times; what shrinks far more holds nothing but repetition.
MAX_EXPANSION = 400
FREE_EXPANSION_BYTES = 256 * MIB
MAX_EXPANDED_BYTES = 64 * GIB
_LOG_CHUNK_BYTES = MIB // 4
_MAX_LINE_BYTES = MIB
# Only this many bytes of a line are read.
LINE_LIMIT = 2000
_COLOUR = re.compile(rb"\x1b\[[0-9;]*[A-Za-z]")


def chunks(path: Path, size_bytes: int) -> Iterator[bytes]:
    try:
        with path.open("rb") as raw:
            is_gzip = raw.peek(2)[:2] == b"\x1f\x8b"
            stream = gzip.GzipFile(fileobj=raw) if is_gzip else raw
            total_bytes = 0
            while chunk := stream.read(size_bytes):
                total_bytes += len(chunk)
                if is_gzip and total_bytes > FREE_EXPANSION_BYTES:
                    _check_expansion(path, total_bytes, raw.tell())
                yield chunk
    except (EOFError, ZlibError, gzip.BadGzipFile):  # type: ignore[misc]
        raise InputError(f"{path}: the gzip data is cut short or damaged") from None
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {error.strerror}") from None
    if not total_bytes:
        raise InputError(f"{path}: the file is empty")


def _check_expansion(path: Path, expanded_bytes: int, packed_bytes: int) -> None:
    if expanded_bytes > min(MAX_EXPANDED_BYTES, MAX_EXPANSION * packed_bytes):
        raise InputError(
            f"{path}: expands past the limit for gzip ({MAX_EXPANSION} times its size, or "
            f"{MAX_EXPANDED_BYTES // GIB} GiB); unpack it yourself if it is genuine"
        )


def _beginning(path: Path, chunk: bytes) -> bytes:
    # A log that was emptied under a job that still writes it begins with zeros.
    text = chunk.lstrip(b"\0")
    if not text or b"\0" in text[:64] or text.startswith((b"%PDF", b"\x89PNG")):
        raise InputError(f"{path}: not a log: the file is binary")
    return text.rjust(len(chunk), b"\n")


def _as_utf8(path: Path) -> Iterator[bytes]:
    decoder = None
    for index, chunk in enumerate(chunks(path, _LOG_CHUNK_BYTES)):
        if index == 0:
            if chunk.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
                decoder = codecs.getincrementaldecoder("utf-16")("replace")
            else:
                chunk = _beginning(path, chunk)
        yield decoder.decode(chunk).encode() if decoder else chunk


def line_blocks(path: Path) -> Iterator[bytes]:
    """A log in blocks of whole lines. Only the last may lack its newline, which means that it was cut short."""
    rest = b""
    for chunk in _as_utf8(path):
        text = rest + (chunk.replace(b"\r", b"\n") if b"\r" in chunk else chunk)
        end = text.rfind(b"\n") + 1
        if end:
            yield text[:end]
        rest = text[end:][:_MAX_LINE_BYTES]
    if rest:
        yield rest


@functools.cache
def _finder(words: tuple[bytes, ...]) -> Callable[[bytes], Iterable[int]]:
    if BytesAhoCorasick is None:
        pattern = re.compile(b"|".join(map(re.escape, words)))  # type: ignore[unreachable,unused-ignore]
        return lambda block: (match.start() for match in pattern.finditer(block))
    # Only the leftmost kinds of match use SIMD, which is up to ten times faster.
    automaton = BytesAhoCorasick(words, MatchKind.LeftmostFirst)
    return lambda block: (start for _, start, _ in automaton.find_matches_as_indexes(block))


def word_starts(block: bytes, words: tuple[bytes, ...]) -> Iterable[int]:
    return _finder(words)(block)


def line_starts(block: bytes, words: tuple[bytes, ...]) -> list[int]:
    """Where the lines begin that hold one of the words."""
    return list(dict.fromkeys(block.rfind(b"\n", 0, position) + 1 for position in word_starts(block, words)))


def without_colour(text: bytes) -> bytes:
    return _COLOUR.sub(b"", text) if b"\x1b" in text else text


def line_at(block: bytes, start: int) -> str:
    end = block.find(b"\n", start, start + LINE_LIMIT)
    return without_colour(block[start : end if end >= 0 else start + LINE_LIMIT]).decode(errors="replace")
