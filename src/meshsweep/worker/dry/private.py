"""Every private interface of torch that a dry run needs. A test fails when one of them moves."""

import contextlib
import functools
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
import torch.distributed._tools.fake_collectives  # lets collectives take fake tensors
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.distributed.pipelining import PipelineStage
from torch.distributed.tensor._sharding_prop import ShardingPropagator
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import _disable_current_modes

FAKE_TENSOR_TYPES = (FakeTensor,)


def join_fake_ranks(rank: int, ranks: int) -> None:
    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=ranks)


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def group_size(argument: Any) -> int | None:
    """Of the process group that an operator's argument stands for."""
    if isinstance(argument, torch.ScriptObject) and "ProcessGroup" in argument._type().name():  # type: ignore[attr-defined]
        return dist.ProcessGroup.unbox(argument).size()
    return None


def size_of_named_group(name: Any) -> int:
    resolve: Any = dist.distributed_c10d._resolve_process_group
    return (resolve(name) if isinstance(name, str) else name).size()


@contextlib.contextmanager
def hiding_shape_inference() -> Iterator[None]:
    """DTensor finds an operator's output by running it on tensors of the global size, which must not be counted."""
    original = ShardingPropagator._propagate_tensor_meta_non_cached

    @functools.wraps(original)
    def unseen(*args: Any, **kwargs: Any) -> Any:
        with _disable_current_modes():
            return original(*args, **kwargs)

    ShardingPropagator._propagate_tensor_meta_non_cached = unseen  # type: ignore[method-assign]
    try:
        yield
    finally:
        ShardingPropagator._propagate_tensor_meta_non_cached = original  # type: ignore[method-assign]


@contextlib.contextmanager
def faking_tensors() -> Iterator[None]:
    # The stages vote on whether all of them know their shapes. Ours do, and a fake tensor could not say so.
    votes = {"_warmup_forward_vote": None, "_warmup_backward_result": SimpleNamespace(item=lambda: 1)}
    with contextlib.ExitStack() as patches, FakeTensorMode(allow_non_fake_inputs=True):
        for name in (name for name in votes if hasattr(PipelineStage, name)):
            patches.enter_context(mock.patch.object(PipelineStage, name, return_value=votes[name]))
        yield
