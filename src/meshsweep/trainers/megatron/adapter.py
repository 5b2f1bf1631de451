"""NVIDIA's Megatron-LM, through its `pretrain_gpt.py`."""

import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

from pydantic import ValidationInfo, field_validator

from meshsweep.logs.dialects import ANY_STEP
from meshsweep.spec.habits import Habits
from meshsweep.spec.job import Placement, Program, Training
from meshsweep.spec.layout import MERGING_DISPATCHERS, Layout
from meshsweep.spec.models.shape import LLAMA_OPTIONS, Shape
from meshsweep.spec.models.stages import SPLITTERS
from meshsweep.spec.rules import EVEN_KEY_VALUE_HEADS, LAYER_ON_EVERY_STAGE, Rule
from meshsweep.spec.run import Row, Run
from meshsweep.spec.settings.cluster import Text
from meshsweep.spec.settings.experiment import Experiment
from meshsweep.spec.settings.system import System
from meshsweep.spec.settings.validation import TRUSTED_PATHS, Section
from meshsweep.spec.settings.values import Several, split_options
from meshsweep.trainers import blanks
from meshsweep.trainers.base import FIRST_AXES, PYTHON, Exported, Needs, RealTraining, Trainer
from meshsweep.trainers.megatron import log
from meshsweep.trainers.megatron.arguments import (
    DATA_SOURCES,
    TOKENIZER,
    check_depths,
    controlled_column,
    doubts_about,
    parsed,
    values_by_name,
)
from meshsweep.trainers.megatron.constants import constant_flags, start_variables, unbuildable
from meshsweep.trainers.megatron.export import notes, real_arguments, real_flags
from meshsweep.trainers.megatron.flags import Flags, as_words, layout_flags, recipe_flags, run_flags
from meshsweep.trainers.megatron.job import MegatronJob
from meshsweep.trainers.megatron.log import peak_reserved_gib
from meshsweep.trainers.megatron.parsing import contradictions
from meshsweep.trainers.megatron.rules import RULES, collapsed, system_rules
from meshsweep.trainers.megatron.stacks import HYBRID_SCRIPT, is_hybrid
from meshsweep.trainers.megatron.variables import default_variables
from meshsweep.trainers.templates import template

SCRIPT_FILE = "megatron.sh"
START_FILE = "meshsweep_start.py"
_LLAMA_OPTIONS = tuple(name for name in LLAMA_OPTIONS if name not in ("post_norms", "qk_norm_across_heads"))
# Flags that we add only if the user has not set them. Ours come last, and would otherwise win.
_YIELDING_FLAGS = (
    *("split", "position-embedding-type", "attention-dropout", "hidden-dropout"),
    *("moe-router-dtype", "moe-grouped-gemm", "initial-loss-scale", "manual-gc-interval", "recompute-modules"),
    "cross-entropy-fusion-impl",
)
# By axis, the flags that a user may set only while that axis stays at its default.
_SHARED_WITH_AXES = {
    "cuda_graphs": r"(enable-|external-)?cuda-graph(-impl|-modules|-scope)?",
    "ep_overlap": r"overlap-moe-expert-parallel-comm|moe-shared-expert-overlap|overlap-dispatch-backward-.*",
    "recompute_modules": "recompute-modules",
}


class MegatronOptions(Section):
    """For `trainer: megatron`."""

    script: str
    """The absolute path of Megatron-LM's `pretrain_gpt.py`, as the job sees it."""
    arguments: Several[Text] = ()
    """More arguments, such as `--data-path`. Those that contradict an axis or the model are refused."""
    benchmark_recipe: bool = False
    """The settings of NVIDIA's benchmark recipes that no axis controls, such as manual garbage collection."""

    @field_validator("arguments")
    @classmethod
    def _as_words(cls, arguments: tuple[str, ...], info: ValidationInfo) -> tuple[str, ...]:
        arguments = tuple(split_options(arguments))
        # A sweep that has already run with such an argument must still open.
        if info.context is not TRUSTED_PATHS:
            check_depths(arguments)
        return arguments


def _options(given: Mapping[str, Any] | None) -> MegatronOptions:
    """Parses options that were already checked when the config was read."""
    return MegatronOptions.model_validate(given, context=TRUSTED_PATHS)


