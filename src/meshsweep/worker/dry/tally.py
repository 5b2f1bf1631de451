"""Counting what a rank does: its memory by kind, its FLOPs and its collectives."""

import math
from collections import Counter
from typing import Any

import torch
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import flop_registry

from meshsweep.worker.devices.memory import TensorMemory
from meshsweep.worker.dry import private

_COLLECTIVES = {
    **dict.fromkeys(("allreduce", "all_reduce"), "all_reduce"),
    **dict.fromkeys(("allgather", "all_gather"), "all_gather"),
    **dict.fromkeys(("alltoall", "all_to_all"), "all_to_all"),
    **{name: name for name in ("reduce_scatter", "broadcast", "send", "recv")},
}
# Pipeline stages exchange a tiny message to set up their connection, which is not counted.
_GREETING_BYTES = 8
# Each kernel's matmuls of the attention matrix's size, and the index of its queries. Backward recomputes the scores.
_CPU_FLASH_PRODUCTS = {
    "_scaled_dot_product_flash_attention_for_cpu": (2, 0),
    "_scaled_dot_product_flash_attention_for_cpu_backward": (5, 1),
}


class Tally(TensorMemory):
    """Counts a rank's memory, FLOPs and collectives, in the same way for real tensors and for fake ones."""

    counted_types = (*TensorMemory.counted_types, *private.FAKE_TENSOR_TYPES)

    def __init__(self) -> None:
        super().__init__(limit_bytes=None)
        self.kind = "other"  # of what is allocated now, outside a backward pass
        self.peak_by_kind: Counter[str] = Counter()
        self.flops = 0
        # By name, ranks and bytes.
        self.collectives: Counter[tuple[str, int, int]] = Counter()
        self.live_by_kind: Counter[str] = Counter()
        self._kinds: dict[int, str] = {}

    def name(self, tensor: torch.Tensor, kind: str) -> None:
        key = id(tensor.untyped_storage())
        self.live_by_kind[self._kinds[key]] -= self.sizes[key]
        self.live_by_kind[kind] += self.sizes[key]
        self._kinds[key] = kind

    def on_change(self, key: int, grown_bytes: int, is_peak: bool) -> None:
        if key not in self._kinds:
            self._kinds[key] = "temporaries" if private.is_in_backward() else self.kind
        self.live_by_kind[self._kinds[key] if key in self.sizes else self._kinds.pop(key)] += grown_bytes
        if is_peak:
            self.peak_by_kind = self.live_by_kind.copy()

    def on_operator(self, func: Any, args: Any, kwargs: Any, result: Any) -> None:
        packet, name = func.overloadpacket, func.overloadpacket.__name__
        if name in _CPU_FLASH_PRODUCTS:
            products, first = _CPU_FLASH_PRODUCTS[name]
            self.flops += 2 * products * math.prod(args[first].shape) * args[first + 1].shape[2]
        elif name == "add_product":
            self.flops += 2 * args[0].numel() * args[1].shape[1]
        elif name == "add_grouped_product":
            self.flops += 2 * args[1].numel() * args[2].shape[1]
        elif name == "grouped_product":
            self.flops += 2 * args[0].numel() * args[1].shape[-1]
        elif packet in flop_registry:
            options = {key: value for key, value in kwargs.items() if key != "out"}
            self.flops += flop_registry[packet](*args, **options, out_val=result)
        elif "c10d" in func.namespace and (
            kind := next((ours for part, ours in _COLLECTIVES.items() if part in name), "")
        ):
            ranks = next(filter(None, map(private.group_size, args)))
            # As nccl-tests counts: the larger of what goes in and what comes out.
            size_bytes = max(leaf.nbytes for leaf in tree_leaves((args, result)) if isinstance(leaf, torch.Tensor))
            is_between_two = kind in ("send", "recv")
            if not is_between_two or size_bytes > _GREETING_BYTES:
                self.collectives[kind, 2 if is_between_two else ranks, size_bytes] += 1
