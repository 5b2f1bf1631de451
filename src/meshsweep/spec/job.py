"""A job: one timed piece of work, as its `config.yaml` describes it. The worker reads nothing else."""

import functools
import math
import re
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

import yaml

from meshsweep.errors import InputError
from meshsweep.files import digest
from meshsweep.spec.layer_grid import LayerGrid
from meshsweep.spec.models.shape import Dtype
from meshsweep.spec.records import FORMAT_VERSION, check_format, from_plain, off_default
from meshsweep.spec.run import Run

DeviceType = Literal["cpu", "cuda"]
Collective = Literal["all_reduce", "all_gather", "reduce_scatter", "all_to_all", "broadcast", "sendrecv"]
_NO_RUN = "not the config.yaml of a training run, or a damaged one; for a sweep's config, start with 'meshsweep plan'"


@dataclass(frozen=True)
class Placement:
    device: DeviceType
    gpus: int
    nnodes: int = 1
    gpu_model: str = ""
    memory_gib: float | None = None  # the limit to enforce on a CPU rank
    threads: int = 1  # of a CPU rank
    segment: int = field(default=0, compare=False)  # the nodes to ask for in each rack; 0 for any
    host_gib: float = field(default=0, compare=False)  # what a run that offloads needs of each node's memory

    @property
    def gpus_per_node(self) -> int:
        return self.gpus // self.nnodes


@dataclass(frozen=True)
class Hardware:
    """What a row takes from the config. An attempt keeps it, so that a later config cannot relabel a measurement."""

    system: str
    gpu_model: str = ""
    memory_gib: float | None = None
    peak_tflops: dict[str, float] = field(default_factory=dict)  # by dtype, and for fp8
    partition: str = ""

    def is_described_by(self, now: "Hardware") -> bool:
        """Whether `now` is the same hardware. It may list more peaks, and its memory may differ by up to 2%."""
        peaks = {name: now.peak_tflops.get(name, 0) for name in self.peak_tflops}
        is_as_large = math.isclose(self.memory_gib or 0, now.memory_gib or 0, rel_tol=0.02)
        return is_as_large and self == replace(now, peak_tflops=peaks, memory_gib=self.memory_gib)


@dataclass(frozen=True)
class Data:
    """With neither path, samples are generated."""

    tokens: str = ""
    token_bytes: int = 2
    cifar10: str = ""
    log_samples: bool = False


@dataclass(frozen=True)
class Training:
    run: Run
    steps: int
    warmup_steps: int
    profiled_steps: int = 0
    profiled_ranks: tuple[int, ...] = ()
    seed: int = 0
    learning_rate: float = 3e-4
    grad_clip: float = 1.0
    data: Data = Data()
    records_layers: bool = False
    options: dict[str, Any] | None = None  # the experiment's `trainer_options`

    def phase(self, step: int) -> str:
        """Steps count from 1. Only the timed ones enter a run's step time."""
        if step <= self.warmup_steps:
            return "warmup"
        return "profiled" if self.profiled_steps and step > self.steps - self.profiled_steps else "timed"


@dataclass(frozen=True)
class NetworkScan:
    collectives: tuple[Collective, ...]
    sizes_bytes: tuple[int, ...]
    iterations: int
    warmup_iterations: int
    nccl_tests: str = ""  # the folder of its binaries


@dataclass(frozen=True)
class Matmul:
    dtype: Dtype


@dataclass(frozen=True)
class Program:
    """Another program that does the job's work in place of the worker's own code."""

    command: str  # for bash, in the job's folder
    per: Literal["rank", "node"]
    progress_pattern: str  # a line that matches shows that the job is not hung
    files: dict[str, str] = field(default_factory=dict)  # written beside config.yaml


@dataclass(frozen=True)
class Job:
    """Exactly one of the six kinds of work is set."""

    placement: Placement
    training: Training | None = None
    network: NetworkScan | None = None
    matmul: Matmul | None = None
    layers: LayerGrid | None = None
    prediction: str | None = None  # a hash of what is predicted; such a job times nothing and takes no device
    program: Program | None = None
    env: dict[str, str] = field(default_factory=dict)
    unset_env: tuple[str, ...] = ()
    stack: str = ""  # a hash of the settings that choose its software and its kind of node
    startup_timeout_s: float = 1800
    hang_timeout_s: float = 600
    trial: Run | None = None  # a run whose worst ranks are tried on one device

    @functools.cached_property
    def key(self) -> str:
        """A hash of the settings that could change the measurement. A job is run again only when it changes."""
        settings = off_default(self)
        # The program follows from the other settings; a release that words it better must not repeat the job.
        for name in ("program", "startup_timeout_s", "hang_timeout_s"):
            settings.pop(name, None)
        settings["env"] = {name: value for name, value in self.env.items() if "DEBUG" not in name}
        if self.training:
            for label in ("experiment", "model"):
                settings["training"]["run"].pop(label, None)
        return digest(settings, 12)

    def to_yaml(self) -> str:
        plain = {name: value for name, value in asdict(self).items() if value is not None}
        plain.get("program", {}).pop("files", None)
        dumper = getattr(yaml, "CSafeDumper", yaml.SafeDumper)
        return yaml.dump({"format_version": FORMAT_VERSION, **plain}, Dumper=dumper, sort_keys=False)

    @staticmethod
    def read(path: Path) -> "Job":
        try:
            plain = yaml.load(path.read_bytes(), getattr(yaml, "CSafeLoader", yaml.SafeLoader))
            check_format(plain, path)
            return from_plain(Job, plain)
        except (yaml.YAMLError, TypeError, ValueError, AttributeError, RecursionError):
            raise InputError(f"{path}: {_NO_RUN}") from None


def read_training(path: Path) -> Training:
    training = Job.read(path).training
    if not training:
        raise InputError(f"{path}: {_NO_RUN}")
    return training


def read_run(path: Path) -> Run:
    return read_training(path).run


def is_gpu_model(gpu_model: str, device_name: str) -> bool:
    """Whether the name has the model as a whole word, so that GH200 is no H200. An empty model matches any."""
    return not gpu_model or bool(re.search(rf"(?<![^\W_]){re.escape(gpu_model)}(?![^\W_])", device_name, re.IGNORECASE))
