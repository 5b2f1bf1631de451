"""Whole jobs of the worker, against what can be counted or timed in another way."""

import gzip
import importlib.util
import json
import time
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from meshsweep.files import MIB
from meshsweep.logs.verdict import read_verdict
from meshsweep.spec.job import Job, Matmul, NetworkScan, Placement, Training
from meshsweep.spec.layer_grid import POINT_COLUMNS, LayerGrid
from meshsweep.spec.tables import measurements
from meshsweep.spec.tables.csv_files import read_own_csv
from meshsweep.traces.kinds import PHASES, Kind, kind_of
from meshsweep.worker.benches import network
from meshsweep.worker.devices import collectives
from meshsweep.worker.devices.device import open_device
from meshsweep.worker.dry.ranks import dry_run
from meshsweep.worker.nodes import flight_recorder
from meshsweep.worker.selftest.support import JOB_LOG, Skipped, one_rank, require, run_job, small_run

# Large enough that a GPU's tensors dwarf the workspaces of its libraries.
_LARGE = {"hidden_size": 2048, "num_attention_heads": 32, "intermediate_size": 8192, "seq_len": 4096}


def _sizes_for(placement: Placement) -> dict[str, Any]:
    """Large sizes for a GPU, and fp32 for a CPU, since many only emulate bf16."""
    return _LARGE if placement.device == "cuda" else {"dtype": "fp32"}


def versions(placement: Placement) -> str:
    device = open_device(placement, 0)
    require(torch.__version__ >= "2.11", f"torch {torch.__version__} is older than 2.11")
    found = {"torch": torch.__version__} | device.library_versions()
    return ", ".join([device.name(), *(f"{name} {version}" for name, version in found.items())])


def _check_trace(path: Path, placement: Placement) -> str:
    """Each phase's mark must hold work that our parser knows: on a GPU, the launch of a kernel."""
    events: dict[Kind, list[Any]] = defaultdict(list)
    for event in json.loads(gzip.decompress(path.read_bytes()))["traceEvents"]:
        events[kind_of(event.get("cat", ""), event.get("name", ""))] += [event] if "dur" in event else []
    work = events[Kind.CPU_OPERATOR]
    if placement.device == "cuda":
        kernels = {event["args"]["correlation"] for event in events[Kind.KERNEL]}
        work = [event for event in events[Kind.LAUNCH] if event["args"].get("correlation") in kernels]
    for phase, kind in PHASES.items():
        spans = [(mark["ts"], mark["ts"] + mark["dur"]) for mark in events[kind]]
        require(any(start <= event["ts"] < end for event in work for start, end in spans), f"{phase} holds no work")
    if not all(map(importlib.util.find_spec, ("numpy", "msgspec"))):
        return f"{len(work)} events in known phases; adding up their times needs NumPy and msgspec"
    from meshsweep.traces.breakdown import breakdown, read_trace

    row = breakdown(read_trace(path))
    phases_us = sum(row[f"{phase}_us"] for phase in PHASES)
    require(0.7 * row["compute_us"] < phases_us < 1.3 * row["span_us"], f"the phases do not add up: {row}")
    return f"{len(work)} events, of which our parser's phases take {phases_us / 1e3:.1f} ms"


def profiler(placement: Placement) -> str:
    run = small_run("llama", **_sizes_for(placement))
    run_job(Job(placement, Training(run, 4, 1, profiled_steps=1, profiled_ranks=(0,))))
    require(read_verdict(JOB_LOG).status == "completed", "the log is not judged completed")
    *_, step, _ = read_own_csv(Path(measurements.STEPS_FILE), measurements.STEP_COLUMNS)
    if placement.device == "cuda":
        require(step["peak_reserved_gib"] >= step["peak_memory_gib"] > 0, f"the allocator's figures are wrong: {step}")
    return _check_trace(Path(measurements.TRACE_FOLDER, "rank-0.json.gz"), placement)


def out_of_memory(placement: Placement) -> str:
    # On a GPU its attention matrix alone takes 2 TiB.
    sizes = {"seq_len": 2**19} if placement.device == "cuda" else {"dtype": "fp32"}
    limited = replace(placement, memory_gib=None if placement.device == "cuda" else 0.01)
    run_job(Job(limited, Training(small_run("llama", attention="plain", **sizes), 2, 1)), must_succeed=False)
    verdict = read_verdict(JOB_LOG)
    require(verdict.cause == "device_oom", f"it is judged {verdict.cause}: {verdict.evidence}")
    return f"judged device_oom: {verdict.evidence.partition('OutOfMemoryError: ')[2][:50]}"


