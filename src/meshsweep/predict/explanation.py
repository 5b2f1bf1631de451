"""One prediction, term by term."""

import numpy as np

from meshsweep.files import GIB, MIB
from meshsweep.predict.layer_memory import LayerMemory
from meshsweep.predict.layer_time import LayerTimes
from meshsweep.predict.layers import kinds_of
from meshsweep.predict.machine import missing_for_time
from meshsweep.predict.memory import KINDS
from meshsweep.predict.network import near_ranks
from meshsweep.predict.prediction import Measured, machine_for, predict
from meshsweep.predict.runs import as_arrays
from meshsweep.predict.step_time import TERMS
from meshsweep.spec.models.blocks import mtp_blocks, named_blocks
from meshsweep.spec.models.operations import Adapter
from meshsweep.spec.run import Row, Run
from meshsweep.spec.settings.system import System

EXPLANATION_COLUMNS = ("quantity", "term", "value", "unit", "share_pct", "meaning")


def _rows(quantity: str, unit: str, values: dict[str, float], meanings: dict[str, str]) -> list[Row]:
    total = sum(values.values())
    return [
        dict(
            zip(
                EXPLANATION_COLUMNS, (quantity, name, value, unit, 100 * value / total, meanings.get(name)), strict=True
            )
        )
        for name, value in (values | {"total": total}).items()
        if value
    ]


def explain(run: Run, system: System, measured: Measured | None = None) -> list[Row]:
    found = predict([run], system, measured([run]) if measured else {})
    times_s = {name: float(value[0]) for name, value in found.terms_s.items()}
    memory_gib = {name: float(value[0]) / GIB for name, value in found.memory_bytes.items()}
    has_time = not missing_for_time(system, run.precision) or times_s["measured_layers"]
    meanings = TERMS | {"correction": "what calibration learned beyond the physical model"}
    rows = _rows("step_time", "s", times_s, meanings) if has_time else []
    rows += _rows("memory", "GiB", memory_gib, KINDS)
    capacity_gib = machine_for(system, [run]).capacity_bytes / GIB
    if not np.isnan(capacity_gib):
        device = {"tensors": sum(memory_gib.values())}
        device["overhead"] = float(found.used_bytes[0]) / GIB - device["tensors"]
        device["free"] = capacity_gib - sum(device.values())
        meanings = {
            "overhead": "the CUDA context, NCCL's buffers and fragmentation",
            "free": "below zero, it does not fit",
        }
        rows += _rows("device", "GiB", device, meanings)
    if offloaded_gib := float(found.host_bytes[0]) / GIB:
        rows += _rows("host", "GiB", {"offloaded": offloaded_gib}, {"offloaded": "by all the GPUs of a node"})
    return rows


OPERATION_COLUMNS = (
    *("layer", "layers", "operation", "gflops", "weights", "kept_mib"),
    *("forward_ms", "backward_ms", "recomputed_share"),
)


def list_operations(run: Run, system: System) -> list[Row]:
    """The operations of each kind of layer, on one rank and for one micro-batch."""
    runs, machine = as_arrays([run], system), machine_for(system, [run])
    times, memory = LayerTimes(runs, machine, near_ranks(runs, machine)), LayerMemory(runs, machine.is_cpu)
    names = {block: name for name, block in named_blocks(run.shape).items()}
    names |= dict.fromkeys(mtp_blocks(run.shape), "mtp_layer")
    has_time, rows = not missing_for_time(system, run.precision), []
    for kind, parts in runs.operations(machine.is_cpu).items():
        operations = [operation for part in parts for operation in part]
        kept = [elements for part in parts for elements, _ in memory.kept_and_dropped(part)]
        for operation, selected, elements in zip(operations, times.selective_shares(kind), kept, strict=True):
            figures = {
                "gflops": operation.flops / 1e9,
                "weights": runs.local_weights(operation.weights),
                **({"weights": operation.parameters} if isinstance(operation, Adapter) else {}),
                "kept_mib": elements * runs.dtype_bytes / MIB,
                "recomputed_share": runs.is_full + runs.is_selective * selected,
            }
            for way, column in enumerate(("forward_ms", "backward_ms") if has_time else ()):
                figures[column] = 1e3 * sum(pair[way] for pair in times.of(operation).values())
            row = {"layer": names[kinds_of(run.shape)[kind]], "layers": int(runs.layers[kind].count)}
            rows.append(
                row | {"operation": operation.name} | {k: np.asarray(v, float).item() for k, v in figures.items()}
            )
    return rows
