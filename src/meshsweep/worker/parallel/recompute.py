"""Trading compute for activation memory."""

import functools

from torch.utils.checkpoint import checkpoint

from meshsweep.worker.models.llama import Llama


def apply_full_recompute(model: Llama) -> None:
    """Keeps only each block's input. A wrapper module would change the parameters' names, which seed them."""
    for block in model.layers.values():
        block.forward = functools.partial(checkpoint, block.forward, use_reentrant=False, preserve_rng_state=False)
