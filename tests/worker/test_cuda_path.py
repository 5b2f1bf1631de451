"""What only a GPU runs, as far as a CPU can check it."""

import os
import pickle
import subprocess
import sys
import threading
from dataclasses import replace

import pytest
import torch
from ranks import on_ranks
from torch._subclasses.fake_tensor import FakeTensorMode
from training import groups_of_transfers, make_run, recorded_collective, scanned_sizes

from meshsweep.results.words import closing_words
from meshsweep.worker.devices import kernels
from meshsweep.worker.nodes import flight_recorder
from meshsweep.worker.nodes.environment import allocator_default


@pytest.mark.slow
@pytest.mark.parametrize(("pp", "schedule"), [(3, "interleaved"), (4, "zero_bubble"), (2, "interleaved")])
def test_a_looped_pipeline_has_a_group_for_each_link(pp, schedule):
    run = make_run("llama", pp=pp, pp_schedule=schedule, virtual_stages=2)
    layout = replace(run.layout, batch_accumulation_per_replica=pp)
    run = replace(run, shape=replace(run.shape, num_hidden_layers=8), layout=layout)
    for rank, used in enumerate(on_ranks(pp, groups_of_transfers, run)):
        assert sorted(used.values()) == sorted(sorted((rank, (rank + way) % pp)) for way in (-1, 1))


@pytest.mark.slow
def test_1f1b_stays_on_one_group():
    for used in on_ranks(3, groups_of_transfers, make_run("llama", pp=3)):
        assert list(used.values()) == [[0, 1, 2]]


@pytest.mark.parametrize("backend", ["cudnn", "flash"])
def test_torch_takes_the_arguments_of_the_ring_s_gpu_kernels(backend):
    with FakeTensorMode():
        q, k, v = (
            torch.empty(2, rows, heads, 64, dtype=torch.bfloat16, device="cuda").transpose(1, 2)
            for heads, rows in ((8, 128), (2, 64), (2, 64))
        )
        out, lse, state = kernels.attend_block(q, k, v, False, 0.125, backend)
        gradients = kernels.attend_block_backward((out, q, k, v, out, lse), False, 0.125, state)
    assert (out.shape, lse.shape, lse.dtype) == (q.shape, q.shape[:3], torch.float32)
    assert [gradient.shape for gradient in gradients] == [q.shape, k.shape, v.shape]


def test_torch_takes_the_arguments_of_the_gpu_s_window_kernel():
    with FakeTensorMode():
        q, k = (
            torch.empty(2, rows, heads, 64, dtype=torch.bfloat16, device="cuda") for rows, heads in ((50, 8), (80, 2))
        )
        assert kernels.has_window_kernel(q) and kernels.attend_in_window(q, k, k, 31, 0.125).shape == q.shape


def test_the_allocator_s_segments_grow_unless_the_user_chose():
    assert allocator_default(["PATH"]) == {"PYTORCH_ALLOC_CONF": "expandable_segments:True"}
    assert allocator_default(["PYTORCH_CUDA_ALLOC_CONF"]) == allocator_default(["PYTORCH_ALLOC_CONF"]) == {}


def test_a_run_with_allocator_retries_is_shown_as_such(tmp_path):
    row = make_run("llama").to_row() | {"status": "completed", "step_time_s": 1.0, "tok/s/gpu": 184.0}
    assert "retries" not in closing_words([row | {"alloc_retries": 0}], tmp_path)
    assert "slowed by 3 allocator retries" in closing_words([row | {"alloc_retries": 3}], tmp_path)


def test_each_rank_s_share_of_a_collective_is_a_multiple_of_16_bytes():
    assert on_ranks(3, scanned_sizes, (8, 1000, 4096))[0] == [48, 960, 4080]


def test_a_hung_rank_is_asked_for_its_collective(tmp_path, monkeypatch):
    """The record is gloo's, in the format that NCCL shares. A thread answers as torch's monitor would."""
    record = pickle.loads(on_ranks(2, recorded_collective)[0])
    hung = record["entries"][-1] | {"retired": False}
    finished_send = hung | {"profiling_name": "nccl:send 0->1", "is_p2p": True}
    record["entries"] = [finished_send, hung | {"profiling_name": "nccl:coalesced", "retired": True}, hung]
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "environ", dict(os.environ))
    with flight_recorder.listening():
        os.mkfifo(pipe := os.environ["TORCH_NCCL_DEBUG_INFO_PIPE_FILE"] + "5.pipe")
        with os.fdopen(os.open(pipe, os.O_RDWR), "rb", buffering=0) as requests:
            dump = tmp_path / f"{flight_recorder.DUMP_PREFIX}5"
            threading.Thread(target=lambda: requests.read(1) and dump.write_bytes(pickle.dumps(record))).start()
            found = flight_recorder.pending_collectives([4, 5])
    assert list(found) == [5] and "all_reduce" in found[5] and "[[7]]" in found[5]


def selftest(*arguments, before=""):
    program = f"{before}\nfrom meshsweep.worker.selftest.runner import main\nmain()"
    return subprocess.run(
        [sys.executable, "-c", program, "--device", "cpu", *arguments], capture_output=True, text=True
    )


@pytest.mark.slow
def test_the_selftest_notices_a_wrong_kernel_and_a_crash_and_goes_on():
    faults = """
import os
from meshsweep.worker.devices import kernels
from meshsweep.worker.training.optimizer import Optimizer
add_product = kernels.add_product
kernels.add_product = lambda total, left, right, overwrites: add_product(total, left, right, True)
Optimizer.step = lambda optimizer: os.abort()
"""
    done = selftest("gpt in bf16", "optimizer", "attention with flash", before=faults)
    assert done.returncode == 1
    assert [line.split("  ")[0] for line in done.stdout.splitlines() if "FAILED" in line] == [
        "gpt in bf16",
        "optimizer",
    ]
    assert "1 ok, 0 skipped, 2 failed" in done.stdout and "says nothing about a GPU" in done.stdout
