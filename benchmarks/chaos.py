"""Cheap runs on the rehearsal SLURM under seeded random faults, and whether every row is true afterwards."""

import argparse
import collections
import contextlib
import getpass
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from shared import ROOT, cheap_sweep, rehearsal_cluster, show

from meshsweep.rehearsal.cluster import NODES
from meshsweep.spec.tables.csv_files import read_own_csv

# The lock and the notes lie outside the results, whose disk gets full. A run holds its lock for as long as it lives.
# It prints more than a page, so that a full disk loses some of its output.
BEFORE = """exec 9>alive/{run_name}; flock --nonblock 9 || echo {run_name} >>alive_twice
echo {run_name} >>starts; sleep 1; seq 2000"""
DISK_MIB = 512


class Sweep:
    """A workflow, and the faults that can strike it. Each lasts until its `with` ends."""

    def __init__(self, folder, cluster, draw):
        self.folder, self.cluster, self.draw, self.cancelled = folder, cluster, draw, set()
        self.workflow = None

    def start(self):
        command = ["meshsweep", "run", "--configfile", "sweep.yaml", "--profile", ROOT / "profiles/slurm"]
        environment = os.environ | {"SLURM_CONF": str(self.cluster.conf)}
        with (self.folder / "workflow.log").open("a") as log:
            self.workflow = subprocess.Popen(
                [sys.executable, "-m", *command], cwd=self.folder, env=environment, stdout=log, stderr=log
            )

    def call(self, *command):
        return self.cluster.call(*command, check=False).stdout

    def some_jobs(self, states):
        jobs = sorted(self.call("squeue", "--noheader", "--format=%i", f"--states={states}").split())
        return self.draw.sample(jobs, min(2, len(jobs)))

    def cancel(self):
        for job in self.some_jobs("pending,running"):
            self.cancelled.add(job)
            self.call("scancel", job)
        yield

    def requeue(self):
        jobs = self.some_jobs("running")
        for job in jobs:
            self.call("scontrol", "update", "job", job, "requeue=1")
            self.call("scontrol", "requeue", job)
        yield
        # SLURM would hold them for two minutes, and kills a job that restarts within the second of its requeue.
        for job in jobs:
            self.call("scontrol", "update", "job", job, "StartTime=now+2")

    def drain(self):
        node, state = self.draw.choice(NODES), self.draw.choice(["drain", "down"])
        self.call("scontrol", "update", f"nodename={node}", f"state={state}", "reason=chaos")
        yield
        self.call("scontrol", "update", f"nodename={node}", "state=resume")

    def kill_the_controller(self):
        self.workflow.kill()
        self.workflow.wait()
        yield
        self.start()

    def stop_the_scheduler(self):
        scheduler = int((self.cluster.folder / "slurmctld.pid").read_text())
        self.call("bash", "-c", f"kill -STOP {scheduler}")
        try:
            # Longer than SLURM's commands wait for an answer.
            time.sleep(10)
            yield
        finally:
            self.call("bash", "-c", f"kill -CONT {scheduler}")

    def limit_submissions(self):
        limit = ("sacctmgr", "--immediate", "modify", "user", getpass.getuser(), "set")
        self.call(*limit, f"MaxSubmitJobs={self.draw.choice([0, 2])}")
        yield
        self.call(*limit, "MaxSubmitJobs=-1")

    def fill_the_disk(self):
        with contextlib.suppress(OSError), (self.folder / "results/filler").open("wb", buffering=0) as filler:
            while True:
                filler.write(bytes(2**20))
        yield
        (self.folder / "results/filler").unlink()

    FAULTS = (cancel, requeue, drain, kill_the_controller, stop_the_scheduler, limit_submissions, fill_the_disk)

    def has_ended_within(self, seconds):
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.workflow.wait(seconds)
        return self.workflow.returncode is not None

    def run_under_faults(self, pause_s, most_faults):
        """Gives how often each fault struck. Every kind strikes once before any strikes again."""
        struck, waiting = collections.Counter(), []
        self.start()
        while not ((self.folder / "starts").exists() or self.has_ended_within(1)):
            pass
        while struck.total() < most_faults and not self.has_ended_within(self.draw.uniform(0.5, 1.5) * pause_s):
            waiting = waiting or self.draw.sample(self.FAULTS, len(self.FAULTS))
            fault = waiting.pop()
            struck[fault.__name__] += 1
            print(f"{time.strftime('%H:%M:%S')} {fault.__name__.replace('_', ' ')}", file=sys.stderr, flush=True)
            with contextlib.contextmanager(fault)(self):
                time.sleep(self.draw.uniform(0.2, 0.8) * pause_s)
        self.workflow.wait()
        return struck


