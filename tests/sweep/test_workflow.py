"""The workflow on this machine."""

import json
import signal
import statistics
import sys

import pytest
from support import IS_FIRST_ATTEMPT, ROOT, native, rows_in, scripted, wait_for

from meshsweep.spec.tables.csv_files import read_own_csv
from meshsweep.spec.tables.measurements import NETWORK_COLUMNS, STEP_COLUMNS

pytestmark = pytest.mark.slow
OUT_OF_MEMORY = "echo 'torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB'; exit 1"


def test_the_demo_ends_with_its_answer(demo):
    rows = demo.summary()
    assert len(rows) >= 12
    assert {row["gpus"] for row in rows} == {1, 2, 4}
    assert {(row["status"], row.get("cause")) for row in rows} == {("completed", None), ("oom", "device_oom")}
    for gpus in (1, 2, 4):
        own = read_own_csv(demo.results / "demo" / f"{gpus}_GPUS" / f"{gpus}_GPUS_summary_results.csv")
        assert own == [row for row in rows if row["gpus"] == gpus]
        assert max(own, key=lambda row: row.get("tok/s/gpu", 0))["run_name"] in demo.output.stdout
    assert str(demo.results / "report.html") in demo.output.stdout


def test_the_demo_s_figures_follow_from_its_steps(demo):
    for row in (row for row in demo.summary() if row["status"] == "completed"):
        folder = demo.results / "demo" / f"{row['gpus']}_GPUS" / row["run_name"]
        steps = read_own_csv(folder / "log_metrics.csv", STEP_COLUMNS)
        assert [step["phase"] for step in steps] == ["warmup", "timed", "timed", "timed", "profiled"]
        assert row["step_time_s"] == statistics.median(step["step_time_s"] for step in steps[1:4])
        assert row["tok/s/gpu"] == pytest.approx(1024 / row["step_time_s"] / row["gpus"])
        assert row["mfu"] == pytest.approx(100 * row["model_tflops"] / row["peak_tflops"])
        assert (row["peak_source"], row["device"]) == ("matmul", "cpu")
        assert row["parity"] in ("reference", "match")
        assert row["forward_ms"] > 0 and row["backward_ms"] > 0
        assert (row["communication_ms"] > 0) == (row["gpus"] > 1)
        assert row["predicted_memory_gib"] == pytest.approx(row["peak_memory_gib"], rel=0.05)
        assert row["peak_memory_gib"] <= 0.012
        assert json.loads((folder / "environment.json").read_text())["versions"]["torch"]


def test_the_demo_s_network_bench(demo):
    rows = read_own_csv(demo.results / "network_bench" / "network_4_gpus.csv", NETWORK_COLUMNS)
    factors = {
        "all_reduce": 1.5,
        "all_gather": 0.75,
        "reduce_scatter": 0.75,
        "all_to_all": 0.75,
        "broadcast": 1,
        "sendrecv": 1,
    }
    assert {row["collective"] for row in rows} == set(factors)
    for row in rows:
        assert row["busbw_gbs"] == pytest.approx(row["bytes"] / row["time_us"] / 1e3 * factors[row["collective"]])
        assert row["wrong"] == 0


def test_a_second_invocation_does_nothing(demo):
    assert "Nothing to be done" in demo.call("snakemake", "--config", f"results={demo.results}", cwd=ROOT).stderr


def test_the_demo_in_weights_and_biases(demo):
    demo.env["WANDB_ERROR_REPORTING"] = "false"
    demo.meshsweep("wandb", "--offline")
    files = list(demo.results.glob("wandb/offline-run-*/*.wandb"))
    assert len(files) == len(demo.summary())
    content = b"".join(file.read_bytes() for file in files)
    assert all(row["run_name"].encode() in content for row in demo.summary())
    assert b"step/loss" in content


