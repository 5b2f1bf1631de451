"""The result columns of one run, from its folder as it is now."""

import json
import time
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from meshsweep.logs.timing import summarize_steps
from meshsweep.results.attempt import (
    ARCHIVE_FOLDER,
    CONFIG_FILE,
    LOG_FILE,
    RESULT_FILE,
    Attempt,
    read_attempt,
    read_exit,
    read_status,
)
from meshsweep.results.tree import Tree
from meshsweep.spec.job import Hardware, is_gpu_model, read_training
from meshsweep.spec.run import BUILT_IN_TRAINER, Row, Run, rates
from meshsweep.spec.soundness import join_doubts, with_doubt
from meshsweep.spec.tables.columns import RESULT
from meshsweep.spec.tables.csv_files import read_own_csv, write_run_table
from meshsweep.spec.tables.measurements import (
    ENVIRONMENT_FILE,
    MATMUL_COLUMNS,
    MATMUL_FILE,
    PROFILE_COLUMNS,
    PROFILE_FILE,
    STEP_COLUMNS,
    STEPS_FILE,
    TRIAL_COLUMNS,
    TRIAL_FILE,
)

if TYPE_CHECKING:
    from meshsweep.spec.settings.system import System


def status_row(folder: Path, gpus: int, attempt: Attempt | None = None) -> Row:
    """The status of any job, and what it has cost. `attempt` saves reading it again."""
    attempt = attempt or read_attempt(folder) or Attempt("")
    verdict, spent_s = attempt.verdict, attempt.spent_s
    status = verdict.status if verdict else read_status(folder) or "init"
    if attempt.is_open:
        # The judge's patterns take a while to compile, and a run that has ended needs none of them.
        from meshsweep.results.judge import Ending, judge

        noted = read_exit(folder)
        spent_s += (noted.ended_at or time.time()) - noted.started_at if noted.started_at else 0
        verdict = judge(folder, Ending()) if noted.code is not None else None
        verdict = attempt.interim or verdict
    return {
        "status": status,
        **(vars(verdict) if verdict else {}),
        "attempts": attempt.number - (not attempt.token and status != "fail"),
        "job_id": attempt.job_id,
        "gpu_hours": spent_s * gpus / 3600,
    }


def read_environment(folder: Path) -> Row:
    try:
        return dict(json.loads((folder / ENVIRONMENT_FILE).read_bytes()))
    except (FileNotFoundError, ValueError, TypeError):
        return {}


def read_steps(folder: Path) -> list[Row]:
    return read_own_csv(folder / STEPS_FILE, STEP_COLUMNS)


def outcome(tree: Tree, run: Run, system: "System") -> Row:
    """`system` stands in where the attempt has no record of its hardware."""
    return _outcome(tree, run, system.hardware())


def write_result(folder: Path, hardware: Hardware) -> Row:
    """The run's row, which needs nothing from the plan. Its table of steps is made again if that is not whole."""
    training = read_training(folder / CONFIG_FILE)
    is_completed = status_row(folder, 1)["status"] == "completed"
    if not (folder / STEPS_FILE).exists() or (is_completed and len(read_steps(folder)) < training.steps):
        from meshsweep.results.harvest import write_steps_from_log

        write_steps_from_log(folder, training)
    # A user may have renamed the experiment and its folder since.
    run = replace(training.run, experiment=folder.parents[1].name)
    row = run.to_row() | _outcome(Tree(folder.parents[2]), run, hardware)
    write_run_table(folder / RESULT_FILE, [row])
    return row


def provenance(folder: Path, attempt: Attempt | None) -> Row:
    """Where and when the job ran."""
    environment, started_at = read_environment(folder), read_exit(folder).started_at
    row: Row = {name: environment[name] for name in ("device", "device_name", "rehearsal") if name in environment}
    if attempt and attempt.hardware:
        row |= {"system": attempt.hardware.system, "partition": attempt.hardware.partition}
    started = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(started_at)) if started_at else None
    return row | {"hosts": " ".join(environment.get("hosts", ())), "started_at": started}


