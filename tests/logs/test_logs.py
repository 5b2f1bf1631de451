import gzip

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import rows_in

from meshsweep import streams
from meshsweep.errors import InputError
from meshsweep.logs.nccl_tests import read_network
from meshsweep.logs.steps import read_steps
from meshsweep.logs.verdict import read_verdict

LINES = {
    "megatron": " iteration {step:8}/     100 | consumed samples: 8 | elapsed time per iteration (ms): {ms}.0/7.0 | lm loss: {loss:E} |",
    "nanotron": "[INFO|DP=0|PP=1|TP=0|n]: iteration: {step} / 100 | time_per_iteration_ms: {ms} | lm_loss: {loss} | grad_norm: 2.4",
    "torchtitan": "INFO - \x1b[31mstep: {step:2}  \x1b[38;2;1;2;3mloss: {loss:8.4f}  memory: 1.5GiB(2%)  tps: {ms:,}  mfu: N/A\x1b[0m",
}
# What CUDA says after a kernel has given up.
NO_STEP = "srun: error: Unable to create step for job 8: "
TRAP = "RuntimeError: CUDA error: unspecified launch failure"


def written(folder, content):
    (folder / "log").write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder / "log"


def test_real_logs(data):
    for expected in rows_in((data / "logs/expected.csv").read_text()):
        path = data / "logs" / expected["file"]
        rows = list(read_steps(path))
        assert (len(rows), rows[-1]["step"], rows[-1]["trainer"]) == (
            int(expected["rows"]),
            int(expected["last_step"]),
            expected["trainer"],
        )
        for name in ("step_time_s", "tok/s/gpu", "loss"):
            assert rows[-1].get(name) == (
                pytest.approx(float(expected[f"last_{name}"])) if expected[f"last_{name}"] else None
            )
        # One of these jobs really was cancelled.
        assert read_verdict(path).cause in ("", "cancelled")


def test_real_failures(data, project):
    expected = rows_in((data / "failures/expected.csv").read_text())
    found = project.table(
        "parse", "verdict", "gone.log", *(data / "failures" / row["file"] for row in expected), code=2
    )
    assert [(row["status"], row["cause"]) for row in found] == [(row["status"], row["cause"]) for row in expected]
    assert all(row["evidence"] for row in found)


@given(
    st.sampled_from(list(LINES)),
    st.lists(st.tuples(st.integers(1, 99_999), st.integers(1, 999)), min_size=3, max_size=12),
    st.sampled_from([[""], ["[rank0]:", "[rank1]:"], [" 3: ", "12: "], ["", ""]]),
    st.sampled_from(["\n", "\r\n"]),
    st.booleans(),
    st.integers(1, 3),
    st.floats(0, 0.9),
)
def test_steps_survive_what_logs_go_through(tmp_path_factory, dialect, steps, ranks, newline, is_gzipped, runs, cut):
    lines = [
        rank + LINES[dialect].format(step=step, ms=ms, loss=loss / 8)
        for step, (ms, loss) in enumerate(steps, 1)
        for rank in ranks
    ]
    last = LINES[dialect].format(step=99, ms=123, loss=1.0)
    content = b"\xff\xfa noise\n" + (newline.join([*lines * runs, ""]) + last[: int(cut * len(last))]).encode()
    rows = list(read_steps(written(tmp_path_factory.mktemp("log"), gzip.compress(content) if is_gzipped else content)))
    speeds = [row["tok/s/gpu"] if dialect == "torchtitan" else row["step_time_s"] * 1e3 for row in rows]
    assert speeds == pytest.approx([ms for ms, _ in steps] * runs)
    assert [row["loss"] for row in rows] == [loss / 8 for _, loss in steps] * runs
    assert rows[-1]["run"] == runs


def test_nanotron_s_suffixes_and_memory(tmp_path):
    text = "x:  Memory usage: 9120.50MiB. Peak allocated: 2048.00MiB. Peak reserved: 3000MiB\n"
    text += (
        "x: iteration: 7 / 7 | elapsed_time_per_iteration_ms: 3.41K | tokens_per_sec_per_gpu: 38.4K | lm_loss: 9.71\n"
    )
    (row,) = read_steps(written(tmp_path, text))
    assert (row["step_time_s"], row["tok/s/gpu"], row["peak_memory_gib"]) == (3.41, 38400, 2)
    assert read_verdict(tmp_path / "log").status == "completed"


