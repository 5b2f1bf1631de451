"""Checks before a first sweep: the config, the scheduler, and the worker where it will really run."""

import re
import shlex
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from meshsweep.commands.probe import probe, selftest
from meshsweep.errors import InputError
from meshsweep.files import GIB
from meshsweep.launch.launcher import Launcher, Task
from meshsweep.launch.resolved import Setting, settle_under_profile
from meshsweep.launch.tasks import Tasks
from meshsweep.plan.candidates import find_candidates
from meshsweep.results.attempt import Attempt
from meshsweep.schedulers.options import with_site_options
from meshsweep.schedulers.site import Request
from meshsweep.schedulers.slurm_options import sbatch_options
from meshsweep.spec.job import is_gpu_model
from meshsweep.spec.run import Row, Run
from meshsweep.spec.settings.cluster import Cluster
from meshsweep.spec.settings.loading import load_config
from meshsweep.trainers import find_trainer
from meshsweep.trainers.base import Needs
from meshsweep.trainers.hardware import scan_modules

CHECK_COLUMNS = ("check", "result", "found", "mend")
_LEAST_FREE_GIB = 1
_LEAST_TORCH = (2, 11)
_SELFTEST_MIN = 15


def _check(name: str, found: object, mend: str = "", is_warning: bool = False) -> Row:
    return {
        "check": name,
        "result": "warning" if mend and is_warning else "problem" if mend else "ok",
        "found": str(found),
        "mend": mend,
    }


def _results_folder(root: Path) -> tuple[Row, Path]:
    existing = next(path for path in (root.absolute(), *root.absolute().parents) if path.exists())
    try:
        tempfile.TemporaryFile(dir=existing).close()
    except OSError as error:
        return _check(
            "results folder", f"{existing}: {error.strerror}", "set results to a folder that you can write"
        ), existing
    free_gib = shutil.disk_usage(existing).free / GIB
    return _check(
        "results folder", f"{root}, {free_gib:,.0f} GiB free", "free some space" * (free_gib < _LEAST_FREE_GIB)
    ), existing


def _worker(setting: Setting, launcher: Sequence[str], folder: Path, wait_s: float) -> Iterator[Row]:
    system, experiments = setting.config.system, setting.config.experiments
    needs = {name: find_trainer(experiment.trainer).needs(experiment) for name, experiment in experiments.items()}
    for name in experiments if system.device == "cuda" else ():
        kernels = scan_modules(model.shape for model in experiments[name].model)
        needs[name] = needs[name]._replace(modules=[*needs[name].modules, *kernels]) if kernels else needs[name]
    try:
        found = probe(setting.config.cluster, launcher, folder, needs, wait_s)
    except InputError as error:
        yield _check("worker", error, "correct cluster.python, prefix, modules or setup")
        return
    if not found:
        yield _check("worker", f"no answer in {wait_s:g} s", "the queue may be full; raise --wait", is_warning=True)
        return
    for name in (name for name in needs if needs[name] != Needs()):
        missing = found["missing"][name]
        mend = "install it for the worker's Python, mount it in the container, or correct trainer_options"
        problem = f"a job lacks {missing[0]}" if missing else found["problems"].get(name)
        yield _check(f"trainer of {name}", problem or experiments[name].trainer, mend * bool(problem))
    yield _check(
        "worker's Python",
        ".".join(map(str, found["python"])),
        "set cluster.python to 3.10 or newer" * (found["python"] < [3, 10]),
    )
    yield _check(
        "shared folder",
        folder,
        "put results on a file system that jobs see, and mount it in a container" * (not found["sees_results"]),
    )
    if "error" in found:
        yield _check(
            "torch and PyYAML", found["error"], "install both for the worker's Python, or set cluster.python or prefix"
        )
        return
    is_old = tuple(int(part) for part in found["torch"].split(".")[:2]) < _LEAST_TORCH
    yield _check("torch", found["torch"], "the built-in trainer and the benches need 2.11 or newer" * is_old)
    if system.device == "cpu":
        yield _check(
            "devices",
            "CPU ranks",
            "timings will say nothing about GPUs; for those, set system.device to cuda",
            is_warning=True,
        )
    elif not (found["gpus"] and found["nccl"]):
        yield _check(
            "devices", "no GPU, or no NCCL", "install a CUDA or ROCm build of torch, and pass the GPUs into a container"
        )
    else:
        mend = f"the system describes {system.gpu_model}, so MFU would stay empty; choose another preset"
        yield _check("devices", found["gpus"][0], mend * (not is_gpu_model(system.gpu_model, found["gpus"][0])))


def _selftest(setting: Setting, launcher: Sequence[str], folder: Path, wait_s: float) -> Iterator[Row]:
    checks, why_cut = selftest(setting.config.cluster, launcher, folder, setting.config.system.device, wait_s)
    mend = "run 'python -m meshsweep.worker.selftest' on a GPU node for the details"
    for name, result, found in checks:
        found = f"skipped: {found}" if result == "skipped" else found
        yield _check(f"self-test: {name}", found, mend * (result == "FAILED"))
    if why_cut or not checks:
        yield _check("self-test", why_cut, mend)


