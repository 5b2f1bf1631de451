"""The days, money and energy of a whole training, from one speed and the figures that the system states."""

import math
import warnings

from meshsweep.errors import InputWarning
from meshsweep.spec.run import Row
from meshsweep.spec.settings.system import System

COST_COLUMNS: dict[str, type] = dict.fromkeys(
    (
        *("days_to_train", "gpu_hours_to_train", "checkpoint_interval_min", "goodput", "days_with_restarts"),
        *("cost_to_train", "energy_mwh"),
    ),
    float,
)
# Past this many failures in one checkpoint or restart, a job makes no progress worth a figure.
_MAX_FAILURES = 20
_NO_PROGRESS = "Failures come faster than a checkpoint and a restart, so this training would never end."
_WITH_REAL_ROUTER = "The experts were timed under forced balance; the days add a real router's predicted slowdown."


def checkpointing(mtbf_s: float, checkpoint_s: float, restart_s: float) -> tuple[float, float]:
    """The best time between checkpoints, and the share of all time that then goes to work which is kept.

    Failures are independent, and may also strike a checkpoint or a restart (Daly, 2006).
    """
    from scipy.special import lambertw

    ratio = checkpoint_s / mtbf_s
    # Lambert's function loses its digits near the branch point, where Young's square root is exact enough.
    interval = math.sqrt(2 * ratio) if ratio < 1e-10 else 1 + lambertw(-math.exp(-ratio - 1)).real
    return interval * mtbf_s, interval / math.expm1(interval + ratio) / math.exp(restart_s / mtbf_s)


def unused_figures(system: System) -> str:
    """A sentence, if the system states only some of what restarts take."""
    stated = [name for name in ("gpu_mtbf_hours", "checkpoint_s", "restart_s") if getattr(system, name)]
    missing = [name for name in ("gpu_mtbf_hours", "checkpoint_s") if name not in stated]
    if not (stated and missing):
        return ""
    return f"Restarts are not counted: the system {system.name} has {stated[0]}, but no {' and no '.join(missing)}."


def training_cost(tokens_per_s_per_gpu: float, gpus: int, train_tokens: int | None, system: System) -> Row:
    """The `COST_COLUMNS` whose inputs are known. Money and energy include the time that failures take."""
    if unused := unused_figures(system):
        warnings.warn(unused, InputWarning, stacklevel=1)
    return _cost(tokens_per_s_per_gpu, gpus, train_tokens, system)


def _cost(tokens_per_s_per_gpu: float, gpus: int, train_tokens: int | None, system: System) -> Row:
    row: Row = {}
    if system.gpu_mtbf_hours and system.checkpoint_s:
        mtbf_s, restart_s = system.gpu_mtbf_hours * 3600 / gpus, system.restart_s or 0
        if system.checkpoint_s + restart_s > _MAX_FAILURES * mtbf_s:
            row["goodput"] = 0.0
        else:
            interval_s, row["goodput"] = checkpointing(mtbf_s, system.checkpoint_s, restart_s)
            row["checkpoint_interval_min"] = interval_s / 60
    if not train_tokens:
        return row
    gpu_hours = row["gpu_hours_to_train"] = train_tokens / tokens_per_s_per_gpu / 3600
    row["days_to_train"] = gpu_hours / gpus / 24
    if "goodput" in row:
        if not row["goodput"]:
            return row
        gpu_hours /= row["goodput"]
        row["days_with_restarts"] = gpu_hours / gpus / 24
    if system.gpu_hour_price:
        row["cost_to_train"] = gpu_hours * system.gpu_hour_price
    if system.gpu_power_w:
        row["energy_mwh"] = gpu_hours * system.gpu_power_w / 1e6
    return row


def is_on_system(row: Row, system: System) -> bool:
    """False for a sweep's run that was measured before its config named another system."""
    return bool(row.get("imported")) or row.get("system", system.name) == system.name


def cost_of_run(row: Row, train_tokens: int | None, system: System | None) -> Row:
    """As `training_cost`, at the row's `tok/s/gpu` under a real router, and with a `cost_remark` for a warning."""
    # A GPU's price, power and failures say nothing about CPU ranks.
    if system is None or (system.gpu_model and "cpu" in (row.get("device"), system.device)):
        system = System()
    slowdown = row.get("predicted_natural_slowdown")
    cost = _cost(row["tok/s/gpu"] / (slowdown or 1), row["gpus"], train_tokens, system)
    remarks = [_NO_PROGRESS if cost.get("goodput") == 0 else unused_figures(system)]
    remarks += [_WITH_REAL_ROUTER] if train_tokens and slowdown else []
    return cost | {"train_tokens": train_tokens, "cost_remark": " ".join(filter(None, remarks)) or None}


def days_in_all(cost: Row) -> float:
    """The days to train, with restarts where they are known. Infinite for a training that makes no progress."""
    return math.inf if cost.get("goodput") == 0 else cost.get("days_with_restarts") or cost["days_to_train"]