@contextlib.contextmanager
def small_disk(folder):
    folder.mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={DISK_MIB}m", "tmpfs", folder]).returncode:
        sys.exit("a disk that can be filled needs root")
    try:
        yield
    finally:
        subprocess.run(["umount", "--lazy", folder])


def lines_of(path):
    return path.read_text().splitlines() if path.exists() else []


def count_faults_in_rows(sweep, runs):
    """Each figure must be 0."""
    rows = read_own_csv(sweep.folder / "results/global_summary.csv")
    planned = [row["run_name"] for row in read_own_csv(sweep.folder / "results/plan.csv")]
    times = collections.Counter(row["run_name"] for row in rows)
    completed = [row for row in rows if row["status"] == "completed"]
    others = [row for row in rows if row["status"] != "completed" and row.get("job_id") not in sweep.cancelled]
    for row in others:
        print(row["run_name"], row["status"], row.get("cause"), row.get("evidence"), file=sys.stderr)
    starts = len(lines_of(sweep.folder / "starts"))
    show("Runs, completed runs, and starts of a trainer", f"{len(rows):,}; {len(completed):,}; {starts:,}")
    return {
        "Planned runs without exactly one row": sum(times[name] != 1 for name in {*planned, *times})
        + abs(len(planned) - runs),
        "Completed rows without their true time": sum(
            abs(row.get("step_time_s", 0) * 1000 - row["seq_len"]) > 1e-6 or "doubt" in row for row in completed
        ),
        "Runs that were alive twice": len(lines_of(sweep.folder / "alive_twice")),
        "Failed rows, but for the jobs that were cancelled on purpose": len(others),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--pause-s", type=float, default=20, help="the mean time between two faults")
    parser.add_argument("--faults", type=int, default=1000, help="the most that strike")
    parser.add_argument("--keep", type=Path, help="a new folder for a copy of the sweep")
    options = parser.parse_args()
    # The cluster may not see a mount that is made after it has started.
    with tempfile.TemporaryDirectory() as scratch, small_disk(Path(scratch, "results")), rehearsal_cluster() as cluster:
        sweep, began = Sweep(Path(scratch), cluster, random.Random(options.seed)), time.monotonic()
        (sweep.folder / "alive").mkdir()
        cheap_sweep(sweep.folder, options.runs, BEFORE, cluster={"poll_s": 1, "max_jobs": min(50, options.runs // 10)})
        try:
            struck = sweep.run_under_faults(options.pause_s, options.faults)
        finally:
            sweep.workflow.kill()
            if options.keep:
                subprocess.run(["cp", "-a", scratch, options.keep], check=True)
        if sweep.workflow.returncode:
            sys.exit("the workflow failed:\n" + "\n".join(lines_of(sweep.folder / "workflow.log")[-40:]))
        minutes = (time.monotonic() - began) / 60
        show("Faults, their kinds, and minutes", f"{struck.total()}; {len(struck)}; {minutes:.0f}")
        counts = count_faults_in_rows(sweep, options.runs)
    for what, count in counts.items():
        show(what, count, "0", not count)
    sys.exit(any(counts.values()))


if __name__ == "__main__":
    main()
