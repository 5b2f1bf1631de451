"""Counting the bytes of live tensors on a CPU rank, as CUDA's allocator does on a GPU."""

import threading
import weakref
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode, is_traceable_wrapper_subclass_type
from torch.utils._pytree import tree_leaves

from meshsweep.files import MIB


class TensorMemory(TorchDispatchMode):
    """Sees every tensor that an operator returns while it is entered; a kernel's own scratch space is not counted."""

    def __init__(self, limit_bytes: int | None) -> None:
        super().__init__()
        self.limit_bytes = limit_bytes
        self.peak_bytes = 0
        self._live_bytes = 0
        self._sizes: dict[int, int] = {}
        # gloo's threads may drop the last reference to a tensor.
        self._lock = threading.RLock()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(is_traceable_wrapper_subclass_type(kind) for kind in types):
            # A DTensor turns this call into calls on its local shard, and those come back here.
            return NotImplemented
        result = func(*args, **(kwargs or {}))
        for tensor in tree_leaves(result):
            # DTensor works out shapes on fake tensors of the global size, which hold no memory.
            if type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.device.type == "cpu":
                self._count(tensor.untyped_storage())
        return result

    def _count(self, storage: torch.UntypedStorage) -> None:
        key, size_bytes = id(storage), storage.nbytes()
        with self._lock:
            if key not in self._sizes:
                weakref.finalize(storage, self._forget, key)
            grown_bytes = size_bytes - self._sizes.get(key, 0)
            self._sizes[key] = size_bytes
            self._live_bytes += grown_bytes
            if grown_bytes > 0 and self.limit_bytes is not None and self._live_bytes > self.limit_bytes:
                raise torch.OutOfMemoryError(
                    f"CPU rank out of memory. Tried to allocate {grown_bytes / MIB:.2f} MiB with "
                    f"{(self._live_bytes - grown_bytes) / MIB:.2f} MiB in use; the limit (system.memory_gib) is "
                    f"{self.limit_bytes / MIB:.2f} MiB."
                )
            self.peak_bytes = max(self.peak_bytes, self._live_bytes)

    def _forget(self, key: int) -> None:
        with self._lock:
            self._live_bytes -= self._sizes.pop(key)
