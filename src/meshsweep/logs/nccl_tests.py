"""The output of nccl-tests and rccl-tests, as the table of our own network bench."""

import codecs
import json
import math
import re
from dataclasses import dataclass, field
from pathlib import Path

from meshsweep.errors import InputError
from meshsweep.logs.dialects import number
from meshsweep.logs.verdict import read_verdict
from meshsweep.spec.run import Row
from meshsweep.spec.tables.measurements import bus_factor
from meshsweep.streams import line_blocks, without_colour

# What launchers and log collectors put before a line: a task, a host, a tag in brackets or a time.
_LABEL = re.compile(r"^(?:\s*[\w.-]+(?: \d+)?: |\[[^\]]*\](?:<stdout>)?:? ?|\d{4}-\d\d-\d\dT\S+ )+")
# mpirun --tag-output repeats its tag at each flush, and so inside a row.
_INNER_TAG = re.compile(r"\[\d+,\d+\]<stdout>:")
_ROW = re.compile(
    r"\s*(?P<bytes>\d{1,18})\s+(?P<count>\d{1,18})\s+(?P<type>[a-z]\w*)\s+(?:(?P<operation>[a-z]\w*)\s+)?(?P<numbers>(?:[-\d][\d.e+-]*\s+){3}.*)"
)
_DEVICE = re.compile(r"#\s+Rank\s+(\d+)\s+(?:Group\s+(\d+))?.*?\bon\s+(\S+)\s+device")
_NAME = re.compile(
    r"(all_reduce|all_gather|reduce_scatter|alltoallv?|broadcast|sendrecv|reduce|gather|scatter|hypercube)_perf"
)
_NAME_IN_PATH = re.compile(r"all[-_]?reduce|all[-_]?gather|reduce[-_]?scatter|all[-_]?to[-_]?all|broadcast|sendrecv")
_OURS = {name.replace("_", ""): name for name in ("all_reduce", "all_gather", "reduce_scatter", "all_to_all")}
_TOLD_APART = (*_OURS.values(), "broadcast", "sendrecv")
# For these collectives, the column `count` has the elements of one rank's share, not of the whole message.
_COUNT_A_SHARE = ("all_gather", "reduce_scatter", "all_to_all")
_ELEMENT_BYTES = {
    **dict.fromkeys(("int8", "uint8", "f8e4m3", "f8e5m2"), 1),
    **dict.fromkeys(("half", "bfloat16"), 2),
    **dict.fromkeys(("float", "int32", "uint32"), 4),
    **dict.fromkeys(("double", "int64", "uint64"), 8),
}


@dataclass
class _Test:
    name: str = ""
    hint: str = ""  # a program's name that the log mentions before it
    groups: set[str] = field(default_factory=set)
    hosts: dict[int, str] = field(default_factory=dict)
    has_root: bool | None = None
    counts_wrong: bool = False  # older versions give the largest error in that column
    reduces: bool = False
    checks_in_place: bool | None = None
    root: float | None = None
    shares: int = 0  # a row's size over that of its count of elements; 0 where the type is not known
    rows: list[Row] = field(default_factory=list)

    @property
    def ranks(self) -> int:
        """The ranks of one group, where the test splits them. Lines of the list may be lost."""
        return (max(self.hosts, default=-1) + 1) // max(1, len(self.groups))

    def add(self, match: re.Match[str]) -> None:
        words = match["numbers"].split()
        # The figures come in two equal halves, so without the heading an odd count shows a root.
        has_root = self.has_root if self.has_root is not None else len(words) % 2 == 1
        self.root = number(words.pop(0)) if has_root else None
        time_us, algbw_gbs, busbw_gbs, wrong = ([number(word) for word in words[:4]] + [None])[:4]
        if len(words) >= 4 and None not in (time_us, algbw_gbs, busbw_gbs):
            is_count = wrong is not None and math.isfinite(wrong) and (self.counts_wrong or words[3].isdigit())
            # Only all_to_all and sendrecv cannot check their result in place.
            self.checks_in_place = words[-1] != "N/A" if is_count and len(words) == 8 else None
            self.reduces |= match["operation"] not in (None, "none")
            if element_bytes := _ELEMENT_BYTES.get(match["type"], 0) * int(match["count"]):
                self.shares = int(match["bytes"]) // element_bytes
            row = {"bytes": int(match["bytes"]), "time_us": time_us, "algbw_gbs": algbw_gbs, "busbw_gbs": busbw_gbs}
            self.rows.append(row | {"wrong": int(wrong or 0) if is_count else None})

    def collective(self, hint: str) -> str:
        """A test that does not name itself is known by its columns and by its ratio of the two bandwidths."""
        if self.name:
            return self.name
        ranks, widest = self.ranks, max(self.rows, key=lambda row: row["algbw_gbs"])
        has_root = self.root is not None and self.root >= 0
        if self.reduces:
            candidates = ["reduce"] if has_root else []
            candidates += ["all_reduce", "reduce_scatter", "sendrecv"]
        else:
            candidates = ["all_gather", "all_to_all", "broadcast" if has_root else "sendrecv"]
        if self.checks_in_place is not None:
            candidates = [name for name in candidates if (name in ("all_to_all", "sendrecv")) != self.checks_in_place]
        if candidates and ranks > 1 and widest["algbw_gbs"] >= 0.5:
            ratio = widest["busbw_gbs"] / widest["algbw_gbs"]
            misses = {name: abs(bus_factor(name, ranks) - ratio) for name in candidates}
            candidates = [name for name in candidates if misses[name] <= min(min(misses.values()), 0.03)]
        elif not ranks:
            if self.shares:
                candidates = [
                    name for name in candidates if (name in _COUNT_A_SHARE) == (self.shares > 1)
                ] or candidates
            # Only all_reduce moves more than the message.
            if "all_reduce" in candidates and widest["busbw_gbs"] > 1.1 * widest["algbw_gbs"]:
                candidates = ["all_reduce"]
        hints = [name for name in (self.hint, hint) if name in candidates or (name and name not in _TOLD_APART)]
        return hints[0] if hints else " or ".join(candidates) or "unknown"


