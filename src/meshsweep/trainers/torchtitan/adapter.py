"""PyTorch's torchtitan, in its versions 0.2 and 0.4."""

import shlex
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

from meshsweep.logs.dialects import ANY_STEP
from meshsweep.logs.undescribed import undescribed
from meshsweep.spec.habits import Habits
from meshsweep.spec.job import Placement, Program, Training
from meshsweep.spec.layout import Layout
from meshsweep.spec.rules import Rule, first_broken
from meshsweep.spec.run import Row, Run
from meshsweep.spec.settings.experiment import Experiment
from meshsweep.spec.settings.system import System
from meshsweep.trainers import blanks
from meshsweep.trainers.base import FIRST_AXES, PYTHON, RUN_FOLDER, Exported, Needs, RealTraining, Trainer
from meshsweep.trainers.settings import value_at
from meshsweep.trainers.templates import template
from meshsweep.trainers.torchtitan import export as torchtitan_export
from meshsweep.trainers.torchtitan import log
from meshsweep.trainers.torchtitan.constants import unbuildable
from meshsweep.trainers.torchtitan.job import TorchtitanJob
from meshsweep.trainers.torchtitan.options import TorchtitanOptions, checked_options, undescribed_settings
from meshsweep.trainers.torchtitan.recipe import RECIPE_MODULE, has_graphs, recipe_files
from meshsweep.trainers.torchtitan.rules import FITS_TEST_TOKENIZER, RULES_02, RULES_04, as_it_runs, system_rules
from meshsweep.trainers.torchtitan.toml import CONFIG_FILE, FLAVOR_MODULE, toml_files
from meshsweep.trainers.torchtitan.version import version_check

# As torchtitan's run_train.sh does, unless the user has configured the allocator under any of its names.
_ALLOCATOR = (
    '[ -n "${PYTORCH_ALLOC_CONF+set}${PYTORCH_CUDA_ALLOC_CONF+set}${PYTORCH_HIP_ALLOC_CONF+set}" ] ||\n'
    "  export PYTORCH_ALLOC_CONF=expandable_segments:True\n"
)
# torchtitan 0.4 runs two steps eagerly, and records its CUDA graph in this one.
_CAPTURE_STEP = 3
_TOKENIZER_KEYS = {"0.2": ("model.hf_assets_path", "model.tokenizer_path"), "0.4": ("hf_assets_path",)}

# torchtitan's own fake backend is always rank 0, but it keeps a process group that it finds.
_TRIAL_02 = "\n" + template(__file__, "trial_02")
# An older torch's fake all-to-all leaves arbitrary token counts, which would pass for running out of memory.
_TRIAL_02_EXPERTS = "\n" + template(__file__, "trial_02_experts")
_TRIAL_04 = "\n" + template(__file__, "trial_04")


def _program(training: Training, options: TorchtitanOptions, variables: str = "", flags: str = "") -> Program:
    if options.planned_version == "0.2":
        files, config = toml_files(training, options), f"--job.config_file {CONFIG_FILE}"
    else:
        files, config = recipe_files(training, options), f"--module {RECIPE_MODULE} --config run"
    command = (
        f'export PYTHONPATH={RUN_FOLDER}:{shlex.quote(options.checkout)}"${{PYTHONPATH:+:$PYTHONPATH}}"\n'
        f"{_ALLOCATOR}{variables}exec {PYTHON} -m torchtitan.train {config}{flags}"
    )
    return Program(command, "rank", ANY_STEP, files)