def test_only_what_is_new_or_changed_is_run(project):
    def started():
        return {folder.name: (folder / "exit.txt").read_text() for folder in project.folders()}

    project.configure({"a": scripted(micro_batch_size=[1, 2])})
    assert project.run("-n").stdout.count("rule train:") == 2
    project.measure()
    first = started()
    project.configure({"a": scripted(micro_batch_size=[1, 2, 4])}, cluster={"hang_timeout_s": 99})
    # Snakemake's own records are gone, and it is told to redo everything.
    (project.folder / ".snakemake").rename(project.folder / "forgotten")
    project.run("--forceall")
    assert len(started()) == 3
    assert started().items() > first.items()
    assert [row["step_time_s"] for row in project.summary()] == [0.15, 0.25, 0.45]

    project.configure({"a": scripted(micro_batch_size=[1, 2, 4], seed=1)})
    project.measure()
    assert not started().items() & first.items()
    assert {row["attempts"] for row in project.summary()} == {2}
    assert {name: (project.results / "a/1_GPUS" / name / "attempts/1/exit.txt").read_text() for name in first} == first


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL], ids=lambda number: number.name)
def test_an_interrupted_sweep_leaves_no_rank_and_goes_on(project, number):
    project.configure(
        {
            "first": scripted(),
            "second": scripted(f"{IS_FIRST_ATTEMPT} && cd {{run_dir}} && echo step 1 took 9 && sleep 300", gpus=2),
        }
    )
    workflow = project.start()
    (folder,) = wait_for(lambda: project.running("second"))
    wait_for(lambda: "took 9" in (folder / "log.out").read_text())
    workflow.send_signal(number)
    workflow.wait(30)
    wait_for(lambda: not project.workers(), timeout_s=10)
    assert (folder / "status.txt").read_text() == "fail\n"
    said = (project.folder / "workflow.log").read_text()
    assert ("the same command goes on" in said) == (number != signal.SIGKILL) and "Traceback" not in said
    project.measure()
    assert [(row["status"], row["attempts"], row["step_time_s"]) for row in project.summary()] == [
        ("completed", 1, 0.15),
        ("completed", 2, 0.15),
    ]


def test_failures_are_rows_and_only_they_are_retried(project):
    raising = f"{IS_FIRST_ATTEMPT} && exec {sys.executable} -c 'int(\"=cmd\")'"
    too_large = scripted(f"if [ {{micro_batch_size}} -ge 4 ]; then {OUT_OF_MEMORY}; fi", micro_batch_size=[4, 8])
    project.configure({"error": scripted(raising), "silent": scripted("exit 0"), "oom": too_large, "fine": scripted()})
    assert "2 completed" in project.run().stdout
    rows = project.by_experiment()
    assert (rows["error"]["cause"], rows["error"]["attempts"]) == ("error", 1)
    assert "ValueError: invalid literal" in rows["error"]["evidence"]
    assert "no step" in rows["silent"]["evidence"]
    by_size = {row["micro_batch_size"]: row for row in project.summary() if row["experiment"] == "oom"}
    assert {size: row["status"] for size, row in by_size.items()} == {2: "completed", 4: "oom", 8: "skipped"}
    assert by_size[2]["fallback_of"] == by_size[4]["run_name"]
    assert by_size[4]["run_name"] in by_size[8]["evidence"]
    assert {(row["status"], row["runs"]) for row in project.table("status")} == {
        ("completed", "2"),
        ("fail", "2"),
        ("oom", "1"),
        ("skipped", "1"),
    }
    assert len(project.meshsweep("status", "--logs", "fail").stdout.splitlines()) == 2

    project.meshsweep("retry")
    assert {row["experiment"] for row in project.summary() if row["attempts"] == 2} == {"error", "silent"}
    assert project.by_experiment()["error"]["status"] == "completed"
    project.meshsweep("retry", "results", "--cause", "device_oom")
    assert [row["attempts"] for row in project.summary() if row["status"] == "oom"] == [2]


def test_the_evidence_is_the_rank_s_own_words_and_a_huge_line_is_copied_whole(project):
    experiments = {
        "module": scripted("exec {python} -m not_installed.train"),
        "words": scripted("echo the dataset is locked; exit 1"),
        "huge": scripted("head -c 40000000 /dev/zero | tr '\\0' x; echo"),
    }
    project.configure(experiments)
    project.measure()
    rows = project.by_experiment()
    assert "No module named 'not_installed'" in rows["module"]["evidence"]
    assert "the dataset is locked" in rows["words"]["evidence"]
    assert rows["huge"]["step_time_s"] == 0.15
    assert (project.folders("huge")[0] / "log.out").read_bytes().count(b"xxxx") >= 10**7 - 50


def test_config_text_never_runs_and_no_secret_is_written(project):
    hostile = "$(touch pwned); `touch pwned`'\""
    model = {"base": "llama-tiny", "name": f"={hostile}"}
    project.configure(
        {"a b": scripted('echo {model} "$ODD" && test -n "$HF_TOKEN" || exit 1', model=model)},
        cluster={"env": {"ODD": hostile}},
    )
    project.env |= {"HF_TOKEN": "hf_verysecret", "NCCL_AUTH_TOKEN": "hf_verysecret", "NCCL_ALGO": "Ring"}
    project.run()
    (folder,) = project.folders()
    assert f"={hostile} {hostile}" in (folder / "log.out").read_text()
    assert json.loads((folder / "environment.json").read_text())["variables"]["NCCL_ALGO"] == "Ring"
    assert rows_in((project.results / "global_summary.csv").read_text())[0]["model"] == f"'={hostile}"
    files = [path for path in project.folder.rglob("*") if path.is_file()]
    assert not [path for path in files if path.name == "pwned" or b"hf_verysecret" in path.read_bytes()]


