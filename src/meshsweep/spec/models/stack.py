"""The column `layer_stack`, which spells out the layers of a model that the other columns cannot describe.

It is JSON. `order` has a letter for each layer, and `blocks` has each letter's parts by their kind and their fields.
"""

import functools
import json
import string
from collections import Counter
from collections.abc import Sequence
from dataclasses import MISSING, fields
from typing import Any, NamedTuple, TypeVar

from meshsweep.errors import suggestion
from meshsweep.spec.models.block import Block
from meshsweep.spec.models.parts import (
    PARTS,
    Attention,
    CompressedAttention,
    Experts,
    FeedForward,
    LatentAttention,
    Part,
)
from meshsweep.spec.records import off_default

_KINDS = {kind: name for name, kind in PARTS.items()}
_LARGEST = 2**40
Kind = TypeVar("Kind", bound=Part)


class Stack(NamedTuple):
    blocks: tuple[Block, ...]  # one for each layer
    embedding_weights: int = 0  # beside the table of tokens, such as learned positions
    head_weights: int = 0  # beside the head's matrix, such as the last norm

    @property
    def text(self) -> str:
        """The JSON for the column. Raises ValueError if there are more kinds of layer than letters."""
        if len(distinct := list(dict.fromkeys(self.blocks))) > len(string.ascii_letters):
            raise ValueError(f"the limit is {len(string.ascii_letters)} different kinds of layer")
        letters = dict(zip(distinct, string.ascii_letters, strict=False))
        blocks = {
            letter: off_default(block) | {"parts": [*map(_plain, block.parts)]} for block, letter in letters.items()
        }
        ends = {name: count for name, count in zip(self._fields[1:], self[1:], strict=True) if count}
        plain = {"order": "".join(map(letters.__getitem__, self.blocks)), "blocks": blocks, **ends}
        return json.dumps(plain, separators=(",", ":"))

    @property
    def all_parts(self) -> list[Any]:
        return list(dict.fromkeys(part for block in self.blocks for part in block.parts))

    def parts(self, kind: type[Kind]) -> list[Kind]:
        """The distinct parts of this kind, the commonest first."""
        found = Counter(part for block in self.blocks for part in block.parts if isinstance(part, kind))
        return [part for part, _ in found.most_common()]

    def columns(self) -> dict[str, Any]:
        """The shape's own columns, for the commonest part of each kind. Rules and reports read these."""
        hidden = self.blocks[0].parts[0].hidden
        widths = [part.width for part in self.parts(FeedForward)] + [part.width for part in self.parts(Experts)]
        found = {
            "num_hidden_layers": len(self.blocks),
            "hidden_size": hidden,
            "intermediate_size": [*widths, hidden][0],
        }
        mixers: Sequence[Any] = [*self.parts(Attention), *self.parts(CompressedAttention), *self.all_parts]
        mixer = next((part for part in mixers if hasattr(part, "heads")), None)
        heads = mixer.heads if mixer else 1
        found |= {"num_attention_heads": heads, "num_key_value_heads": getattr(mixer, "kv_heads", heads)}
        found["head_dim"] = getattr(mixer, "head_dim", getattr(mixer, "value_dim", hidden))
        if isinstance(mixer, LatentAttention):
            found |= {"q_lora_rank": mixer.query_rank, "kv_lora_rank": mixer.key_rank, "v_head_dim": mixer.value_dim}
            found |= {"qk_nope_head_dim": mixer.head_dim - mixer.rotary_dim, "qk_rope_head_dim": mixer.rotary_dim}
        for experts in self.parts(Experts)[:1]:
            found |= {"num_experts": experts.count, "num_experts_per_tok": experts.chosen}
            found |= {"moe_intermediate_size": experts.width, "shared_expert_intermediate_size": experts.shared_width}
            found["shared_expert_gate"] = bool(experts.has_shared_gate)
            found["num_dense_layers"] = sum(not block.has_experts for block in self.blocks)
        return found


def _plain(part: Part) -> dict[str, Any]:
    return {"kind": _KINDS[type(part)]} | {name: value for name, value in off_default(part).items() if name != "hidden"}


def _checked(kind: Any, values: dict[str, Any], **known: Any) -> Any:
    needed = {entry.name for entry in fields(kind) if entry.default is MISSING and entry.name != "norm_weights"}
    for name, value in values.items():
        least = -_LARGEST if name == "other_weights" else int(name in needed or name == "streams")
        if not (isinstance(value, int) and least <= value < _LARGEST):
            raise ValueError(f"{name} cannot be {str(value)[:40]}")
    return kind(**values, **known)


def _part(plain: dict[str, Any], hidden: int) -> Part:
    if (kind := plain.pop("kind", "")) not in PARTS:
        raise ValueError(f"{str(kind)[:40]} is no kind of part; {suggestion(str(kind)[:40], PARTS)}")
    return _checked(PARTS[kind], plain, hidden=hidden)


@functools.lru_cache(maxsize=1024)
def stack_in(text: str, hidden: int) -> Stack:
    """The inverse of `Stack.text`. Raises ValueError."""
    try:
        plain, blocks = json.loads(text), {}
        for letter, block in plain.pop("blocks").items():
            first, *others = (_part(part, hidden) for part in block.pop("parts"))
            blocks[letter] = _checked(Block, block, parts=(first, *others))
        first_block, *later = (blocks[letter] for letter in plain.pop("order"))
        return Stack((first_block, *later), **{name: abs(int(count)) for name, count in plain.items()})
    except KeyError as error:
        raise ValueError(f"layer_stack: {error} is missing") from None
    except (ValueError, TypeError, AttributeError, RecursionError, OverflowError) as error:
        raise ValueError(f"layer_stack: {error}") from None
