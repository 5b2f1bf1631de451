"""Counting the bytes of live tensors on a CPU rank, as CUDA's allocator does on a GPU."""

import threading
import weakref
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from meshsweep.files import MIB


class TensorMemory(TorchDispatchMode):
    """Sees every tensor that an operator returns while it is entered; a kernel's own scratch space is not counted."""

    # DTensor works out shapes on fake tensors of the global size, which hold no memory.
    counted_types: tuple[type, ...] = (torch.Tensor, torch.nn.Parameter)

    def __init__(self, limit_bytes: int | None) -> None:
        super().__init__()
        self.limit_bytes = limit_bytes
        self.peak_bytes = 0
        self.live_bytes = 0
        self.sizes: dict[int, int] = {}  # by the id of a storage
        # gloo's threads may drop the last reference to a tensor.
        self._lock = threading.RLock()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        for tensor in (result,) if isinstance(result, torch.Tensor) else tree_leaves(result):
            # A view of an unknown storage looks into a kernel's scratch space, such as gloo's.
            if (
                type(tensor) in self.counted_types
                and tensor.is_cpu
                and (not func.is_view or id(tensor.untyped_storage()) in self.sizes)
            ):
                self._count(tensor.untyped_storage())
        self.on_operator(func, args, kwargs or {}, result)
        return result

    def on_operator(self, func: Any, args: Any, kwargs: Any, result: Any) -> None:
        """A subclass's hook, called after each operator."""

    def on_change(self, key: int, grown_bytes: int, is_peak: bool) -> None:
        """A subclass's hook, called when a storage is made, resized or freed. A freed one is no longer in `sizes`."""

    def check(self, needed_bytes: int) -> None:
        if self.limit_bytes is not None and needed_bytes > self.limit_bytes:
            raise torch.OutOfMemoryError(
                f"CPU rank out of memory. It needs at least {needed_bytes / MIB:.2f} MiB; "
                f"the limit (system.memory_gib) is {self.limit_bytes / MIB:.2f} MiB."
            )

    def _count(self, storage: torch.UntypedStorage) -> None:
        key, size_bytes = id(storage), storage.nbytes()
        with self._lock:
            if self.sizes.get(key) == size_bytes:
                return
            if key not in self.sizes:
                weakref.finalize(storage, self._forget, key).atexit = False
            grown_bytes = size_bytes - self.sizes.get(key, 0)
            self.sizes[key] = size_bytes
            self.live_bytes += grown_bytes
            if grown_bytes > 0:
                self.check(self.live_bytes)
            self.on_change(key, grown_bytes, self.live_bytes > self.peak_bytes)
            self.peak_bytes = max(self.peak_bytes, self.live_bytes)

    def _forget(self, key: int) -> None:
        with self._lock:
            size_bytes = self.sizes.pop(key)
            self.live_bytes -= size_bytes
            self.on_change(key, -size_bytes, is_peak=False)


class ShardedTensorMemory(TensorMemory):
    """For another trainer's code, whose DTensors hide their shards, and whose FSDP frees storage by resizing it."""

    def __enter__(self) -> "ShardedTensorMemory":
        resize = self._resize = torch.UntypedStorage.resize_

        def counted(storage: torch.UntypedStorage, size_bytes: int) -> Any:
            resized = resize(storage, size_bytes)
            self._count(storage)
            return resized

        torch.UntypedStorage.resize_ = counted  # type: ignore[method-assign, assignment]
        super().__enter__()
        return self

    def __exit__(self, *error: Any) -> None:
        torch.UntypedStorage.resize_ = self._resize  # type: ignore[method-assign]
        super().__exit__(*error)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # DTensor then calls the operator again, on the shards.
        is_sharded = any(kind.__name__ == "DTensor" for kind in types)
        return NotImplemented if is_sharded else super().__torch_dispatch__(func, types, args, kwargs)
