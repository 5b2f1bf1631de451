"""What a family of models is made of. The counts, the predictor and the trainer all build on this."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from meshsweep.spec.models.shape import Shape

RELATIVE_BUCKETS = 32


@dataclass(frozen=True)
class Anatomy:
    norm: Literal["rms", "layer"]
    norm_eps: float
    activation: Literal["silu", "gelu", "gelu_tanh", "relu"]
    positions: Literal["rotary", "learned", "sinusoidal", "relative"]
    is_gated: bool = False
    has_bias: bool = False
    is_causal: bool = True  # a decoder after an encoder always is
    scales_attention: bool = True


@dataclass(frozen=True)
class Family:
    anatomy: Callable[[Shape], Anatomy]
    presets: Mapping[str, Shape]
    # The values of `model_type` in a Hugging Face config.json, and the shape columns from such a file.
    model_types: tuple[str, ...]
    from_hugging_face: Callable[[Mapping[str, Any]], dict[str, Any]]
    own_columns: tuple[str, ...] = ()  # the optional fields of a shape that it uses
    defaults: Mapping[str, Any] = field(default_factory=dict)
    reads_images: bool = False
    has_decoder: bool = False
    # What such a file, or a preset, has beyond its shape.
    left_out_of: Callable[[Mapping[str, Any]], list[str]] = lambda config: []
    left_out_of_presets: Mapping[str, list[str]] = field(default_factory=dict)
    # The fields of `Constants` in such a file, and those of the presets that stand for a model and not only a shape.
    constants_in: Callable[[Mapping[str, Any]], dict[str, Any]] = lambda config: {}
    constants_of_presets: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)


def image_tokens(shape: Shape) -> int:
    return math.prod(shape.patch_grid) + (shape.pooling == "class_token")


def refuse(config: Mapping[str, Any], *keys: str) -> None:
    """Raises ValueError if the config sets one of these keys, since the timed model would then differ from it."""
    for key in keys:
        if config.get(key):
            raise ValueError(f"{key} is not supported; give a shape to time the model without it")