def _outcome(tree: Tree, run: Run, hardware: Hardware) -> Row:
    folder = tree.root / run.folder
    environment, attempt = read_environment(folder), read_attempt(folder) or Attempt("")
    hardware = attempt.hardware or hardware
    row = _with_trial(status_row(folder, run.layout.gpus, attempt), tree.trial(run.experiment, run.name))
    row |= provenance(folder, attempt)
    row["capacity_gib"] = environment.get("capacity_gib") or hardware.memory_gib
    steps = read_steps(folder)
    if row["status"] != "completed" or not (timing := summarize_steps(steps)):
        return row
    peak_tflops, source = _described_peak(run, hardware, row.get("device_name", "")) or _measured_peak(
        tree.matmul_job(run.dtype), row.get("device_name", ""), attempt.submitted_at
    )
    row |= timing | rates(run, timing["step_time_s"], peak_tflops) | {"peak_source": source}
    ranks = read_own_csv(folder / PROFILE_FILE, PROFILE_COLUMNS)
    for column in ("forward_ms", "backward_ms", "optimizer_ms", "communication_ms", "dispatch_ms", "combine_ms"):
        row[column] = max((rank[column] for rank in ranks if column in rank), default=None)
    doubts = _missing_steps(folder, steps), row.get("doubt"), environment.get("doubt"), _trainer_doubts(folder, run)
    return with_doubt(row | {"doubt": join_doubts(*doubts)})


def _trainer_doubts(folder: Path, run: Run) -> str:
    # These two have nothing to check, and loading the adapters would double the cost of a run's row.
    if run.trainer in (BUILT_IN_TRAINER, "command"):
        return ""
    from meshsweep.results.trainer_doubts import trainer_doubts

    return trainer_doubts(folder / LOG_FILE, read_training(folder / CONFIG_FILE))


def _missing_steps(folder: Path, steps: list[Row]) -> str:
    training = read_training(folder / CONFIG_FILE)
    # A trainer need not time its first step.
    logged = {step["step"] for step in steps if "step_time_s" in step or step["phase"] != "timed"}
    if logged >= set(range(training.warmup_steps + 1, training.steps + 1)):
        return ""
    from meshsweep.results.harvest import logs_every_nth_step

    return "" if logs_every_nth_step(folder, training) else f"it logged {len(logged)} of its {training.steps} steps"


def _described_peak(run: Run, hardware: Hardware, device_name: str) -> tuple[float | None, str] | None:
    """The system's peak TFLOP/s and its source, if it describes the run's device. None asks for a measured peak."""
    if not (described := hardware.peak_tflops.get(run.precision)):
        return (None, "none: the system gives no peak_tflops.fp8") if run.precision == "fp8" else None
    is_same_device = not device_name or is_gpu_model(hardware.gpu_model, device_name)
    return (described, "system") if is_same_device else (None, f"none: the system describes {hardware.gpu_model}")


def _measured_peak(bench: Path, device_name: str, submitted_at: float) -> tuple[float | None, str]:
    """The peak TFLOP/s of the last matmul bench on such a device before the run, or else of the next one."""
    peaks = {}
    for folder in (bench, *(bench / ARCHIVE_FOLDER).glob("*")):
        measured = [row["tflops"] for row in read_own_csv(folder / MATMUL_FILE, MATMUL_COLUMNS)]
        if measured and read_environment(folder).get("device_name") == device_name:
            peaks[(read_attempt(folder) or Attempt("")).submitted_at] = max(measured)
    if not peaks:
        return None, "none: no matrix multiply was measured on this device"
    return peaks[max((when for when in peaks if when <= submitted_at), default=min(peaks))], "matmul"


def read_trial(folder: Path) -> Row:
    """The `dry_run_*` columns of a trial's folder."""
    if rows := read_own_csv(folder / TRIAL_FILE, TRIAL_COLUMNS):
        return rows[0]
    # Another trainer's trial ends with its error.
    ending = status_row(folder, 1)
    if ending.get("cause") == "device_oom":
        return {"dry_run_fits": False, "dry_run_error": ending.get("evidence")}
    return {}


def _with_trial(row: Row, folder: Path) -> Row:
    if not folder.exists():
        return row
    found = {name: value for name, value in read_trial(folder).items() if name in RESULT}
    return row | found | {"gpu_hours": row["gpu_hours"] + status_row(folder, 1)["gpu_hours"]}
