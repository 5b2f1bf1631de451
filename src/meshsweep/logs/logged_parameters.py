"""Checking a row's model against the number of parameters that its log gives."""

import re
from pathlib import Path

from meshsweep.logs.dialects import number
from meshsweep.logs.undescribed import shape_if_described
from meshsweep.spec.models.counts import active_parameter_count, parameter_count
from meshsweep.spec.models.shape import Shape
from meshsweep.spec.run import Row
from meshsweep.streams import line_at, line_blocks, line_starts

_KEYWORDS = (b"umber of parameters", b"UNIQUE_PARAMS", b"total params", b"total parameters", b"end of arguments")
# Megatron's count of one rank. Its coordinates are (tensor, ..., pipeline), or only the tensor rank in old releases.
_OF_A_RANK = re.compile(
    r"number of parameters on (?:\([^)]*\) )?model parallel rank \(?(\d{1,9}(?:, \d{1,9})*)\)? ?: (\d{1,15})"
)
_IN_ALL = re.compile(
    r"(?:UNIQUE_PARAMS=|total params: |size: (?=[\d,]+ total parameters)|(?:Total n|N)umber of parameters: )"
    r"(\d[\d,]{0,20}(?:\.\d+)?[KMGBT]?)"
)
# Worked out from the arguments, by a formula that knows only the usual models.
_THEORETICAL = re.compile(r"Total number of parameters in billions: +(\d{1,6}\.\d+)")
_TOLERANCE, _THEORETICAL_TOLERANCE = 0.01, 0.05


def _last_run(path: Path) -> str:
    lines: list[str] = []
    for block in line_blocks(path):
        for line in (line_at(block, start) for start in line_starts(block, _KEYWORDS)):
            if "end of arguments" in line:
                lines.clear()
            lines.append(line)
    return "\n".join(lines)


def _logged(text: str, shape: Shape, row: Row) -> tuple[float, float] | None:
    """The log's count, and how far rounding or an estimate may have moved it."""
    tp, pp = row.get("tp", 1), row.get("pp", 1)
    ranks = [([*map(int, place.split(", "))], int(count)) for place, count in _OF_A_RANK.findall(text)]
    stages = {place[-1] if len(place) > 1 else 0: count for place, count in ranks}
    if len(stages) == pp and all(stages.values()):
        idle = parameter_count(shape) - active_parameter_count(shape)
        spare = shape.num_experts - shape.num_experts_per_tok
        experts = idle * shape.num_experts / spare if spare else 0
        # The ranks that print hold only their share of the experts, and each has the norms and the routers whole.
        held = tp / (row.get("ep", 1) * (row.get("expert_tp") or tp))
        repeated = (tp - 1) * shape.num_hidden_layers * shape.hidden_size * (6 + shape.num_experts)
        return tp * sum(stages.values()) + experts * (1 - held), repeated
    if (totals := _IN_ALL.findall(text)) and (total := number(totals[-1])):
        return total, 0 if totals[-1][-1].isdigit() else total * 0.005
    if billions := _THEORETICAL.findall(text):
        return float(billions[-1]) * 1e9, max(5e6, float(billions[-1]) * 1e9 * _THEORETICAL_TOLERANCE)
    return None


def parameter_doubt(path: Path, row: Row) -> str:
    """A doubt if the log's parameter count contradicts the row's shape. Empty if either is missing."""
    shape = shape_if_described(row)
    if not shape or not (logged := _logged(_last_run(path), shape, row)):
        return ""
    count, leeway = logged
    ours = parameter_count(shape, row.get("seq_len", 0))
    if shape.family == "gpt":
        # A row does not say whether positions are learned, and each tensor-parallel rank has their table whole.
        leeway += row.get("tp", 1) * max(row.get("seq_len", 0), shape.max_position_embeddings) * shape.hidden_size
    # Tied embeddings count twice where two stages hold them, or where they are counted before they are tied.
    choices = (ours, ours + shape.tie_word_embeddings * shape.vocab_size * shape.hidden_size)
    if any(abs(count - choice) <= leeway + _TOLERANCE * choice for choice in choices):
        return ""
    return f"its log gives {count:,.0f} parameters, and the row's shape has {ours:,}"
