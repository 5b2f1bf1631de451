"""Models with a `layer_stack` under Megatron-LM: which it can build, their flags, and the stack that flags describe.

Layers of one part each make its hybrid model. Layers with a mixer and a feed-forward make its GPT.
"""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from meshsweep.spec.models.block import Block
from meshsweep.spec.models.blocks import attention_of, experts_of, feed_forward_of, mtp_blocks, stack_of
from meshsweep.spec.models.parts import Attention, DeltaNet, Experts, FeedForward, Mamba2, Part, SparseAttention
from meshsweep.spec.models.shape import Shape
from meshsweep.spec.models.stack import Stack

HYBRID_SCRIPT = "pretrain_hybrid.py"
LETTERS: dict[type[Part], str] = {Mamba2: "M", Attention: "*", FeedForward: "-", Experts: "E"}
# From a flag to the field that it gives.
SIZES: dict[type[Part], dict[str, str]] = {
    Mamba2: {
        **{"mamba-num-heads": "heads", "mamba-head-dim": "head_dim"},
        **{"mamba-state-dim": "state_size", "mamba-num-groups": "groups"},
    },
    DeltaNet: {
        **{"linear-num-key-heads": "key_heads", "linear-num-value-heads": "heads"},
        **{"linear-key-head-dim": "key_dim", "linear-value-head-dim": "value_dim"},
        "linear-conv-kernel-dim": "kernel_size",
    },
    SparseAttention: {
        "dsa-indexer-topk": "top_keys",
        "dsa-indexer-n-heads": "index_heads",
        "dsa-indexer-head-dim": "index_dim",
    },
    Experts: {"moe-latent-size": "latent_width"},
}
# Without a loss of its own, the indexer would learn nothing.
_INDEXER_LOSS = 0.001


def is_hybrid(shape: Shape) -> bool:
    return bool(shape.layer_stack) and len(stack_of(shape).blocks[0].parts) == 1


def letters_of(blocks: Sequence[Block]) -> str:
    return "".join(LETTERS.get(type(part), "") for block in blocks for part in block.parts)


@functools.lru_cache(maxsize=1024)
def plain_shape(shape: Shape) -> Shape:
    """The shape without its `layer_stack`: as much of it as the flags of a usual model describe."""
    if not shape.layer_stack:
        return shape
    attention: Any = next(iter(stack_of(shape).parts(Attention)), None)
    traits = {"qk_norm": attention.query_norm > 0, "qkv_bias": bool(attention.has_qkv_bias)} if attention else {}
    return replace(shape, layer_stack="", **traits)


def stack_flags(shape: Shape) -> dict[str, Any]:
    """The flags for what `plain_shape` leaves out. A hybrid's pattern has no stage borders here."""
    if not shape.layer_stack:
        return {}
    stack, flags = stack_of(shape), dict[str, Any]()
    for kind, names in SIZES.items():
        flags |= {flag: getattr(part, name) or None for part in stack.parts(kind) for flag, name in names.items()}
    is_gated = all(getattr(part, "is_gated", True) for part in stack.all_parts)
    flags |= {"swiglu": is_gated, "squared-relu": not is_gated}
    flags["attention-output-gate"] = any(part.gate_width for part in stack.parts(Attention))
    flags["position-embedding-type"] = "rope" if any(part.has_rotary for part in stack.parts(Attention)) else "none"
    if is_hybrid(shape):
        return flags | {"hybrid-layer-pattern": letters_of(stack.blocks), "moe-layer-freq": None}
    if stack.parts(DeltaNet):
        pattern = [int(isinstance(block.parts[0], DeltaNet)) for block in stack.blocks]
        flags |= {"experimental-attention-variant": "gdn", "linear-attention-freq": pattern}
    elif stack.parts(SparseAttention):
        flags |= {"experimental-attention-variant": "dsa", "dsa-indexer-loss-coeff": _INDEXER_LOSS}
        flags["no-rope-fusion"] = True
    return flags | {
        "moe-layer-freq": bool(shape.num_dense_layers) and [int(block.has_experts) for block in stack.blocks]
    }


def staged_pattern(shape: Shape, stages: Sequence[range]) -> str:
    blocks = stack_of(shape).blocks
    main = "|".join(letters_of(blocks[layers.start : layers.stop]) for layers in stages)
    return "/".join([main, *(letters_of([block]) for block in mtp_blocks(shape))])


def stack_from(plain: Shape, flags: Mapping[str, Any]) -> Stack:
    """The inverse of `stack_flags`. Raises ValueError, TypeError or KeyError for flags that describe none of ours."""
    hidden, is_gated = plain.hidden_size, bool(flags["swiglu"])

    def sizes(kind: type[Part]) -> dict[str, int]:
        return {name: flags[flag] for flag, name in SIZES[kind].items() if flags.get(flag)}

    gate = plain.num_attention_heads * plain.value_dim * bool(flags.get("attention-output-gate"))
    attention = replace(attention_of(plain), gate_width=gate, has_rotary=flags["position-embedding-type"] != "none")
    dense = replace(feed_forward_of(plain, plain.intermediate_size), is_gated=is_gated)
    experts = replace(experts_of(plain), is_gated=is_gated, **sizes(Experts))
    if pattern := flags.get("hybrid-layer-pattern"):
        parts: dict[str, Part] = {"*": attention, "-": dense, "E": experts}
        parts |= {"M": Mamba2(hidden, **sizes(Mamba2))} if "M" in pattern else {}
        return Stack(tuple(Block((parts[letter],), hidden) for letter in pattern), 0, hidden)
    layers, variant = plain.num_hidden_layers, flags.get("experimental-attention-variant")
    mixers: list[Part] = [
        SparseAttention(**vars(attention), **sizes(SparseAttention)) if variant == "dsa" else attention
    ]
    mixers *= layers
    if variant == "gdn":
        linear = DeltaNet(hidden, **sizes(DeltaNet))
        mixers = [linear if is_linear else attention for is_linear in flags["linear-attention-freq"]]
    pairs = zip(mixers, flags.get("moe-layer-freq") or [plain.num_experts] * layers, strict=True)
    return Stack(tuple(Block((mixer, experts if has else dense), hidden) for mixer, has in pairs), 0, hidden)


@functools.lru_cache(maxsize=1024)
def can_build(shape: Shape, seq_len: int) -> bool:
    """Whether its flags give the model back. Chunks of attention cannot matter to a sequence that fits in one."""
    if not shape.layer_stack:
        return True

    def as_timed(part: Any) -> Part:
        part = replace(part, is_dense_in_library=False) if isinstance(part, Experts) else part
        return replace(part, chunk=0) if getattr(part, "chunk", 0) >= seq_len else part

    stack = stack_of(shape)
    blocks = tuple(replace(block, parts=tuple(map(as_timed, block.parts))) for block in stack.blocks)
    try:
        return stack_from(plain_shape(shape), stack_flags(shape)) == stack._replace(blocks=blocks)
    except (ValueError, TypeError, KeyError):
        return False
