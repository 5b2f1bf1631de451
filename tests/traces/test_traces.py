import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import rows_in

from meshsweep.errors import InputError
from meshsweep.traces import events as trace_events
from meshsweep.traces.breakdown import breakdown, read_trace
from meshsweep.traces.ranks import per_step, read_ranks

NAMES = {
    "compute": ("kernel", "gemm"),
    "talk": ("kernel", "ncclDevKernel_AllGather_RING"),
    "copy": ("gpu_memcpy", "Memcpy HtoD"),
}


def event(category, name, start, duration, **arguments):
    return {"ph": "X", "cat": category, "name": name, "ts": start, "dur": duration, "args": arguments}


def saved(path, events, **more):
    path.write_text(json.dumps({"traceEvents": events, **more}))
    return path


def test_real_traces(data, project):
    expected = rows_in((data / "traces/expected.csv").read_text())
    found = project.table("parse", "trace", data / "traces")
    for wanted in expected:
        (row,) = (row for row in found if f"/{wanted['folder']}/" in row["file"] and row["rank"] == wanted["rank"])
        for name in ("idle_us", "compute_us", "non_compute_us", "span_us", "overlap_pct"):
            assert float(row[name]) == pytest.approx(float(wanted[name]), rel=0.005, abs=0.006)


@given(
    st.lists(st.tuples(st.sampled_from(list(NAMES)), st.integers(0, 200), st.integers(1, 40)), min_size=1, max_size=30),
    st.integers(200, 3000),
)
def test_a_breakdown_agrees_with_counting_microseconds_however_the_file_is_cut(tmp_path_factory, kernels, piece_bytes):
    # The arguments hold what a careless cut would take for the end of an event.
    events = [event(*NAMES[kind], start, length, shapes=[{"a": "}, {"}, {"b": 1}]) for kind, start, length in kernels]
    events += [event("gpu_user_annotation", "step", 0, 900), event("cuda_sync", "Stream Sync", 0, 900)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(trace_events, "PIECE_BYTES", piece_bytes)
        row = breakdown(
            read_trace(saved(tmp_path_factory.mktemp("trace") / "t.json", events, distributedInfo={"rank": 5}))
        )
    busy = {
        kind: {us for own, start, length in kernels if own == kind for us in range(start, start + length)}
        for kind in NAMES
    }
    active = set().union(*busy.values())
    assert (row["rank"], row["span_us"], row["compute_us"]) == (5, max(active) + 1 - min(active), len(busy["compute"]))
    assert (row["non_compute_us"], row["idle_us"]) == (len(active - busy["compute"]), row["span_us"] - len(active))
    assert row["overlap_pct"] == (
        pytest.approx(100 * len(busy["talk"] & busy["compute"]) / len(busy["talk"]), abs=1e-3) if busy["talk"] else None
    )


def test_a_kernel_belongs_to_the_phase_that_launched_it(tmp_path):
    events = [event("user_annotation", "forward", 0, 10), event("user_annotation", "backward", 10, 10)]
    events += [event("cuda_runtime", "cudaLaunchKernel", start, 1, correlation=start) for start in (5, 15)]
    events += [event("kernel", "gemm", 12, 30, correlation=5), event("kernel", "gemm", 42, 70, correlation=15)]
    row = breakdown(read_trace(saved(tmp_path / "t.json", events)))
    assert (row["forward_us"], row["backward_us"], row["top_kernels"]) == (30, 70, "gemm (100 us)")


def test_the_straggler_and_a_rank_without_communication(tmp_path):
    paths = [
        saved(
            tmp_path / f"rank-{rank}.json",
            [event(*NAMES["compute"], 0, 100 - waited), *[event(*NAMES["talk"], 100 - waited, waited)] * bool(waited)],
        )
        for rank, waited in enumerate((50, 5, 0))
    ]
    warnings = []
    assert [row.get("straggler") for row in read_ranks(paths, warnings.append, pytest.fail)] == [False, True, None]
    assert "rank-2.json" in warnings[0] and "no communication" in warnings[0]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "empty"),
        ("step 1", "not JSON"),
        ('{"a": 1}', "traceEvents"),
        ('{"traceEvents": [{"ph": "X"', "cut short"),
        ('{"traceEvents": [{"args": {"x": ' + "[" * 200_000, "nested"),
    ],
    ids=lambda value: value[:12],
)
def test_a_bad_trace_is_named(tmp_path, text, words):
    (tmp_path / "t.json").write_text(text)
    with pytest.raises(InputError, match=f"t.json: .*{words}"):
        read_trace(tmp_path / "t.json")


def test_deepep_kernels_are_the_expert_exchange_unless_a_mark_says_otherwise(tmp_path):
    kernels = {
        "void deep_ep::intranode::notify_dispatch<8>(int const*)": 5,
        "void deep_ep::intranode::dispatch<8, 768>(int4*)": 20,
        "void hybrid_ep::combine_kernel<256>(hybrid_ep::dispatch_state)": 40,
        "void my_dispatch_gemm()": 80,
    }
    events = [event("kernel", name, 100 * time, time, correlation=time) for name, time in kernels.items()]
    row = breakdown(read_trace(saved(tmp_path / "t.json", events)))
    assert (row["dispatch_us"], row["combine_us"], row["all_to_all_us"]) == (25, 40, 65)
    events += [event("user_annotation", "backward", 0, 20), event("user_annotation", "dispatch", 2, 8)]
    events += [event("cuda_runtime", "cudaLaunchKernel", start, 1, correlation=to) for start, to in ((3, 40), (15, 80))]
    row = breakdown(read_trace(saved(tmp_path / "t.json", events)))
    assert (row["dispatch_us"], row.get("combine_us"), row["all_to_all_us"], row["backward_us"]) == (65, None, 65, 120)


def test_the_exchange_of_a_cpu_rank_has_columns_only_where_it_is_marked(project):
    events = [event("user_annotation", "forward", 0, 9000), event("cpu_op", "aten::mm", 0, 1000)]
    events += [event("cpu_op", "dispatch", 0, 500), event("user_annotation", "dispatch_layout", 0, 500)]
    (row,) = project.table("parse", "trace", saved(project.folder / "t.json", events))
    assert not {"dispatch_us", "combine_us"} & set(row)
    marks = (("dispatch", 1000, 1000), ("combine", 3000, 4000), ("dispatch", 7000, 2000))
    path = saved(project.folder / "t.json", events + [event("user_annotation", *mark) for mark in marks])
    (row,) = project.table("parse", "trace", path)
    assert [float(row[f"{name}_us"]) for name in ("forward", "dispatch", "combine")] == [9000, 3000, 4000]
    assert {"dispatch_ms": 1.5, "combine_ms": 2}.items() <= per_step(breakdown(read_trace(path)), steps=2).items()
