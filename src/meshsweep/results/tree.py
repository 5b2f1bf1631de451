"""Where things lie in a results folder."""

import contextlib
import json
import threading
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import yaml

from meshsweep.errors import InputError
from meshsweep.files import write_json
from meshsweep.results.attempt import read_attempt
from meshsweep.spec.records import FORMAT_VERSION, check_format
from meshsweep.spec.run import Row, Run
from meshsweep.spec.tables.csv_files import read_own_csv

if TYPE_CHECKING:
    from meshsweep.spec.settings.config import Config

_STATE_LOCK = threading.Lock()


@dataclass(frozen=True)
class Tree:
    root: Path
    output: Path | None = None  # another folder for the summaries and the report

    @property
    def summaries(self) -> Path:
        return self.output or self.root

    @property
    def plan(self) -> Path:
        """The runs of every round so far."""
        return self.root / "plan.csv"

    @property
    def config(self) -> Path:
        """The config that the plan came from, with everything filled in."""
        return self.root / "sweep.yaml"

    @property
    def summary(self) -> Path:
        return self.summaries / "global_summary.csv"

    @property
    def report(self) -> Path:
        return self.summaries / "report.html"

    @property
    def figures(self) -> Path:
        return self.summaries / "figures"

    @property
    def node_faults(self) -> Path:
        return self.root / "node_faults.csv"

    @property
    def fitted_system(self) -> Path:
        return self.summaries / "fitted_system.yaml"

    @property
    def recommendations(self) -> Path:
        return self.summaries / "recommendations.csv"

    @property
    def health(self) -> Path:
        return self.root / "health"

    @property
    def private(self) -> Path:
        return self.root / ".workflow"

    @property
    def state(self) -> Path:
        return self.private / "state.json"

    @property
    def earlier_keys(self) -> Path:
        return self.private / "earlier_keys.json"

    @property
    def packed_figures(self) -> Path:
        """A copy for `snakemake --report`. Snakemake deletes a rule's folder whole, so it gets one of its own."""
        return self.private / "figures"

    @property
    def cancel_request(self) -> Path:
        return self.private / "cancel"

    def gpu_summary(self, experiment: str, gpus: int | str) -> Path:
        return self.summaries / experiment / f"{gpus}_GPUS" / f"{gpus}_GPUS_summary_results.csv"

    def network_job(self, gpus: int | str) -> Path:
        return self.root / "network_bench" / f"{gpus}_gpus"

    def network_table(self, gpus: int | str) -> Path:
        return self.root / "network_bench" / f"network_{gpus}_gpus.csv"

    def network_log(self, gpus: int | str) -> Path:
        return self.root / "network_bench" / f"log_{gpus}_gpus.out"

    def matmul_job(self, dtype: str) -> Path:
        return self.root / "device_bench" / f"matmul_{dtype}"

    def trial(self, experiment: str, run_name: str) -> Path:
        return self.root / experiment / "trials" / run_name

    def parity(self, experiment: str) -> Path:
        return self.summaries / experiment / "parity.csv"

    def limits(self, experiment: str) -> Path:
        return self.summaries / experiment / "longest.csv"

    def layer_costs(self, name: str) -> Path:
        return self.root / "layer_costs" / name

    def study(self, name: str) -> Path:
        return self.root / "studies" / name

    def job_folders(self) -> list[Path]:
        """Every folder with an attempt, whether or not the plan still holds it."""
        records = (record for pattern in ("*/*", "*/*/*") for record in self.root.glob(f"{pattern}/attempt.json"))
        return sorted(record.parent for record in records)

    def read_state(self) -> Row:
        """A damaged file is rebuilt. The digest is lost with it, so the sweep is planned again and repeats nothing."""
        try:
            state: Row = json.loads(self.state.read_bytes())
        except FileNotFoundError:
            return {}
        except ValueError:
            state = {}
        if not (isinstance(state, dict) and state):
            return self._rebuilt_state()
        check_format(state, self.state)
        return state

    def _rebuilt_state(self) -> Row:
        attempts = [attempt for folder in self.job_folders() if (attempt := read_attempt(folder)) and attempt.scheduler]
        plans = sorted(self.private.glob("rounds-*"), key=lambda folder: folder.stat().st_mtime)
        state = {"scheduler": max(attempts, key=lambda attempt: attempt.submitted_at).scheduler} if attempts else {}
        return state | ({"rounds": plans[-1].name} if plans else {})

    def read_plan(self) -> dict[Run, Row]:
        """The runs so far. The tables of the rounds hold them too, and make up for a plan.csv that was cut."""
        rounds = (self.private / self.read_state().get("rounds", "none")).glob("round_*.csv")
        planned: dict[Run, Row] = {}
        for path in sorted(rounds, key=lambda path: (len(path.name), path.name)):
            with contextlib.suppress(InputError):
                planned |= read_planned(path)
        try:
            return planned | read_planned(self.plan)
        except InputError:
            if not planned:
                raise
            return planned

    def update_state(self, **values: str) -> None:
        with _STATE_LOCK:
            write_json(self.state, self.read_state() | values | {"format_version": FORMAT_VERSION})

    def read_config(self) -> "Config":
        # pydantic takes longer to load than a run takes to parse, and parsing needs no config.
        from meshsweep.spec.settings.config import Config

        if not self.config.exists():
            raise InputError(f"{self.root}: no sweep has been planned here; name its results folder")
        try:
            return Config.stored(yaml.safe_load(self.config.read_bytes()) | {"results": str(self.root)})
        except (InputError, yaml.YAMLError, TypeError) as error:
            cause = error if isinstance(error, InputError) else "the file is damaged"
            raise InputError(f"{self.config}: {cause}; the command that started the sweep writes it again") from None


def read_planned(path: Path) -> dict[Run, Row]:
    try:
        if path.exists() and not path.read_bytes().endswith(b"\n"):
            raise ValueError("it is cut short")
        return {Run.from_row(row): row for row in read_own_csv(path)}
    except ValueError as error:
        raise InputError(f"{path}: {error}; the command that started the sweep writes it again") from None
