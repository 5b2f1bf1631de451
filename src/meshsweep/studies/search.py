"""The best layouts of a study at one GPU count, on each of its systems."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from meshsweep.files import GIB
from meshsweep.predict.machine import Machine
from meshsweep.predict.memory import KINDS, peak_bytes, used_bytes
from meshsweep.predict.step_time import TERMS, crowding, step_terms
from meshsweep.spec.layout import AXES
from meshsweep.spec.models.operations import Values
from meshsweep.spec.run import Row
from meshsweep.spec.settings.study import Strategy, Study
from meshsweep.spec.settings.system import System
from meshsweep.studies.layouts import OTHER_AXES, PLACED, Layouts, layouts_of

_TERMS = [name for name in TERMS if name != "measured_layers"]
_LAYOUT = ("dp", "tp", "tp2", "pp", "micro_batch_size", "zero_stage", "pp_schedule", "virtual_stages", "recompute")
_PLACEMENT = ("fast_tp", "fast_tp2", "fast_dp", "fast_pp")
# Figures that decide only what fits. Systems that differ in nothing else share one evaluation.
_OF_CAPACITY = ("memory_gib", "reserved_gib", "fragmentation", "crowding_slowdown", "crowding_share")


def columns_of(study: Study) -> dict[str, type]:
    figures: tuple[str, ...] = (
        "predicted_step_time_s",
        "predicted_tok/s/gpu",
        "predicted_mfu",
        "predicted_memory_gib",
        "predicted_mfu_causal",
    )
    figures += ("days_to_train", "gpu_hours_to_train")
    return {
        **dict.fromkeys(study.vary, float),
        **{"gpus": int, "strategy": str, "rank": int},
        **{name: str if name in ("pp_schedule", "recompute") else int for name in (*_LAYOUT, *_PLACEMENT)},
        **dict.fromkeys((*figures, *(f"{name}_s" for name in _TERMS), *(f"{name}_gib" for name in KINDS)), float),
        **{name: AXES[name].kind for name in OTHER_AXES},
    }


def _rounded(values: Values) -> list[float]:
    return [float(f"{value:.5g}") for value in values.tolist()]


def _rows(
    study: Study, layouts: Layouts, best: Values, terms: dict[str, Values], memory: dict[str, Values], machine: Machine
) -> list[Row]:
    axes = {name: values[best].astype(int).tolist() for name, values in layouts.columns.items()}
    run, gpus = layouts.workload, axes["dp"][0] * axes["tp"][0] * axes["cp"][0] * axes["pp"][0]
    chosen = [layouts.choices[index] for index in axes["choice"]]
    peak_flops = machine.peak_flops * np.array([1 if each.fp8 == "none" else machine.fp8_speedup for each in chosen])
    time_s: Values = sum(terms.values())
    rate = study.global_batch_size * run.seq_len / time_s / gpus
    figures = {
        "predicted_step_time_s": time_s,
        "predicted_tok/s/gpu": rate,
        "predicted_mfu": 100 * rate * run.flops_per_token() / peak_flops,
        "predicted_mfu_causal": 100 * rate * run.flops_per_token(causal=True) / peak_flops,
        "predicted_memory_gib": sum(values[best] for values in memory.values()) / GIB,
        **{f"{name}_s": terms[name] for name in _TERMS},
        **{f"{name}_gib": values[best] / GIB for name, values in memory.items()},
    }
    if study.train_tokens:
        hours = study.train_tokens / rate / 3600
        figures |= {"gpu_hours_to_train": hours, "days_to_train": hours / gpus / 24}
    columns = {
        "rank": range(1, len(best) + 1),
        **dict(
            zip(_LAYOUT[:6], (axes[name] for name in ("dp", "tp", "cp", "pp", "samples", "zero_stage")), strict=True)
        ),
        "pp_schedule": [study.pp_schedule[index] for index in axes["schedule"]],
        "virtual_stages": axes["virtual"],
        "recompute": [study.recompute[index] for index in axes["recompute"]],
        **{name: axes[f"fast_{axis}"] for name, axis in zip(_PLACEMENT, PLACED, strict=True)},
        **{name: [getattr(each, name) for each in chosen] for name in OTHER_AXES},
        **{name: _rounded(values) for name, values in figures.items()},
    }
    return [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]


def _search(study: Study, system: System, points: Sequence[Row], gpus: int, strategy: Strategy) -> Iterator[Row]:
    @functools.lru_cache(maxsize=1)
    def laid_out(fast_domain: int) -> tuple[Layouts, dict[str, Values]] | None:
        layouts = layouts_of(study, gpus, strategy, fast_domain, system)
        return (layouts, peak_bytes(layouts.runs, Machine.of(system, study.dtype))) if layouts else None

    groups: dict[tuple[float, ...], list[Row]] = {}
    for point in sorted(points, key=lambda point: point.get("fast_domain", 0)):
        groups.setdefault(tuple(value for name, value in point.items() if name not in _OF_CAPACITY), []).append(point)
    for group in groups.values():
        machines = [Machine.of(study.varied(system, point), study.dtype) for point in group]
        found = laid_out(int(machines[0].fast_domain))
        if found:
            layouts, memory = found
            used = [used_bytes(memory, machine, layouts.runs) for machine in machines]
            possible = np.flatnonzero(
                np.any([used_by_run <= m.capacity_bytes for used_by_run, m in zip(used, machines, strict=True)], 0)
            )
            runs = layouts.runs[possible]
            roomy = step_terms(runs, replace(machines[0], capacity_bytes=np.inf), 0.0)
            roomy = {name: np.broadcast_to(values, len(possible)) for name, values in roomy.items()}
            roomy_s = sum(roomy.values())
        for index, (point, machine) in enumerate(zip(group, machines, strict=True)):
            label = point | {"gpus": gpus, "strategy": strategy}
            fitting = np.flatnonzero(used[index][possible] <= machine.capacity_bytes) if found else np.array([], int)
            if not len(fitting):
                # A row without a rank says that nothing fits.
                yield label
                continue
            crowding_s = roomy_s * crowding(runs, machine, used[index][possible])
            time_s = (roomy_s + crowding_s)[fitting]
            few = (
                np.argpartition(time_s, study.keep)[: study.keep]
                if len(time_s) > study.keep
                else np.arange(len(time_s))
            )
            best = fitting[few[np.argsort(time_s[few], kind="stable")]]
            terms = {name: values[best] for name, values in (roomy | {"crowding": crowding_s}).items()}
            yield from (label | row for row in _rows(study, layouts, possible[best], terms, memory, machine))


def best_layouts(study: Study, system: System, points: Sequence[Row], gpus: int) -> Iterator[Row]:
    # SUMMA has no form for routed experts.
    for strategy in (each for each in study.strategies if each != "2d" or not study.model.shape.num_experts):
        yield from _search(study, system, points, gpus, strategy)
