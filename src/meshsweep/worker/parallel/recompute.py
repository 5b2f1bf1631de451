"""Trading compute for activation memory."""

import functools
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

from torch import nn
from torch.utils.checkpoint import checkpoint

from meshsweep.worker.models.experts import Experts
from meshsweep.worker.models.feed_forward import FeedForward
from meshsweep.worker.models.transformer import Transformer
from meshsweep.worker.parallel.projections import projector_of


def _recomputed(function: Callable[..., Any], ends_with: FeedForward | Experts | None = None) -> Any:
    def contexts() -> tuple[Any, Any]:
        return nullcontext(), projector.without_output() if projector else nullcontext()

    projector: Any = projector_of(ends_with) if isinstance(ends_with, FeedForward) else ends_with and ends_with.project
    # A wrapper module would change the parameters' names, which seed them.
    return functools.partial(checkpoint, function, use_reentrant=False, preserve_rng_state=False, context_fn=contexts)


def apply_full_recompute(model: Transformer, count: int = 0) -> None:
    """Keeps only each block's input: in the first `count` blocks, or with 0 in all."""
    for block in list(model.blocks())[: count or None]:
        # The router's weights and a norm would need the feed-forward's output for their own gradients.
        is_last = isinstance(block.mlp, FeedForward) and isinstance(block.mlp_post_norm, nn.Identity)
        block.forward = _recomputed(block.forward, block.dense if is_last else None)  # type: ignore[method-assign]


def apply_selective_recompute(model: Transformer, keeps_scores: bool) -> None:
    """Drops what is large and cheap: the feed-forward's activation, and attention's matrix where it would be kept.

    Recomputation stops at the last tensor that is needed, so no projection runs twice.
    """
    for block in model.blocks():
        for module in (module for module in block.modules() if isinstance(module, FeedForward | Experts)):
            module.narrow = _recomputed(module.narrow, module)  # type: ignore[method-assign]
        for attention in filter(None, (block.attention, block.cross_attention)) if keeps_scores else ():
            attention.kernel = _recomputed(attention.kernel)
