"""The config file as a whole."""

import re
import typing
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import yaml
from pydantic import AfterValidator, BeforeValidator, Field, field_validator, model_validator

from meshsweep.errors import suggestion
from meshsweep.spec.job import Collective, DeviceType, NetworkScan
from meshsweep.spec.settings.cluster import Cluster, Text
from meshsweep.spec.settings.experiment import Experiment
from meshsweep.spec.settings.study import Study
from meshsweep.spec.settings.system import GivenSystem, System
from meshsweep.spec.settings.targets import Health, LayerCosts
from meshsweep.spec.settings.validation import TRUSTED_PATHS, ExistingPath, KeyProblem, Section, validate
from meshsweep.spec.settings.values import Count, Index, OneOrMore, Several
from meshsweep.spec.status import STATUS_OF_CAUSE

_SAFE_NAME = re.compile(r"\w(?:[\w.+ -]{0,98}[\w+-])?")
_RESERVED_NAMES = re.compile(
    r"network_bench|device_bench|figures|logs|layer_costs|studies|health|wandb|.*\.(csv|html|txt|yaml)", re.IGNORECASE
)
WORK_SECTIONS = ("experiments", "layer_costs", "studies", "health")
RETRY_CHOICES = ("failed", "completed", "oom", "timeout", "fail", "skipped", "doubt", *STATUS_OF_CAUSE)


class NetworkBench(Section):
    """The scan of collectives that is made once for each GPU count."""

    enabled: bool = True
    """`network_bench: false` is short for turning this off."""
    collectives: OneOrMore[Collective] = typing.get_args(Collective)
    """`sendrecv` is point-to-point: each rank sends to the next."""
    min_bytes: Count = 1024
    """The smallest message."""
    max_bytes: Count | None = None
    """The largest message. By default 1Gi on GPUs and 1Mi on CPU."""
    factor: Count = 4
    """The ratio of one size to the one before."""
    iterations: Count | None = None
    """Timed calls at each size. By default 20 on GPUs and 5 on CPU."""
    warmup_iterations: Index = 2
    """Untimed calls at each size."""
    nccl_tests: str = ""
    """The folder of nccl-tests' binaries, as jobs see it. They run in place of the built-in bench."""
    saved: Several[ExistingPath] = ()
    """Saved output of nccl-tests, as files or folders. A GPU count that it covers is not measured."""

    def scan(self, device: DeviceType) -> NetworkScan:
        max_bytes = self.max_bytes or max(self.min_bytes, 2**30 if device == "cuda" else 2**20)
        sizes_bytes = [self.min_bytes]
        while sizes_bytes[-1] * self.factor <= max_bytes:
            sizes_bytes.append(sizes_bytes[-1] * self.factor)
        iterations = self.iterations or (20 if device == "cuda" else 5)
        return NetworkScan(self.collectives, tuple(sizes_bytes), iterations, self.warmup_iterations, self.nccl_tests)

    @model_validator(mode="after")
    def _consistent(self) -> "NetworkBench":
        if self.factor < 2:
            raise KeyProblem("factor", "expected at least 2")
        if self.max_bytes and self.max_bytes < self.min_bytes:
            raise KeyProblem("max_bytes", f"is below min_bytes, {self.min_bytes}; raise it")
        return self


def _check_results(path: str) -> str:
    if not path.strip() or re.search(r"[{}\\\"\x00-\x1f]", path):
        raise ValueError("expected a folder's path without braces, backslashes, double quotes or control characters")
    if Path(path).expanduser().is_file():
        raise ValueError(f"{path} is a file; name a folder")
    return path


def _parse_retry(given: Any) -> list[str]:
    words = given if isinstance(given, list | tuple) else str(given).replace(",", " ").split()
    for word in words:
        if word not in RETRY_CHOICES:
            raise ValueError(f"{word} is no status or cause; {suggestion(str(word), RETRY_CHOICES)}")
    return list(words)


class Config(Section):
    """The top level."""

    results: Annotated[Text, AfterValidator(_check_results)] = "results"
    """The folder for everything that the sweep writes."""
    system: GivenSystem = System()
    """A preset, the path of a YAML file, or a mapping."""
    cluster: Cluster = Cluster()
    """How jobs are started."""
    network_bench: Annotated[
        NetworkBench,
        BeforeValidator(
            lambda given: {"enabled": given} if isinstance(given, bool) else given,
            json_schema_input_type=bool | NetworkBench,
        ),
    ] = NetworkBench()
    """The scan of collectives, or `false`."""
    experiments: dict[str, Experiment] = Field(default_factory=dict)
    """Experiments by name. A name becomes a folder."""
    layer_costs: dict[str, LayerCosts] = Field(default_factory=dict)
    """Layer benchmarks by name."""
    studies: dict[str, Study] = Field(default_factory=dict)
    """What-if studies by name."""
    health: Health = Health()
    """How nodes are checked."""
    max_runs: Count = 50_000
    """A plan of more runs is refused."""
    retry: Annotated[tuple[str, ...], BeforeValidator(_parse_retry, json_schema_input_type=str | list[str])] = ()
    """For `--config retry=...`: statuses, causes or `doubt`, to run again. `failed` is every cause but `device_oom`."""

    @property
    def results_folder(self) -> Path:
        return Path(self.results).expanduser()

    @property
    def verified_experiments(self) -> list[str]:
        return [name for name, experiment in self.experiments.items() if experiment.verify]

    @staticmethod
    def stored(plain: Mapping[str, Any]) -> "Config":
        """The inverse of `to_stored`. The files that the config names need not exist any more."""
        return validate(Config, plain, TRUSTED_PATHS)

    def to_stored(self) -> dict[str, Any]:
        """The config as plain data, with its paths absolute, and its models and system written out."""
        plain = self.model_dump(mode="json", exclude={"retry", "results"}, exclude_none=True)
        if "retries" not in self.cluster.model_fields_set:
            # Written out, it would overrule Snakemake's --retries.
            del plain["cluster"]["retries"]
        return plain

    def to_yaml(self) -> str:
        return yaml.safe_dump(self.to_stored(), sort_keys=False)

    @field_validator("experiments", "layer_costs", "studies", mode="before")
    @classmethod
    def _safe_names(cls, given: Any) -> Any:
        for name in given if isinstance(given, dict) else ():
            if not _SAFE_NAME.fullmatch(str(name)):
                raise KeyProblem(
                    repr(name)[1:-1], "unsafe as a folder's name; use up to 100 letters, digits, spaces and . _ + -"
                )
            if _RESERVED_NAMES.fullmatch(str(name)):
                raise KeyProblem(name, "the results folder needs this name for itself; choose another")
        return given

    @model_validator(mode="after")
    def _has_work(self) -> "Config":
        if not (self.experiments or self.layer_costs or self.studies or "health" in self.model_fields_set):
            raise KeyProblem("experiments", "there is none; add an experiment")
        return self