def matmul_bench(placement: Placement) -> str:
    run_job(Job(placement, matmul=Matmul("bf16" if placement.device == "cuda" else "fp32")))
    last = read_own_csv(Path(measurements.MATMUL_FILE), measurements.MATMUL_COLUMNS)[-1]
    factor = torch.randn(last["size"], last["size"], device=open_device(placement, 0).torch_device)
    factor, times_s = factor.bfloat16() if placement.device == "cuda" else factor, []
    for _ in range(10):
        started = time.perf_counter()
        (factor @ factor)[0, 0].item()
        times_s.append(time.perf_counter() - started)
    plain_tflops = 2 * last["size"] ** 3 / min(times_s) / 1e12
    found = f"{last['tflops']:.3g} TFLOP/s, and {plain_tflops:.3g} in a plain loop"
    # A bench that failed to wait for the device would be off a hundredfold.
    require(0.2 < last["tflops"] / plain_tflops < 5, found)
    return found


def layer_bench(placement: Placement) -> str:
    sizes = _sizes_for(placement)
    hidden = sizes.get("hidden_size", 256)
    run = small_run("gpt", **sizes | {"intermediate_size": 4 * hidden, "num_key_value_heads": hidden // 64})
    run_job(Job(placement, layers=LayerGrid(run, (2,), (run.seq_len,), (), ("none",), 2, 2, ".", timed_s=0.05)))
    rows = [row for row in read_own_csv(Path("tp1_group0.csv"), POINT_COLUMNS) if row["status"] != "running"]
    require({row["status"] for row in rows} == {"completed"}, f"not every point completed: {rows}")
    layer = next(row for row in rows if row["part"] == "layer")
    # A GPT layer keeps 16 tensors of the hidden size for each token.
    counted_mib = 16 * 2 * run.seq_len * hidden * (2 if run.dtype == "bf16" else 4) / MIB
    found = f"a layer stores {layer['stored_mib']:.1f} MiB, and {counted_mib:.1f} by count"
    require(abs(layer["stored_mib"] / counted_mib - 1) < 0.1, found)
    return found


def collectives_of_one_rank(placement: Placement) -> str:
    device, is_cpu = one_rank(placement), placement.device == "cpu"
    group = collectives.own_group([[0]])
    # gloo cannot send to itself.
    names = [name for name in network.TRIALS if not (is_cpu and name == "sendrecv")]
    # The small size is replayed from a CUDA graph.
    for count in (1024, 2 * MIB):
        for name in names:
            ring = network.Ring(group, device.torch_device, count)
            row = network.measure_collective(name, ring, NetworkScan((), (), 3, 1), device)
            require(not row["wrong"], f"{name} gave {row['wrong']} wrong values")
    require(collectives.from_every_rank({"a": [1.5]}) == [{"a": [1.5]}], "plain data changed on its way")
    backend = dist.get_backend()
    dist.destroy_process_group()
    return f"{len(names)} collectives of {backend} give the right values"


def flight_record(placement: Placement) -> str:
    if placement.device == "cpu":
        raise Skipped("only NCCL listens for the request")
    with flight_recorder.listening():
        one_rank(placement).barrier()
        # torch opens the pipe from a thread of its own.
        time.sleep(2)
        found = flight_recorder.pending_collectives([0])
    require(found, "the rank wrote no record when it was asked, so a hang will show only Python's stack")
    return f"rank 0 {found[0]}"


def trial(placement: Placement, **layout: Any) -> str:
    """The allocator's peak, against the count of a dry run on fake tensors."""
    columns = {"num_hidden_layers": 4, "num_key_value_heads": 4, "batch_accumulation_per_replica": 4}
    run = small_run("llama", **columns | _sizes_for(placement) | layout)
    counted = dry_run(run)
    require("dry_run_error" not in counted, counted.get("dry_run_error", ""))
    run_job(Job(placement, trial=run))
    (row,) = read_own_csv(Path(measurements.TRIAL_FILE), measurements.TRIAL_COLUMNS)
    require("dry_run_error" not in row, row.get("dry_run_error", ""))
    found = f"{row['dry_run_memory_gib']:.3g} GiB, and {counted['dry_run_memory_gib']:.3g} on fake tensors"
    require(abs(row["dry_run_memory_gib"] / counted["dry_run_memory_gib"] - 1) < 0.15, found)
    return found
