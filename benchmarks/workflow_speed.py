"""What the workflow itself costs: the demo, planning, a dry run of Snakemake, status, a SLURM job and the report."""

import os
import shutil
import sys
import tempfile
from pathlib import Path

import yaml
from shared import ROOT, data, example, run, show, sweep, under

from meshsweep.rehearsal.cluster import RehearsalCluster, missing_programs
from meshsweep.results.attempt import read_exit
from meshsweep.results.tree import Tree, read_planned
from meshsweep.spec.tables.csv_files import write_run_table

LARGE = {
    "system": "h100-sxm",
    "experiments": {
        "large": {
            "model": "playbook-8B",
            "nnodes": [1, 2, 4, 8, 16],
            "seq_len": [1024, 2048, 4096, 8192],
            "limit": 10_000,
        }
        | {"global_batch_size": [256, 512], "zero_stage": [0, 1], "recompute": ["none", "full"]}
    },
}


def planning(folder):
    under("meshsweep --help", min(run("meshsweep", "--help")[0] for _ in range(3)), 0.5, "s")
    (folder / "large.yaml").write_text(yaml.safe_dump(LARGE))
    under(
        "planning 10,000 runs",
        run("meshsweep", "plan", "--configfile", "large.yaml", "-o", "plan.csv", cwd=folder)[0],
        3,
        "s",
    )
    assert len((folder / "plan.csv").read_text().splitlines()) == 10_001
    under(
        "snakemake -n, listing them",
        run("meshsweep", "run", "-n", "--configfile", "large.yaml", cwd=folder)[1],
        45,
        "CPU-s",
    )


def status(folder):
    """Every run's folder is a copy of one that really ran."""
    experiment = {"model": "llama-tiny", "gpus": 1, "seq_len": 32, "global_batch_size": 1, "steps": 3}
    sweep(folder, {"system": {"device": "cpu", "peak_tflops": 1}, "experiments": {"large": experiment}})
    (folder / "large.yaml").write_text(yaml.safe_dump(LARGE))
    run("meshsweep", "plan", "--configfile", "large.yaml", "-o", "plan.csv", cwd=folder)
    tree = Tree(folder / "results")
    finished = next(tree.root.glob("large/1_GPUS/dp*"))
    planned = read_planned(folder / "plan.csv")
    write_run_table(tree.plan, [each.to_row() for each in planned])
    for each in planned:
        shutil.copytree(finished, tree.root / each.folder)
    under(f"status of {len(planned):,} finished runs", run("meshsweep", "status", cwd=folder)[1], 3, "CPU-s")


def demo(folder):
    (wall_s, _, _), rows = sweep(folder, example("config.yaml"))
    under(f"the demo, {len(rows)} runs", wall_s, 180, "s")


def slurm(folder):
    if missing_programs():
        return show("SLURM", "skipped: not installed")
    cluster = RehearsalCluster(folder / "cluster")
    cluster.start()
    try:
        experiment = {"model": "llama-tiny", "gpus": 1, "seq_len": 32, "global_batch_size": 1, "steps": 3}
        config = {"system": {"device": "cpu", "peak_tflops": 1}, "experiments": {"one": experiment}}
        (wall_s, _, _), _ = sweep(
            folder, config, "--profile", ROOT / "profiles/slurm", env=os.environ | {"SLURM_CONF": str(cluster.conf)}
        )
    finally:
        cluster.stop()
    noted = read_exit(next(folder.glob("results/one/1_GPUS/dp*")))
    under(
        "a one-job sweep on an idle SLURM, beyond the job's own time",
        wall_s - noted.ended_at + noted.started_at,
        30,
        "s",
    )


def report(folder):
    header, *lines = data("runs/playbook-h100.csv").read_text().splitlines()
    rows = [f"copy-{index // len(lines)}-{lines[index % len(lines)]}" for index in range(10_000)]
    (folder / "runs.csv").write_text("\n".join([header, *rows, ""]))
    (folder / "large.yaml").write_text(yaml.safe_dump(LARGE))
    run("meshsweep", "plan", "--configfile", "large.yaml", "-o", "plan.csv", cwd=folder)
    for kind, table in (("runs", "runs.csv"), ("predictions", "plan.csv")):
        options = ("--system", "h100-sxm", "--train-tokens", "1T", "-o", "page.html")
        wall_s, cpu_s, _ = run("meshsweep", "report", table, *options, cwd=folder)
        under(f"a report of 10,000 {kind} ({cpu_s:.1f} CPU-s)", wall_s, 20, "s")
        under("its page", (folder / "page.html").stat().st_size / 1e6, 10, "MB")


# Arguments name the parts to run.
PARTS = (planning, status, demo, slurm, report)
for part in (part for part in PARTS if part.__name__ in (sys.argv[1:] or [part.__name__])):
    with tempfile.TemporaryDirectory() as scratch:
        part(Path(scratch))
