"""The workflow as a DAG, and Snakemake's own options, on this machine and under SLURM."""

import itertools
import json
import re
import signal
import tarfile
import time

import psutil
import pytest
from support import IS_FIRST_ATTEMPT, ROOT, scripted, thorough, wait_for

from meshsweep.rehearsal.cluster import node_memory_mib
from meshsweep.spec.tables.csv_files import read_own_csv, write_run_table

pytestmark = pytest.mark.slow
QUICK = {"poll_s": 0.5}
NETWORK_ERROR = "echo 'RuntimeError: No route to host'; exit 1"
HOST_WORKFLOW = """
import signal
module meshsweep:
    snakefile: {snakefile!r}
    config: {config!r}

use rule * from meshsweep as meshsweep_*

rule signals:
    input: rules.meshsweep_summarize_all.output
    output: "signals.txt"
    localrule: True
    run:
        print(signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM), file=open(output[0], "w"))
"""


@pytest.fixture(params=[thorough(None), "slurm"], ids=["local", "slurm"])
def profile(request, project):
    if request.param:
        project.env["SLURM_CONF"] = str(request.getfixturevalue("cluster").conf)
    return request.param


@pytest.fixture
def on_slurm(project, cluster):
    project.env["SLURM_CONF"] = str(cluster.conf)
    return project


def starts(project):
    return {folder: (folder / "exit.txt").read_text() for folder in project.folders()}


def rule_graph(project):
    graph = project.run("--rulegraph", "mermaid-js").stdout
    names = dict(re.findall(r"(id\d+)\[(\w+)\]", graph))
    return {(names[source], names[target]) for source, target in re.findall(r"(id\d+) --> (id\d+)", graph)}


def test_the_rule_graph_is_the_manual_s_before_and_after_the_sweep(demo, project):
    manual = set(re.findall(r"(\w+) --> (\w+)", (ROOT / "docs/architecture.md").read_text()))
    chain = ("plan", "network_bench", "collect_network", "train", "parse_run", "summarize_gpu_count", "summarize_all")
    assert set(itertools.pairwise([*chain, "draw_report"])) <= manual
    for results in (project.results, demo.results):
        (project.folder / "sweep.yaml").write_text(f"results: {json.dumps(str(results))}\n")
        (project.folder / "config").mkdir(exist_ok=True)
        (project.folder / "config/config.yaml").write_text((ROOT / "config/config.yaml").read_text())
        assert {edge for edge in rule_graph(project) if edge[1] != "all"} == manual


def test_snakemake_s_own_report_has_no_warning(demo):
    page = demo.folder / "all.html"
    done = demo.call("snakemake", "--config", f"results={demo.results}", "--report", page, cwd=ROOT)
    assert not re.search("warn|missing|error", done.stderr, re.IGNORECASE), done.stderr
    assert "recommendations.csv" in page.read_text()


def test_each_table_is_made_from_the_one_before_and_none_by_measuring(project):
    project.configure({"a": scripted(micro_batch_size=[1, 2], verify=True)})
    first, second = (sorted(re.findall(r"results/[\w./-]+", project.run("-n").stdout)) for _ in range(2))
    assert first == second and not project.results.exists()
    assert "Warning" not in project.run().stderr
    started, (slow, fast) = starts(project), reversed(project.folders())
    summary = project.results / "a/1_GPUS/1_GPUS_summary_results.csv"

    derived = [fast / "log_metrics.csv", slow / "result.csv", summary, project.results / "a/parity.csv"]
    derived += [project.results / name for name in ("recommendations.csv", "fitted_system.yaml")]
    contents = [path.read_text() for path in derived]
    for path in derived:
        path.unlink()
    project.run(derived[0].relative_to(project.folder))
    assert [path.exists() for path in derived] == [True] + [False] * 5
    project.run()
    assert [path.read_text() for path in derived] == contents

    write_run_table(slow / "result.csv", [read_own_csv(slow / "result.csv")[0] | {"tok/s/gpu": 1e9}])
    project.run()
    assert read_own_csv(project.results / "recommendations.csv")[0]["run_name"] == slow.name
    write_run_table(summary, read_own_csv(summary)[1:])
    project.run("results/global_summary.csv")
    assert [row["run_name"] for row in project.summary()] == [fast.name]
    assert starts(project) == started


def test_a_finished_run_is_parsed_again_while_the_jobs_before_it_are_to_run(project):
    project.configure({"a": scripted(micro_batch_size=[1])}, network_bench=True)
    project.run()
    (folder,) = project.folders()
    project.configure({"a": scripted(micro_batch_size=[1, 2])}, network_bench=True)
    parse = f"output: {folder.relative_to(project.folder)}/result.csv"
    assert parse not in project.run("-n").stdout
    (folder / "verdict.json").write_text((folder / "verdict.json").read_text() + "\n")
    assert parse in project.run("-n").stdout