def _plan(setting: Setting, runs: Sequence[Run]) -> Row:
    site, nodes = setting.site, max((run.nnodes for run in runs), default=1)
    per_node = max((run.layout.gpus // run.nnodes for run in runs), default=0)
    most_nodes = min(len(site.nodes), site.max_nodes or len(site.nodes))
    mend = ""
    if site.nodes and nodes > most_nodes:
        mend = f"a job can have {most_nodes} nodes of the partition, so the largest runs would be rejected; lower gpus"
    elif site.nodes and site.gpus and setting.config.system.device == "cuda" and per_node > site.gpus:
        mend = f"a node has {site.gpus} GPUs and the runs need {per_node}; correct system.gpus_per_node"
    gpus = max((run.layout.gpus for run in runs), default=0)
    return _check("plan", f"{len(runs)} runs on up to {gpus} GPUs in {nodes} nodes", mend)


def _container(cluster: Cluster) -> Iterator[Row]:
    image = re.search(r"--container-image[= ](\S+\.sqsh)", " ".join([*cluster.launch_options, *cluster.submit_options]))
    if image and not image[1].startswith(("/", "{results}")):
        yield _check(
            "container", image[1], "pyxis would not find this file from a job's folder; give its absolute path"
        )


def _submission(setting: Setting, launcher: Launcher, tasks: Sequence[Task]) -> Row:
    name = "account and limits"
    refusal = launcher.check(tasks[0], [launcher.request(task, Attempt("")) for task in tasks])
    if refusal:
        mend = "if the queue is not just full of your jobs, check the account and what is left of its allocation"
        return _check(name, f"no job is accepted now: {refusal}", mend)
    if setting.backend.name != "pbs":
        return _check(name, "a job would be accepted")
    is_there = all(map(shutil.which, ("qsub", "qstat", "qdel")))
    mend = "submit a sweep of one run first" if is_there else "qsub, qstat or qdel is missing"
    return _check(name, "PBS cannot be asked beforehand", mend, is_warning=is_there)


def _one_gpu_launcher(setting: Setting, request: Request) -> list[str]:
    """The command that runs a program on one GPU and waits for it. Empty where that would be this machine."""
    cluster = setting.config.cluster
    for_srun = with_site_options([], cluster.launch_options, (), request)
    if setting.backend.name == "slurm":
        options = [word for option in sbatch_options(cluster, request) for word in shlex.split(option)]
        return ["srun", "--job-name=meshsweep-doctor", *options, *for_srun]
    return ["srun", "--nodes=1", "--ntasks=1", "--overlap", *for_srun] if setting.backend.name == "salloc" else []


def examine(paths: Sequence[Path], profile: str, wait_s: float, with_selftest: bool = False) -> Iterator[Row]:
    """Stops at a problem that the later checks would only repeat."""
    name, mend = "config", "correct that key"
    try:
        loaded = load_config(paths)
        yield _check(name, loaded.source)
        name, mend = "scheduler and partition", "run this on a login node, with the right profile and partition"
        setting = settle_under_profile(loaded, profile)
        site, config = setting.site, setting.config
        ranks = config.system.gpus_per_node or "any number of"
        yield _check(name, f"{setting.backend.name}: {len(site.nodes) or 'unlisted'} nodes, {ranks} ranks on each")
        name, mend = "plan", "change those axes"
        runs = find_candidates(config).runs
        yield _plan(setting, runs)
        row, folder = _results_folder(config.results_folder)
        yield from (row, *_container(config.cluster))
        name = "account and limits"
        mend = "set cluster.account, qos, time_limit or omit_options to what the site allows, or lower gpus"
        tasks = Tasks(config, setting.tree)
        launcher = Launcher(setting.backend, site, config.system.gpus_per_node or 0, setting.tree.private)
        smallest = tasks.matmul("fp32")
        sizes = {run.layout.gpus: run for run in runs}.values()
        yield (submission := _submission(setting, launcher, [*map(tasks.training, sizes)] or [smallest]))
    except InputError as error:
        yield _check(name, error, mend)
        return
    if submission["result"] != "problem":
        # A container cannot mount a results folder that is not there yet.
        request = replace(launcher.request(smallest, Attempt("")), time_limit_min=2, results=folder)
        yield from (rows := list(_worker(setting, _one_gpu_launcher(setting, request), folder, wait_s)))
        if with_selftest and all(row["result"] != "problem" for row in rows):
            minutes = min(_SELFTEST_MIN, site.time_limit_min or _SELFTEST_MIN)
            command = _one_gpu_launcher(setting, replace(request, time_limit_min=minutes))
            yield from _selftest(setting, command, folder, wait_s + 60 * minutes)
