"""Trading compute for activation memory."""

import functools
from collections.abc import Callable
from typing import Any

from torch.utils.checkpoint import checkpoint

from meshsweep.worker.models.transformer import Transformer


def _recomputed(function: Callable[..., Any]) -> Any:
    # A wrapper module would change the parameters' names, which seed them.
    return functools.partial(checkpoint, function, use_reentrant=False, preserve_rng_state=False)


def apply_full_recompute(model: Transformer) -> None:
    """Keeps only each block's input."""
    for block in model.blocks():
        block.forward = _recomputed(block.forward)  # type: ignore[method-assign]


def apply_selective_recompute(model: Transformer, keeps_scores: bool) -> None:
    """Drops what is large and cheap: the feed-forward's activation, and attention's matrix where it would be kept.

    Recomputation stops at the last tensor that is needed, so no projection runs twice.
    """
    for block in model.blocks():
        block.mlp.narrow = _recomputed(block.mlp.narrow)  # type: ignore[method-assign]
        for attention in filter(None, (block.attention, block.cross_attention)) if keeps_scores else ():
            attention.kernel = _recomputed(attention.kernel)
