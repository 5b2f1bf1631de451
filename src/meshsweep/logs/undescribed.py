"""Doubts for the settings of a log that no column describes."""

from collections.abc import Mapping

from meshsweep.spec.models.families import make_shape
from meshsweep.spec.models.shape import Shape
from meshsweep.spec.run import Row

UNKNOWN_EXPERTS = "experts whose shape the log does not give"
INTERLEAVED_EXPERTS = "dense layers between those with experts"
PARTLY_FP8 = "FP8 in only some matrix multiplies"


def undescribed(settings: Mapping[str, object]) -> str:
    return "; ".join(f"the row cannot describe {what}" for what, applies in settings.items() if applies)


def shape_if_described(row: Row) -> Shape | None:
    try:
        return make_shape(row)
    except ValueError:
        return None