def test_a_file_that_is_asked_for_follows_the_config(project):
    for count, target in enumerate(["recommend", "results/global_summary.csv", "recommend"], 1):
        project.configure({"a": scripted(micro_batch_size=[1, 2, 4][:count])})
        project.run(target)
        assert [row["attempts"] for row in project.summary()] == [1] * count
    assert "Nothing to be done" in project.run("recommend", "-n").stdout


def test_a_study_s_table_that_is_asked_for_follows_the_config(project):
    table = "results/studies/a/best.csv"
    for gpus in (8, 16):
        study = {"model": "llama-8B", "system": "h100-sxm", "gpus": gpus, "seq_len": 1024, "global_batch_size": 16}
        project.configure({}, studies={"a": study})
        project.run(table)
        assert {row["gpus"] for row in read_own_csv(project.folder / table)} == {gpus}


def test_forcing_a_run_measures_it_again_and_forcing_all_does_not(project, profile):
    too_large = f"[ {{micro_batch_size}} = 2 ] && ! {IS_FIRST_ATTEMPT} && exec echo 'CUDA error: out of memory'"
    project.configure(
        {"a": scripted(micro_batch_size=[1, 4]), "b": scripted(too_large, micro_batch_size=2)}, cluster=QUICK
    )
    project.measure(profile=profile)
    events = (project.folders()[0] / "launch.log").read_text()
    project.measure("--forceall", profile=profile)
    assert [row["attempts"] for row in project.summary()] == [1, 1, 1]
    assert (project.folders()[0] / "launch.log").read_text() == events

    project.run("--force", project.folders()[0].relative_to(project.folder) / "verdict.json", profile=profile)
    assert (project.folders()[0] / "launch.log").read_text().startswith(events)
    project.measure("--forcerun", "train", profile=profile)
    # The run that is now out of memory gets its fallback.
    found = [(row["micro_batch_size"], row["status"], row["attempts"]) for row in project.summary()]
    assert found == [(1, "completed", 3), (4, "completed", 2), (1, "completed", 1), (2, "oom", 2)]


def test_retries_come_from_snakemake_unless_the_config_gives_them(project, profile):
    cases = [
        ((), {}, 4),
        (("--retries", "0"), {}, 1),
        (("--retries", "1"), {}, 2),
        (("--retries", "5"), {"retries": 0}, 1),
    ]
    for index, (options, settings, attempts) in enumerate(cases):
        project.configure({"a": scripted(NETWORK_ERROR)}, cluster=QUICK | settings, results=f"results{index}")
        project.run("--until", "train", *options, profile=profile)
        (record,) = project.folder.glob(f"results{index}/a/*/*/attempt.json")
        assert json.loads(record.read_text())["number"] == attempts


@pytest.mark.parametrize("profile", [None, "slurm"], ids=["local", "slurm"], indirect=True)
def test_jobs_bounds_the_jobs_in_flight(project, profile):
    count = "touch busy-{micro_batch_size}; sleep 3; ls busy-* | wc -l >>overlap; rm busy-{micro_batch_size}"
    project.configure({"a": scripted(count, micro_batch_size=[1, 2, 4, 8])}, cluster=QUICK)
    project.run("--until", "train", "--jobs", "2", profile=profile)
    overlap = (project.folder / "overlap").read_text().split()
    assert (len(overlap), max(overlap)) == (4, "2" if profile else "1")


def test_resources_reach_the_job(project, profile):
    def options_of(folder):
        return set(
            re.findall(r"^#SBATCH --((?:time|mem|partition|account)=.*)", (folder / "bench.slurm").read_text(), re.M)
        )

    system = {"device": "cpu", "gpus_per_node": 4}
    project.configure({"a": scripted()}, cluster=QUICK | {"time_limit": 7}, system=system)
    defaults = ("--default-resources", "runtime=9", "mem_mb=1500", "slurm_account=bench", "slurm_partition=gpu")
    chosen = ("--set-resources", "train:runtime=2m", "train:mem_mb=attempt*1200", "train:slurm_partition=short")
    project.measure(*defaults, *chosen, profile=profile)
    assert options_of(project.folders()[0]) == {"time=2", "mem=1200M", "partition=short", "account=bench"}
    bench = project.results / "device_bench/matmul_fp32"
    assert options_of(bench) == {"time=7", "mem=1500M", "partition=gpu", "account=bench"}
    if profile:
        job = project.call("scontrol", "show", "job", project.summary()[0]["job_id"]).stdout
        assert all(words in job for words in ("TimeLimit=00:02:00", "MinMemoryNode=1200M", "Partition=short"))

    # Snakemake's own default for memory, of 1 GB, is no request of the user's.
    project.configure({"b": scripted()}, cluster=QUICK)
    project.run("plan", "--default-resources", "runtime=9", profile=profile)
    assert options_of(project.folders("b")[0]) == {"time=9", *([f"mem={node_memory_mib() // 4}M"] if profile else [])}