def _agreeing(training: Training) -> Training:
    """Drops the user's arguments that only repeat what the row says, since our own flags spell that."""
    options = _options(training.options or {"script": ""})
    if not any(controlled_column(argument.name) for argument in parsed(options.arguments)):
        return training
    wrong = {name for name, _ in contradictions(options.arguments, training.run)}
    kept = [each for each in parsed(options.arguments) if each.name in wrong or not controlled_column(each.name)]
    return replace(training, options=options.model_dump() | {"arguments": [w for each in kept for w in each.words]})


def _without_own_arguments(experiment: Experiment) -> list[Rule]:
    """Rules that keep an axis at its default where the user's own arguments set one of its flags."""
    words = _options(experiment.trainer_options or {"script": ""}).arguments
    named = {axis: each.name for each in parsed(words) for axis in [each.key_in(_SHARED_WITH_AXES)] if axis}

    def rule(axis: str) -> Rule:
        return Rule(f"{axis} cannot be set beside your --{named[axis]}", lambda run: not getattr(run.layout, axis))

    return list(map(rule, named))


def _flags(training: Training) -> Flags:
    options = _options(training.options or {"script": ""})
    given = values_by_name(options.arguments)
    flags: Flags = run_flags(training) | (recipe_flags(training.run) if options.benchmark_recipe else {})
    yielding = (*_YIELDING_FLAGS, *constant_flags(training.run))
    flags |= {name: None for name in yielding if given.keys() & {name, f"no-{name}", f"disable-{name}"}}
    layout = not training.run.shape.mtp_layers and flags.get("pipeline-model-parallel-layout")
    if layout and (depths := given.get("mtp-num-layers")):
        # The depths of multi-token prediction must stand in the layout, between the last layer and the loss.
        flags["pipeline-model-parallel-layout"] = f"{str(layout)[:-1]}{'m' * int(depths[0])}L"
    if "no-moe-grouped-gemm" in given and isinstance(modules := flags["recompute-modules"], tuple):
        # Megatron can recompute the experts' activation only with grouped GEMM.
        flags["recompute-modules"] = tuple(name for name in modules if name != "moe_act")
    if "no-moe-grouped-gemm" in given and flags.get("activation-func-clamp-value"):
        # Without grouped GEMM, the fused activation would clamp before it adds the bias.
        flags["no-bias-gelu-fusion"] = True
    if sources := DATA_SOURCES & given.keys():
        flags["mock-data"] = None
        if not sources & {"data-path", "data-args-path"}:
            # Data that comes split must not be split again.
            flags["split"] = None
    if TOKENIZER & given.keys() and given.get("tokenizer-type") != ["NullTokenizer"]:
        # The model keeps the row's size, whatever the tokenizer's is.
        size = training.run.shape.vocab_size
        flags |= {"tokenizer-type": None, "vocab-size": size, "padded-vocab-size": size}
    return flags


def flags_of(training: Training) -> list[list[str]]:
    """Our flags, which come after the user's arguments."""
    return as_words(_flags(training))


def _script_for(shape: Shape, given: str) -> str:
    """A script of another name is the user's own, and is kept."""
    return re.sub(r"(?<![^/])pretrain_gpt\.py$", HYBRID_SCRIPT, given) if is_hybrid(shape) else given


def _start_variables(run: Run, flag_lines: Sequence[Sequence[str]]) -> dict[str, object]:
    is_mocked = run.layout.document_len and ["--mock-data"] in flag_lines
    return {**start_variables(run), **({"DOCUMENT_LEN": run.layout.document_len} if is_mocked else {})}


