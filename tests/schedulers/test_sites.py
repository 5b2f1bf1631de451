"""What sites refuse, on a real SLURM where one host can show it."""

import getpass
import json
import os
import re
import tempfile

import psutil
import pytest
import yaml
from support import IS_FIRST_ATTEMPT, ROOT, require, scripted, wait_for

from meshsweep.rehearsal.cluster import missing_programs, node_memory_mib
from meshsweep.schedulers.options import with_site_options
from meshsweep.schedulers.site import Request
from meshsweep.worker.nodes.cores import cores_near_gpus
from meshsweep.worker.nodes.rendezvous import torch_variables

QUICK = {"poll_s": 0.5}
REQUEST = Request(nnodes=2, gpus=4, cpus=8, memory_mib=100, time_limit_min=20, is_exclusive=True, devices=4)
OURS = ["--gres=gpu:4", "--mem=100M", "--time=20"]


@pytest.mark.parametrize(
    ("theirs", "omitted", "result"),
    [
        ([], ["gres", "--mem"], ["--time=20"]),
        (["--mem-per-gpu=9G"], [], ["--gres=gpu:4", "--time=20", "--mem-per-gpu=9G"]),
        (["--gpus-per-node={gpus}", "-t {minutes}"], [], ["--mem=100M", "--gpus-per-node=4", "-t 20"]),
        (['--comment="run -t 2"'], [], [*OURS, '--comment="run -t 2"']),
        (["--mem-bind=local", "--comment={mine}"], [], [*OURS, "--mem-bind=local", "--comment={mine}"]),
    ],
)
def test_a_site_leaves_out_or_replaces_an_option(theirs, omitted, result):
    assert with_site_options(OURS, theirs, omitted, REQUEST) == result


