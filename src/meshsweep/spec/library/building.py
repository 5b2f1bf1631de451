"""The library's own model for a config, on the meta device. A repository's code is never run."""

import logging
import re
import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

_MOST_LAYERS = 1000
# These say how a checkpoint is stored or generates, and not what is trained.
_IGNORED = ("quantization_config", "auto_map", "dtype", "torch_dtype", "transformers_version", "architectures")
_REPEATS = re.compile(r"loops?$|ut_steps|_cycles$|recurren(ce|t)_steps")


class _Unsuited(Exception):
    """Our own refusal, beside the library's errors."""


class Built(NamedTuple):
    config: Any  # of the text model
    model: Any
    has_head: bool  # the text model of a multimodal type may have no class with a head

    def plain_config(self) -> dict[str, Any]:
        """The config as plain data, with only the keys that the library needs to build the model again."""
        given = {name: value for name, value in self.config.to_diff_dict().items() if name not in _IGNORED}
        ends = ("_token_id", "_token_index", "use_cache", "_dropout")
        kept = {name: value for name, value in given.items() if not name.endswith(ends)}
        return kept | {"model_type": self.config.model_type, "pad_token_id": None}


def _library_type(config: Mapping[str, Any]) -> str:
    from transformers import CONFIG_MAPPING, __version__
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    named = config.get("architectures") if isinstance(config.get("architectures"), list) else []
    renamed = [kind for kind, name in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.items() if name in (named or [])]
    for kind in (config["model_type"], *renamed):
        if kind in CONFIG_MAPPING:
            return str(kind)
    raise ValueError(
        f"transformers {__version__} has no model type {config['model_type'][:40]!r}, and a repository's own code is "
        "never run; upgrade transformers, or give a shape"
    )


def _built(config: Mapping[str, Any], kind: str) -> Built:
    import torch
    import transformers

    given = {name: value for name, value in config.items() if name not in (*_IGNORED, "model_type")}
    whole = transformers.AutoConfig.for_model(kind, **given)
    text = whole.get_text_config(decoder=True)
    has_head = type(text) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    if getattr(whole, "is_encoder_decoder", False) or not (has_head or text.model_type.endswith("_text")):
        raise _Unsuited("it is no causal language model")
    if (getattr(text, "num_hidden_layers", 0) or 0) > _MOST_LAYERS:
        raise _Unsuited(f"the limit is {_MOST_LAYERS:,} layers")
    for name in (name for name, value in vars(text).items() if _REPEATS.search(name) and value not in (None, 0, 1)):
        raise _Unsuited(f"its {name} repeats layers, which meshsweep does not model")
    if text is not whole and hasattr(whole, "tie_word_embeddings"):
        # The head belongs to the outer model.
        text.tie_word_embeddings = whole.tie_word_embeddings
    with torch.device("meta"):
        builder = transformers.AutoModelForCausalLM if has_head else transformers.AutoModel
        return Built(text, builder.from_config(text, trust_remote_code=False), has_head)


def build(config: Mapping[str, Any]) -> Built:
    """Builds the model without weights or log output. Raises ValueError if that is not possible."""
    kind, logger = _library_type(config), logging.getLogger("transformers")
    level = logger.level
    # The library's warnings concern generation and kernels, which do not matter here.
    logger.setLevel(logging.CRITICAL)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return _built(config, kind)
    except Exception as error:
        cause = " ".join(str(error).split())[:300]
        raise ValueError(cause if isinstance(error, _Unsuited) else f"transformers cannot build it: {cause}") from None
    finally:
        logger.setLevel(level)
