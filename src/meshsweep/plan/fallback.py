"""What to try after a run is out of device memory: the same global batch in less memory."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from meshsweep.files import GIB
from meshsweep.plan.axis_values import divisors
from meshsweep.plan.partial_recompute import with_fewest_recomputed
from meshsweep.plan.pruning import MemoryProofs
from meshsweep.predict.habits import habits_of
from meshsweep.predict.memory import margin_for
from meshsweep.predict.prediction import predict, why_unpredictable
from meshsweep.spec.rules import Rule, first_broken
from meshsweep.spec.run import Row, Run
from meshsweep.spec.settings.system import System
from meshsweep.spec.soundness import LIKELY_TO_FIT

# The prefixes of `evidence` for a run that its dry run has ruled out.
BY_DRY_RUN = "its dry run"
TOO_LARGE_FOR_DRY_RUN = f"{BY_DRY_RUN} needs"


def is_too_large(row: Row) -> bool:
    return row.get("cause") == "device_oom" or (row.get("evidence") or "").startswith(TOO_LARGE_FOR_DRY_RUN)


def smaller(run: Run) -> Run | None:
    layout = run.layout
    if layout.micro_batch_size > 1:
        factor = divisors(layout.micro_batch_size)[1]
        size, count = layout.micro_batch_size // factor, layout.batch_accumulation_per_replica * factor
        return run.with_layout(replace(layout, micro_batch_size=size, batch_accumulation_per_replica=count))
    if layout.recompute != "full" or layout.recompute_layers:
        return run.with_layout(replace(layout, recompute="full", recompute_layers=0))
    # ZeRO 3 has spread the experts over all ranks already.
    spare = math.gcd(run.shape.num_experts // layout.ep, layout.expert_replicas) if run.shape.num_experts else 1
    is_worth_it = spare > 1 and layout.zero_stage < 3
    return run.with_layout(replace(layout, ep=layout.ep * divisors(spare)[1])) if is_worth_it else None


def ever_smaller(run: Run, rules: Sequence[Rule]) -> Iterator[Run]:
    """The fallbacks that would follow each other if every one ran out of memory."""
    while (following := smaller(run)) and not first_broken(rules, following):
        yield (run := following)


def _partly_recomputed(origin: Run, system: System) -> Run | None:
    """The out-of-memory run with the fewest recomputed layers that are likely to fit, or None if it needs all."""
    if origin.layout.micro_batch_size > 1 or origin.layout.recompute == "full" or why_unpredictable(origin):
        return None
    margin = margin_for(LIKELY_TO_FIT, habits_of(origin.trainer, system).memory_doubt)
    room_bytes = min(predict([origin], system, {}).used_bytes[0], (system.memory_gib or 0) * GIB) / margin
    (layout,) = with_fewest_recomputed([origin], system, room_bytes)
    return origin.with_layout(layout) if layout.recompute_layers else None


def fallbacks(results: Mapping[Run, Row], rules: Sequence[Rule], system: System) -> dict[Run, Row]:
    """New runs, each with the column that names its origin."""
    failed = [run for run, row in results.items() if is_too_large(row)]
    proofs = MemoryProofs()
    for origin in failed:
        proofs.add(origin)
    found: dict[Run, Row] = {}
    for origin in failed:
        for run in (smaller(origin), _partly_recomputed(origin, system)):
            if run and run not in results and not first_broken(rules, run) and not proofs.against(run):
                found.setdefault(run, {"fallback_of": origin.name})
    return found
