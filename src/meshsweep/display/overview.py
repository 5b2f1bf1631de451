"""A sweep at one moment: its jobs, the best layouts so far, what it has cost and how long it will take."""

import contextlib
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from meshsweep.errors import InputError
from meshsweep.results.attempt import RESULT_FILE, Attempt, read_attempt, read_exit
from meshsweep.results.outcome import outcome, status_row
from meshsweep.results.parity import with_parity
from meshsweep.results.ranking import caveat, contests
from meshsweep.results.tree import Tree
from meshsweep.results.words import layout_words, workload_titles
from meshsweep.spec.run import Row, Run
from meshsweep.spec.settings.config import Config
from meshsweep.spec.tables.csv_files import read_own_csv

IN_FLIGHT = ("pending", "running")
UNDER_WAY = ("init", *IN_FLIGHT)
# By the first part of a job's folder. The other folders belong to experiments.
_KINDS = {
    "network_bench": "benches",
    "device_bench": "benches",
    "layer_costs": "layer grids",
    "studies": "study parts",
    "health": "node checks",
}


def printable(text: object) -> str:
    """Names and evidence come from configs and logs, and must not steer a terminal."""
    return "".join(char if char.isprintable() else " " for char in str(text))


def throughput(row: Row) -> str:
    """The throughput with its unit, and with a remark unless it was measured on this cluster's GPUs."""
    unit = "rank" if row.get("device") == "cpu" else "GPU"
    return f"{row['tok/s/gpu']:,.0f} tok/s/{unit}" + (f" ({caveat(row)})" if caveat(row) else "")


@dataclass(frozen=True)
class JobState:
    name: str  # its folder, relative to the results
    gpus: int
    estimate_s: float = 0.0
    status: str = "init"
    detail: str = ""  # its throughput, why it failed or why it waits
    job_id: str = ""
    submitted_at: float = 0.0
    started_at: float = 0.0
    spent_s: float = 0.0  # by the attempts that have ended

    @property
    def kind(self) -> str:
        first, _, rest = self.name.partition("/")
        return _KINDS.get(first) or ("trials" if rest.startswith("trials/") else "runs")

    def running_s(self, now: float) -> float:
        return max(0.0, now - self.started_at) if self.status == "running" and self.started_at else 0.0

    def as_recorded(self, folder: Path, row: Row | None = None, attempt: Attempt | None = None) -> "JobState":
        """This state, updated from the job's folder. `row` is a run's result."""
        attempt = attempt or read_attempt(folder)
        row = row if row and "status" in row else status_row(folder, self.gpus, attempt)
        state = replace(self, status=row["status"], detail=detail_of(row))
        if not attempt:
            return state
        state = replace(state, job_id=attempt.job_id, submitted_at=attempt.submitted_at, spent_s=attempt.spent_s)
        if not attempt.is_open:
            return state
        noted = read_exit(folder)
        # A job may have ended while no workflow was there to count its time.
        uncounted_s = noted.ended_at - noted.started_at if noted.ended_at and noted.started_at else 0.0
        return replace(state, started_at=noted.started_at or 0.0, spent_s=state.spent_s + uncounted_s)

    def line(self) -> str:
        parts = (self.name, self.status, self.detail, self.job_id and f"job {self.job_id}")
        return printable("  ".join(filter(None, parts)))


def detail_of(row: Row) -> str:
    if row.get("status") == "completed" and row.get("tok/s/gpu"):
        return throughput(row) + (", in doubt" if row.get("doubt") else "")
    return ": ".join(filter(None, (row.get("cause"), (row.get("evidence") or "")[:120])))


def result_of(tree: Tree, config: Config, run: Run) -> Row:
    """The row of a run that has ended. Its result.csv is one file in place of many, but comes a moment later.

    Empty if the folder is damaged, which the rule that parses it reports.
    """
    try:
        parsed = read_own_csv(tree.root / run.folder / RESULT_FILE)
        return parsed[0] if parsed else outcome(tree, run, config.system)
    except InputError:
        return {}


