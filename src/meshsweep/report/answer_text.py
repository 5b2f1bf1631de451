"""The answers of `meshsweep best`, for a terminal."""

from collections.abc import Sequence

from meshsweep.results.words import cost_words, count_words, layout_words, rounded
from meshsweep.search.best import Answer, known_speed, speed_ratio
from meshsweep.spec.layout import TRAINING_AXES
from meshsweep.spec.run import Row, Run
from meshsweep.spec.settings.system import System

_OF_WORKLOAD = {"model": "{}", "seq_len": "sequence {:,}", "global_batch_size": "batch {:,}", "dtype": "{}"}
_OF_WORKLOAD |= {name: f"{name} {{}}" for name in TRAINING_AXES}


def _workload(row: Row, rows: Sequence[Row]) -> str:
    """What sets this row's question apart from the others', besides its system and its GPUs."""
    differing = (name for name in _OF_WORKLOAD if len({other[name] for other in rows}) > 1)
    return ", ".join(_OF_WORKLOAD[name].format(row[name]) for name in differing if row[name] is not None)


def basis_of(system: System) -> str:
    runs = system.calibration.runs
    return f"fitted on {runs} run{'s' * (runs > 1)}" if runs else "from defaults, not fitted to your cluster"


def devices_of(run: Run, system: System) -> str:
    return f"{run.layout.gpus:,} x {system.name}{' (CPU ranks)' if system.device == 'cpu' else ''}"


def title(answer: Answer, winners: Sequence[Row]) -> str:
    run, system = answer.space.start, answer.space.system
    workload = ", ".join(dict.fromkeys(filter(None, [run.model, _workload(answer.ranking[0][1], winners)])))
    return f"{workload} on {devices_of(run, system)} with {run.trainer}. Predictions {basis_of(system)}:"


def costs(answer: Answer, row: Row) -> list[str]:
    tokens, words = answer.space.experiment.train_tokens, cost_words(row)
    return [f"With the first{f', for {count_words(tokens)} tokens' if tokens else ''}: {words}."] if words else []


def _cells(row: Row) -> Row:
    tokens = row["global_batch_tokens"] / row["gpus"]
    slow, fast = (tokens / row[f"predicted_step_time_{end}_s"] for end in ("high", "low"))
    is_measured, mfu = "tok/s/gpu" in row, row.get("mfu_causal") or row.get("predicted_mfu_causal")
    headroom_gib = row.get("predicted_headroom_gib")
    return {
        "#": row["rank"],
        "tok/s/GPU": f"{known_speed(row):,.0f}",
        "predicted range": f"none: {row['origin']}" if is_measured else f"{slow:,.0f} to {fast:,.0f}",
        "causal MFU": f"{mfu:.1f}%" if mfu else "",
        "free": "" if headroom_gib is None else f"{max(headroom_gib, 0):.1f} GiB",
        "fits": "yes" if is_measured else f"{min(row['predicted_fit_chance'], 0.99):.0%}",
        "layout": layout_words(row),
    }


def layouts_table(rows: Sequence[Row]) -> tuple[list[Row], list[str]]:
    cells = [*map(_cells, rows)]
    return cells, list(cells[0])


def winners_table(winners: Sequence[Row]) -> tuple[list[Row], list[str]]:
    cells = [
        {
            **{"system": row["system"], "GPUs": row["gpus"], "workload": _workload(row, winners)},
            "tok/s/GPU": round(known_speed(row)),
            "ratio a GPU": f"{known_speed(row) / known_speed(winners[0]):.2f}",
            "ratio in all": f"{speed_ratio(row, winners[0]):.2f}",
            "fits": _cells(row)["fits"],
            "days": f"{days:,.1f}" if (days := row.get("days_with_restarts") or row.get("days_to_train")) else "",
            "GPU-hours": rounded(row["gpu_hours_to_train"]) if "gpu_hours_to_train" in row else "",
            "cost": f"{row['cost_to_train']:,.0f}" if "cost_to_train" in row else "",
            "origin": row["origin"],
        }
        for row in winners
    ]
    return cells, [name for name in cells[0] if any(row[name] for row in cells)]


def ratios(winners: Sequence[Row]) -> str:
    first, *others = winners

    def name(row: Row) -> str:
        return f"{row['gpus']:,} x {row['system']}" + (f" ({words})" if (words := _workload(row, winners)) else "")

    each = ", ".join(f"{name(row)} {speed_ratio(row, first):.2f}" for row in others)
    return f"The ratio of throughput to that of {name(first)}: {each}."
