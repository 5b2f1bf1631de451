"""The files for torchtitan 0.2: a TOML config, and a module with the run's model."""

import textwrap
from pathlib import Path
from typing import Any

import tomli_w

from meshsweep.spec.job import Training
from meshsweep.spec.models.constants import LATENT_NORM_EPS, Constants
from meshsweep.spec.models.shape import Shape
from meshsweep.spec.run import Run
from meshsweep.trainers.options import merged
from meshsweep.trainers.settings import value_at, written
from meshsweep.trainers.templates import template
from meshsweep.trainers.torchtitan.options import NOT_IN_FP8, TorchtitanOptions
from meshsweep.trainers.torchtitan.rules import model_name
from meshsweep.trainers.torchtitan.settings import (
    OF_STATE,
    SETTINGS_02,
    TEST_DATA,
    TEST_TOKENIZER,
    profiling,
    recomputed_layers,
    timed_constants,
)

CONFIG_FILE = "torchtitan.toml"
# torchtitan knows a model only as a named flavor, so a module that it imports adds the run's shape as one.
FLAVOR_MODULE = "meshsweep_flavor"
_FSDP_HIDDEN_FROM_RECOMPUTATION = "\n" + template(__file__, "hide_fsdp")
_TIED_AFTER_SHARDING = "\n" + template(__file__, "tie_after_sharding")
_YARN_AT_EVERY_LENGTH = "\n" + template(__file__, "yarn_at_every_length") + "\n\n"
_OWN_EPSILONS = "\n" + template(__file__, "own_epsilons").replace("= ...", f"= {LATENT_NORM_EPS}")


def _common(shape: Shape, constants: Constants) -> dict[str, Any]:
    sizes = {"dim": shape.hidden_size, "n_layers": shape.num_hidden_layers, "n_heads": shape.num_attention_heads}
    return sizes | {"vocab_size": shape.vocab_size, "norm_eps": constants.norm_eps, "rope_theta": constants.rope_theta}


def _call(function: str, arguments: dict[str, Any], **source: str) -> str:
    """Python with an argument on each line. Those of `source` are Python already."""
    values = {name: repr(value) for name, value in arguments.items()} | source
    lines = textwrap.indent("".join(f"{name}={value},\n" for name, value in values.items()), "    ")
    return f"{function}(\n{lines})"


def _llama3(shape: Shape, constants: Constants) -> str:
    arguments = _common(shape, constants) | {
        "n_kv_heads": shape.num_key_value_heads,
        # torchtitan rounds its own feed-forward size up to a multiple of this, so it is made small first.
        "multiple_of": shape.intermediate_size,
        "ffn_dim_multiplier": shape.intermediate_size / (4 * shape.hidden_size),
    }
    # It always scales the frequencies, and a factor of 1 leaves them as they are.
    scaling: dict[str, Any] = {"scaling_factor": 1.0}
    if given := constants.rope_scaling:
        kept = ("low_freq_factor", "high_freq_factor", "original_max_position_embeddings")
        scaling = {"scaling_factor": given.factor} | {name: getattr(given, name) for name in kept}
    flavor = _call("TransformerModelArgs", arguments, rope_scaling_args=_call("RoPEScalingArgs", scaling))
    return (
        "from torchtitan.models.llama3 import TransformerModelArgs, llama3_args\n"
        "from torchtitan.models.llama3.model.args import RoPEScalingArgs\n\n"
        f'llama3_args["meshsweep"] = {flavor}\n'
    )


def _moe_arguments(shape: Shape, constants: Constants) -> str:
    if not shape.num_experts:
        return "MoEArgs()"
    experts = {
        "num_experts": shape.num_experts,
        "top_k": shape.num_experts_per_tok,
        "num_shared_experts": shape.shared_expert_intermediate_size // shape.moe_intermediate_size,
        "score_func": "sigmoid" if shape.sigmoid_router else "softmax",
        "route_norm": constants.norm_topk_prob,
        "route_scale": constants.routed_scaling_factor,
        "score_before_experts": False,
    }
    groups = {"num_expert_groups": constants.n_group, "num_limited_groups": constants.topk_group}
    return _call("MoEArgs", experts | (groups if constants.has_groups else {}))


def _qwen3(shape: Shape, constants: Constants) -> str:
    arguments = _common(shape, constants) | {
        "n_kv_heads": shape.num_key_value_heads,
        "head_dim": shape.head_dim,
        "hidden_dim": shape.intermediate_size,
        "qk_norm": shape.qk_norm,
        "enable_weight_tying": shape.tie_word_embeddings,
        "moe_enabled": bool(shape.num_experts),
        **({"moe_inter_dim": shape.moe_intermediate_size} if shape.num_experts else {}),
    }
    return (
        "from torchtitan.models.moe import MoEArgs\n"
        "from torchtitan.models.qwen3 import Qwen3ModelArgs, qwen3_args\n\n"
        f'qwen3_args["meshsweep"] = {_call("Qwen3ModelArgs", arguments, moe_args=_moe_arguments(shape, constants))}\n'
    )


