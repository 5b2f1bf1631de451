"""What a prediction's terms say, in a sentence."""

from collections import defaultdict

from meshsweep.predict.prediction import predict
from meshsweep.predict.step_time import COMPUTE_TERMS
from meshsweep.spec.run import Run
from meshsweep.spec.settings.system import System

# Each term, as it stands after "spends 1 s on".
SPENT_ON = {
    "matmul": "matrix multiplies",
    "experts": "the experts' multiplies",
    "attention": "attention",
    "elementwise": "norms, activations and adding up gradients",
    "recompute": "recomputation",
    "measured_layers": "the layers",
    "embedding_and_head": "the embedding and the output head",
    "optimizer": "the optimizer",
    "host": "waiting for the host",
    "tensor_parallel": "tensor-parallel transfers",
    "context_parallel": "context parallelism",
    "expert_parallel": "sending tokens to their experts",
    "pipeline_transfer": "transfers between pipeline stages",
    "pipeline_bubble": "the pipeline's bubble",
    "data_parallel": "data-parallel transfers",
    "offload": "offloading to the host",
    "stragglers": "waiting for the slowest node",
    "crowding": "crowded memory or cores",
    "correction": "what calibration found beyond the model",
}
# A second difference is named if it is this share of the first.
_WORTH_NAMING = 0.3
TIE = 0.001
_OF_STAGE = ("matmul", "experts", "attention", "elementwise", "measured_layers", "embedding_and_head")


def terms_of(run: Run, system: System) -> dict[str, float]:
    return {name: float(values[0]) for name, values in predict([run], system, {}).terms_s.items()}


def duration(seconds: float) -> str:
    return f"{seconds:,.1f} s" if seconds >= 1 else f"{1000 * seconds:.3g} ms"


def why_faster(winner: Run, other: Run, system: System) -> str:
    """For two runs of one contest. The sentence's "it" is the winner."""
    ours, theirs = terms_of(winner, system), terms_of(other, system)
    # The busiest stage may be the one with the head in one run and not in the other, so only their sum compares.
    of_stage = _OF_STAGE if max(winner.layout.pp, other.layout.pp) > 1 else ()
    by_cause: dict[str, float] = defaultdict(float)
    for name in ours:
        by_cause["the busiest stage's compute" if name in of_stage else SPENT_ON[name]] += theirs[name] - ours[name]
    savings_s = sorted(((saving_s, cause) for cause, saving_s in by_cause.items()), reverse=True)
    lead = sum(theirs.values()) / sum(ours.values()) - 1
    if lead < TIE:
        return (
            f"The prediction does not explain a lead: it finds {'them equal' if lead > -TIE else 'the other faster'}."
        )
    (most_s, most), (second_s, second), (least_s, least) = savings_s[0], savings_s[1], savings_s[-1]
    words = f"It is predicted {lead:.1%} faster because a step spends {duration(most_s)} less on {most}"
    if second_s > _WORTH_NAMING * most_s:
        words += f" and {duration(second_s)} less on {second}"
    if -least_s > _WORTH_NAMING * most_s:
        words += f", against {duration(-least_s)} more on {least}"
    return words + "."


def what_limits(run: Run, system: System) -> str:
    """Recomputation counts as a loss, since it is no work that the model needs."""
    terms_s = terms_of(run, system)
    step_s = sum(term_s for name, term_s in terms_s.items() if name != "correction")
    needed = {*COMPUTE_TERMS, "correction"} - {"recompute"}
    losses_s = {name: term_s for name, term_s in terms_s.items() if name not in needed}
    worst = max(losses_s, key=losses_s.__getitem__)
    computing, lost = 1 - sum(losses_s.values()) / step_s, losses_s[worst] / step_s
    if lost < 0.01:
        return f"Compute limits it, with {computing:.0%} of a predicted step."
    return f"Of a predicted step, {computing:.0%} is compute, and the largest loss is {lost:.0%} on {SPENT_ON[worst]}."
