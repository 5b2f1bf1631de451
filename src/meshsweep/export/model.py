"""Which model an export trains: the row's, with the constants of the model that the user names."""

import contextlib
import json
from collections.abc import Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from meshsweep.errors import InputError
from meshsweep.spec.models.families import PRESETS
from meshsweep.spec.models.shape import Shape
from meshsweep.spec.run import Run
from meshsweep.spec.settings.experiment import Experiment
from meshsweep.spec.settings.model_source import HUB_ID, Model, find_model
from meshsweep.text import read_text
from meshsweep.trainers.base import Weights

# A trainer pads the vocabulary, and extends the positions to the sequence length.
_MAY_DIFFER = ("vocab_size", "max_position_embeddings")


def _differences(shape: Shape, other: Shape) -> list[str]:
    return [name for name, value in vars(shape).items() if value != getattr(other, name) and name not in _MAY_DIFFER]


def _found(option: str, given: str | Mapping[str, Any], run: Run) -> Model:
    try:
        model = find_model(given, Path())
    except InputError as error:
        raise InputError(f"{option}: {error}") from None
    if names := _differences(run.shape, model.shape):
        theirs, ours = getattr(model.shape, names[0]), getattr(run.shape, names[0])
        raise InputError(f"{option}: this is not the row's model; its {names[0]} is {theirs}, and the row's is {ours}")
    return model


def _model_type_in(folder: Path) -> str:
    """The `model_type` in the folder's config.json. Empty if that is unreadable, which `find_model` reports."""
    with contextlib.suppress(InputError, ValueError, TypeError, KeyError, RecursionError):
        return str(json.loads(read_text(folder / "config.json", limit_mib=4))["model_type"])
    return ""


def is_on_hub(name: object) -> bool:
    return isinstance(name, str) and bool(HUB_ID.fullmatch(name)) and not Path(name).exists()


def weights_named_by(model: object) -> str | None:
    """The hub id or the folder of a model's weights, if the user named the model by one that has them."""
    if not isinstance(model, str) or model.lower() in map(str.lower, PRESETS):
        return None
    path = Path(model).expanduser().absolute()
    folder = path.parent if path.name == "config.json" else path
    return model if is_on_hub(model) else str(folder) if any(folder.glob("*.safetensors")) else None


def weights_at(path: str, may_be_on_hub: bool) -> Weights:
    """The checkpoint that `--weights` names. A URL or an absolute path may exist only where the job runs."""
    if may_be_on_hub and is_on_hub(path):
        hub_id, _, revision = path.partition("@")
        return Weights(hub_id, True, revision=revision or "main")
    folder = Path(path).expanduser().absolute()
    if "://" in path or (Path(path).is_absolute() and not folder.exists()):
        return Weights(path, None)
    if not folder.is_dir():
        raise InputError(f"--weights: {path} is no folder; name a checkpoint's folder, as the job will see it")
    is_hugging_face = any(folder.glob("*.safetensors"))
    if not is_hugging_face and any(folder.glob("pytorch_model*.bin")):
        raise InputError(f"--weights: no trainer reads the .bin files of {path}; save the model as safetensors")
    return Weights(str(folder), is_hugging_face, _model_type_in(folder) if is_hugging_face else "")


def with_named_model(
    run: Run, named: str | Mapping[str, Any] | None, weights: Weights | None, experiment: Experiment | None
) -> Run:
    """The run with its constants: those of `named`, or else its own, the weights' config's or `experiment`'s."""
    has_config = weights and weights.is_hugging_face and Path(weights.path, "config.json").is_file()
    saved = _found("--weights", weights.path, run) if weights and has_config else None
    if weights and weights.revision:
        saved = _found("--weights", f"{weights.path}@{weights.revision}", run)
    if saved and saved.shape.vocab_size != run.shape.vocab_size:
        raise InputError(f"--weights: they have {saved.shape.vocab_size} tokens, and the row {run.shape.vocab_size}")
    if named is not None:
        return replace(run, constants=_found("--model", named, run).constants)
    if not run.constants.missing_for(run.shape):
        # How new weights would be drawn does not matter where they are loaded.
        ours, theirs = asdict(run.constants), asdict(saved.constants if saved else run.constants)
        if name := next((name for name in ours if ours[name] != theirs[name] and name != "initializer_range"), None):
            raise InputError(
                f"--weights: their {name} is {theirs[name]}, and the row's is {ours[name]}; "
                "say with --model which model to train"
            )
        return run
    if saved:
        return replace(run, constants=saved.constants)
    models = [model for model in (experiment.model if experiment else ()) if not _differences(run.shape, model.shape)]
    found = {model.constants for model in [model for model in models if model.name == run.model] or models}
    return replace(run, constants=found.pop()) if len(found) == 1 and not run.constants.text else run


def advice_on_naming(run: Run) -> str:
    """Tells the user to give `--model`, with a preset of the row's shape as the example if there is one."""
    presets = [
        name for name, shape in PRESETS.items() if shape == run.shape and find_model(name, Path()).constants.text
    ]
    example = run.model if run.model in presets else next(iter(presets), "config.json")
    return f"The row does not know its model's constants. To name the model, add for example --model {example}."
