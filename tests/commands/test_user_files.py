"""Nothing of the user's is replaced or deleted."""

import json
import shutil

import pytest
from support import scripted, wait_for
from typer.testing import CliRunner

from meshsweep.cli.main import app
from meshsweep.errors import InputError

TABLE = (
    "num_hidden_layers,hidden_size,num_attention_heads,intermediate_size,vocab_size,seq_len,dp,micro_batch_size,"
    "batch_accumulation_per_replica,step_time_s\n2,64,4,128,256,16,1,1,2,0.5\n"
)
MODEL = {"num_hidden_layers": 2, "hidden_size": 64, "num_attention_heads": 4, "intermediate_size": 128}
QUESTION = "--gpus 1 --system h100-sxm --seq-len 16 --global-batch-size 4"


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and ".snakemake" not in path.parts}


@pytest.fixture
def inputs(project, monkeypatch):
    folder = project.folder
    monkeypatch.chdir(folder)
    (folder / "logs").mkdir()
    (folder / "model").mkdir()
    for name in ("job.log", "logs/a.log"):
        (folder / name).write_text("torch.OutOfMemoryError: CUDA out of memory.\n")
    (folder / "runs.csv").write_text(TABLE)
    (folder / "link.csv").symlink_to("runs.csv")
    (folder / "model/config.json").write_text(json.dumps(MODEL | {"vocab_size": 256, "model_type": "llama"}))
    (folder / "ours.yaml").write_text("base: h100-sxm\n")
    project.configure({"a": scripted()}, system="ours.yaml")
    return folder


@pytest.mark.parametrize(
    "command",
    [
        "parse network job.log -o job.log",
        "parse verdict job.log -o logs/../job.log",
        f"best model/config.json {QUESTION} -o model/config.json",
        f"best model {QUESTION} -o model/config.json",
        "predict runs.csv --system ours.yaml -o ours.yaml",
        "predict runs.csv --system h100-sxm -o link.csv",
        "calibrate runs.csv --system ours.yaml -o ours.yaml",
        "import logs -o logs/a.log",
        "plan --configfile sweep.yaml -o ours.yaml",
        "report runs.csv --system ours.yaml -o ours.yaml",
    ],
)
def test_no_command_replaces_what_it_reads(inputs, command):
    before = contents(inputs)
    with pytest.raises(InputError, match="would replace its own input"):
        CliRunner().invoke(app, command.split(), catch_exceptions=False)
    assert contents(inputs) == before


@pytest.mark.parametrize("command", ["parse network job.log", "parse verdict job.log lost.log", "import runs.csv lost"])
def test_a_command_that_fails_writes_nothing(inputs, command):
    (inputs / "out.csv").write_text("yesterday's\n")
    assert CliRunner().invoke(app, [*command.split(), "-o", "out.csv"]).exit_code == 2
    assert (inputs / "out.csv").read_text() == "yesterday's\n"


def test_plan_replaces_its_scripts_until_one_is_edited(inputs, project):
    def plan(**cluster):
        project.configure({"a": scripted()}, cluster=cluster)
        command = ["plan", "--configfile", "sweep.yaml", "--scripts", "scripts"]
        CliRunner().invoke(app, command, catch_exceptions=False)
        return next(inputs.glob("scripts/a/*/*/bench.slurm"))

    plan()
    script = plan(account="second")
    assert "--account=second" in script.read_text()
    script.write_text("mine\n")
    with pytest.raises(InputError, match=r"your changes to .*bench\.slurm"):
        plan(account="third")
    assert script.read_text() == "mine\n"


@pytest.mark.slow
@pytest.mark.parametrize("name", ["results/report.html", "results/figures/scaling.png", "sweep.yaml"])
def test_a_clash_is_refused_before_anything_runs(project, name):
    project.configure({"a": scripted()}, results="." if name == "sweep.yaml" else "results")
    if name != "sweep.yaml":
        (project.folder / name).parent.mkdir(parents=True)
        (project.folder / name).write_text("mine\n")
    before = contents(project.folder)
    assert f"{name}: meshsweep did not" in project.run(code=2).stderr
    assert contents(project.folder) == before


@pytest.mark.slow
def test_files_that_are_added_or_changed_later_stay(project):
    figures, page = project.results / "figures", project.results / "report.html"
    project.configure({"a": scripted(f"echo mine >{json.dumps(str(page))}", gpus=[1, 2])})
    assert "report.html: meshsweep did not write this" in project.run(code=2).stderr
    assert page.read_text() == "mine\n"
    page.unlink()
    project.run()
    (figures / "paper.svg").write_text("mine")
    shutil.copy(figures / "scaling.png", figures / "longest_for_the_paper.png")

    project.configure({"b": scripted()})
    project.run()
    assert (figures / "paper.svg").exists() and (figures / "longest_for_the_paper.png").exists()
    assert not (figures / "scaling.png").exists()

    summary = project.results / "global_summary.csv"
    summary.write_text(annotated := summary.read_text().replace("completed", "completed (my note)"))
    assert "global_summary.csv" in project.meshsweep("summarize", code=2).stderr
    project.configure({"c": scripted()})
    assert "global_summary.csv" in project.run(code=2).stderr and not project.folders("c")
    assert summary.read_text() == annotated


@pytest.mark.slow
@pytest.mark.parametrize("profile", [None, "slurm"], ids=["local", "slurm"])
def test_a_job_whose_folder_is_deleted_runs_again(project, profile, request):
    if profile:
        project.env["SLURM_CONF"] = str(request.getfixturevalue("cluster").conf)
    project.configure({"a": scripted("[ -e ready ] || { touch ready; sleep 400; }")}, cluster={"poll_s": 0.5})
    workflow = project.spawn(*project.command(profile, ["summarize_all"]))
    wait_for((project.folder / "ready").exists)
    shutil.rmtree(project.folders()[0])
    assert workflow.wait(120) == 0, (project.folder / "workflow.log").read_text()
    assert [row["status"] for row in project.summary()] == ["completed"] and not project.workers()


@pytest.mark.slow
def test_plain_snakemake_works_in_a_new_project_with_its_own_profile(project, cluster):
    project.env["SLURM_CONF"] = str(cluster.conf)
    project.meshsweep("init")
    profile = project.folder / "profiles/slurm/config.yaml"
    profile.write_text(
        profile.read_text().replace("  scheduler: slurm", "  scheduler: slurm\n  slurm_partition: urgent")
    )
    private = {"setup": "true private-setup", "env": {"PLACE": "private-place"}, "poll_s": 0.5}
    project.configure({"a": scripted("true private-command", gpus=[1, 2])}, cluster=private)
    shutil.copy(project.folder / "sweep.yaml", project.folder / "config/config.yaml")

    project.meshsweep("plan", "--profile", "slurm", "--scripts", "scripts")
    assert "--partition=urgent" in next(project.folder.glob("scripts/a/*/*/bench.slurm")).read_text()
    project.meshsweep("run", "--profile=slurm", "--config", "experiments={a: {gpus: 1}}", "--until", "train")
    project.call("snakemake", "--profile", "profiles/slurm")
    assert [row["partition"] for row in project.summary()] == ["urgent"] * 2

    project.call("snakemake", "--report", "all.html", "--configfile", "sweep.yaml")
    shared = [project.folder / "all.html", project.results / "report.html"]
    assert "scaling.png" in shared[0].read_text()
    for path in (*shared, *(project.folder / ".snakemake/metadata").rglob("*")):
        assert not path.is_file() or b"private-" not in path.read_bytes(), path
