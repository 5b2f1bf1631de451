"""Our options for a scheduler's commands, as a site leaves them out or replaces them."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from meshsweep.schedulers.site import Request

# Other names for one of our options, and options that the scheduler refuses beside it.
_SAME_AS = {
    "mem": ("mem-per-gpu", "mem-per-cpu"),
    "gres": ("G", "gpus", "gpus-per-node", "gpus-per-task", "gpus-per-socket"),
    "cpus-per-task": ("c", "cpus-per-gpu"),
    "no-requeue": ("requeue",),
    "exclusive": ("oversubscribe",),
    "time": ("t",),
    "partition": ("p",),
    "account": ("A",),
    "qos": ("q",),
    "constraint": ("C",),
    "cpu-bind": ("cpu_bind",),
    "kill-on-bad-exit": ("K",),
}
_OUR_NAME = {other: name for name, others in _SAME_AS.items() for other in others}
_QUOTED = re.compile(r"\"[^\"]*\"|'[^']*'")
_NAME = re.compile(r"(?:^|\s)(?:-l +(?P<resources>\S+)|--(?P<long>[\w-]+)|-(?P<short>[A-Za-z]))")


def _canonical(name: str) -> str:
    return _OUR_NAME.get(name, name)


def names_in(option: str) -> set[str]:
    """`gres` for `--gpus=4`, `V` for `-V`, and `place` for PBS's `-l place=pack`."""
    names = set()
    for match in _NAME.finditer(_QUOTED.sub("text", option)):
        resources = [part.partition("=")[0] for part in (match["resources"] or "").split(",") if part]
        names.update(resources or [match["long"] or match["short"]])
    return set(map(_canonical, names))


def unwanted_names(theirs: Iterable[str], omitted: Iterable[str]) -> set[str]:
    return {_canonical(name.lstrip("-")) for name in omitted}.union(*map(names_in, theirs))


def with_site_options(
    ours: Sequence[str], theirs: Sequence[str], omitted: Sequence[str], request: Request
) -> list[str]:
    """Our options, less those that the site omits or sets, and then the site's with their placeholders filled in."""
    unwanted = unwanted_names(theirs, omitted)
    figures = {
        "nodes": request.nnodes,
        "gpus": request.devices,
        "cpus": request.cpus,
        "minutes": request.time_limit_min,
    }
    values = {name: str(figure) for name, figure in figures.items()} | {"results": str(request.results or Path.cwd())}
    filled = (re.sub(r"\{(\w+)\}", lambda match: values.get(match[1], match[0]), option) for option in theirs)
    return [*(option for option in ours if not names_in(option) & unwanted), *filled]
