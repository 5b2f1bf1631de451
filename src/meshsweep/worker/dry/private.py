"""Every private interface of torch that a dry run needs. A test fails when one of them moves."""

import contextlib
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
import torch.distributed._tools.fake_collectives  # lets collectives take fake tensors
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.distributed.pipelining import PipelineStage
from torch.testing._internal.distributed.fake_pg import FakeStore

FAKE_TENSOR_TYPES = (FakeTensor,)


def join_fake_ranks(rank: int, ranks: int) -> None:
    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=ranks)


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def group_size(argument: Any) -> int | None:
    """The size of the process group that an operator's argument stands for."""
    if isinstance(argument, torch.ScriptObject) and "ProcessGroup" in argument._type().name():  # type: ignore[attr-defined]
        return dist.ProcessGroup.unbox(argument).size()
    return None


@contextlib.contextmanager
def faking_tensors() -> Iterator[None]:
    with agreeing_on_shapes(), FakeTensorMode(allow_non_fake_inputs=True):
        yield


@contextlib.contextmanager
def agreeing_on_shapes() -> Iterator[None]:
    """The stages vote on whether all of them know their shapes. Ours do, and a fake neighbour could not say so."""
    votes = {"_warmup_forward_vote": None, "_warmup_backward_result": SimpleNamespace(item=lambda: 1)}
    with contextlib.ExitStack() as patches:
        for name in (name for name in votes if hasattr(PipelineStage, name)):
            patches.enter_context(mock.patch.object(PipelineStage, name, return_value=votes[name]))
        yield
