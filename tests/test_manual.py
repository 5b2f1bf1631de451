"""The manual's commands that need no GPU and no cluster work as they are printed, in the order of their page."""

import re
import shlex
import shutil
import tarfile

import pytest
import yaml
from support import ROOT

from meshsweep import api

# These run jobs, or read what only a job on GPUs writes. Other tests run them on CPU ranks.
NEEDS_JOBS = re.compile(r"meshsweep (run|doctor|cluster|cost) |--on-device|--profile|--layer-costs|results-confirm")
EXPERIMENT = {"model": "llama-mini", "gpus": 2, "seq_len": 256, "global_batch_size": 8, "pp": 1, "trainer": "megatron"}
SWEEP = {"system": "h100-sxm", "experiments": {"a": EXPERIMENT | {"trainer_options": {"script": "/pretrain_gpt.py"}}}}


def commands_of(page):
    blocks = re.findall(r"```(?:sh|console)\n(.*?)```", page.read_text(), re.DOTALL)
    lines = (line.removeprefix("$ ") for block in blocks for line in block.replace("\\\n", "").splitlines())
    return [line for line in lines if line.startswith("meshsweep ") and not NEEDS_JOBS.search(line)]


PAGES = [page for page in (ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))) if commands_of(page)]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """What the commands name. Predictions stand in for measurements."""
    folder = tmp_path_factory.mktemp("manual")
    shutil.copytree(ROOT / "config/examples/slow-job", folder, dirs_exist_ok=True)
    (folder / "sweep.yaml").write_text(yaml.safe_dump(SWEEP))
    plan = api.plan(SWEEP)
    on_h100, on_b200 = (api.predict(plan, system=name) for name in ("h100-sxm", "b200"))
    runs = plan.assign(status="completed", step_time_s=on_h100.predicted_step_time_s)
    (folder / "results/network_bench").mkdir(parents=True)
    tables = {"plan": plan, "on-h100": on_h100, "on-b200": on_b200, "runs": runs, "benchmarks": runs}
    for name, table in (tables | {"results/global_summary": runs}).items():
        table.to_csv(folder / f"{name}.csv", index=False)
    (folder / "best.csv").write_text(on_h100.to_csv(index=False) + on_b200.to_csv(index=False, header=False))
    network = "".join(f"all_reduce,16,{2**power},{50 + 2**power / 1e5},2\n" for power in range(20, 30))
    (folder / "results/network_bench/network_16_gpus.csv").write_text(
        f"collective,ranks,bytes,time_us,nnodes\n{network}"
    )
    with tarfile.open(ROOT / "tests/released/0.2.0/project.tar.xz") as archive:
        archive.extractall(folder / "released")
    for name in ("old_results", "results-before", "results-after"):
        shutil.copytree(folder / "released/results", folder / name)
    (folder / "logs").mkdir()
    for name in ("logs/a.log", "job-1.log"):
        shutil.copy(ROOT / "tests/cases/trainer_finished.log", folder / name)
    (folder / "train.sh").write_text((ROOT / "tests/jobs/examples/megatron.sh").read_text())
    (folder / "slurm-4711.out").write_text("torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB\n")
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_the_commands_of_a_page_run(page, files, project):
    shutil.copytree(files, project.folder, dirs_exist_ok=True)
    for line in commands_of(page):
        done = project.call(*shlex.split(line.partition(" || ")[0], comments=True))
        assert done.stdout or done.stderr, line
