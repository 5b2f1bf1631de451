"""A config with what depends on where it runs filled in: the device, the GPUs of a node and the scheduler."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from meshsweep.errors import InputError
from meshsweep.launch.profiles import find_profile
from meshsweep.results.tree import Tree
from meshsweep.schedulers.backend import Backend
from meshsweep.schedulers.registry import open_backend
from meshsweep.schedulers.site import NodeLimits
from meshsweep.schedulers.slurm_options import with_inherited_defaults
from meshsweep.spec.settings.cluster import Cluster
from meshsweep.spec.settings.config import Config
from meshsweep.spec.settings.experiment import Experiment
from meshsweep.spec.settings.loading import LoadedConfig
from meshsweep.spec.settings.system import System
from meshsweep.spec.settings.validation import validate
from meshsweep.spec.settings.yaml_file import read_mapping
from meshsweep.text import read_text
from meshsweep.trainers import find_trainer


@dataclass(frozen=True)
class Setting:
    config: Config  # its device is not `auto`, and its trainers' options are checked
    tree: Tree
    backend: Backend
    site: NodeLimits
    formerly: Config | None = None  # the config as 0.1.0 read it, where that changed its text


def settle(loaded: LoadedConfig, scheduler: str) -> Setting:
    with loaded.blamed():
        config = loaded.config.model_copy(update={"cluster": settled_cluster(loaded.config.cluster, scheduler)})
    tree, backend = Tree(config.results_folder), open_backend(scheduler, config.cluster)
    with loaded.blamed():
        experiments = {
            name: _with_checked_options(name, experiment, loaded) for name, experiment in config.experiments.items()
        }
        site = backend.find_site()
        system = _settled_system(config.system, site, scheduler, tree)
    settled = config.model_copy(update={"system": system, "experiments": experiments})
    return Setting(settled, tree, backend, site, _as_formerly_read(loaded, system))


def settle_under_profile(loaded: LoadedConfig, profile: str) -> Setting:
    """As `settle`, for commands outside the workflow: the profile gives the scheduler, partition and account."""
    path = find_profile(profile) / "config.yaml"
    settings = read_mapping(path) if path.is_file() else {}
    defaults, chosen = _resources(settings.get("default-resources")), _resources(settings.get("set-resources"))
    chosen = _resources(chosen.get("train")) | {name.removeprefix("train:"): value for name, value in chosen.items()}
    cluster, given = loaded.config.cluster, {}
    for key in ("partition", "account"):
        if value := chosen.get(f"slurm_{key}") or getattr(cluster, key) or defaults.get(f"slurm_{key}"):
            given[key] = str(value).strip("'\"")
    validate(Cluster, given)
    config = loaded.config.model_copy(update={"cluster": cluster.model_copy(update=given)})
    return settle(replace(loaded, config=config), defaults.get("scheduler") or Path(profile).name)


def _resources(given: Any) -> dict[str, Any]:
    """A profile's resources, which it may write as a mapping or as a list of NAME=VALUE."""
    if isinstance(given, list):
        return {name: value for name, _, value in (str(item).partition("=") for item in given)}
    return dict(given) if isinstance(given, dict) else {}


def settled_cluster(cluster: Cluster, scheduler: str) -> Cluster:
    """The cluster with the nodes of `exclude_file` excluded and, under SLURM, the defaults of SBATCH_* variables."""
    cluster = _with_excluded_nodes(cluster)
    return with_inherited_defaults(cluster) if scheduler == "slurm" else cluster


def _as_formerly_read(loaded: LoadedConfig, system: System) -> Config | None:
    if not (former := loaded.formerly):
        return None
    try:
        experiments = {name: _with_checked_options(name, given, loaded) for name, given in former.experiments.items()}
    except InputError:
        return None
    return former.model_copy(update={"system": system, "experiments": experiments})


def _with_excluded_nodes(cluster: Cluster) -> Cluster:
    if not cluster.exclude_file:
        return cluster
    lines = read_text(Path(cluster.exclude_file), limit_mib=4).splitlines()
    nodes = [node for line in lines for node in line.partition("#")[0].split()]
    try:
        listed = validate(Cluster, {"exclude": nodes}).exclude
    except InputError as error:
        raise InputError(f"{cluster.exclude_file}: {error}") from None
    return cluster.model_copy(update={"exclude": tuple(dict.fromkeys(cluster.exclude + listed))})


def _with_checked_options(name: str, experiment: Experiment, loaded: LoadedConfig) -> Experiment:
    key = "trainer: "
    try:
        kind = find_trainer(experiment.trainer).options
        key = "trainer_options."
        options = validate(kind, experiment.trainer_options, loaded.folder)
    except InputError as error:
        raise InputError(f"experiments.{name}.{key}{error}") from None
    if experiment.verify and not find_trainer(experiment.trainer).starts_layouts_alike:
        raise InputError(
            f"experiments.{name}.verify: {experiment.trainer} starts each layout from other weights, "
            "so they cannot be compared"
        )
    if experiment.dry_run == "device" and not find_trainer(experiment.trainer).has_trials:
        raise InputError(f"experiments.{name}.dry_run: {experiment.trainer} cannot run one rank of a layout alone")
    # Without the defaults, a release that adds an option repeats no run.
    return experiment.model_copy(update={"trainer_options": options.model_dump(mode="json", exclude_defaults=True)})


def _settled_system(system: System, site: NodeLimits, scheduler: str, tree: Tree) -> System:
    found_device, found_gpus = "cuda" if site.gpus else "cpu", site.gpus
    if scheduler == "local" and tree.read_state().get("scheduler", "local") != "local":
        # The login node of a sweep that ran under a scheduler says nothing about that sweep's nodes.
        earlier = system if system.device != "auto" and system.gpus_per_node else tree.read_config().system
        found_device, found_gpus = earlier.device, earlier.gpus_per_node or 0
    elif scheduler == "pbs" and (system.device == "auto" or not system.gpus_per_node):
        raise InputError("system: PBS is not asked what its nodes have; give device and gpus_per_node, or a preset")
    elif scheduler == "local" and system.device == "cpu":
        found_gpus = 0
    device = found_device if system.device == "auto" else system.device
    gpus_per_node = (
        system.gpus_per_node or found_gpus or (site.cpus // system.threads_per_rank if device == "cpu" else 0)
    )
    if device == "cuda" and scheduler != "local" and not gpus_per_node:
        raise InputError("system.gpus_per_node: SLURM reports no GPUs on these nodes; choose a partition that has some")
    return system.model_copy(update={"device": device, "gpus_per_node": gpus_per_node or None, "base": None})
