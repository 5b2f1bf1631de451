"""Which of a study's layouts `plan` would accept for its trainer."""

from collections.abc import Sequence

from meshsweep.errors import InputError
from meshsweep.plan.space import experiment_of
from meshsweep.plan.validity import RULES, rules_for
from meshsweep.spec.layout import Layout
from meshsweep.spec.rules import Rule, first_broken
from meshsweep.spec.run import Run
from meshsweep.spec.settings.study import Study


def rules_of(study: Study, workload: Run) -> Sequence[Rule]:
    """The trainer's rules, or only the general ones if it cannot build the model, such as a ViT in Megatron-LM."""
    rules = rules_for(experiment_of(workload), "cuda", study.system)
    if first_broken(rules, workload):
        return RULES
    choices = {
        "zero_stage": [Layout(dp=2, zero_stage=stage) for stage in study.zero_stage],
        "fp8": [Layout(fp8=recipe) for recipe in study.fp8],
    }
    for key, layouts in choices.items():
        reasons = [first_broken(rules, workload.with_layout(layout)) for layout in layouts]
        if all(reasons):
            raise InputError(f"studies: {key}: {reasons[0]}")
    return rules