def _program(
    training: Training, placement: Placement, flag_lines: Sequence[Sequence[str]], exports: str = ""
) -> Program:
    """`flag_lines` has the words of each line that follows the script."""
    options = _options(training.options)
    variables = default_variables(training.run.layout, placement.gpu_model, options.benchmark_recipe)
    exports += "".join(f'export {name}="${{{name}:-{value}}}"\n' for name, value in variables.items())
    script = _script_for(training.run.shape, options.script)
    start, files = f"exec {PYTHON} {shlex.quote(script)}", {}
    if constants := _start_variables(training.run, flag_lines):
        values = {"MEGATRON_SCRIPT": script, **constants}
        exports += "".join(f"export {name}={shlex.quote(str(value))}\n" for name, value in values.items())
        start, files = f"exec {PYTHON} {START_FILE}", {START_FILE: template(__file__, "start")}
    lines = " \\\n  ".join(filter(None, [start, *map(shlex.join, flag_lines)]))
    command = f"{exports}{lines}\n"
    return Program(command, "rank", ANY_STEP, {SCRIPT_FILE: command} | files)


def _benchmark_lines(training: Training) -> list[Sequence[str]]:
    training = _agreeing(training)
    return [_options(training.options).arguments, *flags_of(training)]


def _without_peers(training: Training) -> Training:
    """The training as one process can try it, with a fake process group.

    TP overlap and the flex dispatchers map their peers' memory, and only rank 0 indexes a user's data.
    """
    layout, options = training.run.layout, _options(training.options)
    dispatcher = "" if layout.dispatcher in MERGING_DISPATCHERS else layout.dispatcher
    dropped = DATA_SOURCES | {"data-cache-path", "split", "save", "load"}
    arguments = [
        word for argument in parsed(options.arguments) if argument.name not in dropped for word in argument.words
    ]
    # A fake peer sends uninitialized memory. A router that sees NaN sends every token to the same few experts.
    layout = replace(layout, tp_overlap=False, dispatcher=dispatcher, routing="balanced")
    # Graphs and paired micro-batches are not known to work with fake collectives.
    layout = replace(layout, cuda_graphs=False, ep_overlap=False)
    return replace(
        training,
        run=training.run.with_layout(layout),
        profiled_steps=0,
        options=options.model_dump() | {"arguments": arguments},
    )


