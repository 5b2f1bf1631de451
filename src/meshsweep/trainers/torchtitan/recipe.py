"""The file for torchtitan 0.4: a Python module whose function returns the trainer's config."""

import pprint
from dataclasses import asdict
from pathlib import Path
from typing import Any

from meshsweep.spec.job import Training
from meshsweep.spec.models.constants import Constants
from meshsweep.spec.run import Run
from meshsweep.trainers.base import SEQUENCE_BALANCE_LOSS
from meshsweep.trainers.options import merged
from meshsweep.trainers.settings import written
from meshsweep.trainers.templates import template
from meshsweep.trainers.torchtitan.options import TorchtitanOptions
from meshsweep.trainers.torchtitan.rules import model_name, qwen35_sizes
from meshsweep.trainers.torchtitan.settings import (
    OF_STATE,
    SETTINGS_04,
    TEST_DATA,
    TEST_TOKENIZER,
    profiling,
    timed_constants,
)

RECIPE_MODULE = "meshsweep_recipe"
_DATASETS_ON_THE_HUB = ("c4", "c4_validation")


def with_defaults(training: Training, options: TorchtitanOptions) -> dict[str, Any]:
    defaults = {
        "hf_assets_path": TEST_TOKENIZER,
        "dataloader": {"dataset": "c4_test"},
        "optim": {
            "max_norm": training.grad_clip,
            "optimizer": {"lr": training.learning_rate},
            "lr_scheduler": {"warmup_steps": 1},
        },
        "debug": {"seed": training.seed},
    }
    config = merged(defaults, options.base_config)
    config["hf_assets_path"] = str(Path(options.checkout, str(config["hf_assets_path"])))
    dataset = str(config["dataloader"]["dataset"])
    if dataset not in _DATASETS_ON_THE_HUB:
        files = f"{TEST_DATA}/data.json" if dataset == "c4_test" else dataset
        config["dataloader"]["dataset"] = str(Path(options.checkout, files))
    return config


def has_graphs(run: Run) -> bool:
    """Sending tokens to their experts and offloading wait for the host, which a CUDA graph cannot."""
    return run.layout.ep == 1 and run.layout.offload == "none"


def of_run(training: Training) -> dict[str, Any]:
    graphs = {} if has_graphs(training.run) else {"disable_cuda_graphs": True}
    of_benchmark = {
        "dump_folder": ".",
        "training": {"steps": training.steps} | graphs,
        "metrics": {"log_freq": 1},
        "profiler": profiling(training),
    }
    if training.run.layout.offloads_state:
        # The shards are initialized on the host, where they would otherwise all get the same random numbers.
        of_benchmark["debug"] = {"distinct_seed_mesh_axes": ["pp", "dp_shard"]}
    return merged(written((*SETTINGS_04, *OF_STATE), training.run), of_benchmark)


def _rope(constants: Constants) -> dict[str, Any]:
    """The fields of torchtitan's `RoPE.Config`."""
    rope, scaling = {"theta": constants.rope_theta}, constants.rope_scaling
    if not scaling:
        return rope
    if scaling.rope_type == "llama3":
        kept = ("low_freq_factor", "high_freq_factor", "original_max_position_embeddings")
        own = {"scaling": "llama", "scaling_factor": scaling.factor}
    else:
        kept = ("beta_fast", "beta_slow", "truncate")
        own = {"scaling": "yarn", "rope_factor": scaling.factor}
        own["original_seq_len"] = scaling.original_max_position_embeddings
    return rope | own | {name: getattr(scaling, name) for name in kept}


def _constants(run: Run, constants: Constants) -> dict[str, Any]:
    of_experts = ("norm_topk_prob", "routed_scaling_factor", "n_group", "topk_group", "has_groups")
    values = {name: getattr(constants, name) for name in ("norm_eps", "initializer_range")} | {"rope": _rope(constants)}
    if run.shape.kv_lora_rank:
        values["mscale"] = constants.rope_scaling.mscale_all_dim if constants.rope_scaling else 1.0
    if run.shape.layer_stack:
        values["qwen35"] = qwen35_sizes(run.shape)
        values["rotary_dim"] = int(run.shape.head_dim * constants.partial_rotary_factor)
    if run.shape.num_experts:
        values |= {name: getattr(constants, name) for name in of_experts}
        values["dense_layers"] = [index for index, has in enumerate(constants.has_experts(run.shape)) if not has]
        # 1e-3 is the weight in torchtitan's own Qwen3.
        values["balance_loss"] = SEQUENCE_BALANCE_LOSS if run.shape.sigmoid_router else 1e-3
    return values


def recipe_module(run: Run, constants: Constants, settings: dict[str, Any]) -> str:
    values = {
        "MODEL": model_name(run.shape),
        "SHAPE": asdict(run.shape),
        "CONSTANTS": _constants(run, constants),
        "LAYOUT": asdict(run.layout),
        "SETTINGS": settings,
    }
    lines = [f"{name} = {pprint.pformat(value, width=110, sort_dicts=False)}\n" for name, value in values.items()]
    return template(__file__, "recipe").replace(f"{', '.join(values)} = ...\n", "".join(lines))


def recipe_files(training: Training, options: TorchtitanOptions) -> dict[str, str]:
    settings = merged(with_defaults(training, options), of_run(training))
    return {f"{RECIPE_MODULE}.py": recipe_module(training.run, timed_constants(training.run), settings)}
