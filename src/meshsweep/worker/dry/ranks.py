"""A dry run of the ranks that could be the worst."""

import multiprocessing
import os
import traceback
from concurrent.futures import ProcessPoolExecutor

from meshsweep.files import GIB
from meshsweep.spec.models.blocks import blocks_of
from meshsweep.spec.run import Row, Run
from meshsweep.spec.tables.measurements import MEMORY_KINDS
from meshsweep.worker.dry import private
from meshsweep.worker.dry.neighbours import even_routing
from meshsweep.worker.dry.step import StepTally, shortened, tally_step
from meshsweep.worker.parallel.mesh import Mesh

# Each takes about 300 MB.
_MAX_PROCESSES = 2


def in_words(error: BaseException, rank: int) -> str:
    # Pipelining wraps the error that matters.
    while error.__cause__:
        error = error.__cause__
    return f"rank {rank}: {' '.join(traceback.format_exception_only(error)[0].split())[:300]}"


def _tally_rank(run: Run, rank: int) -> StepTally | str:
    try:
        private.join_fake_ranks(rank, run.layout.gpus)
        short = shortened(run)
        mesh = Mesh(short, "cpu")
        with private.faking_tensors(), even_routing():
            return tally_step(short, mesh, run.layout.batch_accumulation_per_replica)
    except Exception as error:
        return in_words(error, rank)


def worst_ranks(run: Run) -> list[int]:
    """The ranks that could need the most memory: the first rank, whose shards are largest, of up to three stages.

    These are the first stage, the last, and the earliest with the most layers of experts, or else the most layers.
    """
    pp, layers = run.layout.pp, run.stage_layers()
    kinds = blocks_of(run.shape)

    def size(stage: int) -> tuple[int, int]:
        held = [kinds[index] for stretch in layers[stage::pp] for index in stretch]
        return sum(kind.has_experts for kind in held), len(held)

    fullest = max(range(pp), key=size)
    return [stage * run.layout.gpus // pp for stage in sorted({0, fullest, pp - 1})]


def tally_ranks(run: Run, ranks: list[int]) -> list[StepTally | str]:
    """Each rank's tally or error message. Each gets a fresh process, as DTensor's caches outlive a process group."""
    context = multiprocessing.get_context("fork")
    tallies: list[StepTally | str] = []
    at_once = min(_MAX_PROCESSES, os.cpu_count() or 1)
    for start in range(0, len(ranks), at_once):
        pools = [(ProcessPoolExecutor(1, context), rank) for rank in ranks[start : start + at_once]]
        futures = [pool.submit(_tally_rank, run, rank) for pool, rank in pools]
        tallies += [future.result() for future in futures]
        for pool, _ in pools:
            pool.shutdown()
    return tallies


def dry_run(run: Run) -> Row:
    ranks = worst_ranks(run)
    outcomes = dict(zip(ranks, tally_ranks(run, ranks), strict=True))
    tallies = {rank: tally for rank, tally in outcomes.items() if isinstance(tally, StepTally)}
    if len(tallies) < len(ranks):
        return {"dry_run_error": next(text for text in outcomes.values() if isinstance(text, str))}
    rank = max(tallies, key=lambda rank: sum(tallies[rank].memory_bytes.values()))
    worst = tallies[rank]
    calls = sorted(worst.collectives.items(), key=lambda item: -item[0][2] * item[1])
    return {
        "dry_run_memory_gib": sum(worst.memory_bytes.values()) / GIB,
        **{f"dry_run_{kind}_gib": worst.memory_bytes[kind] / GIB for kind in MEMORY_KINDS},
        "dry_run_rank": rank,
        "dry_run_flops": worst.flops,
        "dry_run_collectives": "; ".join(
            f"{count} x {name} of {size} bytes on {ranks} ranks" for (name, ranks, size), count in calls
        ),
    }