def test_the_ranks_meet_on_the_name_that_the_site_wants():
    places = [{"host": "jwb1.juwels", "port": 1}, {"host": "jwb2.juwels", "port": 2}]
    names = [torch_variables(places, 1, 4, pattern)["MASTER_ADDR"] for pattern in ("", "{short_host}i", "{host}.hsn")]
    assert names == ["jwb1.juwels", "jwb1i", "jwb1.juwels.hsn"]


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def test_the_cores_near_nvidia_s_gpus(tmp_path, monkeypatch):
    write(tmp_path / "nvidia-smi", "#!/bin/sh\necho GPU-aa, 00000000:1B:00.0; echo GPU-bb, 00000009:01:00.0\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    write(tmp_path / "bus/pci/devices/0000:1b:00.0/local_cpulist", "0-1,8\n")
    write(tmp_path / "bus/pci/devices/0009:01:00.0/local_cpulist", "4-5\n")
    assert cores_near_gpus(tmp_path, {}) == [{0, 1, 8}, {4, 5}]
    assert cores_near_gpus(tmp_path, {"CUDA_VISIBLE_DEVICES": "GPU-b,0"}) == [{4, 5}, {0, 1, 8}]
    assert cores_near_gpus(tmp_path, {"CUDA_VISIBLE_DEVICES": "2"}) == []


def test_the_cores_near_amd_s_gpus(tmp_path):
    # The first node is a CPU, and the first GPU is not on the first cores.
    for node, (simds, minor) in enumerate([(0, 0), (440, 128), (440, 129)]):
        properties = f"simd_count {simds}\ndrm_render_minor {minor}\n"
        write(tmp_path / f"class/kfd/kfd/topology/nodes/{node}/properties", properties)
    write(tmp_path / "class/drm/renderD128/device/local_cpulist", "48-49\n")
    write(tmp_path / "class/drm/renderD129/device/local_cpulist", "16\n")
    assert cores_near_gpus(tmp_path, {}) == [{48, 49}, {16}]
    assert cores_near_gpus(tmp_path, {"ROCR_VISIBLE_DEVICES": "1"}) == [{16}]


@pytest.mark.slow
def test_the_pbs_script_follows_the_site(project):
    config = yaml.safe_load((ROOT / "config/examples/pbs-a100.yaml").read_text())
    config["cluster"]["omit_options"] = ["V", "ngpus"]
    (project.folder / "sweep.yaml").write_text(yaml.safe_dump(config))
    project.meshsweep("plan", "--configfile", "sweep.yaml", "--profile", "pbs", "--scripts", "scripts")
    script = next(project.folder.glob("scripts/vit-large/8_GPUS/*/bench.pbs")).read_text()
    assert "#PBS -l select=2:ncpus=32:mpiprocs=1\n" in script and "#PBS -V" not in script
    assert "module use /soft/modulefiles\nmodule load conda\nconda activate base\n" in script
    assert not project.results.exists()


@pytest.fixture
def on_slurm(project, cluster):
    project.env["SLURM_CONF"] = str(cluster.conf)
    yield project
    cluster.call("sacctmgr", "--immediate", "modify", "user", getpass.getuser(), "set", "MaxSubmitJobs=-1", check=False)


def limit_submissions(cluster, jobs):
    cluster.call("sacctmgr", "--immediate", "modify", "user", getpass.getuser(), "set", f"MaxSubmitJobs={jobs}")
    wait_for(lambda: f"MaxSubmitJobs={jobs}" in cluster.call("scontrol", "show", "assoc_mgr").stdout)


def problems(project):
    rows = project.table("doctor", "--configfile", "sweep.yaml", "--profile", "slurm", code=1)
    return {row["check"]: f"{row['found']}; {row['mend']}" for row in rows if row["result"] == "problem"}


@pytest.mark.slow
@pytest.mark.parametrize("example", sorted((ROOT / "config/examples").glob("site-*")), ids=lambda path: path.stem)
def test_slurm_takes_the_scripts_of_each_example(example, on_slurm, cluster):
    """But for the site's names and sizes."""
    config = yaml.safe_load(example.read_text())
    config["cluster"] |= {"partition": "gpu", "account": "bench"}
    system = config["system"]
    config["system"] = (system if isinstance(system, dict) else {"base": system}) | {"gpus_per_node": 4}
    config["experiments"]["llama-8B"] |= {"nnodes": 2, "tp": 1, "pp": 1}
    (on_slurm.folder / "sweep.yaml").write_text(yaml.safe_dump(config))
    on_slurm.meshsweep("plan", "--configfile", "sweep.yaml", "--profile", "slurm", "--scripts", "scripts")
    scripts = list(on_slurm.folder.glob("scripts/**/bench.slurm"))
    for script in scripts:
        on_slurm.call("bash", "-n", script)
        on_slurm.call("sbatch", "--test-only", script)
        asked = set(re.findall(r"--([\w-]+)", script.read_text()))
        assert not asked & set(config["cluster"].get("omit_options", ()))
    assert len(scripts) > 2 and not cluster.call("squeue", "--noheader").stdout


@pytest.mark.slow
def test_a_site_with_no_gres_and_with_cores_and_memory_kept_back(project, start_cluster):
    node = "Sockets=1 CoresPerSocket=8 ThreadsPerCore=2 CoreSpecCount=1 MemSpecLimit=200"
    usable_mib = node_memory_mib() - 200
    project.env["SLURM_CONF"] = str(start_cluster(has_accounting=False, node=node).conf)
    settings = QUICK | {"submit_options": "--threads-per-core=1"}
    system = {"device": "cuda", "gpus_per_node": 4, "peak_tflops": 1}
    project.configure({"a": scripted(gpus=[1, 8])}, cluster=settings, system=system)
    project.measure(profile="slurm")
    assert [row["status"] for row in project.summary()] == ["completed"] * 2
    for script in ((folder / "bench.slurm").read_text() for folder in project.folders()):
        assert "--gres" not in script and "--exclusive\n" in script and f"--mem={usable_mib}M\n" in script

    project.configure({"b": scripted(gpus=2)}, cluster=settings)
    project.measure(profile="slurm")
    assert project.summary()[0]["status"] == "completed"
    assert (
        f"--cpus-per-task=3\n#SBATCH --mem={usable_mib // 2}M\n"
        in (project.folders("b")[0] / "bench.slurm").read_text()
    )


@pytest.mark.slow
def test_the_config_wins_over_the_shell_and_a_row_keeps_its_partition(on_slurm):
    shown = 'echo "charged $SLURM_JOB_ACCOUNT $SLURM_JOB_QOS on $SLURM_JOB_PARTITION"'
    on_slurm.env |= {"SBATCH_ACCOUNT": "nobody", "SBATCH_PARTITION": "short", "SBATCH_QOS": "high"}
    on_slurm.env |= {"SBATCH_OUTPUT": "elsewhere.log", "SBATCH_GPUS_PER_NODE": "9", "SBATCH_ARRAY_INX": "1-3"}
    on_slurm.configure({"a": scripted(shown)}, cluster=QUICK | {"account": "bench", "partition": "gpu"})
    on_slurm.measure(profile="slurm")
    assert (on_slurm.folders()[0] / "log.out").read_text().count("charged bench high on gpu") == 1
    on_slurm.configure({"a": scripted(shown, micro_batch_size=[1, 2])}, cluster=QUICK | {"account": "bench"})
    assert "the partitions gpu and short" in on_slurm.run(profile="slurm").stdout
    assert [row["partition"] for row in on_slurm.summary()] == ["gpu", "short"]


@pytest.mark.slow
def test_a_submit_limit_costs_no_attempt(on_slurm, cluster):
    limit_submissions(cluster, 1)
    on_slurm.configure({"a": scripted("sleep 1", micro_batch_size=[1, 2, 4])}, cluster=QUICK)
    assert "AssocMaxSubmitJobLimit" in on_slurm.measure(profile="slurm").stderr
    assert [(row["status"], row["attempts"]) for row in on_slurm.summary()] == [("completed", 1)] * 3
    assert not list(on_slurm.results.glob("a/*/*/attempts"))

    limit_submissions(cluster, 0)
    assert "allocation" in problems(on_slurm)["account and limits"]


@pytest.mark.slow
def test_a_requeued_job_that_finishes_has_completed(on_slurm, cluster):
    on_slurm.configure({"a": scripted(f"echo >>starts; {IS_FIRST_ATTEMPT} && sleep 400")}, cluster=QUICK)
    workflow = on_slurm.start("slurm")
    wait_for((on_slurm.folder / "starts").exists)
    (folder,) = on_slurm.folders()
    job = wait_for(lambda: json.loads((folder / "attempt.json").read_text())["job_id"])
    cluster.call("scontrol", "update", "job", job, "requeue=1")
    cluster.call("scontrol", "requeue", job)
    wait_for(lambda: cluster.call("squeue", "--noheader", "--format=%T").stdout == "PENDING\n")
    # SLURM would wait two minutes, and kills a job that restarts within the second in which it was requeued.
    cluster.call("scontrol", "update", "job", job, "StartTime=now+2")
    assert workflow.wait(200) == 0
    assert [(row["status"], row["attempts"], row["job_id"]) for row in on_slurm.summary()] == [("completed", 2, job)]
    assert (on_slurm.folder / "starts").read_text() == "\n" * 2


@pytest.mark.slow
def test_an_allocation_with_a_gpu_for_each_task(on_slurm):
    on_slurm.configure({"a": scripted('echo "sees $CUDA_VISIBLE_DEVICES"', gpus=4)})
    workflow = ("meshsweep", "run", "--configfile", "sweep.yaml", "--profile", ROOT / "profiles/salloc")
    on_slurm.call("salloc", "--nodes=1", "--ntasks=4", "--gpus-per-task=1", "--cpus-per-task=2", *workflow)
    assert (on_slurm.folders()[0] / "log.out").read_text().count("sees 0,1,2,3") == 4


@pytest.mark.slow
def test_rank_0_may_work_on_after_the_other_nodes_and_each_rank_has_its_identity(on_slurm):
    before = 'echo "rank $RANK of run $TORCHELASTIC_RUN_ID."; [ $RANK != 0 ] || sleep 14'
    on_slurm.configure({"a": scripted(before, gpus=8)}, cluster=QUICK | {"master_addr": "localhost"})
    on_slurm.measure(profile="slurm")
    assert [(row["status"], row["attempts"]) for row in on_slurm.summary()] == [("completed", 1)]
    assert len(set(re.findall(r"rank \d of run \w+\.", (on_slurm.folders()[0] / "log.out").read_text()))) == 8


@pytest.mark.slow
def test_the_doctor_finds_a_missing_trainer_and_a_plan_that_is_too_large(on_slurm):
    experiments = {
        "script": scripted("{python} lost.py"),
        "module": scripted("{python} -m lost.module"),
        "there": scripted("{python} -m json.tool --help"),
        "large": scripted(gpus=16),
    }
    on_slurm.configure(experiments)
    found = problems(on_slurm)
    assert set(found) == {"plan", "trainer of script", "trainer of module"}
    assert "16 GPUs" in found["plan"] and "lost.py" in found["trainer of script"]


@pytest.mark.slow
def test_plan_writes_the_scripts_that_are_then_submitted(on_slurm):
    on_slurm.configure({"a": scripted(gpus=[1, 8])}, cluster=QUICK)
    on_slurm.meshsweep("plan", "--configfile", "sweep.yaml", "--profile", "slurm", "--scripts", "scripts")
    assert not on_slurm.results.exists()
    on_slurm.measure(profile="slurm")
    files = [path for path in (on_slurm.folder / "scripts").rglob("*") if path.is_file() and path.name[0] != "."]
    assert len(files) == 6
    for path in files:
        assert path.read_text() == (on_slurm.results / path.relative_to(on_slurm.folder / "scripts")).read_text()


@pytest.mark.slow
def test_waits_that_cannot_end_become_rows_with_their_reasons(on_slurm, cluster):
    limit = ("sacctmgr", "--immediate", "modify", "qos", "high", "set")
    cluster.call(*limit, "MaxTRESPerUser=gres/gpu=2")
    try:
        wait_for(lambda: "gres/gpu=2" in cluster.call("sacctmgr", "-P", "show", "qos", "high").stdout)
        hold = "scontrol update job $SLURM_JOB_ID requeue=1; scontrol requeuehold $SLURM_JOB_ID; sleep 99"
        experiments = {
            "turns": scripted("sleep 2", gpus=2, micro_batch_size=[1, 2], tp=1, pp=1),
            "held": scripted(hold),
        }
        on_slurm.configure(
            experiments | {"large": scripted(gpus=4)}, cluster=QUICK | {"account": "bench", "qos": "high"}
        )
        on_slurm.measure(profile="slurm")
    finally:
        cluster.call(*limit, "MaxTRESPerUser=gres/gpu=-1")
    rows = on_slurm.by_experiment()
    assert [row["status"] for row in on_slurm.summary() if row["experiment"] == "turns"] == ["completed"] * 2
    assert rows["large"]["cause"] == "rejected" and "QOSMaxGRESPerUser" in rows["large"]["evidence"]
    assert rows["held"]["cause"] == "rejected" and "held" in rows["held"]["evidence"]


@pytest.mark.slow
def test_a_job_on_a_named_cluster_is_followed_there(on_slurm):
    on_slurm.configure({"a": scripted()}, cluster=QUICK | {"submit_options": "--clusters=rehearsal"})
    on_slurm.measure(profile="slurm")
    assert [(row["status"], row["job_id"].partition(";")[2]) for row in on_slurm.summary()] == [
        ("completed", "rehearsal")
    ]


@pytest.mark.slow
def test_a_job_that_signals_every_process_harms_none_outside_its_cluster(project):
    require(not missing_programs() and os.geteuid() == 0, "it needs SLURM, and root for a namespace around the test")
    with tempfile.TemporaryDirectory() as folder:
        script = f"""
            sleep 300 & bystander=$!
            eval "$(meshsweep cluster start --no-accounting {folder})"
            sinfo --noheader --Node --partition=gpu --format=%m
            sbatch --quiet --wrap 'touch {folder}/began; kill -KILL -1'
            timeout 60 bash -c 'until [ -e {folder}/began ]; do sleep 0.1; done'
            timeout 60 bash -c 'while grep -qsx slurmctld /proc/*/comm; do sleep 0.1; done'
            kill -0 $bystander && meshsweep cluster stop {folder}
        """
        done = project.call("unshare", "--pid", "--fork", "--mount-proc", "--kill-child", "bash", "-ec", script)
    assert 0 < sum(map(int, done.stdout.split())) * 2**20 < psutil.virtual_memory().total
