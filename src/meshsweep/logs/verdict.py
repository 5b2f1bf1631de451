"""Judging a log by its first real failure."""

import functools
import re
from dataclasses import dataclass, replace
from pathlib import Path

from meshsweep.logs.dialects import ANY_STEP, STEP_BEGINNINGS
from meshsweep.logs.missing_gpus import NO_GPU, only_some_tasks_lack_a_gpu
from meshsweep.logs.signatures import FINISHED, HARMLESS, KEYWORDS, PART_FINISHED, SIGNATURES, Signature, Weight
from meshsweep.spec.status import Verdict
from meshsweep.streams import LINE_LIMIT, line_at, line_blocks, line_starts, word_starts

_EVIDENCE_LENGTH = 500
_EXPLANATION_BYTES = 4000
_STEP = re.compile(ANY_STEP.encode())
_STEP_OF_TOTAL = re.compile(rb"iteration[:= ] *(\d+) ?/ *(\d+) \|")
_ENDINGS = (Weight.AFTERMATH, Weight.SIGNAL)
_IMPORT = re.compile("ImportError|ModuleNotFoundError")
_DIGITS_AS_ONE = bytes.maketrans(b"0123456789", b"1" * 10)


@dataclass(frozen=True)
class Finding:
    verdict: Verdict
    weight: int = 0
    offset: int = 0  # of its line in the log


def _signature(line: str) -> Signature | None:
    if HARMLESS.search(line):
        return None
    return next((signature for signature in SIGNATURES if signature.pattern.search(line)), None)


@functools.cache
def _endings_of_ones() -> list[re.Pattern[str]]:
    """The patterns of endings with their literal digits as 1. Escapes, classes and counts keep theirs."""
    token = re.compile(r"\\.|\[(?:\\.|[^\]])*\]|\{[\d,]*\}|(\d)")
    patterns = (FINISHED, PART_FINISHED, *(signature.pattern for signature in SIGNATURES))
    return [re.compile(token.sub(lambda match: "1" if match[1] else match[0], each.pattern)) for each in patterns]


@functools.lru_cache(maxsize=4096)
def _is_dull(line_of_ones: bytes) -> bool:
    """Whether a line shows no ending. Its digits are all 1, so that lines differing in numbers share the cache."""
    line = line_at(line_of_ones, 0).rstrip()
    finished, part_finished, *failures = _endings_of_ones()
    if finished.search(line) or part_finished.search(line):
        return False
    return bool(HARMLESS.search(line)) or not any(pattern.search(line) for pattern in failures)


def _has_step(text: bytes) -> bool:
    return any(_STEP.match(text, start) for start in word_starts(text, STEP_BEGINNINGS))


class _Judge:
    def __init__(self) -> None:
        self.failure: Finding | None = None
        self.finish: Finding | None = None
        self.partial_finish: Finding | None = None
        self._has_stepped_since_failure = False

    def see_steps(self, block: bytes, start: int, end: int) -> None:
        would_matter = self.finish or self.partial_finish or (self.failure and not self._has_stepped_since_failure)
        if would_matter and _has_step(block[start:end]):
            self.finish = self.partial_finish = None
            self._has_stepped_since_failure = True

    def see_finish(self, line: str) -> None:
        # A wrapper script may claim success after a crash; only further steps show that a failure was survived.
        if not self.failure or self._has_stepped_since_failure:
            self.failure, self.finish = None, Finding(Verdict("completed", evidence=_evidence(line)))

    def see_failure(self, signature: Signature, line: str, offset: int) -> None:
        found = Finding(Verdict.failure(signature.cause, _evidence(line)), signature.weight, offset)
        if self.finish and signature.cause != "device_oom":
            return
        if not self.failure or self.was_survived or _replaces(found, self.failure):
            self.failure, self.finish, self._has_stepped_since_failure = found, None, False

    @property
    def was_survived(self) -> bool:
        """Whether the failure is only a printed exception or a symptom, after which training went on."""
        assert self.failure
        is_doubtful = self.failure.verdict.cause == "error" or self.failure.weight < Weight.DEFINITE
        return is_doubtful and self._has_stepped_since_failure and self.failure.weight not in _ENDINGS