@dataclass(frozen=True)
class Standings:
    best: Sequence[tuple[str, Row]] = ()  # a workload's title and its best run, for each GPU count
    mismatches: Sequence[Row] = ()

    @staticmethod
    def of(results: Mapping[Run, Row], verified: Iterable[str], root: Path) -> "Standings":
        with contextlib.suppress(InputError):
            results = with_parity(results, verified, root)
        rows = results.values()
        found = contests(row for row in rows if row.get("status") == "completed" and not row.get("probes"))
        titles = workload_titles(found) if found else []
        best = [(title, contest.best) for title, contest in zip(titles, found, strict=True) if contest.best]
        return Standings(
            sorted(best, key=lambda pair: (pair[0], pair[1]["gpus"])),
            [row for row in rows if row.get("parity") == "mismatch"],
        )

    def best_lines(self) -> list[str]:
        return [
            printable(f"Best so far for {title} on {devices(row)}: {layout_words(row)}; {throughput(row)}")
            for title, row in self.best
        ]

    def mismatch_lines(self) -> list[str]:
        return [f"Parity mismatch: {mismatch_words(row)}" for row in self.mismatches]


def mismatch_words(row: Row) -> str:
    place = f", first in the {row['parity_layer']}" if row.get("parity_layer") else ""
    return printable(f"{row['experiment']}/{row['run_name']} disagrees with {row['parity_reference']}{place}")


def devices(row: Row) -> str:
    noun = "CPU rank" if row.get("device") == "cpu" else "GPU"
    return f"{row['gpus']:,} {noun}{'s' * (row['gpus'] != 1)}"


@dataclass(frozen=True)
class Overview:
    jobs: Sequence[JobState]
    now: float
    since: float | None = None  # when the workflow began on these jobs; None if no workflow is running
    standings: Standings = field(default_factory=Standings)
    is_cpu: bool = False
    has_rounds: bool = False  # whether a search will plan more runs

    def counts(self) -> dict[str, Counter[str]]:
        """The statuses of each kind of job."""
        counts: dict[str, Counter[str]] = {}
        for (kind, status), count in Counter((job.kind, job.status) for job in self.jobs).items():
            counts.setdefault(kind, Counter())[status] = count
        return counts

    def gpu_hours(self) -> float:
        return sum(job.gpus * (job.spent_s + job.running_s(self.now)) for job in self.jobs) / 3600

    def time_left_s(self) -> float | None:
        """The plan's estimates, scaled by how the ended jobs compared with theirs, at the concurrency seen so far.

        That concurrency includes the waits in the queue. None until a job has ended, and when none is left.
        """
        if self.since is None:
            return None
        left = [job for job in self.jobs if job.status in UNDER_WAY]
        ended = [job for job in self.jobs if job.status not in UNDER_WAY and job.submitted_at >= self.since]
        # A job that was skipped or refused says nothing about how long a job takes.
        ended = [job for job in ended if job.spent_s and job.estimate_s]
        if not (left and ended):
            return None
        spent_s = sum(job.spent_s for job in ended)
        scale = spent_s / sum(job.estimate_s for job in ended)
        # Writing the folders of a large sweep takes minutes, and happens only once.
        wall_s = max(1.0, self.now - min(job.submitted_at for job in ended))
        concurrency = (spent_s + sum(min(job.running_s(self.now), wall_s) for job in left)) / wall_s
        remaining_s = [max(0.0, scale * job.estimate_s - job.running_s(self.now)) for job in left]
        return max(sum(remaining_s) / concurrency, *remaining_s)

    def time_left_words(self) -> str:
        if (left_s := self.time_left_s()) is None:
            return ""
        minutes = round(left_s / 60)
        rounded = f"about {minutes // 60} h {minutes % 60} min" if minutes >= 60 else f"about {minutes} min"
        return f"{'under a minute' if left_s < 60 else rounded} left" + " in this round" * self.has_rounds

    def lines(self) -> list[str]:
        """For a pipe: what a terminal shows besides the counts."""
        in_flight = [job.line() for job in self.jobs if job.status in IN_FLIGHT]
        left = [f"{words.capitalize()}."] if (words := self.time_left_words()) else []
        return [*in_flight, *left, *self.standings.best_lines(), *self.standings.mismatch_lines()]

    def cost_words(self) -> str:
        return f"{self.gpu_hours():,.2f} {'hours of CPU ranks' if self.is_cpu else 'GPU-hours'} spent"


def has_rounds(config: Config) -> bool:
    return any(each.search == "guided" or each.longest for each in config.experiments.values())
