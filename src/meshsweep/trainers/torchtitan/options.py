"""A user's settings for torchtitan: which are refused, and which put a doubt on a row."""

from collections.abc import Mapping
from typing import Any

import tomli_w
from pydantic import Field, ValidationInfo, field_validator

from meshsweep.spec.run import Run
from meshsweep.spec.settings.validation import TRUSTED_PATHS, Section
from meshsweep.trainers.options import BaseConfig
from meshsweep.trainers.settings import changed, value_at, written
from meshsweep.trainers.torchtitan.settings import OF_STATE, SETTINGS_02, SETTINGS_04
from meshsweep.trainers.torchtitan.version import Version, version_of

_SECTIONS_04 = ("training", "parallelism", "dataloader", "optim", "metrics", "comm", "debug", "garbage_collector")

# Keys that no column describes, with the values that change nothing.
HARMLESS: dict[str, tuple[Any, ...]] = {
    "training.dtype": ("float32",),
    "training.enable_cpu_offload": (False,),
    "debug.deterministic": (False,),
    "model.converters": ([],),
    "optimizer.name": ("AdamW", "Adam"),
    "optimizer.early_step_in_backward": (False,),
    "parallelism.enable_async_tensor_parallel": (False,),
    "parallelism.disable_loss_parallel": (False,),
    "job.custom_config_module": ("",),
    "experimental.custom_args_module": ("",),
    "fault_tolerance.enable": (False,),
    "comm.mode": ("default",),
    "comm.backend": ("default",),
    "optim.optimizer.moment_dtype": ("parameter",),
    "parallelism.fsdp_defer_gradient_reduction": (False,),
}
_HARMLESS_IN_FLOAT8: dict[str, tuple[Any, ...]] = {
    "quantize.linear.float8.emulate": (False,),
    "quantize.linear.float8.enable_fsdp_float8_all_gather": (False,),
}
_HARMLESS_COMPILED: dict[str, tuple[Any, ...]] = {
    "compile.components": (["model", "loss"], ["loss", "model"]),
    "compile.backend": ("inductor",),
}
# The layers that stay in bf16 in an FP8 run.
NOT_IN_FP8 = ("output", "router.gate")


def _controlled(key: str, axis: str) -> ValueError:
    return ValueError(f"{key} is set by the experiment's {axis}; remove it here, and give {axis} instead")


def _check_for_02(config: dict[str, Any]) -> None:
    if loose := [key for key, section in config.items() if not isinstance(section, dict)]:
        raise ValueError(f"{loose[0]} must be a section of keys")
    try:
        tomli_w.dumps(config)
    except TypeError:
        raise ValueError("it has a value that TOML cannot hold, such as null") from None
    if any(word in str(value_at(config, "model.converters")) for word in ("float8", "mx")):
        raise _controlled("model.converters", "fp8")
    if conflicts := changed(SETTINGS_02, config):
        raise _controlled(conflicts[0].key, conflicts[0].column)


def _check_for_04(config: dict[str, Any]) -> None:
    for key, section in config.items():
        if key == "hf_assets_path" or (key != "model" and any(key == each.key for each in SETTINGS_04)):
            continue
        if key not in _SECTIONS_04:
            known = ", ".join(_SECTIONS_04)
            raise ValueError(f"{key}: for torchtitan 0.4, which has no TOML, give only hf_assets_path, {known}")
        if not isinstance(section, dict):
            raise ValueError(f"{key} must be a section of keys")
    for key, column, *_ in SETTINGS_04:
        section, _, name = key.rpartition(".")
        if name in (config.get(section, {}) if section else config):
            raise _controlled(key, column)


class TorchtitanOptions(Section):
    """For `trainer: torchtitan`."""

    checkout: str
    """The absolute path of torchtitan's repository, as the job sees it. It holds the test data and tokenizer."""
    version: Version | None = None
    """By default that of the checkout, or 0.2 if it cannot be read where the sweep is planned."""
    base_config: BaseConfig = Field(default_factory=dict)
    """Your torchtitan config, as a file or a mapping: 0.2's TOML, or fields of 0.4's `Trainer.Config`."""

    @field_validator("version", mode="before")
    @classmethod
    def _without_patch(cls, version: Any) -> str:
        """YAML reads 0.4 as a number."""
        return ".".join(str(version).split(".")[:2])

    @field_validator("base_config")
    @classmethod
    def _suits_the_version(cls, config: dict[str, Any], info: ValidationInfo) -> dict[str, Any]:
        # A finished sweep must still open, whatever has become of its checkout.
        if info.context is not TRUSTED_PATHS and {"checkout", "version"} <= set(info.data):
            version = info.data["version"] or version_of(info.data["checkout"])
            (_check_for_02 if version == "0.2" else _check_for_04)(config)
        return config

    @property
    def planned_version(self) -> Version:
        return self.version or version_of(self.checkout)


def checked_options(dump: Mapping[str, Any] | None) -> TorchtitanOptions:
    """Parses the dump of options that were validated when the config was loaded."""
    return TorchtitanOptions.model_validate(dump, context=TRUSTED_PATHS)


def undescribed_settings(config: Mapping[str, Any], run: Run) -> list[str]:
    """The user's settings that no column describes, each as `key = value`."""
    fp8, replaced = run.layout.fp8, written(OF_STATE, run)
    harmless = HARMLESS | (_HARMLESS_COMPILED if run.layout.compile else {})
    harmless = {key: values for key, values in harmless.items() if not value_at(replaced, key)}
    harmless |= _HARMLESS_IN_FLOAT8 if fp8 == "tensorwise" else {}
    keys = [key for key, values in harmless.items() if value_at(config, key) not in (None, *values)]
    skipped = f"quantize.linear.{'mx' if fp8 == 'mxfp8' else 'float8'}.filter_fqns"
    if fp8 != "none" and any(name not in NOT_IN_FP8 for name in value_at(config, skipped) or ()):
        keys.append(skipped)
    return [f"{key} = {value_at(config, key)}" for key in keys]
