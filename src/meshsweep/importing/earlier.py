"""Runs that an experiment's `earlier_results` already hold."""

import contextlib
from pathlib import Path

from meshsweep.errors import InputError
from meshsweep.importing.sources import import_rows, raise_it
from meshsweep.spec.layout import Layout
from meshsweep.spec.records import from_plain
from meshsweep.spec.run import Row, Run
from meshsweep.spec.settings.config import Config
from meshsweep.spec.soundness import doubt_of
from meshsweep.spec.status import is_device_oom
from meshsweep.spec.tables.columns import RESULT

_NOT_CARRIED = ("attempts", "fallback_of", "repeat", "parity", "parity_error", "parity_reference")


class Earlier:
    def __init__(self, config: Config) -> None:
        self._by_identity: dict[tuple[object, ...], Row] = {}
        self.results: dict[Run, Row] = {}
        for name, experiment in config.experiments.items():
            for path in experiment.earlier_results:
                try:
                    rows = import_rows(Path(path), None, raise_it)
                except InputError as error:
                    raise InputError(f"experiments.{name}.earlier_results: {error}") from None
                for row in rows:
                    # A CPU rehearsal must not spare a run on GPUs.
                    if _is_a_result(row) and row.get("device", config.system.device) == config.system.device:
                        self._add(name, row)

    def _add(self, experiment: str, row: Row) -> None:
        # A summary of bench_cluster has no shape, so its model is known by name.
        key: tuple[object, ...] = (
            experiment,
            row.get("model"),
            row.get("trainer"),
            from_plain(Layout, row).collapsed_for(bool(row.get("num_experts"))),
        )
        with contextlib.suppress(ValueError):
            run = Run.from_row(row)
            key = (experiment, *run.identity)
            self.results[run] = row
        if row["status"] == "completed" or key not in self._by_identity:
            self._by_identity[key] = row

    def result_of(self, run: Run) -> Row:
        """The result columns of this run, or none."""
        keys = (run.experiment, *run.identity), (run.experiment, run.model, run.trainer, run.layout)
        row = next((self._by_identity[key] for key in keys if key in self._by_identity and not run.repeat), {})
        result = {name: row[name] for name in RESULT if name in row and name not in _NOT_CARRIED}
        return result | ({"cause": row.get("cause", "device_oom")} if row.get("status") == "oom" else {})


def _is_a_result(row: Row) -> bool:
    is_out_of_memory = is_device_oom(row)
    is_timed = row.get("status") == "completed" and bool(row.get("tok/s/gpu"))
    return (is_out_of_memory or is_timed) and not doubt_of(row) and row.get("parity") != "mismatch"
