"""The base of every config section, and its errors as one line each."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, ClassVar, TypeVar

from pydantic import AfterValidator, BaseModel, ConfigDict, ValidationError, ValidationInfo, model_validator

from meshsweep.errors import InputError, suggestion
from meshsweep.spec.settings.text_values import leaf_types, resolved


class KeyProblem(ValueError):
    """A problem with one key of the section that is being validated."""

    def __init__(self, key: str, message: str) -> None:
        super().__init__(message)
        self.key = key


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, use_attribute_docstrings=True, allow_inf_nan=False, defer_build=True
    )

    # Keys whose mapping becomes a section, although their type does not say so.
    _keys_of_sections: ClassVar[tuple[str, ...]] = ("model", "trainer_options")

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, given: Any) -> Any:
        if not isinstance(given, Mapping):
            return given
        for key in given:
            if key not in cls.model_fields:
                raise KeyProblem(str(key), f"unknown key; {suggestion(str(key), cls.model_fields)}")
        # A key with nothing after it is as good as left out.
        return {key: cls._as_meant(key, value) for key, value in given.items() if value is not None}

    @classmethod
    def _as_meant(cls, key: str, value: Any) -> Any:
        """Resolves `Scalar`s to text or values, as the key's type asks. A nested section resolves its own mapping."""
        kinds = list(leaf_types(cls.model_fields[key].annotation))
        is_section = any(isinstance(kind, type) and issubclass(kind, Section) for kind in kinds)
        is_for_section = is_section or key in cls._keys_of_sections
        return resolved(value, as_text=set(kinds) == {str} and not is_for_section, enters_mappings=not is_for_section)


# Passed as the folder of a stored config to skip the checks of paths: a sweep must open once its inputs are gone.
TRUSTED_PATHS = Path("/trusted")


def existing_path(given: str, info: ValidationInfo) -> str:
    if info.context is TRUSTED_PATHS:
        return given
    for path in (Path(given).expanduser(), (info.context or Path()) / given):
        if given and path.exists():
            return str(path.absolute())
    raise ValueError(f"{given}: no such file or folder")


# Looked for in the working directory, then beside the config.
ExistingPath = Annotated[str, AfterValidator(existing_path)]

SectionT = TypeVar("SectionT", bound=Section)


def validate(kind: type[SectionT], given: Any, folder: Path | None = None) -> SectionT:
    """Raises InputError for the first problem, with the path of its key. Relative paths start at `folder`."""
    try:
        return kind.model_validate(given, context=folder)
    except ValidationError as invalid:
        error = invalid.errors()[0]
    keys = [key for key in error["loc"] if isinstance(key, str) and key != "[key]"]
    problem = error.get("ctx", {}).get("error")
    if isinstance(problem, KeyProblem):
        keys.append(problem.key)
    if problem is not None:
        message = str(problem)
    elif error["type"] == "missing":
        message = "missing; add this key"
    elif error["type"] in ("model_type", "dict_type"):
        message = f"expected lines of 'key: value', not {shown(error['input'])}"
    else:
        message = f"{error['msg'].replace('Input should be', 'expected')}, not {shown(error['input'])}"
    raise InputError(f"{'.'.join(keys)}: {message}" if keys else message)


def shown(value: Any) -> str:
    """A value for a message. Collections are only named, since YAML aliases can make them vast."""
    if isinstance(value, Mapping | list):
        return "a mapping" if isinstance(value, Mapping) else "a list"
    return repr(value)[:80]
