"""A rough figure for how long a job takes, for budgets and time limits. It is no prediction of speed."""

from collections import Counter
from collections.abc import Iterable

from meshsweep.spec.job import Job, Training
from meshsweep.spec.models.counts import parameter_count
from meshsweep.spec.run import Row, Run, contest_of
from meshsweep.spec.settings.config import Config
from meshsweep.spec.settings.system import System
from meshsweep.spec.tables.measurements import TRIAL_STEPS, bus_factor

ASSUMED_MFU = 0.3
# For a system that states no peak. No reported figure uses these.
_ASSUMED_PEAK_TFLOPS = {"cuda": 100.0, "cpu": 0.05}
STARTUP_S = {"cuda": 60.0, "cpu": 8.0}
_BENCH_S = {"cuda": 120.0, "cpu": 2.0}


def run_wall_s(run: Run, steps: int, system: System) -> float:
    layout = run.layout
    peak_tflops = system.described_peak_tflops(run.dtype) or _ASSUMED_PEAK_TFLOPS[system.device]
    busy_s = run.flops_per_token() * run.tokens_per_step / (layout.gpus * peak_tflops * 1e12)
    bubble = (layout.pp - 1) / layout.batch_accumulation_per_replica
    return STARTUP_S[system.device] + steps * busy_s / ASSUMED_MFU * (1 + bubble)


def wall_s(job: Job, system: System) -> float:
    if job.training:
        return run_wall_s(job.training.run, job.training.steps, system)
    if job.trial:
        # A trial runs up to three of the pipeline ranks, one after another.
        return run_wall_s(job.trial, TRIAL_STEPS, system) * min(job.trial.layout.pp, 3)
    return STARTUP_S[system.device] + _BENCH_S[system.device]


def gpu_hours(config: Config, runs: Iterable[Run]) -> float:
    """The training runs' cost, as if none failed. A guided search spends no more than its budget."""
    hours: dict[str, dict[object, list[float]]] = {}
    for run in runs:
        experiment = config.experiments[run.experiment]
        contest = contest_of(run) if experiment.search == "guided" else None
        wall_s = run_wall_s(run, experiment.steps, config.system)
        hours.setdefault(run.experiment, {}).setdefault(contest, []).append(wall_s * run.layout.gpus / 3600)
    total = 0.0
    for name, by_contest in hours.items():
        experiment = config.experiments[name]
        is_guided, budget = experiment.search == "guided", experiment.budget
        # The search tries fast layouts, which are the cheap ones.
        spent = sum(
            sum(sorted(each)[: int(min(budget.most_runs, len(each)))] if is_guided else each)
            for each in by_contest.values()
        )
        total += min(spent, budget.gpu_hours or spent)
    return total


def most_runs(config: Config, runs: Iterable[Run]) -> int:
    """The number of runs, with each contest of a guided search capped at its budget."""
    guided = {name: each.budget.most_runs for name, each in config.experiments.items() if each.search == "guided"}
    counts = Counter((run.experiment, contest_of(run) if run.experiment in guided else None) for run in runs)
    return sum(int(min(count, guided.get(name, count))) for (name, _), count in counts.items())


def assumptions(system: System) -> str:
    guess = f"a guessed {_ASSUMED_PEAK_TFLOPS[system.device]:g} TFLOP/s"
    peak = "the system's peak" if any(map(system.described_peak_tflops, system.peak_tflops)) else guess
    return f"at {ASSUMED_MFU:.0%} of {peak}, with {STARTUP_S[system.device]:g} s to start a job"


def reducing_s(training: Training, network: Iterable[Row]) -> float:
    """The time to all-reduce the fp32 gradients of every step, at the bus bandwidth that the network bench reached."""
    run = training.run
    bandwidths_gbs = [
        row["busbw_gbs"] for row in network if row["collective"] == "all_reduce" and row.get("ranks") == run.layout.gpus
    ]
    if run.layout.replicas == 1 or not any(bandwidths_gbs):
        return 0.0
    gradient_bytes = 4 * parameter_count(run.shape, run.seq_len) / (run.layout.tp * run.layout.pp)
    return training.steps * gradient_bytes * bus_factor("all_reduce", run.layout.replicas) / (max(bandwidths_gbs) * 1e9)