def test_earlier_results_are_not_run_again_and_are_marked(project):
    project.configure({"a": scripted(micro_batch_size=[1, 2])}, results="old")
    project.run()
    project.configure({"b": scripted(micro_batch_size=[1, 2, 4], earlier_results="old")})
    project.run()
    assert [(row["status"], row.get("imported")) for row in project.summary()] == [
        ("completed", True),
        ("completed", True),
        ("completed", None),
    ]
    assert len(project.folders()) == 1
    assert "imported from earlier results" in (project.results / "report.html").read_text()
    assert "Nothing to be done" in project.run().stderr


def test_a_failed_network_bench_holds_nothing_back(project):
    project.configure({"a": scripted(gpus=2)}, network_bench={"nccl_tests": "/no/such/build"})
    project.run()
    assert project.summary()[0]["status"] == "completed"
    assert "network bench on 2 GPUs failed" in (project.results / "report.html").read_text()


def test_saved_nccl_tests_stand_in_for_the_bench(project, data):
    project.configure(
        {"a": scripted(gpus=8)}, network_bench={"saved": str(data / "nccl-tests/old-a100x8-allreduce.log")}
    )
    project.measure()
    assert len(read_own_csv(project.results / "network_bench/network_8_gpus.csv")) == 34
    assert not (project.results / "network_bench/8_gpus").exists()


def test_a_dry_run_spares_a_run_that_cannot_fit(project):
    experiment = native(seq_len=[16, 2048], dry_run=True, verify="layers", data={"log_samples": True})
    project.configure({"a": experiment}, system={"device": "cpu", "memory_gib": 0.01, "peak_tflops": 1})
    project.run()
    fitting, hopeless, *fallbacks = project.summary()
    assert [(row["micro_batch_size"], row["recompute"]) for row in fallbacks] == [(1, "none"), (1, "full")]
    assert (fitting["status"], hopeless["status"], hopeless["attempts"]) == ("completed", "skipped", 0)
    assert "dry run needs" in hopeless["evidence"]
    folder = project.results / "a/1_GPUS" / fitting["run_name"]
    assert [row["sample"] for row in read_own_csv(folder / "samples.csv", {"sample": int})] == list(range(12))
    assert (folder / "fingerprints.csv").exists()
    assert "Nothing to be done" in project.run().stderr


def test_another_snakefile_can_use_the_workflow_as_a_module(project):
    config = {"results": "results", "system": {"device": "cpu", "peak_tflops": 1}, "experiments": {"a": scripted()}}
    (project.folder / "Snakefile").write_text(
        f"module meshsweep:\n    snakefile: {str(ROOT / 'Snakefile')!r}\n    config: {config!r}\n\n"
        "use rule * from meshsweep as meshsweep_*\n\n"
        "rule copy:\n    input: rules.meshsweep_summarize_all.output\n    output: 'copy.csv'\n    shell: 'cp {input:q} {output}'\n"
    )
    project.call("snakemake", "copy.csv", "--workflow-profile", ROOT / "profiles" / "default")
    assert read_own_csv(project.folder / "copy.csv")[0]["status"] == "completed"


def test_the_doctor_says_what_to_mend(project):
    project.configure({"a": native()})
    assert {row["result"] for row in project.table("doctor", "--configfile", "sweep.yaml")} == {"ok", "warning"}
    project.configure({"a": native()}, cluster={"python": "/no/such/python"})
    assert "cluster.python" in project.table("doctor", "--configfile", "sweep.yaml", code=1)[-1]["mend"]
    project.configure({"a": native(gpus=64, global_batch_size=128)}, system="h100-sxm")
    assert "needs 64 GPUs" in project.table("doctor", "--configfile", "sweep.yaml", code=1)[-1]["found"]


def test_slices_add_up_and_outlast_forcing_and_another_config(project):
    for limit in ("0:1", "1:2"):
        project.configure({"a": scripted(micro_batch_size=[1, 2], limit=limit)})
        project.measure()
    project.measure("--forceall")
    assert [row["attempts"] for row in project.summary()] == [1, 1]
    project.configure({"a": scripted()}, cluster={"setup": "true"})
    assert "1 runs that are no longer in the config" in project.run().stderr
    assert [row["attempts"] for row in project.table("import", "results")] == ["2", "1"]