class Megatron(Trainer):
    habits = Habits(
        splitter=SPLITTERS["megatron"],
        gradient_scratch=1,
        keeps_gathered=0,
        keeps_activation=0,
        logit_bytes=6,
        fused_logit_bytes=2,
        buffers_micro_batches=0,
        selective_drops_activation=0,
        elementwise_passes=0.7,
        accumulation_bytes=4,
        scatters_hops=1,
        tp_overlap=0.3,
        overlaps_gather=1,
        overlaps_zero0=0,
        sums_in_grad_dtype=1,
        selective_by_module=1,
        keeps_expert_outputs=0,
        fp8_activations=1,
        copies_fp8_weights=1,
        memory_doubt=0.06,
        overlaps_hops=0.5,
        expands_segments=1,
        tunes_experts=0.5,
    )
    has_published_runs = True
    starts_layouts_alike = False
    options = MegatronOptions
    config_files = (SCRIPT_FILE,)
    axes = FIRST_AXES | {"tp_overlap", "grad_dtype", "ep", "expert_tp", "routing", "dispatcher", "fp8"}
    axes |= {"recompute_layers", "offload", "attention_kernel", "optimizer", "document_len"}
    axes |= {"cuda_graphs", "ep_overlap", "recompute_modules"}
    llama_options = frozenset(_LLAMA_OPTIONS)
    waived_rules = (LAYER_ON_EVERY_STAGE, EVEN_KEY_VALUE_HEADS)
    logged_columns = (
        *("family", "num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads"),
        *("num_key_value_heads", "head_dim", "vocab_size", "tie_word_embeddings", *_LLAMA_OPTIONS, "seq_len", "dtype"),
        *("dp", "tp", "pp", "cp", "micro_batch_size", "global_batch_size", "zero_stage", "zero_group_size"),
        *("pp_schedule", "virtual_stages", "recompute", "attention", "fused_loss", "tp_overlap"),
        *("ep", "expert_tp", "routing", "fp8", "cp_mode", "grad_dtype"),
        *("recompute_layers", "offload", "optimizer", "attention_kernel"),
        *("cuda_graphs", "ep_overlap", "recompute_modules"),
    )
    has_trials = True
    loads_weights = True
    placeholder_options: ClassVar = {"script": "/path/to/Megatron-LM/pretrain_gpt.py", "benchmark_recipe": True}
    # Predictions are fitted to NVIDIA's runs.
    assumed_options: ClassVar = {"benchmark_recipe": True}

    log_keywords = log.KEYWORDS
    job_formats = (MegatronJob(),)

    def settings_in_log(self, lines: str) -> Row:
        return log.megatron_settings(lines)

    def rules(self, experiment: Experiment) -> Sequence[Rule]:
        return (*RULES, *_without_own_arguments(experiment))

    def system_rules(self, experiment: Experiment, system: System) -> Sequence[Rule]:
        return system_rules(system, chooses_overlap=experiment.all_axes and False in experiment.given("tp_overlap"))

    def unbuildable(self, run: Run, options: Mapping[str, Any]) -> Sequence[str]:
        return unbuildable(run)

    def collapsed(self, run: Run, experiment: Experiment) -> Layout:
        return collapsed(run)

    def doubts(self, training: Training) -> Sequence[str]:
        is_capture_timed = training.run.layout.cuda_graphs and training.warmup_steps < 2
        doubts = ["Megatron captures its CUDA graphs in a timed step; give warmup_steps 2"] * is_capture_timed
        if not (training.options or {}).get("arguments"):
            return doubts
        ours = {flag[2:]: values for flag, *values in as_words(run_flags(self.as_timed(training)))}
        return doubts + doubts_about(_options(_agreeing(training).options).arguments, ours)

    def conflicts(self, runs: Sequence[Run], options: Mapping[str, Any]) -> Sequence[str]:
        arguments = _options(options).arguments
        columns = sorted({controlled_column(argument.name) for argument in parsed(arguments)} - {""})
        examples = {tuple(map(run.to_row().get, columns)): run for run in runs} if columns else {}
        found = dict(pair for run in examples.values() for pair in contradictions(arguments, run))
        return [f"--{name} contradicts {column}" for name, column in found.items()]

    def config_files_of(self, training: Training) -> Sequence[str]:
        timed = self.as_timed(training)
        return (SCRIPT_FILE, START_FILE) if _start_variables(timed.run, flags_of(timed)) else (SCRIPT_FILE,)

    def needs(self, experiment: Experiment) -> Needs:
        script = _options(experiment.trainer_options).script
        scripts = sorted({_script_for(model.shape, script) for model in experiment.model})
        return Needs(scripts, ["megatron"], [str(Path(script).parent)])

    def program(self, training: Training, placement: Placement) -> Program:
        timed = self.as_timed(training)
        return _program(timed, placement, _benchmark_lines(timed))

    def trial_program(self, training: Training, placement: Placement, rank: int) -> Program:
        # A stage's first rank stands for the others: they would get no tokens from it, and print no memory.
        layout = training.run.layout
        first = rank - rank % (layout.gpus // layout.pp)
        exports = f"export RANK={first} WORLD_SIZE={layout.gpus} LOCAL_RANK=0\n"
        alone = _without_peers(self.as_timed(training))
        return _program(alone, placement, [*_benchmark_lines(alone), ["--fake-process-group"]], exports)

    def export_options(self, run: Run, given: Mapping[str, Any], folder: Path | None) -> Mapping[str, Any]:
        return {"script": blanks.PRETRAIN_HYBRID if is_hybrid(run.shape) else blanks.PRETRAIN_GPT, **given}

    def export(self, real: RealTraining, placement: Placement) -> Exported:
        options = _options(_agreeing(real.training).options)
        arguments = real_arguments(options.arguments, real)
        training = replace(real.training, options=options.model_dump() | {"arguments": arguments})
        flags = as_words(real_flags(_flags(training), arguments, real))
        program = _program(training, placement, [*(argument.words for argument in parsed(arguments)), *flags])
        return Exported(program, notes(training.run, arguments))

    def layout_flags(self, training: Training) -> str:
        return " ".join(map(shlex.join, as_words(layout_flags(training.run))))

    def read_steps(self, log: Path, training: Training) -> list[Row]:
        steps, reserved_gib = super().read_steps(log, training), peak_reserved_gib(log)
        # Both peaks come from the same lines, which follow the first steps.
        return [
            step | {"reserved_gib": reserved_gib} if reserved_gib and "peak_memory_gib" in step else step
            for step in steps
        ]
