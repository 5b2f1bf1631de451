"""Where torch.distributed differs between the versions that we support, or between NCCL and gloo."""

import json
from typing import Any

import torch
import torch.distributed as dist

all_gather: Any = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
reduce_scatter: Any = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


def own_group(partition: list[list[int]]) -> Any:
    """Makes a process group of each list of ranks, and gives this rank's. Every rank must call it."""
    if getattr(dist.group.WORLD, "bound_device_id", None):
        # Made one by one, each of NCCL's groups would take a round of all ranks.
        return dist.split_group(split_ranks=partition)
    return dist.new_subgroups_by_enumeration(partition)[0]


def from_every_rank(value: Any, group: Any = None) -> list[Any]:
    """All-gathers plain data as JSON. torch's own `all_gather_object` needs NumPy."""
    device = getattr(dist.group.WORLD, "bound_device_id", None) or torch.device("cpu")
    text, ranks = json.dumps(value).encode(), dist.get_world_size(group)
    longest = torch.tensor(len(text), device=device)
    dist.all_reduce(longest, dist.ReduceOp.MAX, group)
    sent = torch.frombuffer(bytearray(text.ljust(int(longest))), dtype=torch.uint8).to(device)
    received = sent.new_empty(ranks * len(sent))
    all_gather(received, sent, group=group)
    return [json.loads(bytes(part.tolist())) for part in received.cpu().view(ranks, -1)]


def read_counts(counts_re: torch.Tensor, rows: int) -> list[list[int]]:
    """Each rank's number of rows for each expert. A dry run replaces this function, and splits `rows` evenly."""
    return counts_re.tolist()
