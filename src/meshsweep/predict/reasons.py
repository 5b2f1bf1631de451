"""What a prediction's terms say, in a sentence."""

import math

from meshsweep.predict.prediction import predict
from meshsweep.predict.step_time import COMPUTE_TERMS
from meshsweep.spec.run import Run
from meshsweep.spec.settings.system import System

# Each term, as a row of a table and as it stands after "1 s less on".
SPENT_ON = {
    "matmul": "matrix multiplies",
    "experts": "experts",
    "attention": "attention",
    "elementwise": "elementwise kernels",
    "recompute": "recomputation",
    "measured_layers": "measured layers",
    "embedding_and_head": "embedding and head",
    "optimizer": "optimizer steps",
    "host": "waiting for the host",
    "tensor_parallel": "tensor-parallel transfers",
    "context_parallel": "context parallelism",
    "expert_parallel": "expert-parallel transfers",
    "pipeline_transfer": "pipeline transfers",
    "pipeline_bubble": "pipeline bubbles",
    "data_parallel": "data-parallel transfers",
    "offload": "offloading",
    "stragglers": "stragglers",
    "crowding": "crowded memory or cores",
    "correction": "calibration's correction",
}
# A reason names differences, the largest first, until those that are left come to this share of the lead.
_WORTH_NAMING, _MOST_NAMED = 0.3, 5
TIE = 0.001


def terms_of(run: Run, system: System) -> dict[str, float]:
    return {name: float(values[0]) for name, values in predict([run], system, {}).terms_s.items()}


def duration(seconds: float) -> str:
    return f"{seconds:,.1f} s" if seconds >= 1 else f"{1000 * seconds:.3g} ms"


def why_faster(winner: Run, other: Run, system: System) -> str:
    """A sentence on why `winner` beats another run of its contest. Its figures add up as they are printed."""
    ours, theirs = terms_of(winner, system), terms_of(other, system)
    lead = sum(theirs.values()) / sum(ours.values()) - 1
    if lead < TIE:
        return (
            f"The prediction does not explain a lead: it finds {'them equal' if lead > -TIE else 'the other faster'}."
        )
    savings_ms = {name: 1e3 * (theirs[name] - ours[name]) for name in ours}
    digits = max(0, 1 - math.floor(math.log10(sum(savings_ms.values()))))
    whole_ms = left_ms = round(sum(savings_ms.values()), digits)
    named = {}
    for name in sorted(savings_ms, key=lambda name: -abs(savings_ms[name]))[:_MOST_NAMED]:
        if abs(left_ms) > _WORTH_NAMING * whole_ms:
            named[SPENT_ON[name]] = round(savings_ms[name], digits)
            left_ms -= named[SPENT_ON[name]]
    parts = [
        f"{abs(saving_ms):,.{digits}f} ms {'less' if saving_ms > 0 else 'more'} on {cause}"
        for cause, saving_ms in [
            *sorted(named.items(), key=lambda pair: -pair[1]),
            ("all else", round(left_ms, digits)),
        ]
        if saving_ms
    ]
    return f"It is predicted {lead:.1%} faster, by {whole_ms:,.{digits}f} ms a step: {', '.join(parts)}."


def what_limits(run: Run, system: System) -> str:
    """A sentence on a step's share of compute and its largest loss. Recomputation counts as a loss."""
    terms_s = terms_of(run, system)
    step_s = sum(term_s for name, term_s in terms_s.items() if name != "correction")
    needed = {*COMPUTE_TERMS, "correction"} - {"recompute"}
    losses_s = {name: term_s for name, term_s in terms_s.items() if name not in needed}
    worst = max(losses_s, key=losses_s.__getitem__)
    computing, lost = 1 - sum(losses_s.values()) / step_s, losses_s[worst] / step_s
    if lost < 0.01:
        return f"Compute limits it, with {computing:.0%} of a predicted step."
    return f"Of a predicted step, {computing:.0%} is compute, and the largest loss is {lost:.0%} on {SPENT_ON[worst]}."
