"""A model's constants as Megatron-LM's flags, and those that it cannot take."""

from collections.abc import Sequence

from meshsweep.spec.models.constants import CLAMPED_SWIGLU, LATENT_NORM_EPS, UNKNOWN, RopeScaling
from meshsweep.spec.run import Run
from meshsweep.trainers.constants import impossible_groups, lacking

_TAKEN = (
    *("rope_scaling", "partial_rotary_factor", "layers_without_rope", "windowed_layers", "dense_layers"),
    *("hidden_act", "swiglu_limit", "norm_topk_prob", "routed_scaling_factor", "n_group", "topk_group"),
)
# The types that are read from the library's modules, and whose computation our flags are known to give.
# True for those that keep a norm's weights as their difference from 1.
_LIBRARY_TYPES = {
    **dict.fromkeys(("nemotron_h", "deepseek_v32", "glm_moe_dsa", "glm4_moe", "qwen3_vl_text"), False),
    **dict.fromkeys(("qwen3_next", "qwen3_5_text", "qwen3_5_moe_text"), True),
}
# Megatron has no flags for these values of Llama 3's scaling, nor for those of YaRN in latent attention.
_LLAMA3 = {"low_freq_factor": 1, "high_freq_factor": 4, "original_max_position_embeddings": 8192}
_LATENT_YARN = {"beta_fast": 32, "beta_slow": 1, "truncate": True}


def _unbuildable_scaling(scaling: RopeScaling, is_latent: bool) -> list[str]:
    fixed = {"yarn": _LATENT_YARN} if is_latent else {"yarn": {}, "llama3": _LLAMA3, "linear": {}}
    if scaling.rope_type not in fixed:
        return [f"rope_scaling {scaling.rope_type}"]
    names = [name for name, value in fixed[scaling.rope_type].items() if getattr(scaling, name) != value]
    # Linear scaling takes a whole number, and YaRN's magnitude is given as a multiple of the factor's logarithm.
    names += ["factor"] * (scaling.rope_type == "linear" and scaling.factor % 1 > 0)
    names += ["attention_factor"] * (scaling.rope_type == "yarn" and scaling.factor == 1 != scaling.magnitude)
    return [f"rope_scaling {scaling.rope_type} with {name} {getattr(scaling, name)}" for name in names]


def unbuildable(run: Run) -> list[str]:
    shape, constants, chosen = run.shape, run.constants, run.shape.num_experts_per_tok
    # Only the experts have gpt-oss's activation.
    has_only_experts = shape.num_experts and not (shape.num_dense_layers or shape.shared_expert_intermediate_size)
    activations = ("gelu",) if shape.family == "gpt" else (CLAMPED_SWIGLU,) if has_only_experts else ()
    if constants.library_type == "nemotron_h":
        activations = ("relu2",)
    taken = (*_TAKEN, "library_config") if constants.library_type in _LIBRARY_TYPES else _TAKEN
    if constants.library_config and "library_config" not in taken:
        return lacking(run, taken)
    # Megatron never normalizes a single weight, and always normalizes several sigmoids.
    normalizes = {False} if chosen == 1 else {True} if shape.sigmoid_router else {True, False}
    problems = {
        f"rope_theta {constants.rope_theta}, which is no whole number": (constants.rope_theta or 0) % 1,
        f"hidden_act {constants.hidden_act}": constants.hidden_act not in ("", *activations),
        f"norm_topk_prob {constants.norm_topk_prob} with this router": shape.num_experts
        and constants.norm_topk_prob not in normalizes,
        "latent attention with positions in only some layers or widths": shape.kv_lora_rank
        and (constants.layers_without_rope or constants.partial_rotary_factor < 1),
        "latent attention without q_lora_rank, to which it adds a norm": shape.kv_lora_rank and not shape.q_lora_rank,
    }
    scaling = _unbuildable_scaling(constants.rope_scaling, shape.kv_lora_rank > 0) if constants.rope_scaling else []
    return [*lacking(run, taken), *scaling, *impossible_groups(run), *(text for text in problems if problems[text])]


def experts_that_score_a_group(run: Run) -> int | None:
    """How many of a group's best experts give it its score, where Megatron by itself would take another number."""
    wanted, own = 2 if run.shape.sigmoid_router else 1, run.shape.num_experts_per_tok // run.constants.topk_group
    return wanted if run.constants.has_groups and own != wanted else None


