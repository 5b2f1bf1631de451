"""The results tree and the summaries of Hugging Face's bench_cluster."""

import contextlib
import re
from pathlib import Path

from meshsweep.errors import InputError
from meshsweep.importing.logs import NO_ENDING, read_log, timing
from meshsweep.logs.logged_parameters import parameter_doubt
from meshsweep.spec.run import Row
from meshsweep.spec.settings.yaml_file import read_mapping
from meshsweep.spec.status import STATUSES
from meshsweep.table.spreadsheet import read_sheet
from meshsweep.text import read_text
from meshsweep.trainers.logged_settings import layout_in_name
from meshsweep.trainers.nanotron.settings import settings_in_config

TELLTALES = ("run_name", "forward", "backward")
_COUNTS = ("nnodes", "dp", "tp", "pp", "batch_accumulation_per_replica", "micro_batch_size")
_SUMMARY: dict[str, type] = {
    **dict.fromkeys(("model", "run_name", "status", "forward", "backward"), str),
    **dict.fromkeys(_COUNTS, int),
    **dict.fromkeys(("tok/s/gpu", "mfu"), float),
}
_METRICS = {
    "elapsed_time_per_iteration_ms": ("step_time_s", 1e-3),
    "tokens_per_sec_per_gpu": ("tok/s/gpu", 1),
    "lm_loss": ("loss", 1),
    "grad_norm": ("grad_norm", 1),
    "peak_allocated_MiB": ("peak_memory_gib", 1 / 1024),
}
_UNIT_MS = {"h": 3.6e6, "m": 6e4, "min": 6e4, "s": 1e3, "ms": 1.0, "ns": 1e-6}


def milliseconds(text: str) -> float | None:
    """From text such as `1s 12ms 345μs`. An unknown unit is microseconds, whose letter is often garbled."""
    parts = re.findall(r"(\d+(?:\.\d+)?) ?([^\d\s.-]+)", text)
    return round(sum(float(value) * _UNIT_MS.get(unit, 1e-3) for value, unit in parts), 6) if parts else None


def _passes(old: Row) -> Row:
    return {f"{name}_ms": milliseconds(old.get(name, "")) for name in ("forward", "backward")}


def _status(word: str) -> Row:
    status = word.strip().lower()
    return {"status": status if status in STATUSES else "fail"}


def read_summary(path: Path, text: str) -> list[Row]:
    rows = []
    for old in read_sheet(path, _SUMMARY, text).checked().rows:
        row = {
            name: old[name] for name in ("model", "run_name", *_COUNTS, "tok/s/gpu", "mfu") if old.get(name, -1) != -1
        }
        row = layout_in_name(old.get("run_name", "")) | row | _status(old.get("status", "")) | _passes(old)
        rows.append(row | {"trainer": "nanotron", "peak_source": "imported" if "mfu" in row else None})
    return [{name: value for name, value in row.items() if value is not None} for row in rows]


def _latest(folder: Path, pattern: str) -> Path | None:
    """The file of the highest job id."""
    files = [path for path in folder.glob(pattern) if path.stat().st_size]
    return max(files, key=lambda path: (len(path.name), path.name), default=None)


def _job_id(path: Path | None) -> int:
    found = re.search(r"_(\d+)", path.name) if path else None
    return int(found[1]) if found else 0


def _timing_in(metrics: Path) -> Row:
    sheet = read_sheet(metrics, dict.fromkeys((*_METRICS, "iteration"), float))
    steps = [step for index, step in enumerate(sheet.rows) if index not in sheet.problems]
    row = timing(
        [
            {new: step[name] * factor for name, (new, factor) in _METRICS.items() if step.get(name, -1) > 0}
            for step in steps
        ]
    )
    return row | {"tok/s/gpu": row.pop("logged_tok/s/gpu", None) or row.get("tok/s/gpu")} if row else {}


def read_run_folder(folder: Path) -> Row:
    row = layout_in_name(folder.name) | {"run_name": folder.name, "trainer": "nanotron"}
    row["model"] = folder.absolute().parents[1].name if folder.absolute().parent.name.endswith("_GPUS") else None
    row |= settings_in_config(read_mapping(folder / "config.yaml")) if (folder / "config.yaml").exists() else {}
    row |= _status(read_text(folder / "status.txt", limit_mib=1))
    log = _latest(folder, "log*.out")
    logged = (log and read_log(log)) or {}
    # bench_cluster leaves a job that hit its time limit running, and takes an illegal access for out of memory.
    has_ending = "status" in logged and not logged.get("evidence", "").startswith(NO_ENDING)
    if row["status"] != "completed" and (logged.get("cause") or (row["status"] == "running" and has_ending)):
        row |= {name: logged.get(name) for name in ("status", "cause", "evidence")}
    if row["status"] == "completed":
        row |= {
            name: logged[name] for name in ("step_time_s", "step_time_spread", "tok/s/gpu", "loss") if name in logged
        }
    if log and (doubt := parameter_doubt(log, row)):
        row["doubt"] = doubt
    metrics, profile = _latest(folder, "log_metrics*.csv"), _latest(folder, "profiler.csv")
    row["job_id"] = max((_job_id(path) for path in (log, metrics)), default=0) or None
    # The metrics may be those of an earlier job. Neither file is needed, so one that cannot be read is passed over.
    if metrics and row["status"] == "completed" and _job_id(metrics) in (0, row["job_id"]):
        with contextlib.suppress(InputError):
            row |= _timing_in(metrics)
    with contextlib.suppress(InputError):
        profiled = read_sheet(profile, {"forward": str, "backward": str}).rows if profile else []
        row |= _passes(profiled[0]) if profiled else {}
    row["job_id"] = row["job_id"] and str(row["job_id"])
    return {name: value for name, value in row.items() if value is not None}
