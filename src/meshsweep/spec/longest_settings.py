"""The settings of a search for the largest size that fits."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator

from meshsweep.spec.axes import Count, Positive
from meshsweep.spec.validation import Section


class Longest(Section):
    """Each planned run starts a search, which keeps its layout and its number of micro-batches."""

    axis: Literal["seq_len", "image_size", "micro_batch_size"] = "seq_len"
    """What grows."""
    max: Count | None = None
    """The largest size to try."""
    step: Count | None = None
    """Sizes are multiples of this, and the search ends at two neighbours."""
    precision: Positive = 0.1
    """Without `step`, it ends when what fits and what does not are this share apart."""


def _parse(given: Any) -> Any:
    return {"axis": given} if isinstance(given, str) else {} if given is True else None if given is False else given


GivenLongest = Annotated[Longest | None, BeforeValidator(_parse, json_schema_input_type=str | Longest)]