def _our_name(name: str) -> str:
    letters = re.sub("[-_]", "", name)
    return _OURS.get(letters, letters)


def _test_in_report(path: Path) -> _Test:
    """From the JSON that nccl-tests writes with -J."""
    test = _Test(has_root=False)
    try:
        report = json.loads(b"".join(line_blocks(path)))
        test.name = _our_name(name[1]) if (name := _NAME.search(" ".join(report.get("args", [])[:1]))) else ""
        for device in report.get("config", {}).get("devices", []):
            test.hosts[device["rank"]] = device["hostname"]
            test.groups.add(str(device.get("group", 0)))
        for result in report["results"]:
            figures = result.get("out_of_place") or result["in_place"]
            wrong, test.root = figures.get("nwrong"), number(str(result.get("root", "")).strip())
            test.reduces |= result.get("redop") not in (None, "", "none")
            row: Row = {"bytes": int(result["size"]), "time_us": float(figures.get("time") or figures["cpu_time"])}
            row |= {"algbw_gbs": float(figures["alg_bw"]), "busbw_gbs": float(figures["bus_bw"])}
            test.rows.append(row | {"wrong": int(wrong) if isinstance(wrong, int | float) else None})
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise InputError(f"{path}: not a whole JSON report of nccl-tests ({type(error).__name__}: {error})") from None
    return test


def _tests_in_log(path: Path) -> tuple[list[_Test], bool]:
    """The tests, and whether the log is surely that of nccl-tests."""
    tests, is_nccl_tests, mentioned = [_Test()], False, ""
    for block in line_blocks(path):
        for line in without_colour(block).decode(errors="replace").splitlines():
            line = _INNER_TAG.sub(" ", _LABEL.sub("", line))
            test = tests[-1]
            if match := _ROW.match(line):
                # A last line without its newline may be cut within a number.
                if block.endswith(b"\n") or len(match["numbers"].split()) >= 8:
                    test.add(match)
            elif device := _DEVICE.search(line):
                test.hosts[int(device[1])] = device[3]
                test.groups |= {device[2]} - {None}
            elif "busbw" in line and "algbw" in line:
                test.has_root, test.counts_wrong = "root" in line, "#wrong" in line
            elif "# Collective test starting" in line or "# nThread" in line:
                if test.rows or test.hosts:
                    tests.append(_Test())
                tests[-1].name = _our_name(name[1]) if (name := _NAME.search(line)) else tests[-1].name
                tests[-1].hint, mentioned, is_nccl_tests = mentioned, "", True
            elif (name := _NAME.search(line)) and "concluded" not in line:
                mentioned = _our_name(name[1])
    return tests, is_nccl_tests


def read_network(path: Path) -> list[Row]:
    """Out-of-place figures. Where the collective cannot be told, the candidates are joined by `or`."""
    is_report = re.match(rb'\s*\{\s*"', next(line_blocks(path)).removeprefix(codecs.BOM_UTF8))
    tests, is_nccl_tests = ([_test_in_report(path)], True) if is_report else _tests_in_log(path)
    in_path = _NAME_IN_PATH.search(path.name.lower())
    rows = []
    for test in (test for test in tests if test.rows and (test.has_root is not None or is_nccl_tests)):
        nnodes = len(set(test.hosts.values())) or None
        scope = nnodes and ("intra_node" if nnodes == 1 else "inter_node")
        shared = {
            "collective": test.collective(_our_name(in_path[0]) if in_path else ""),
            "ranks": test.ranks or None,
        }
        rows += [shared | row | {"scope": scope, "nnodes": nnodes} for row in test.rows]
    if not rows:
        verdict = read_verdict(path)
        cause = f"the test failed ({verdict.cause}): {verdict.evidence}" if verdict.cause else "it is cut short"
        raise InputError(
            f"{path}: " + (f"no measurement; {cause}" if is_nccl_tests else "not the output of nccl-tests")
        )
    return rows
