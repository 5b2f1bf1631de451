"""A model's constants as a user gives them: as keys of a model, or in the column `constants`."""

import json
from typing import Annotated

from pydantic import Field, field_validator, model_validator

from meshsweep.errors import InputError
from meshsweep.spec.settings.validation import KeyProblem, Section, validate
from meshsweep.spec.settings.values import Count, Index, NotNegative, Positive, Several


class RopeScalingSection(Section):
    """How the rotary frequencies are stretched for long sequences."""

    rope_type: str
    """`default` for no scaling, or `linear`, `llama3`, `yarn` or another type of transformers."""
    factor: Annotated[float, Field(ge=1)] | None = None
    """The ratio of the context to the one that the model was first trained on."""
    original_max_position_embeddings: Count | None = None
    """The context length of the model's first training. `llama3` and `yarn` need it."""
    low_freq_factor: Positive | None = None
    """`llama3`: by default 1."""
    high_freq_factor: Positive | None = None
    """`llama3`: by default 4."""
    beta_fast: Positive | None = None
    """`yarn`: by default 32."""
    beta_slow: Positive | None = None
    """`yarn`: by default 1."""
    truncate: bool | None = None
    """`yarn`: whether the ends of its ramp are rounded, as they are by default."""
    mscale: NotNegative | None = None
    """`yarn`: DeepSeek's weight of the factor on the rotated parts."""
    mscale_all_dim: NotNegative | None = None
    """`yarn`: its weight of the factor on whole heads."""
    attention_factor: Positive | None = None
    """`yarn`: the factor on the rotated parts. By default it follows from `factor`."""

    @model_validator(mode="after")
    def _complete(self) -> "RopeScalingSection":
        if self.rope_type in ("llama3", "yarn") and not self.original_max_position_embeddings:
            raise KeyProblem("original_max_position_embeddings", f"missing; {self.rope_type} needs it")
        if (self.low_freq_factor or 1) >= (self.high_freq_factor or 4):
            raise KeyProblem("high_freq_factor", "must be above low_freq_factor")
        return self


class ModelConstants(Section):
    """What decides a model's output, besides its shape and its weights."""

    norm_eps: Positive | None = None
    """The epsilon of the norms. An export needs it."""
    rope_theta: Positive | None = None
    """The base of the rotary frequencies. An export of the `llama` family needs it."""
    rope_scaling: RopeScalingSection | None = None
    """A mapping of the keys below. By default there is no scaling."""
    partial_rotary_factor: Annotated[float, Field(gt=0, le=1)] | None = None
    """The share of a head that is rotated. By default, all of it."""
    rope_interleave: bool | None = None
    """Latent attention: whether its weights hold each rotated pair side by side, as they do by default."""
    windowed_rope_theta: Positive | None = None
    """Gemma 3's base for the layers with a window."""
    layers_without_rope: Several[Index] | None = None
    """The layers that have no positions, counted from 0."""
    windowed_layers: Several[Index] | None = None
    """Which layers have the window. By default, those without it are spread evenly, and the last is one of them."""
    dense_layers: Several[Index] | None = None
    """Which layers have no experts. By default, the first."""
    hidden_act: str | None = None
    """A name from transformers, or gpt-oss's `clamped_swiglu`. By default `silu`, and for GPT `gelu_new`."""
    swiglu_limit: Positive | None = None
    """Where `clamped_swiglu` clamps. By default 7."""
    swiglu_alpha: Positive | None = None
    """The slope of its sigmoid. By default 1.702."""
    norm_topk_prob: bool | None = None
    """Whether the weights of a token's experts are scaled to add up to 1, as they are by default."""
    routed_scaling_factor: Positive | None = None
    """A factor on the routed experts' outputs."""
    n_group: Count | None = None
    """The groups of experts. A group scores as its best expert, or with `sigmoid_router` as its best two."""
    topk_group: Count | None = None
    """From how many of those groups a token's experts may come."""
    attention_multiplier: Positive | None = None
    """The factor on attention's scores. By default, one over the root of `head_dim`."""
    embedding_multiplier: Positive | None = None
    """A factor on the embeddings."""
    residual_multiplier: Positive | None = None
    """A factor on what attention and the feed-forward add to the stream."""
    logits_scaling: Positive | None = None
    """A divisor of the logits."""
    attn_logit_softcapping: Positive | None = None
    """Gemma's soft limit on attention's scores."""
    final_logit_softcapping: Positive | None = None
    """Its soft limit on the logits."""
    scale_attn_by_inverse_layer_idx: bool | None = None
    """GPT: whether attention's scores are also divided by the layer's number."""
    initializer_range: Positive | None = None
    """The standard deviation of new weights. By default 0.02."""
    library_config: str | None = None
    """Written by meshsweep: the JSON from which transformers builds a model whose type has no entry of ours."""

    @field_validator("library_config")
    @classmethod
    def _names_a_type(cls, text: str | None) -> str | None:
        if text and not (isinstance(config := json.loads(text), dict) and isinstance(config.get("model_type"), str)):
            raise ValueError("expected a config with a model_type")
        return text


def checked_cell(text: str) -> str:
    """A cell of the column `constants`, with every value in its type. Raises InputError."""
    try:
        given = json.loads(text)
    except (ValueError, RecursionError):
        given = None
    if not isinstance(given, dict):
        raise InputError('expected JSON such as {"norm_eps": 1e-05, "rope_theta": 500000}')
    return json.dumps(validate(ModelConstants, given).model_dump(exclude_none=True))