def _deepseek_v3(shape: Shape, constants: Constants) -> str:
    latent = ("q_lora_rank", "kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim")
    arguments = _common(shape, constants) | {
        **{name: getattr(shape, name) for name in latent},
        "inter_dim": shape.intermediate_size,
        "n_dense_layers": shape.num_dense_layers if shape.num_experts else shape.num_hidden_layers,
        **({"moe_inter_dim": shape.moe_intermediate_size} if shape.num_experts else {}),
        "rope_factor": 1.0,
    }
    if yarn := constants.rope_scaling:
        arguments |= {"rope_factor": yarn.factor, "original_seq_len": yarn.original_max_position_embeddings}
        arguments |= {"beta_fast": yarn.beta_fast, "beta_slow": yarn.beta_slow, "mscale": yarn.mscale_all_dim}
    name = "ModelArgs" if yarn else "DeepSeekV3ModelArgs"
    return (
        "from torchtitan.models.deepseek_v3 import DeepSeekV3Model, DeepSeekV3ModelArgs, deepseekv3_args\n"
        "from torchtitan.models.moe import MoEArgs\n"
        f"{_YARN_AT_EVERY_LENGTH if yarn else ''}\n"
        f'deepseekv3_args["meshsweep"] = {_call(name, arguments, moe_args=_moe_arguments(shape, constants))}\n'
        f"{_OWN_EPSILONS}"
    )


def flavor_module(run: Run, constants: Constants) -> str:
    build = {"llama3": _llama3, "qwen3": _qwen3, "deepseek_v3": _deepseek_v3}[model_name(run.shape)]
    flavor = build(run.shape, constants)
    flavor += _TIED_AFTER_SHARDING if run.shape.tie_word_embeddings else ""
    if run.layout.ep > 1 and run.layout.recompute == "selective":
        flavor += _FSDP_HIDDEN_FROM_RECOMPUTATION
    if layers := recomputed_layers(run):
        flavor += "\n" + template(__file__, "recompute_some").replace(
            "= ...", f"= {run.layout.recompute_layers}, {layers}"
        )
    # Training ignores `context_parallel_rotate_method`, and would gather all keys and values instead of a ring.
    ring = (
        "from torch.distributed.tensor.experimental._attention import set_rotate_method\n"
        f'{flavor}set_rotate_method("alltoall")\n'
    )
    return ring if run.layout.cp > 1 else flavor


def fp8_settings(run: Run, base_config: dict[str, Any]) -> dict[str, Any]:
    if run.layout.fp8 == "none":
        return {}
    kind = "mx" if run.layout.fp8 == "mxfp8" else "float8"
    skipped = value_at(base_config, f"quantize.linear.{kind}.filter_fqns") or ()
    linear: dict[str, Any] = {"filter_fqns": list(dict.fromkeys((*NOT_IN_FP8, *skipped)))}
    # Without a name the recipe is tensorwise, and only then may the weights be gathered in FP8.
    if run.layout.fp8 == "rowwise":
        linear |= {"recipe_name": "rowwise", "enable_fsdp_float8_all_gather": False}
    parts = {"linear": {kind: linear}}
    if run.shape.num_experts:
        parts["grouped_mm"] = {kind: {"fqns": ["moe.experts"]}}
    converters = [*(value_at(base_config, "model.converters") or ()), *(f"quantize.{part}.{kind}" for part in parts)]
    return {"model": {"converters": converters}, "quantize": parts}


def with_defaults(training: Training, options: TorchtitanOptions) -> dict[str, Any]:
    defaults = {
        "model": {"hf_assets_path": TEST_TOKENIZER},
        "training": {"dataset": "c4_test", "max_norm": training.grad_clip},
        "optimizer": {"lr": training.learning_rate},
        "lr_scheduler": {"warmup_steps": 1},
        "debug": {"seed": training.seed},
    }
    config = merged(defaults, options.base_config)
    model, data = config["model"], config["training"]
    # torchtitan's configs are written for a start in its repository. Its older key for the tokenizer wins.
    tokenizer = model.pop("tokenizer_path", "") or model["hf_assets_path"]
    model["hf_assets_path"] = str(Path(options.checkout, str(tokenizer)))
    if data["dataset"] == "c4_test":
        data["dataset_path"] = str(Path(options.checkout, str(data.get("dataset_path", TEST_DATA))))
    # It is checked against the number of stages, and TOML has no null to undo it with.
    config["parallelism"] = dict(config.get("parallelism", {}))
    config["parallelism"].pop("pipeline_parallel_layers_per_stage", None)
    return config


def of_run(training: Training) -> dict[str, Any]:
    of_benchmark = {
        "job": {"dump_folder": ".", "description": training.run.name},
        "experimental": {"custom_import": FLAVOR_MODULE},
        "model": {"name": model_name(training.run.shape), "flavor": "meshsweep"},
        "training": {"steps": training.steps},
        "metrics": {"log_freq": 1},
        "checkpoint": {"enable": False, "create_seed_checkpoint": False},
        "validation": {"enable": False},
        "profiling": profiling(training),
    }
    return merged(written((*SETTINGS_02, *OF_STATE), training.run), of_benchmark)


def toml_files(training: Training, options: TorchtitanOptions) -> dict[str, str]:
    config = merged(with_defaults(training, options), of_run(training), fp8_settings(training.run, options.base_config))
    flavor = flavor_module(training.run, timed_constants(training.run))
    return {CONFIG_FILE: tomli_w.dumps(config), f"{FLAVOR_MODULE}.py": flavor}
