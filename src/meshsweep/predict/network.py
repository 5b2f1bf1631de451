"""The time of a collective, from latency and bandwidth on the fast and the slow network."""

from dataclasses import dataclass

import numpy as np
import scipy

from meshsweep.predict.machine import Machine
from meshsweep.predict.runs import Runs
from meshsweep.spec.models.operations import Values

# A ring of more than two GPUs on PCIe passes through the CPUs, whose bridges and sockets its transfers share.
_SHARED_PCIE = 0.6


@dataclass(frozen=True)
class Group:
    """A process group's costs for one pass round a ring, such as an all-gather. An all-reduce is two passes."""

    latency_s: Values
    tree_latency_s: Values  # NCCL turns to trees where a large group's ring would be slow to start
    seconds_per_byte: Values  # of the whole message
    link_seconds_per_byte: Values  # from one rank to all the others, while they send too

    def pass_s(self, size_bytes: Values) -> Values:
        return self.latency_s + size_bytes * self.seconds_per_byte


def _usable_share(machine: Machine, near: Values) -> Values:
    """The usable share of a GPU's fast bandwidth. In a mesh, a group has only the links between its own members."""
    if np.all(machine.fast_links == 1):
        return np.where(machine.is_pcie * (near > 2), _SHARED_PCIE, 1) if np.any(machine.is_pcie) else 1.0
    # A rank that is alone in its domain uses no fast link, so the mesh does not limit it.
    return np.where(near > 1, np.clip(near - 1, 1, machine.fast_links) / machine.fast_links, 1)


def group(machine: Machine, size: Values, near: Values, keeps_pace: bool = False) -> Group:
    """A group of `size` ranks, of which `near` share a fast domain and all carry the ring out of it.

    A ring moves at the pace of its slowest hop, in ever smaller pieces. Other transfers keep their pace however many
    nodes they span, such as NCCL's trees, which it has only for all-reduce.
    """
    tuning, domains = machine.tuning, size / near
    fast = machine.fast_bandwidth * tuning.fast_link_efficiency * _usable_share(machine, near)
    spans = domains > 1
    slow = machine.slow_bandwidth * tuning.slow_link_efficiency
    slow = slow if keeps_pace else slow * np.maximum(domains / 2, 1) ** -tuning.slow_link_decay
    bandwidth = np.where(spans, np.minimum(fast, near * slow), fast)
    launch_us = (size > 1) * tuning.collective_us
    ring_us = launch_us + tuning.slow_latency_us * (domains - 1) + tuning.fast_latency_us * (size - domains)
    tree_us = launch_us + tuning.slow_latency_us * 2 * np.log2(domains) + tuning.fast_latency_us * (near - 1)
    return Group(
        ring_us * 1e-6,
        np.minimum(ring_us, tree_us) * 1e-6,
        (size - 1) / size / bandwidth,
        1 / np.where(spans, np.minimum(fast, slow), fast),
    )


def hop_seconds_per_byte(machine: Machine, size: Values, near: Values) -> Values:
    """The cost of sending from one rank of a group to the next. In a mesh, that uses a single link."""
    alone = 1 / (machine.fast_bandwidth * machine.tuning.fast_link_efficiency / machine.fast_links)
    return np.maximum(group(machine, size, near).link_seconds_per_byte, (near > 1) * alone)


def exposed(machine: Machine, transfer_s: Values, cover_s: Values) -> Values:
    """The expected part of a transfer that outlasts the compute beside it, where its own time is log-normal.

    So a transfer that only just hides on paper has a cost, and one with room to spare has none.
    """
    doubt = machine.tuning.transfer_doubt
    if not np.any(doubt):
        return np.maximum(transfer_s - cover_s, 0)
    doubt = np.maximum(doubt, 1e-6)
    lead = np.log(np.maximum(transfer_s, 1e-30) / np.maximum(cover_s, 1e-30)) / doubt
    return transfer_s * scipy.special.ndtr(lead + doubt / 2) - cover_s * scipy.special.ndtr(lead - doubt / 2)


def near_ranks(runs: Runs, machine: Machine) -> dict[str, Values]:
    """How many ranks of each axis share a fast domain. Trainers put tp innermost, then cp, dp and pp."""
    if runs.fast is not None:
        return runs.fast
    near, room = {}, machine.fast_domain
    for axis in ("tp", "cp", "dp", "pp"):
        near[axis] = np.clip(np.floor(room), 1, getattr(runs, axis))
        room = room / getattr(runs, axis)
    return near
