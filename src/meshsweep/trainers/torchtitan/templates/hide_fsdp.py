import torch
from torch.distributed.fsdp._fully_shard._fsdp_state import FSDPState
from torch.utils._python_dispatch import _disable_current_modes


# With ep, the experts' FSDP hooks run inside a recomputed block, and gather the weights only if they were not
# prefetched. torch 2.13's selective checkpointing refuses operations that the forward pass did not show it.
def unseen(hook):
    def run(*arguments, **options):
        with _disable_current_modes():
            return hook(*arguments, **options)

    return torch.compiler.disable(run)


FSDPState._pre_forward = unseen(FSDPState._pre_forward)
FSDPState._post_forward = unseen(FSDPState._post_forward)