def test_a_slow_network_lengthens_the_time_limit(project):
    (project.folder / "slow.log").write_text(
        "# nThread 1 nGpus 1\n# Collective test starting: all_reduce_perf\n"
        "#  Rank  0 Pid 1 on a device 0\n#  Rank  1 Pid 2 on a device 1\n"
        "# size count type redop root time algbw busbw #wrong time algbw busbw #wrong\n"
        "1000000 250000 float sum -1 100000 0.01 0.01 0 100000 0.01 0.01 0\n"
    )
    project.configure({"a": scripted(model="llama-1B", gpus=2, seq_len=1)}, network_bench={"saved": "slow.log"})
    project.run("--until", "train")
    # Four steps, each of 4.94 GB of gradients at 0.01 GB/s, are 33 minutes. A limit allows four times the estimate.
    minutes = int(re.search(r"--time=(\d+)", (project.folders()[0] / "bench.slurm").read_text())[1])
    assert minutes == pytest.approx(15 + 4 * 33, abs=2)


def test_the_profile_that_the_first_release_wrote_is_refused_with_the_remedy(project, cluster):
    project.env["SLURM_CONF"] = str(cluster.conf)
    with tarfile.open(ROOT / "tests/released/0.1.0/project.tar.xz") as archive:
        archive.extract("profiles/slurm/config.yaml", project.folder)
    project.configure({"a": scripted()})
    assert "meshsweep init" in project.run("--profile", "profiles/slurm", code=2).stderr


def test_a_waiting_controller_sleeps_and_starts_no_timer(project, profile):
    """benchmarks/controller_load.py measures its share of a core."""
    # Snakemake's timers renew themselves only while it holds back a job that is ready, so the second run stalls.
    stall = "[ {micro_batch_size} = 1 ] || sleep 300"
    project.configure({"a": scripted(stall, micro_batch_size=[1, 2, 4, 8, 16])}, cluster=QUICK | {"max_jobs": 1})
    workflow = project.start(profile)
    wait_for(lambda: list(project.results.glob("a/*/*/result.csv")))
    controller = psutil.Process(workflow.pid)

    def sleeps_for_3_s():
        wakings, threads = controller.num_ctx_switches().voluntary, {thread.id for thread in controller.threads()}
        time.sleep(3)
        has_new_thread = not {thread.id for thread in controller.threads()} <= threads
        return controller.num_ctx_switches().voluntary == wakings and not has_new_thread

    # Snakemake's thread pools add a worker now and then. Its rate limiter's timers would leave no quiet second.
    wait_for(sleeps_for_3_s, timeout_s=30)
    assert workflow.poll() is None and len(project.running()) == 1


def host_command(project, profile, experiment, *arguments):
    config = {"results": "results", "system": {"device": "cpu", "peak_tflops": 1}, "experiments": {"a": experiment}}
    text = HOST_WORKFLOW.format(snakefile=str(ROOT / "Snakefile"), config=config | {"cluster": QUICK})
    (project.folder / "Snakefile").write_text(text)
    profiles = [
        "--workflow-profile",
        ROOT / "profiles/default",
        *(["--profile", ROOT / "profiles/slurm"] if profile else []),
    ]
    return ["snakemake", "signals.txt", *profiles, *arguments]


def test_as_a_module_it_leaves_its_host_s_signals_alone_and_can_be_forced(project, profile):
    project.call(*host_command(project, profile, scripted()))
    assert "meshsweep" not in (handlers := (project.folder / "signals.txt").read_text())
    assert "default_int_handler" in handlers and "exit_gracefully" in handlers
    options = ("--forcerun", "meshsweep_train", "--set-resources", "meshsweep_train:runtime=3")
    project.call(*host_command(project, profile, scripted(), *options))
    assert project.summary()[0]["attempts"] == 2
    assert "--time=3\n" in (project.folders()[0] / "bench.slurm").read_text()


def test_as_a_module_bad_input_is_an_exception_that_its_host_can_catch(project):
    command = host_command(project, None, scripted(tpp=1))
    assert "experiments.a.tpp: unknown key" in project.call(*command, code=1).stderr
    snakefile = project.folder / "Snakefile"
    snakefile.write_text(f"import atexit\natexit.register(print, 'the host cleans up')\n{snakefile.read_text()}")
    assert "the host cleans up" in project.call(*command, code=1).stdout


@pytest.mark.parametrize("how", ["Ctrl-C", "meshsweep cancel"])
def test_as_a_module_it_ends_its_jobs_when_it_is_stopped(project, profile, how):
    command = host_command(project, profile, scripted("cd {run_dir}; sleep 300"))
    host = project.spawn(*command)
    wait_for(project.running)
    host.send_signal(signal.SIGINT) if how == "Ctrl-C" else project.meshsweep("cancel")
    assert host.wait(60) != 0
    wait_for(lambda: not project.workers(), timeout_s=20)
