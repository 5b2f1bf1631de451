"""How unevenly the routed experts get their rows, and what it takes to send them. A row is one copy of a token."""

import numpy as np

from meshsweep.predict.machine import Machine
from meshsweep.predict.network import group
from meshsweep.predict.runs import Runs
from meshsweep.spec.models.operations import ExpertExchange, Values


def unevenness(runs: Runs) -> Values:
    """How uneven the ranks' loads are, from 0 to 1. It grows with ep, since the experts of one rank even out."""
    return runs.is_natural * (1 - 1 / runs.ep)


def merged_share(runs: Runs) -> Values:
    return np.where(runs.has_dispatcher, runs.is_merging, runs.habits.merges_copies)


def near_expert_ranks(runs: Runs, machine: Machine) -> tuple[Values, Values, Values]:
    """How many ranks of `expert_tp`, `ep` and an expert's replicas share a fast domain, filled in that order."""
    room = np.floor(machine.fast_domain / runs.expert_tp)
    # Groups are not cut in two where a smaller whole number of ranks would fill the domain as well.
    near_ep = runs.ep / np.ceil(runs.ep / np.maximum(room, 1))
    return np.minimum(runs.expert_tp, machine.fast_domain), near_ep, np.maximum(np.floor(room / runs.ep), 1)


def exchange_s(exchange: ExpertExchange, runs: Runs, machine: Machine) -> Values:
    """Sending a micro-batch's rows to their experts. Bringing them back takes as long, and so does each gradient."""
    near_tp, near, _ = near_expert_ranks(runs, machine)
    ep, chosen, domains, merged = runs.ep, exchange.chosen, runs.ep / near, merged_share(runs)

    def copies(places: Values) -> Values:
        """Expected copies of one token that are sent across `places` GPUs or nodes."""
        reached = places * (1 - (1 - 1 / places) ** chosen)
        return np.where(runs.is_gathering, places, chosen + merged * (reached - chosen))

    token_bytes = exchange.tokens * exchange.width * runs.dtype_bytes
    whole, within = group(machine, ep, near), group(machine, near, near)
    # A merging dispatcher sends a token to its peer in the other domain, which passes it on.
    passed_on = np.maximum(merged, runs.is_gathering)
    fast_copies = copies(ep) * (near - 1) / ep * (1 + passed_on * (domains - 1))
    slow_copies = copies(domains) * (1 - 1 / domains)
    efficiency = machine.tuning.all_to_all_efficiency
    # A merging dispatcher sends large messages along one rail, and so reaches the network card's own rate.
    on_rail = group(machine, ep, near, keeps_pace=True).link_seconds_per_byte
    slow_s = merged * on_rail + (1 - merged) * whole.link_seconds_per_byte / efficiency
    bytes_s = np.maximum(fast_copies * within.link_seconds_per_byte / efficiency, slow_copies * slow_s)
    shared_s = group(machine, runs.expert_tp, near_tp).pass_s(token_bytes * chosen * runs.expert_tp)
    return whole.tree_latency_s + token_bytes * bytes_s + shared_s
