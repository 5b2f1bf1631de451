"""ZeRO 3: a unit's weights are whole only while it runs, and the next unit's are gathered meanwhile."""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from meshsweep.worker.models.transformer import Transformer
from meshsweep.worker.parallel.bucket import Bucket


def apply_gathering(model: Transformer, buckets: Sequence[Bucket], backward_follows: bool) -> None:
    """`backward_follows` says that the last unit's backward pass comes straight after its forward pass."""
    units = model.units()
    of_unit = [[bucket for bucket in buckets if name in bucket.weights[0].units] for name in units]

    def enter(index: int, way: int, *_: Any) -> None:
        for bucket in of_unit[index]:
            bucket.gather()
        for bucket in of_unit[index + way] if 0 <= index + way < len(of_unit) else ():
            bucket.prefetch()

    def leave(index: int, module: torch.nn.Module, inputs: Any, output: Any) -> None:
        for bucket in () if backward_follows and index == len(of_unit) - 1 else of_unit[index]:
            bucket.release()
        # A bucket releases itself when its gradients have come.
        outputs = output if isinstance(output, tuple) else (output,)
        torch.autograd.graph.register_multi_grad_hook(outputs, functools.partial(enter, index, -1), mode="any")

    for index, unit in enumerate(units.values()):
        unit.register_forward_pre_hook(functools.partial(enter, index, 1))
        unit.register_forward_hook(functools.partial(leave, index))