@pytest.mark.parametrize(
    ("cause", "text"),
    [
        (
            "cancelled",
            "slurmstepd: error: *** JOB 8 ON n1 CANCELLED AT 2026-01-01T09:40:05 ***\nsrun: error: Task launch for StepId=8.0 failed on node n1: Job credential revoked",
        ),
        ("cancelled", f"{NO_STEP}Job/step already completing or completed\n*** JOB 8 ON n1 CANCELLED AT 2026 ***"),
        ("preempted", f"{NO_STEP}Job/step already completing or completed\nCANCELLED AT 2026 DUE TO PREEMPTION ***"),
        ("error", f"{NO_STEP}More processors requested than permitted"),
        ("collective_timeout", f"Warning: DeepEP timeout for dispatch receive, rank 3\n{TRAP}"),
        ("collective_timeout", f"CUDASymmetricMemory::barrier: rank 0 failed to send signal to rank 1\n{TRAP}"),
        ("error", f"Assertion failed: csrc/kernels/internode.cu:500, condition: num_topk <= 32\n{TRAP}"),
        ("network_error", f"NCCL WARN NET/IB/GIN: Got completion from peer n2 with status=12\n{TRAP}"),
        ("host_oom", "NCCL WARN Cuda failure 'out of memory'\nNCCL WARN Failed to CUDA host alloc 1024 bytes"),
        ("host_oom", "NCCL WARN Failed to malloc 1024 bytes\nDistBackendError: NCCL error: unhandled system error"),
        ("preempted", "[NeMo I 10:00:00 preemption:67] Preemption detected, saving checkpoint and exiting"),
        ("cancelled", "[INFO] [launch.py:325:sigkill_handler] Main process received SIGTERM, exiting"),
        ("", "failed to allocate 71.25GiB (76504104960 bytes) from device: CUDA_ERROR_OUT_OF_MEMORY: out of memory"),
        ("device_oom", "torch.OutOfMemoryError: HIP out of memory. Tried to allocate 2 GiB"),
        (
            "device_oom",
            "DistBackendError: NCCL error in: x.cpp:1, unhandled cuda error\nLast error:\nFailed to CUDA calloc 6291456 bytes",
        ),
        ("device_oom", "[0] include/alloc.h:178 NCCL WARN Cuda failure 2 'out of memory'"),
        ("device_oom", "RuntimeError: Connection closed by peer\nRuntimeError: CUDA error: out of memory"),
        ("device_oom", "RuntimeError: CUDA error: out of memory\n[x] Training completed"),
        ("host_oom", "srun: error: n1: task 0: Killed\nslurmstepd: error: Detected 1 oom_kill event in StepId=5.0."),
        ("host_oom", "=>> PBS: job killed: mem 5000kb exceeded limit 4000kb"),
        (
            "time_limit",
            "SignalException: Process 9 got signal: 15\n*** JOB 5 ON n1 CANCELLED AT 2025-01-01T00:00:00 DUE TO TIME LIMIT ***",
        ),
        ("time_limit", "=>> PBS: job killed: walltime 3610 exceeded limit 3600"),
        ("hang", "[n1] meshsweep: hang: no step ended for 600 s"),
        (
            "collective_timeout",
            "Watchdog caught collective operation timeout: WorkNCCL\nRuntimeError: CUDA error: out of memory",
        ),
        ("node_failure", "*** JOB 5 ON n1 CANCELLED AT 2025-01-01T00:00:00 DUE TO NODE FAILURE, SEE SLURMCTLD LOG ***"),
        ("device_error", "Memory access fault by GPU node-4 (Agent handle: 0x55) on address 0x7f"),
        ("device_error", "NVRM: Xid (PCI:0000:3b:00): 79, GPU has fallen off the bus"),
        ("network_error", "NCCL WARN NET/IB : Got completion from peer 10.0.0.1<3> with error 12, opcode 0"),
        ("preempted", "*** JOB 5 ON n1 CANCELLED AT 2025-01-01T00:00:00 DUE TO PREEMPTION ***"),
        ("cancelled", "*** JOB 5 ON n1 CANCELLED AT 2025-01-01T00:00:00 ***"),
        ("rejected", "sbatch: error: Batch job submission failed: Invalid qos specification"),
        ("error", "KeyError: 'lr'\n*** STEP 5.0 ON n1 CANCELLED AT 2025-01-01T00:00:00 ***"),
        ("error", "mpiexec noticed that process rank 3 with PID 0 on node n2 exited on signal 11"),
        (
            "",
            "  distributed_timeout_minutes ........ 10\n    raise OutOfMemoryError: x\nUserWarning: CUDA out of memory may follow",
        ),
        (
            "device_oom",
            "[W socket.cpp:4] [c10d] The server socket has failed to listen (Address already in use).\nRuntimeError: CUDA driver error: out of memory",
        ),
        ("device_oom", "ImportError: no apex\ntorch.OutOfMemoryError: CUDA out of memory."),
        (
            "time_limit",
            "job: line 2: module: command not found\n*** JOB 5 ON n1 CANCELLED AT 2025 DUE TO TIME LIMIT ***",
        ),
        ("host_oom", "RuntimeError: DataLoader worker (pid 1) is killed by signal: Killed.\nDetected 1 oom_kill event"),
        ("host_oom", "terminate called after throwing an instance of 'std::bad_alloc'"),
        ("cancelled", "*** JOB 5 ON n1 CANCELLED AT 2025 ***\nRuntimeError: Connection closed by peer"),
        ("cancelled", "KeyboardInterrupt"),
        ("node_failure", "ORTE has lost communication with a remote daemon."),
        ("network_error", "ncclRemoteError: A call failed\nFatal Python error: Aborted"),
        ("host_oom", "Could not start the loader: [Errno 12] Cannot allocate memory"),
        ("host_oom", "[ERROR] ['python', 'train.py'] exits with return code = -9"),
        ("device_error", "cudaGetDeviceCount returned Error 802: system not yet initialized"),
        ("device_error", "Unable to determine the device handle for GPU 0000:01:00.0: GPU is lost."),
        ("error", "srun: fatal: SLURM_MEM_PER_CPU and SLURM_MEM_PER_NODE are mutually exclusive."),
        ("error", "cp: /dev/shm/x: No space left on device"),
        ("rejected", "qsub: Unknown queue"),
        ("error", "x3001: rank 3 exited with code 1"),
        ("error", "job: line 2: python: command not found"),
        ("", "Setting NCCL timeout to 1800 s\nXid errors: 0"),
        ("", "ImportError: no apex\nstep:  1  loss: 2.0  tps: 5  mfu: N/A"),
    ],
)
def test_the_spellings_of_each_cause(tmp_path, cause, text):
    assert read_verdict(written(tmp_path, f"starting\n{text}\n")).cause == cause