def _is_a_killed_rank(finding: Finding) -> bool:
    """Whether a launcher reports a killed rank. srun does not count: it kills the other tasks when one fails."""
    is_killed = finding.weight == Weight.AFTERMATH and finding.verdict.cause == "host_oom"
    return is_killed and "srun: " not in finding.verdict.evidence


def _replaces(later: Finding, first: Finding) -> bool:
    if first.weight == Weight.SIGNAL and "CANCELLED AT" in first.verdict.evidence:
        # Ranks that are ended one by one lose their peers and their loaders.
        return later.weight > first.weight and later.verdict.cause not in ("error", "network_error")
    if later.verdict.cause == "device_oom" and _IMPORT.search(first.verdict.evidence):
        # A program that went on to fill its GPU did without that import.
        return True
    if "host alloc" in later.verdict.evidence and "failure" in first.verdict.evidence:
        # NCCL reports CUDA's "out of memory" first, and then which memory it was.
        return later.offset - first.offset < _EXPLANATION_BYTES
    if first.weight == Weight.VAGUE:
        explains = later.verdict.status == "oom" or "assert" in later.verdict.evidence.lower()
        return explains and later.weight == Weight.DEFINITE and later.offset - first.offset < _EXPLANATION_BYTES
    if {_is_a_killed_rank(first), _is_a_killed_rank(later)} == {True, False} and Weight.SYMPTOM in (
        first.weight,
        later.weight,
    ):
        # The peers of a rank that was killed lose their connections, before or after its launcher says so.
        return _is_a_killed_rank(later)
    if first.weight == Weight.SYMPTOM and later.verdict.status == "timeout":
        # Waiting in vain follows from a broken connection, and does not explain it.
        return False
    return later.weight > first.weight


def _evidence(line: str) -> str:
    return " ".join(line.split())[:_EVIDENCE_LENGTH]


def _last_step_start(block: bytes) -> int | None:
    """Where the block's last line of `iteration N / N` begins; nanotron marks its end in no other way."""
    position = block.rfind(b"elapsed")
    position = position if position >= 0 else block.rfind(b"time_per_iteration")
    start = block.rfind(b"\n", 0, max(position, 0)) + 1
    step = _STEP_OF_TOTAL.search(block, start, position) if position >= 0 else None
    return start if step and step[1] == step[2] else None


def examine(path: Path) -> Finding:
    judge = _Judge()
    offset = 0
    for block in line_blocks(path):
        last_step = _last_step_start(block)
        starts = line_starts(block.lower(), KEYWORDS)
        seen = 0
        for start in starts if last_step is None else sorted({*starts, last_step}):
            end = block.find(b"\n", start) + 1 or len(block)
            if start != last_step and _is_dull(block[start : min(end, start + LINE_LIMIT)].translate(_DIGITS_AS_ONE)):
                continue
            line = line_at(block, start).rstrip()
            judge.see_steps(block, seen, end if start == last_step else start)
            seen = end
            if start == last_step or FINISHED.search(line):
                judge.see_finish(line)
            elif PART_FINISHED.search(line):
                judge.partial_finish = Finding(Verdict("completed", evidence=_evidence(line)))
            elif signature := _signature(line):
                judge.see_failure(signature, line, offset + start)
        judge.see_steps(block, seen, len(block))
        offset += len(block)
    if judge.failure and not judge.was_survived:
        evidence = judge.failure.verdict.evidence
        if re.search(NO_GPU, evidence) and only_some_tasks_lack_a_gpu(path):
            return replace(judge.failure, verdict=Verdict.failure("device_error", evidence))
        return judge.failure
    return judge.finish or judge.partial_finish or Finding(Verdict("running"))


def read_verdict(path: Path) -> Verdict:
    """A log with no sign of an ending is `running`, and has no cause."""
    return examine(path).verdict
