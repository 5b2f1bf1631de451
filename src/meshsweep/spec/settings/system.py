"""The hardware that a sweep runs on."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, PlainSerializer, ValidationInfo

from meshsweep.errors import InputError, suggestion
from meshsweep.spec.job import Hardware
from meshsweep.spec.models.shape import DTYPE_BYTES, Precision
from meshsweep.spec.settings.habits import TrainerHabits
from meshsweep.spec.settings.tuning import Calibration, Tuning
from meshsweep.spec.settings.validation import KeyProblem, Section, shown, validate
from meshsweep.spec.settings.values import Count, Positive
from meshsweep.spec.settings.yaml_file import read_mapping

PRESETS = Path(__file__).parents[1] / "systems"
_MAX_BASES = 8


def _for_every_dtype(given: Any) -> Any:
    return given if isinstance(given, Mapping) else dict.fromkeys(DTYPE_BYTES, given)


class System(Section):
    """The hardware."""

    format_version: Literal[1] = 1
    """The version of this format."""
    base: str | None = None
    """A preset or a YAML file whose values the other keys override."""
    name: str = "local"
    """The `system` column."""
    device: Literal["cpu", "cuda", "auto"] = "auto"
    """`cuda` also stands for ROCm. `auto` is `cuda` where the machine or the partition has GPUs."""
    gpu_model: str = ""
    """A word of the device's name, such as `H100`. On another device, `peak_tflops` is not used."""
    gpus_per_node: Count | None = None
    """On `cpu`, ranks a node. By default, what the machine or the partition has."""
    memory_gib: Positive | None = None
    """Memory of one device, as torch reports it. On `cpu` it is enforced, so that running out can be rehearsed."""
    threads_per_rank: Count = 1
    """Cores that one `cpu` rank computes with."""
    peak_tflops: Annotated[dict[Precision, Positive], BeforeValidator(_for_every_dtype)] = Field(default_factory=dict)
    """Dense matrix TFLOP/s of one device, by dtype and for `fp8`. Where a dtype's is missing, it is measured."""
    memory_bandwidth_gbs: Positive | None = None
    """One device's memory bandwidth. This and the keys below serve prediction."""
    fast_domain: Count | None = None
    """GPUs that share the fast network, such as NVLink. By default, `gpus_per_node`."""
    fast_link_gbs: Positive | None = None
    """What one GPU can send on the fast network, in one direction."""
    slow_link_gbs: Positive | None = None
    """One GPU's share of what its node can send to other nodes, in one direction."""
    tuning: Tuning = Tuning()
    """A mapping of the keys below."""
    calibration: Calibration = Calibration()
    """Written by `meshsweep calibrate`."""
    fast_topology: Literal["switch", "mesh", "pcie"] = "switch"
    """In a `mesh`, n of a node's N GPUs can use only (n-1)/(N-1) of `fast_link_gbs`. `pcie` has no NVLink."""
    generation: Literal["ampere", "hopper", "grace-hopper", "blackwell", "blackwell-ultra"] | None = None
    """The GPU generation, which chooses the defaults of `tuning`. Those were fitted across published runs."""
    habits: dict[str, TrainerHabits] = Field(default_factory=dict)  # type: ignore[valid-type]
    """By a trainer's name, a mapping of the keys below. `meshsweep calibrate` learns them."""
    gpu_hour_price: Positive | None = None
    """What a GPU-hour costs, in your currency. This and the keys below give the cost of a whole training."""
    gpu_power_w: Positive | None = None
    """What one GPU draws. A preset has its rated limit, without hosts, network and cooling."""
    gpu_mtbf_hours: Positive | None = None
    """GPU-hours between two failures that stop a job. Needs `checkpoint_s`."""
    checkpoint_s: Positive | None = None
    """How long training stands still for one checkpoint."""
    restart_s: Positive | None = None
    """From a failure until training goes on. By default, no time is counted."""
    host_memory_gib: Positive | None = None
    """A node's own memory. Without it, a search does not choose `offload`."""
    host_link_gbs: Positive | None = None
    """What each GPU can send to its host while all of them do. By default, PCIe 4's 31.5."""

    @property
    def near_gpus(self) -> int | None:
        """The GPUs that share the fast network."""
        return self.fast_domain or self.gpus_per_node

    @property
    def has_racks(self) -> bool:
        """Whether the fast network spans several nodes, as NVLink does in an NVL72 rack."""
        return bool(self.gpus_per_node and self.fast_domain and self.fast_domain > self.gpus_per_node)

    def segment_for(self, nnodes: int) -> int:
        """The nodes that a job asks for in each rack: the most that divide it evenly. 0 where it need not ask."""
        if not (self.has_racks and self.fast_domain and self.gpus_per_node) or nnodes == 1:
            return 0
        return next(size for size in range(self.fast_domain // self.gpus_per_node, 0, -1) if nnodes % size == 0)

    def domain_for(self, gpus: int) -> int | None:
        """The GPUs that share the fast network in a job of this size, once it is placed in its segments."""
        return self.segment_for(self.nodes_for(gpus)) * (self.gpus_per_node or 0) or self.near_gpus

    def nodes_for(self, gpus: int) -> int:
        return -(-gpus // (self.gpus_per_node or gpus))

    def described_peak_tflops(self, dtype: Precision) -> float | None:
        # A GPU's figure says nothing about the CPU ranks that rehearse its sweep.
        return None if self.device == "cpu" and self.gpu_model else self.peak_tflops.get(dtype)

    def hardware(self, partition: str | None = None) -> Hardware:
        peaks: dict[str, float] = {
            dtype: peak for dtype in self.peak_tflops if (peak := self.described_peak_tflops(dtype))
        }
        return Hardware(self.name, self.gpu_model, self.memory_gib, peaks, partition or "")


def system_as_typed(system: System) -> dict[str, Any]:
    """The system as plain data. It has only the tuning that was given, since the defaults depend on the device."""
    sections: dict[str, Any] = system.habits
    given = {"tuning": system.tuning.model_dump(exclude_unset=True, exclude_none=True)}
    given["calibration"] = system.calibration.model_dump(mode="json", exclude_defaults=True)
    given["habits"] = {name: habits.model_dump(exclude_none=True) for name, habits in sections.items()}
    plain = system.model_dump(mode="json", exclude_none=True, exclude={"base"}) | given
    return {name: value for name, value in plain.items() if value not in ({}, "")}


def load_system(given: Any, folder: Path = Path()) -> System:
    """The system for a preset's name, a file's path or a mapping."""
    return validate(System, _flatten(given, folder, _MAX_BASES))


def _flatten(given: Any, folder: Path, bases_left: int) -> dict[str, Any]:
    if not bases_left:
        raise InputError(f"more than {_MAX_BASES} levels of base; does a file name itself?")
    if isinstance(given, str):
        path = _find(given, folder)
        in_file = read_mapping(path, keeps_text=True)
        try:
            validate(System, in_file)
        except InputError as error:
            raise InputError(f"{path}: {error}") from None
        return _flatten({"name": path.stem, **in_file}, path.parent, bases_left - 1)
    if not isinstance(given, Mapping):
        raise InputError(f"expected a preset, a YAML file or a mapping, not {shown(given)}")
    stated = {key: value for key, value in given.items() if value is not None}
    below = _flatten(stated["base"], folder, bases_left - 1) if "base" in stated else {}
    if isinstance(stated.get("tuning"), Mapping):
        stated["tuning"] = {**below.get("tuning", {}), **stated["tuning"]}
    if isinstance(stated.get("habits"), Mapping):
        inherited = below.get("habits", {})
        stated["habits"] = inherited | {
            trainer: {**inherited.get(trainer, {}), **habits} if isinstance(habits, Mapping) else habits
            for trainer, habits in stated["habits"].items()
        }
    return below | stated


def _find(name: str, folder: Path) -> Path:
    presets = {path.stem: path for path in sorted(PRESETS.glob("*.yaml"))}
    for path in (presets.get(name.lower()), folder / name, Path(name).expanduser()):
        if path and path.is_file():
            return path
    raise InputError(f"{name} is no preset and no file; {suggestion(name, presets)}")


def _load_system(given: Any, info: ValidationInfo) -> System:
    try:
        return load_system(given, info.context or Path())
    except InputError as error:
        key, _, message = str(error).partition(": ")
        if isinstance(given, dict) and key.split(".")[0] in given:
            raise KeyProblem(key, message) from None
        raise ValueError(str(error)) from None


GivenSystem = Annotated[
    System, BeforeValidator(_load_system, json_schema_input_type=str | System), PlainSerializer(system_as_typed)
]
