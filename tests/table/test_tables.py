"""Run tables as people save them, older results, and comparisons."""

import csv
import io
import os
from collections import Counter

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from meshsweep.errors import InputError
from meshsweep.importing.sources import import_rows, raise_it
from meshsweep.spec.layout import Layout
from meshsweep.spec.models.families import PRESETS
from meshsweep.spec.run import Run
from meshsweep.spec.settings.system import load_system
from meshsweep.spec.tables.csv_files import write_run_table
from meshsweep.table.run_table import completed, read_run_table


def row_of(step_time_s, status="completed", **layout):
    row = Run(PRESETS["llama-8B"], Layout(**layout), 4096, model="é, the 8B").to_row()
    return row | {"status": status, "step_time_s": step_time_s, "step_time_spread": 0.01, "note": "=kept"}


def through_a_spreadsheet(text, delimiter, has_title, is_upper, has_points, encoding):
    def cell(value):
        number = value.replace(".", "", 1).isdigit()
        value = f"{value}.0" if has_points and value.isdigit() else value
        return (
            value.replace(".", ",")
            if number and delimiter == ";"
            else value.upper()
            if value in ("True", "False")
            else value
        )

    header, *rows = csv.reader(io.StringIO(text))
    saved = io.StringIO()
    title = [["Our runs, March", *[""] * (len(header) - 1)], []] * has_title
    names = [name.upper() if is_upper and name != "note" else name for name in header]
    csv.writer(saved, delimiter=delimiter).writerows(
        [*title, names, *([cell(value) for value in row] for row in rows), [""] * len(header)]
    )
    return saved.getvalue().encode(encoding)


@given(
    st.lists(st.floats(0.001, 5000), min_size=1, max_size=4),
    st.sampled_from(",;\t"),
    st.booleans(),
    st.booleans(),
    st.booleans(),
    st.sampled_from(["utf-8-sig", "utf-16", "cp1252"]),
)
@pytest.mark.slow
def test_a_table_that_went_through_a_spreadsheet(
    tmp_path_factory, times_s, delimiter, has_title, is_upper, has_points, encoding
):
    folder = tmp_path_factory.mktemp("table")
    write_run_table(folder / "clean.csv", [row_of(round(time_s, 3), dp=8) for time_s in times_s])
    (folder / "saved.csv").write_bytes(
        through_a_spreadsheet((folder / "clean.csv").read_text(), delimiter, has_title, is_upper, has_points, encoding)
    )
    clean, saved = (read_run_table(folder / name).checked().rows for name in ("clean.csv", "saved.csv"))
    assert [row | {"run_name": ""} for row in saved] == [row | {"run_name": ""} for row in clean]
    assert (clean[0]["note"], type(saved[0]["dp"])) == ("=kept", int)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"", "empty"),
        (b"PK\x03\x04\x00\x00", "a workbook; save it as CSV"),
        (b"hello,world\n1,2\n", "no header"),
        (b"dp,tp,DP\n1,2,3\n", "dp is there twice"),
        (b"dp,tp\n1,2\n1.5,2\n", "line 3: dp: expected a whole number"),
        (b"dp,tp,status\n1,2,done\n", "line 2: status: done is unknown"),
        (b"dp,tp,pp\n1,2,1\n1,2", "line 3: it has 2 cells"),
        (b"dp;step_time_s\n1;1.425\n", "line 2: step_time_s: .* cannot stand for thousands"),
        (b"dp,format_version\n1,99\n", "newer meshsweep"),
    ],
)
def test_a_bad_table_is_named_with_its_place(tmp_path, content, words):
    (tmp_path / "runs.csv").write_bytes(content)
    with pytest.raises(InputError, match=f"runs.csv: .*{words}"):
        read_run_table(tmp_path / "runs.csv").checked()


def test_the_playbook_s_own_file(data):
    rows = import_rows(data / "runs/playbook-original.csv", None, raise_it)
    assert Counter(row["status"] for row in rows) == {"completed": 1117, "oom": 1559, "fail": 314}
    assert all(
        row["model_tflops"] == pytest.approx(row["reported_tflops"], rel=0.002, abs=0.01)
        for row in rows
        if "reported_tflops" in row
    )
    assert not any("peak_memory_gib" in row for row in rows)
    assert sum("pipeline bug" in row.get("doubt", "") for row in rows if row["status"] == "completed") == 314
    cleaned = {Run.from_row(row).identity for row in read_run_table(data / "runs/playbook-h100.csv").rows}
    assert cleaned <= {Run.from_row(row).identity for row in rows}


def test_a_megatron_log_gives_the_rate_that_it_reports(data):
    (row,) = import_rows(data / "logs/primus-2025-rocm-8gpu.log", None, raise_it)
    assert (row["gpus"], row["model_tflops"]) == (8, pytest.approx(507.8, rel=0.005))