class Torchtitan(Trainer):
    habits = Habits(
        logit_bytes=10,
        compiles_loss=1,
        fuses_head=1,
        freezes_master=1,
        selective_drops_activation=0,
        pipeline_keeps_whole=1,
        selective_by_operation=1,
        memory_doubt=0.08,
        expands_segments=1,
    )
    has_published_runs = True
    stages_without_layers = 0
    starts_layouts_alike = False
    options = TorchtitanOptions
    config_files = (CONFIG_FILE, f"{FLAVOR_MODULE}.py", f"{RECIPE_MODULE}.py")
    axes = FIRST_AXES | {"tp_overlap", "grad_dtype", "ep", "expert_tp", "routing", "dispatcher", "fp8"}
    axes |= {"recompute_layers", "offload", "optimizer", "master_weights", "lora_rank", "lora_targets", "document_len"}
    llama_options = frozenset(
        (
            *("num_experts", "num_experts_per_tok", "moe_intermediate_size", "shared_expert_intermediate_size"),
            *("num_dense_layers", "sigmoid_router", "qk_norm", "shared_expert_gate", "mtp_layers", "layer_stack"),
            *("q_lora_rank", "kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim"),
        )
    )
    # The log does not tell ZeRO 2 from 3, and 0.4's names neither its cp_mode nor the model's sizes.
    logged_columns = (
        *("dp", "tp", "pp", "cp", "ep", "micro_batch_size", "global_batch_size", "seq_len"),
        *("pp_schedule", "virtual_stages", "recompute", "recompute_layers", "fp8", "lora_rank"),
        *("num_hidden_layers", "hidden_size", "num_attention_heads", "vocab_size", "num_experts"),
    )
    has_trials = True
    loads_weights = True
    benchmark_rules = (FITS_TEST_TOKENIZER,)
    placeholder_options: ClassVar = {
        "checkout": "/path/to/torchtitan",
        "version": "0.2",
        "base_config": {"model": {"hf_assets_path": "/path/to/tokenizer"}},
    }

    log_keywords = log.KEYWORDS
    job_formats = (TorchtitanJob(),)

    def settings_in_log(self, lines: str) -> Row:
        return log.torchtitan_settings(lines)

    def rules(self, experiment: Experiment) -> Sequence[Rule]:
        options = checked_options(experiment.trainer_options)
        rules = RULES_02 if options.planned_version == "0.2" else RULES_04
        has_tokenizer = any(value_at(options.base_config, key) for key in _TOKENIZER_KEYS[options.planned_version])
        return rules if has_tokenizer else (*rules, FITS_TEST_TOKENIZER)

    def system_rules(self, experiment: Experiment, system: System) -> Sequence[Rule]:
        return system_rules(system, checked_options(experiment.trainer_options).planned_version)

    def unbuildable(self, run: Run, options: Mapping[str, Any]) -> Sequence[str]:
        return unbuildable(run, checked_options(options).planned_version)

    def collapsed(self, run: Run, experiment: Experiment) -> Layout:
        # Planning calls this for every layout, so the version, which may be read from disk, is found only if needed.
        layout = as_it_runs(run, "0.2")
        if layout == as_it_runs(run, "0.4"):
            return layout
        return as_it_runs(run, checked_options(experiment.trainer_options).planned_version)

    def doubts(self, training: Training) -> Sequence[str]:
        options = checked_options(training.options)
        settings = undescribed_settings(options.base_config, training.run)
        doubts = [undescribed({f"torchtitan's {text}": True}) for text in settings]
        is_captured = has_graphs(training.run) and not value_at(options.base_config, "training.disable_cuda_graphs")
        if options.planned_version == "0.4" and is_captured and training.warmup_steps < _CAPTURE_STEP:
            doubts.append(f"torchtitan records a CUDA graph in a timed step; give warmup_steps {_CAPTURE_STEP}")
        return doubts

    def needs(self, experiment: Experiment) -> Needs:
        options = checked_options(experiment.trainer_options)
        return Needs([options.checkout], ["torchtitan"], [options.checkout], version_check(options.planned_version))

    def program(self, training: Training, placement: Placement) -> Program:
        return _program(self.as_timed(training), checked_options(training.options))

    def export_options(self, run: Run, given: Mapping[str, Any], folder: Path | None) -> Mapping[str, Any]:
        if "checkout" in given:
            return given
        needs_04 = (first_broken(RULES_02, run) or unbuildable(run, "0.2")) and not first_broken(RULES_04, run)
        return {"checkout": blanks.TORCHTITAN, "version": "0.4" if needs_04 else "0.2", **given}

    def export(self, real: RealTraining, placement: Placement) -> Exported:
        options = checked_options(real.training.options)
        program = replace(_program(real.training, options), files=torchtitan_export.real_files(real, options))
        return Exported(program, torchtitan_export.notes(real.training.run, options))

    def layout_flags(self, training: Training) -> str:
        return torchtitan_export.layout_settings(training, checked_options(training.options))

    def config_files_of(self, training: Training) -> Sequence[str]:
        return list(_program(training, checked_options(training.options)).files)

    def can_try(self, training: Training) -> bool:
        layout = training.run.layout
        if layout.tp_overlap or layout.dispatcher in ("deepep", "hybridep"):
            # These map their peers' memory, and a fake process group has no peers.
            return False
        # In 0.2, a pipeline stage would wait for its neighbours' shapes.
        return layout.pp == 1 or checked_options(training.options).planned_version != "0.2"

    def trial_program(self, training: Training, placement: Placement, rank: int) -> Program:
        training, options, layout = self.as_timed(training), checked_options(training.options), training.run.layout
        variables = f"export RANK={rank} WORLD_SIZE={layout.gpus} LOCAL_RANK=0"
        if options.planned_version == "0.2":
            program = _program(training, options, f"{variables}\n")
            program.files[f"{FLAVOR_MODULE}.py"] += _TRIAL_02 + (_TRIAL_02_EXPERTS if layout.ep > 1 else "")
            return program
        # 0.4 plays the first rank of a stage, which holds as much as any other.
        variables += f" NGPU={layout.gpus} FAKE_PP_RANK={rank * layout.pp // layout.gpus}\n"
        program = _program(training, options, variables, " --comm-backend fake")
        program.files[f"{RECIPE_MODULE}.py"] += _TRIAL_04
        return program
