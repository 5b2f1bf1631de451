"""The constants of a model that torchtitan's models can take."""

from meshsweep.spec.models.constants import RopeScaling
from meshsweep.spec.run import Run
from meshsweep.trainers.constants import impossible_groups, lacking
from meshsweep.trainers.torchtitan.rules import model_name
from meshsweep.trainers.torchtitan.version import Version

_TAKEN = ("rope_scaling", "norm_topk_prob", "routed_scaling_factor", "n_group", "topk_group")
_QWEN35, _QWEN35_EPS = ("qwen3_5_text", "qwen3_5_moe_text"), 1e-6
_SCALING_OF_MODEL = {"llama3": "llama3", "deepseek_v3": "yarn"}


def _unbuildable_scaling(scaling: RopeScaling, model: str, version: Version) -> list[str]:
    if scaling.rope_type != _SCALING_OF_MODEL.get(model):
        return [f"rope_scaling {scaling.rope_type} in its {model}"]
    problems = {
        # It corrects the scale of whole heads, and only ever rotates their rotary parts.
        "rope_scaling yarn with mscale other than mscale_all_dim": scaling.magnitude != 1,
        "rope_scaling yarn with truncate False": version == "0.2" and not scaling.truncate,
    }
    return [text for text in problems if problems[text] and scaling.rope_type == "yarn"]


def unbuildable(run: Run, version: Version) -> list[str]:
    scaling = run.constants.rope_scaling
    has_other_groups = run.constants.has_groups and not run.shape.sigmoid_router
    taken: tuple[str, ...] = (*_TAKEN, "dense_layers") if version == "0.4" else _TAKEN
    if run.constants.library_type in _QWEN35 and run.constants.norm_eps == _QWEN35_EPS:
        taken = ("library_config", "partial_rotary_factor")
    return [
        *lacking(run, taken),
        *(_unbuildable_scaling(scaling, model_name(run.shape), version) if scaling else []),
        *impossible_groups(run),
        *(["n_group with a softmax router, whose groups score as their best expert"] if has_other_groups else []),
    ]
