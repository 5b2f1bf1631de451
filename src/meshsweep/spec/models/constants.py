"""What a model has beyond its shape. These values decide what it computes, and hardly how fast."""

import functools
import json
import math
from dataclasses import dataclass, field, replace

from meshsweep.spec.models.shape import Shape
from meshsweep.spec.records import from_plain, off_default

# gpt-oss clamps the gate and the linear half, and adds 1 to the latter.
CLAMPED_SWIGLU = "clamped_swiglu"
# transformers gives the norms within latent attention this epsilon, whatever the config's is.
LATENT_NORM_EPS = 1e-6


@dataclass(frozen=True)
class RopeScaling:
    """With the keys and the defaults of a Hugging Face config."""

    rope_type: str
    factor: float = 1.0
    original_max_position_embeddings: int = 0
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0
    beta_fast: float = 32.0
    beta_slow: float = 1.0
    truncate: bool = True
    mscale: float = 0.0
    mscale_all_dim: float = 0.0
    attention_factor: float | None = None

    def yarn_gain(self, mscale: float) -> float:
        """YaRN's correction of the attention's temperature, for one of the two `mscale` values."""
        return 0.1 * mscale * math.log(max(self.factor, 1)) + 1

    @property
    def magnitude(self) -> float:
        """The factor that YaRN puts on the rotated parts of the queries and the keys."""
        if self.attention_factor is not None:
            return self.attention_factor
        if self.mscale and self.mscale_all_dim:
            return self.yarn_gain(self.mscale) / self.yarn_gain(self.mscale_all_dim)
        return self.yarn_gain(1)


@dataclass(frozen=True)
class Constants:
    """`ModelConstants`, in the config, explains each field. The defaults are Llama's, and two have none."""

    norm_eps: float | None = None
    rope_theta: float | None = None
    rope_scaling: RopeScaling | None = None
    partial_rotary_factor: float = 1.0
    rope_interleave: bool = True
    windowed_rope_theta: float | None = None
    layers_without_rope: tuple[int, ...] = ()
    windowed_layers: tuple[int, ...] = ()
    dense_layers: tuple[int, ...] = ()
    hidden_act: str = ""
    swiglu_limit: float = 7.0
    swiglu_alpha: float = 1.702
    norm_topk_prob: bool = True
    routed_scaling_factor: float = 1.0
    n_group: int = 1
    topk_group: int = 1
    attention_multiplier: float | None = None
    embedding_multiplier: float = 1.0
    residual_multiplier: float = 1.0
    logits_scaling: float = 1.0
    attn_logit_softcapping: float | None = None
    final_logit_softcapping: float | None = None
    scale_attn_by_inverse_layer_idx: bool = False
    initializer_range: float = 0.02
    library_config: str = ""

    @functools.cached_property
    def text(self) -> str | None:
        """The cell of a run table: JSON with the values that are not the defaults."""
        return json.dumps(values) if (values := off_default(self)) else None

    @functools.cached_property
    def library_type(self) -> str:
        """The `model_type` of a model that was read from the library's modules."""
        return str(json.loads(self.library_config)["model_type"]) if self.library_config else ""

    @property
    def has_groups(self) -> bool:
        """Whether a token's experts must come from only some of the groups."""
        return self.topk_group < self.n_group

    def missing_for(self, shape: Shape) -> list[str]:
        """The constants that have no default and are not known. Without them, the others are no more than guesses."""
        needed = ("norm_eps", "rope_theta") if shape.family == "llama" else ("norm_eps",)
        return [name for name in needed if getattr(self, name) is None and not self.library_config]

    def is_windowed(self, shape: Shape) -> list[bool]:
        """For each layer, whether it has the sliding window."""
        listed = set(self.windowed_layers)
        return [index in listed if listed else shape.is_windowed(index) for index in range(shape.num_hidden_layers)]

    def has_experts(self, shape: Shape) -> list[bool]:
        """For each layer, whether it has experts."""
        listed = set(self.dense_layers)
        return [index not in listed if listed else shape.has_experts(index) for index in range(shape.num_hidden_layers)]

    def settled_for(self, shape: Shape) -> "Constants":
        """Resets the constants that cannot matter to the shape, so that equal models have equal constants.

        Raises ValueError if a list of layers contradicts the shape.
        """
        layers, idle = shape.num_hidden_layers, set()
        counts = {
            "windowed_layers": shape.sliding_window and (shape.sliding_window_layers or layers),
            "dense_layers": shape.num_dense_layers,
            "layers_without_rope": len(self.layers_without_rope),
        }
        for name, count in counts.items():
            if (listed := getattr(self, name)) and not len(set(listed)) == len(listed) == count:
                raise ValueError(f"{name} must name {count} different layers, as the shape has")
            if max(listed, default=0) >= layers:
                raise ValueError(f"{name}: the layers are numbered from 0 to {layers - 1}")
        if self.windowed_layers and self.is_windowed(shape) == UNKNOWN.is_windowed(shape):
            idle.add("windowed_layers")
        if self.dense_layers and self.has_experts(shape) == UNKNOWN.has_experts(shape):
            idle.add("dense_layers")
        if self.rope_scaling and self.rope_scaling.rope_type == "default":
            idle.add("rope_scaling")
        if not shape.num_experts:
            idle |= {"norm_topk_prob", "routed_scaling_factor"}
        if not (shape.num_experts and self.has_groups):
            idle |= {"n_group", "topk_group"}
        if self.hidden_act == ("silu" if shape.family == "llama" else "gelu_new"):
            idle.add("hidden_act")
        if math.isclose(self.attention_multiplier or 0, shape.head_dim**-0.5):
            idle.add("attention_multiplier")
        return replace(self, **{name: getattr(UNKNOWN, name) for name in idle})


UNKNOWN = Constants()


def constants_field() -> Constants:
    """A dataclass field for constants, which comparisons ignore and `off_default` keeps out of hashes."""
    return field(default=UNKNOWN, compare=False)


@functools.lru_cache(maxsize=4096)
def constants_in_cell(text: str | None, shape: Shape) -> Constants:
    """The inverse of `Constants.text`. Raises ValueError."""
    return from_plain(Constants, json.loads(text)).settled_for(shape) if text else UNKNOWN
