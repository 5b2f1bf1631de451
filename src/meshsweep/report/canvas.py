"""The look of every figure."""

import contextlib
import io
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, NullFormatter

from meshsweep.report.figure_files import DPI, WIDTH_IN

# Okabe and Ito's colours, which stay apart under every kind of colour blindness. Markers differ as well.
COLOURS = ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#000000", "#999999")
MARKERS = "osD^vPX*"
MAX_SERIES = len(COLOURS)
_STYLE: Any = {
    "font.size": 10,
    "text.parse_math": False,  # labels hold users' text
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.titlesize": 10,
    "grid.color": "#e6e6e6",
    "legend.frameon": False,
    "legend.fontsize": 9,
}


@dataclass(frozen=True)
class Picture:
    name: str
    title: str
    caption: str
    png: bytes
    model: str = ""  # where it shows only one of several


@contextlib.contextmanager
def styled() -> Iterator[None]:
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        yield


def panels(count: int = 1, columns: int = 3, height_in: float = 3.4, **options: Any) -> tuple[Figure, list[Axes]]:
    columns = min(count, columns)
    rows = -(-count // columns)
    figure = Figure(figsize=(WIDTH_IN, height_in * rows + 0.3), dpi=DPI, layout="constrained")
    axes = list(figure.subplots(rows, columns, squeeze=False, **options).flat)
    for spare in axes[count:]:
        spare.remove()
    return figure, axes[:count]


def look(index: int) -> dict[str, Any]:
    return {"color": COLOURS[index % MAX_SERIES], "marker": MARKERS[index % MAX_SERIES]}


def short(text: object, length: int = 48) -> str:
    # A legend drops a label that begins with an underscore.
    words = " ".join(str(text).split()).lstrip("_")
    return words if len(words) <= length else f"{words[: length - 1]}…"


def log_axis(axis: Any, base: int = 2, ticks: Any = None) -> None:
    (axis.axes.set_xscale if axis.axis_name == "x" else axis.axes.set_yscale)("log", base=base)
    if ticks is not None and len(ticks) <= 14:
        axis.set_ticks(sorted(ticks))
    axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,.0f}" if value >= 100 else f"{value:g}"))
    axis.set_minor_formatter(NullFormatter())


def _make_room_for_markers(axes: Axes) -> None:
    """An axis that starts at zero keeps the far end that the data gave it, which can cut a marker in half."""
    marked = [line for line in axes.lines if line.get_marker() not in ("", "None")]
    for line in marked:
        line.set(clip_on=False, in_layout=False)
    if marked:
        for limits, set_limits, end in (
            (axes.get_xlim(), axes.set_xlim, axes.dataLim.x1),
            (axes.get_ylim(), axes.set_ylim, axes.dataLim.y1),
        ):
            if limits[0] == 0 and limits[1] < 1.05 * end:
                set_limits(0, 1.05 * end)


def finish(figure: Figure, name: str, title: str, caption: str, warning: str = "") -> Picture:
    """The warning is drawn into the picture, so that it stays with it when the file is passed on."""
    for axes in figure.axes:
        _make_room_for_markers(axes)
    entries = {
        label: handle for axes in figure.axes for handle, label in zip(*axes.get_legend_handles_labels(), strict=True)
    }
    if entries:
        columns = max(1, min(len(entries), 100 // (max(map(len, entries)) + 8)))
        figure.legend(entries.values(), entries.keys(), loc="outside lower center", ncols=columns)
    figure.suptitle(f"{title} ({warning})" if warning else title, fontsize=11, x=0.01, ha="left", weight="bold")
    content = io.BytesIO()
    # savefig would draw it twice, once only to lay it out.
    FigureCanvasAgg(figure).print_png(content)
    return Picture(name, title, caption, content.getvalue())
