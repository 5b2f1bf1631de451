"""What the benchmarks share: the real data, and how a result is shown."""

import collections
import contextlib
import functools
import os
import re
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import yaml

ROOT = Path(__file__).parents[1]
FITTED_TRAINERS = ("megatron", "torchtitan", "nanotron")
# The system of each table whose rows name none.
TABLE_SYSTEMS = {
    "playbook-h100": "h100-sxm",
    "llm-foundry-h100": "h100-sxm",
    "simumax-b200": "b200",
    "selene-a100": "a100-80gb",
    "vtrain-a100-one-node": "a100-80gb",
}
RECIPES = ("Megatron-Bridge", "dgxc-benchmarking")
_SAME_SOURCE = dict.fromkeys(
    (*RECIPES, "Automodel", "Megatron-LM", "MoE-ModelZoo", "hybrids", "nvidia-lora"), "NVIDIA's recipes"
) | {"simumax-b200": "SimuMax"}
# Where two match for one axis, the later one wins.
_NOTES = (
    *((name, "dispatcher", name) for name in ("allgather", "alltoall", "deepep", "hybridep")),
    ("cuda graph", "cuda_graphs", True),
    (r"\bep (all-to-all )?overlap", "ep_overlap", True),
    ("bf16 gradients", "grad_dtype", "bf16"),
    ("bf16 adam moments", "optimizer", "adamw_bf16"),
    ("recomputes mla_up_proj", "recompute_modules", "latent"),
    (r"recomputes mla_up_proj\+mlp", "recompute_modules", "latent_and_mlp"),
    (r"recomputes layernorm\+moe_act", "recompute_modules", "experts"),
)


def data(name):
    folder = Path(os.environ.get("MESHSWEEP_DATA", ROOT.parent / "shared" / "data"))
    if not (folder / name).exists():
        print(f"skipped: {name} is not in {folder}; set MESHSWEEP_DATA to the folder of the reference data")
        sys.exit(0)
    return folder / name


def table_file(name):
    folder = next((each for each in ("published", "sites") if (data(each) / f"{name}.csv").exists()), "runs")
    return data(f"{folder}/{name}.csv")


def measured_runs(name):
    from meshsweep.table.run_table import read_run_table, runs_of

    sheet = read_run_table(table_file(name))
    return list(zip(runs_of(sheet), sheet.rows, strict=True))


def _with_deepspeed(system):
    from meshsweep.predict.habits import with_habits

    return with_habits(system, "megatron", deepspeed_zero1=1)


class Published(NamedTuple):
    run: object
    row: dict
    system: object
    table: str

    @property
    def source(self):
        """Who ran it. NVIDIA's tables of recipes come from the same clusters, and SimuMax's from one node."""
        named = self.row.get("published_in", self.table)
        return _SAME_SOURCE.get(named, named)

    @property
    def site(self):
        return f"{self.row.get('published_in', self.table)} on {self.system.name}"

    @property
    def described(self):
        """With the axes and the fork that its table has no column for, where its notes give them."""
        notes = self.row.get("notes", "").lower()
        axes = {axis: value for pattern, axis, value in _NOTES if axis not in self.row and re.search(pattern, notes)}
        layout = replace(self.run.layout, **axes)
        system = _with_deepspeed(self.system) if "megatron-deepspeed" in notes else self.system
        return self._replace(run=self.run.with_layout(layout), row=self.row | axes, system=system)

    @property
    def family(self):
        """A model with fewer layers or another vocabulary counts as the same one."""
        return self.run.model.removesuffix("-truncated").removesuffix("-v50k")


@functools.cache
def published_runs(*names):
    from meshsweep.spec.settings.system import load_system

    @functools.cache
    def system_of(name, folder):
        return load_system(f"{name}.yaml" if (folder / f"{name}.yaml").exists() else name, folder)

    return [
        Published(run, row, system_of(row.get("system") or TABLE_SYSTEMS[name], table_file(name).parent), name)
        for name in names
        for run, row in measured_runs(name)
    ]


def grouped(runs, key):
    groups = collections.defaultdict(list)
    for each in runs:
        groups[key(each)].append(each)
    return groups


def show(what, figure, target="", is_met=None):
    verdict = "" if is_met is None else "met" if is_met else "MISSED"
    print(f"{what:<66} {figure:>22}   {target:<24} {verdict}".rstrip(), flush=True)


def best_time_s(function, repeats=3):
    times_s = []
    for _ in range(repeats):
        start = time.perf_counter()
        function()
        times_s.append(time.perf_counter() - start)
    return min(times_s)


def run(*command, cwd=None, env=None):
    """The wall seconds, the CPU seconds and the peak resident megabytes of a command and its children."""
    start = time.perf_counter()
    with tempfile.TemporaryFile("w+") as output:
        child = subprocess.Popen(
            [sys.executable, "-m", *map(str, command)], cwd=cwd, env=env, stdout=output, stderr=output
        )
        _, status, usage = os.wait4(child.pid, 0)
        output.seek(0)
        if status:
            sys.exit(f"{command} failed:\n{output.read()[-3000:]}")
    return time.perf_counter() - start, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


def sweep(folder, config, *arguments, env=None):
    """Runs the workflow, and gives its times and the rows of its summary."""
    from meshsweep.spec.tables.csv_files import read_own_csv

    Path(folder, "sweep.yaml").write_text(yaml.safe_dump(config | {"results": "results"}))
    times = run("meshsweep", "run", "--configfile", "sweep.yaml", *arguments, cwd=folder, env=env)
    return times, read_own_csv(Path(folder, "results", "global_summary.csv"))


def example(name):
    from meshsweep.spec.settings.loading import load_config

    config = load_config([ROOT / "config" / name]).config
    return config.model_dump(mode="json", exclude_none=True, exclude={"retry"})


def under(what, figure, limit, unit):
    show(what, f"{figure:,.{2 if figure < 10 else 0}f} {unit}", f"under {limit:,g} {unit}", figure < limit)


@contextlib.contextmanager
def rehearsal_cluster():
    from meshsweep.rehearsal.cluster import RehearsalCluster, missing_programs

    if missing_programs():
        print("skipped: SLURM is not installed")
        sys.exit(0)
    with tempfile.TemporaryDirectory() as folder:
        cluster = RehearsalCluster(Path(folder))
        cluster.start()
        try:
            yield cluster
        finally:
            cluster.stop()


def cheap_sweep(folder, runs, before="true", **sections):
    """Writes a sweep.yaml of runs that take no time, on 1, 2 and 4 ranks. Each logs steps of seq_len milliseconds."""
    options = {
        "command": f'{before}\nfor step in 1 2 3 4; do echo "step $step took {{seq_len}} ms"; done',
        "pattern": r"step (?P<step>\d+) took (?P<step_time_ms>\S+)",
        "per": "node",
    }
    experiment = {"trainer": "command", "trainer_options": options, "model": "llama-tiny", "gpus": [1, 2, 4]}
    experiment |= {"seq_len": {"min": 101, "max": 101 + runs // 3, "step": 1}, "limit": runs}
    experiment |= {"global_batch_size": 4, "micro_batch_size": 1, "steps": 4}
    config = {"system": {"device": "cpu", "gpus_per_node": 4, "peak_tflops": 1}, "network_bench": False}
    Path(folder, "sweep.yaml").write_text(yaml.safe_dump(config | sections | {"experiments": {"cheap": experiment}}))