def test_a_bench_cluster_tree(tmp_path):
    root = tmp_path / "llama-1B" / "8_GPUS"
    sizes = {
        "num_hidden_layers": 24,
        "hidden_size": 2048,
        "num_attention_heads": 32,
        "intermediate_size": 4096,
        "vocab_size": 50257,
    }
    config = {"model": {"model_config": sizes}, "parallelism": {"dp": 2, "tp": 4, "pp": 1}}
    config["tokens"] = {"sequence_length": 4096, "micro_batch_size": 2, "batch_accumulation_per_replica": 16}
    steps = "".join(f"{step},{ms},2048\n" for step, ms in enumerate((9000, 2000, 2100, 1900), 1))
    files = {
        "dp-2_tp-4_pp-1_mbz-2/config.yaml": yaml.safe_dump(config),
        "dp-2_tp-4_pp-1_mbz-2/status.txt": "completed",
        "dp-2_tp-4_pp-1_mbz-2/log_metrics_77.csv": f"iteration,elapsed_time_per_iteration_ms,peak_allocated_MiB\n{steps}",
        "dp-2_tp-4_pp-1_mbz-2/profiler.csv": "forward,backward\n12ms 345μs,1s 2ms\n",
        "dp-8_tp-1_pp-1_mbz-1/status.txt": "running",
        "dp-8_tp-1_pp-1_mbz-1/log.out": "*** JOB 5 ON n CANCELLED AT 2024-07-01T00:00:00 DUE TO TIME LIMIT ***\n",
        "8_GPUS_summary_results.csv": "model,run_name,status,nnodes,dp,tp,pp,micro_batch_size,tok/s/gpu,mfu,forward,backward\n"
        "llama-1B,dp-2_tp-4_pp-1_mbz-2,completed,1,2,4,1,2,1,1,-1,-1\nllama-1B,dp-1_tp-8_pp-1_mbz-4,oom,1,1,8,1,4,-1,-1,-1,-1\n",
    }
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    timed, killed, summarised = import_rows(tmp_path, None, raise_it)
    expected = {
        "model": "llama-1B",
        "step_time_s": 2.0,
        "tok/s/gpu": 16384,
        "peak_memory_gib": 2,
        "forward_ms": 12.345,
        "backward_ms": 1002,
    }
    assert {name: timed[name] for name in expected} == expected
    assert (killed["status"], killed["cause"], killed["gpus"]) == ("timeout", "time_limit", 8)
    assert (summarised["status"], summarised["tp"], "tok/s/gpu" in summarised, summarised["imported"]) == (
        "oom",
        8,
        False,
        True,
    )


@pytest.mark.slow
def test_compare_gates_on_what_got_worse_beyond_noise(project):
    old = [row_of(1.0, dp=dp) | {"device_name": "old card"} for dp in (1, 2, 4, 8, 16)]
    new = [
        row_of(1.02, dp=1),
        row_of(1.1, dp=2),
        row_of(0.8, dp=4),
        row_of(None, "oom", dp=8),
        row_of(1.1, dp=16) | {"step_time_spread": 0.2},
    ]
    for name, rows in (
        ("old.csv", old),
        ("new.csv", new),
        ("better.csv", new[:1] + new[2:3]),
        ("other.csv", [row_of(1.0, tp=2)]),
    ):
        write_run_table(project.folder / name, rows)
    done = project.meshsweep("compare", "old.csv", "new.csv", code=1)
    assert [line.split(",")[0] for line in done.stdout.splitlines()] == ["change", "broken", "slower", "faster"]
    assert "device_name: old card -> (not recorded)" in done.stderr
    assert [row["change"] for row in project.table("compare", "old.csv", "better.csv")] == ["faster"]
    assert "share no measured run" in project.meshsweep("compare", "old.csv", "other.csv", code=2).stderr


@pytest.mark.slow
def test_output_goes_through_a_link_or_a_pipe_and_never_over_the_input(project):
    write_run_table(project.folder / "runs.csv", [row_of(1.0)])
    link, pipe = project.folder / "link.csv", project.folder / "pipe"
    link.symlink_to("target.csv")
    os.mkfifo(pipe)
    with os.fdopen(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        for output in (link, pipe):
            project.meshsweep("import", "runs.csv", "-o", output)
        assert reader.read() == (project.folder / "target.csv").read_bytes()
    assert link.is_symlink() and pipe.is_fifo()
    refused = project.meshsweep("calibrate", "runs.csv", "--system", "h200", "-o", "runs.csv", code=2)
    assert "would replace" in refused.stderr


def test_a_job_s_two_logs_are_one_run_with_the_batch_that_it_logged(project):
    arguments = {"num_layers": 2, "hidden_size": 64, "num_attention_heads": 4, "ffn_hidden_size": 256, "num_experts": 8}
    arguments |= {"padded_vocab_size": 512, "seq_length": 100, "data_parallel_size": 2, "micro_batch_size": 1}
    lines = [f"  {name} ........ {value}" for name, value in (arguments | {"global_batch_size": 64}).items()]
    lines += [f" iteration {n}/ 9 | elapsed time per iteration (ms): 500.0 | global batch size: 4 |" for n in (1, 2, 3)]
    (project.folder / "job.o12").write_text("\n".join([*lines, ""]))
    (project.folder / "job.e12").write_text("RuntimeError: CUDA error: out of memory\n")
    (project.folder / "other.err").touch()
    (row,) = project.table("import", ".")
    assert (row["status"], row["tok/s/gpu"]) == ("oom", "400.0")
    assert "experts" in row["doubt"]


def test_tables_of_nothing_but_layouts_and_step_times_are_compared(project):
    for name, time_s in (("old", 1), ("new", 2)):
        (project.folder / f"{name}.csv").write_text(f"dp,seq_len,step_time_s\n2,8,{time_s}\n2,16,5\nTotal,24,6\n")
    assert [row["change_pct"] for row in project.table("compare", "old.csv", "new.csv", code=1)] == ["-50.0"]


def test_a_row_that_contradicts_its_batch_has_a_doubt():
    row = row_of(1.0)
    assert "doubt" not in completed(row)
    assert "its global batch is not" in completed(row | {"global_batch_size": 512})["doubt"]


def test_a_rows_own_peak_is_not_called_the_systems():
    system = load_system({"peak_tflops": 100})
    assert completed(row_of(1.0), system)["peak_source"] == "system"
    assert "peak_source" not in completed(row_of(1.0) | {"peak_tflops": 5}, system)
