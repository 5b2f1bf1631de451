"""The built-in trainer, which `meshsweep.worker` runs."""

from collections.abc import Sequence

from meshsweep.spec.experiment import Experiment
from meshsweep.spec.rules import Rule, only
from meshsweep.trainers.base import Trainer

RULES = (
    only("native", "cp", 1),
    only("native", "zero_stage", 0, 1),
    only("native", "pp_schedule", "1f1b"),
    only("native", "recompute", "none", "full"),
    only("native", "attention", "flash"),
    only("native", "fused_loss", False),
    Rule(
        "1F1B needs at least as many micro-batches as stages",
        lambda run: run.layout.batch_accumulation_per_replica >= run.layout.pp,
    ),
)


class Native(Trainer):
    def rules(self, experiment: Experiment) -> Sequence[Rule]:
        return RULES