def test_a_log_that_was_emptied_under_its_job(tmp_path):
    assert read_verdict(written(tmp_path, b"\0" * 5000 + b"CUDA out of memory.\n")).cause == "device_oom"


@given(st.binary(max_size=300), st.booleans())
def test_any_bytes_give_a_result_or_a_message(tmp_path_factory, content, looks_gzipped):
    path = written(tmp_path_factory.mktemp("log"), b"\x1f\x8b" * looks_gzipped + content)
    for read in (read_verdict, read_network, lambda path: list(read_steps(path))):
        try:
            assert read(path).cause == ""
        except InputError as error:
            assert str(path) in str(error)


def test_a_gzip_bomb_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(streams, "FREE_EXPANSION_BYTES", 2**20)
    with pytest.raises(InputError, match="expands past the limit"):
        read_verdict(written(tmp_path, gzip.compress(b"a" * 2**27)))


def test_real_nccl_tests(data):
    counts = {
        path.name: len(read_network(path)) for path in (data / "nccl-tests").iterdir() if "failed" not in path.name
    }
    assert sorted(counts.values()) == [29, 34, 34, 50, 50]
    last = read_network(data / "nccl-tests/old-a100x8-allreduce.log")[-1]
    assert [last[name] for name in ("collective", "ranks", "bytes", "time_us", "busbw_gbs")] == [
        "all_reduce",
        8,
        2**33,
        63896,
        235.26,
    ]
    with pytest.raises(InputError, match=r"the test failed \(network_error\)"):
        read_network(data / "nccl-tests/v2.17-failed-network-error.log")


def test_a_test_that_does_not_name_itself_is_known_by_its_ratio(tmp_path):
    head = "# nThread 1 nGpus 4\n" + "".join(
        f"#   Rank  {rank} Pid 1 on a device  {rank} [0x00] X\n" for rank in range(4)
    )
    for bus, collective in (("15.00", "all_reduce"), ("7.50", "reduce_scatter")):
        (row,) = read_network(
            written(tmp_path, f"{head} 1024 256 float sum 0.10 10.00 {bus} 0e+00 0.2 5.00 1.0 0e+00\n")
        )
        assert (row["collective"], row["time_us"], row["scope"]) == (collective, 0.1, "intra_node")


def test_lines_that_are_joined_cut_or_from_a_restart(tmp_path):
    def line(step, ms):
        return LINES["megatron"].format(step=step, ms=ms, loss=2.0)

    cut = line(40, 123456)[: line(40, 123456).index("456")]
    text = "\n".join([line(10, 1000), line(20, 2000) + line(30, 3000), line(20, 4000), cut, ""])
    found = [(row["run"], row["step"], row["step_time_s"]) for row in read_steps(written(tmp_path, text))]
    assert found == [(1, 10, 1), (1, 20, 2), (1, 30, 3), (2, 20, 4)]