def start_variables(run: Run) -> dict[str, float]:
    """The constants that have no flag, as the variables that templates/start.py reads."""
    has_other_eps = run.shape.kv_lora_rank and run.constants.norm_eps not in (None, LATENT_NORM_EPS)
    values = {
        "GROUP_SCORE_EXPERTS": experts_that_score_a_group(run),
        "LATENT_NORM_EPS": has_other_eps and LATENT_NORM_EPS,
    }
    return {name: value for name, value in values.items() if value}


def layer_list(flags: Sequence[int]) -> str:
    return f"[{','.join(str(int(flag)) for flag in flags)}]"


def _yarn_flags(scaling: RopeScaling, is_latent: bool) -> dict[str, object]:
    # Megatron's magnitude is always the ratio of the two gains, so `mscale` is worked back from the model's.
    whole_heads = scaling.mscale_all_dim if is_latent else 0.0
    gain, unit = scaling.magnitude * scaling.yarn_gain(whole_heads), scaling.yarn_gain(1) - 1
    flags: dict[str, object] = {
        "rotary-scaling-factor": scaling.factor,
        "mscale": round((gain - 1) / unit, 10) if unit else 1.0,
        "mscale-all-dim": whole_heads,
    }
    if is_latent:
        return flags | {"original-max-position-embeddings": scaling.original_max_position_embeddings}
    return flags | {
        "position-embedding-type": "yarn",
        "yarn-original-max-position-embeddings": scaling.original_max_position_embeddings,
        "yarn-beta-fast": scaling.beta_fast,
        "yarn-beta-slow": scaling.beta_slow,
        "no-yarn-correction-range-round-to-int": not scaling.truncate,
    }


def _position_flags(run: Run) -> dict[str, object]:
    constants, scaling = run.constants, run.constants.rope_scaling
    without_rope = [index in constants.layers_without_rope for index in range(run.shape.num_hidden_layers)]
    flags: dict[str, object] = {
        "rotary-base": constants.rope_theta and int(constants.rope_theta),
        "rotary-percent": constants.partial_rotary_factor < 1 and constants.partial_rotary_factor,
        "no-rope-freq": any(without_rope) and layer_list(without_rope),
    }
    # Latent attention has YaRN by default, with a factor of 1. That is plain RoPE, and keeps the fused kernel.
    if not scaling:
        return flags
    if scaling.rope_type == "llama3":
        return flags | {"use-rope-scaling": True, "rope-scaling-factor": scaling.factor}
    if scaling.rope_type == "linear":
        return flags | {"rotary-seq-len-interpolation-factor": int(scaling.factor)}
    return flags | _yarn_flags(scaling, run.shape.kv_lora_rank > 0)


def _router_flags(run: Run) -> dict[str, object]:
    shape, constants = run.shape, run.constants
    if not shape.num_experts:
        return {}
    # A softmax over the one chosen expert would have no gradient.
    is_softmax_first = shape.num_experts_per_tok == 1 or not constants.norm_topk_prob
    return {
        "moe-router-pre-softmax": is_softmax_first and not shape.sigmoid_router,
        "moe-router-topk-scaling-factor": constants.routed_scaling_factor != 1 and constants.routed_scaling_factor,
        "moe-router-num-groups": constants.has_groups and constants.n_group,
        "moe-router-group-topk": constants.has_groups and constants.topk_group,
    }


def constant_flags(run: Run) -> dict[str, object]:
    """The flags for the run's constants, none of which may be `unbuildable`. An unknown constant gives no flag."""
    shape, constants = run.shape, run.constants
    is_clamped = constants.hidden_act == CLAMPED_SWIGLU
    return {
        "norm-epsilon": constants.norm_eps,
        "apply-layernorm-1p": _LIBRARY_TYPES.get(constants.library_type),
        "init-method-std": constants.initializer_range != UNKNOWN.initializer_range and constants.initializer_range,
        "glu-linear-offset": is_clamped and 1.0,
        "activation-func-clamp-value": is_clamped and constants.swiglu_limit,
        # Its fused GELU is the approximation by tanh.
        "no-bias-gelu-fusion": constants.hidden_act == "gelu",
        **(_position_flags(run) if shape.family == "llama" else {}),
        **_router_flags(run),
    }
