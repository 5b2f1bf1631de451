"""Which runs can work, under any trainer."""

import functools

from meshsweep.plan.longest import size_of
from meshsweep.spec.layout import AXES
from meshsweep.spec.models.blocks import parts_of
from meshsweep.spec.models.parts import SparseAttention
from meshsweep.spec.models.shape import LLAMA_OPTIONS, Shape
from meshsweep.spec.rules import LAYER_ON_EVERY_STAGE, PART_RULES, Rule, only
from meshsweep.spec.run import BUILT_IN_TRAINER, Run
from meshsweep.spec.settings.experiment import Experiment
from meshsweep.spec.settings.system import System
from meshsweep.trainers import find_trainer
from meshsweep.trainers.base import Trainer
from meshsweep.trainers.hardware import fp8_rules, kernel_rules


def _has_heads_for_ulysses(run: Run) -> bool:
    return (
        run.layout.cp == 1 or run.shape.num_attention_heads % (run.layout.tp * run.layout.ulysses_ranks(run.shape)) == 0
    )


@functools.lru_cache(maxsize=1024)
def _suits_flash_kernels(shape: Shape) -> bool:
    parts = parts_of(shape)
    return not any(getattr(part, "head_dim", 0) > 256 or isinstance(part, SparseAttention) for part in parts)


def _is_a_true_hybrid(run: Run) -> bool:
    ulysses = run.layout.ulysses_ranks(run.shape)
    return 1 < ulysses < run.layout.cp and run.layout.cp % ulysses == 0


RULES = (
    Rule("the GPUs must spread evenly over the nodes", lambda run: run.layout.gpus % run.nnodes == 0),
    *PART_RULES.values(),
    Rule("patch_size must divide image_size", lambda run: run.shape.image_size % (run.shape.patch_size or 1) == 0),
    LAYER_ON_EVERY_STAGE,
    Rule(
        "an interleaved pipeline needs at least 2 virtual_stages",
        lambda run: run.layout.pp_schedule != "interleaved" or run.layout.virtual_stages > 1,
    ),
    Rule("zero_group_size must divide dp x cp", lambda run: run.layout.replicas % run.layout.zero_shards == 0),
    Rule(
        "cp_mode hybrid needs cp to be a Ulysses degree times a ring, each above 1",
        lambda run: run.layout.cp_mode != "hybrid" or _is_a_true_hybrid(run),
    ),
    Rule("tp times the Ulysses degree must divide the attention heads", _has_heads_for_ulysses),
    Rule(
        "attention_kernel needs heads of up to 256 values, and no sparse attention",
        lambda run: not run.layout.attention_kernel or _suits_flash_kernels(run.shape),
    ),
    Rule("offload all needs zero_stage 3", lambda run: run.layout.offload != "all" or run.layout.zero_stage == 3),
    Rule("document_len needs a model of text", lambda run: not (run.layout.document_len and run.shape.patch_size)),
    Rule("master_weights false needs dtype bf16", lambda run: run.layout.master_weights or run.dtype == "bf16"),
    Rule(
        "ep and expert_tp need a model with experts",
        lambda run: run.layout.ep == run.layout.expert_tp == 1 or run.shape.num_experts > 0,
    ),
    Rule(
        "ep x expert_tp x pp must divide the GPU count",
        lambda run: run.layout.replicas * run.layout.tp % (run.layout.ep * run.layout.expert_tp) == 0,
    ),
)

_TP_WITHIN_NODE = Rule(
    "a TP group would span nodes (tp_within_node)", lambda run: run.layout.gpus // run.nnodes % run.layout.tp == 0
)


def _lacks(trainer: str, column: str) -> Rule:
    reasons = {
        "layer_stack": f"{trainer} cannot build this model's layers"
        + ", and a slow stand-in would rank layouts wrongly" * (trainer == BUILT_IN_TRAINER),
        "mtp_layers": f"{trainer} has no multi-token prediction",
    }
    return Rule(
        reasons.get(column, f"the {trainer} adapter cannot give a model {column}"),
        lambda run: not getattr(run.shape, column),
    )


def _without_axes(trainer: str, names: list[str]) -> list[Rule]:
    lacking = {"lora_rank": "LoRA", "offload": "offloading", "recompute_layers": "way to recompute only some layers"}
    lacking["document_len"] = "attention within documents"
    rules = {name: only(trainer, name, AXES[name].default) for name in names}
    return [
        rule._replace(reason=f"{trainer} has no {lacking[name]}") if name in lacking else rule
        for name, rule in rules.items()
    ]


def general_rules(trainer: Trainer) -> list[Rule]:
    return [rule for rule in RULES if rule not in trainer.waived_rules]


def rules_for(experiment: Experiment, device: str, system: System | None = None) -> tuple[Rule, ...]:
    """Without a `system`, the GPUs are taken to be able to do everything."""
    trainer, tp = find_trainer(experiment.trainer), experiment.given("tp")
    rules = general_rules(trainer)
    is_tp_listed = bool(tp and (tp.listed or tp.is_all))
    if experiment.tp_within_node or (experiment.tp_within_node is None and not is_tp_listed):
        rules.append(_TP_WITHIN_NODE)
    used = [column for column in LLAMA_OPTIONS if any(getattr(model.shape, column) for model in experiment.model)]
    rules += [_lacks(experiment.trainer, column) for column in used if column not in trainer.llama_options]
    rules += _without_axes(experiment.trainer, [name for name in AXES if name not in trainer.axes])
    rules += [*fp8_rules(system), *kernel_rules(system)] if device == "cuda" and system else []
    rules += [*trainer.rules(experiment), *(trainer.gpu_rules() if device == "cuda" else trainer.cpu_rules())]
    rules += trainer.system_rules(experiment, system) if device == "cuda" and system else []
    if (longest := experiment.longest) and (largest := longest.max):
        rules.append(Rule("the first size is over longest.max", lambda run: size_of(run, longest.axis) <= largest))
    return tuple(rules)
