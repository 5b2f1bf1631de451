"""`meshsweep advise`: its verdicts, its patches and its sweeps."""

import functools
import json
import math
import shutil
import subprocess
import warnings
from pathlib import Path

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from meshsweep import api
from meshsweep.advice import patch
from meshsweep.advice.layouts import Neighbourhood, broken_rules
from meshsweep.commands.advising import Consultation
from meshsweep.commands.confirming import sweep_of_advice
from meshsweep.commands.question import Site
from meshsweep.errors import InputError, InputWarning
from meshsweep.importing.jobs import Supplied, read_job
from meshsweep.spec.run import Run, contest_of
from meshsweep.table.run_table import run_if_described

EXAMPLES = Path(__file__).with_name("examples")
JOBS = sorted(path.name for path in EXAMPLES.iterdir() if path.suffix != ".json")
GPT = "--num-layers 32 --hidden-size 4096 --num-attention-heads 32 --seq-length 2048 --vocab-size 51200 --bf16"
SCRIPT = f"torchrun --nproc_per_node 8 pretrain_gpt.py {GPT} --global-batch-size 64 --use-distributed-optimizer"
SCRIPT += " --overlap-grad-reduce --overlap-param-gather --micro-batch-size "


def supplied_for(name):
    return Supplied({"gpus": 16} if name in ("titan.toml", "llama_factory.yaml", "axolotl.yml") else {})


def consult(*paths, supplied=None):
    return Consultation.of(paths, Site.of("h100-sxm", {}), supplied or Supplied(), 1, warnings.warn)


@functools.cache
def of_example(name):
    return consult(EXAMPLES / name, supplied=supplied_for(name))


def job_with_log(folder, micro_batch, step_s=None, more=""):
    (folder / "job.sh").write_text(f"{SCRIPT}{micro_batch}")
    line = " iteration {}/ 9 | elapsed time per iteration (ms): {} | global batch size: 64 | lm loss: 9.0E+00 |\n"
    steps = "".join(line.format(step, 1000 * step_s) + more for step in range(1, 10)) if step_s else more
    (folder / "job.log").write_text(steps)
    return [folder / "job.sh", folder / "job.log"]


@pytest.mark.slow
@pytest.mark.parametrize("name", JOBS)
def test_the_advice_keeps_the_training_and_its_changes_multiply_to_its_gain(name):
    advice = of_example(name).advice
    (own, first), row = advice.runs, advice.rows[1]
    assert contest_of(own) == contest_of(first)
    assert (first.layout.fp8, first.layout.grad_dtype) == (own.layout.fp8, own.layout.grad_dtype)
    assert row["speed_ratio_low"] < row["speed_ratio"] < row["speed_ratio_high"]
    assert row["predicted_fit_chance"] >= 0.9
    assert all(step.changes and step.speed_ratio > 1 for step in advice.steps)
    assert math.prod(step.speed_ratio for step in advice.steps) == pytest.approx(row["speed_ratio"])


@pytest.mark.slow
@pytest.mark.parametrize("name", JOBS)
@settings(max_examples=12)
@given(choices=st.lists(st.integers(0, 1000), min_size=1, max_size=6))
def test_a_patched_job_reads_as_the_layout_that_it_was_given(name, choices):
    found = of_example(name)
    case = found.advice.case
    space = Neighbourhood.of(case, broken_rules(case) if case.format.has_own_limits else ()).space
    run = found.advice.runs[1]
    for choice in choices:
        planned = (space.as_planned(space.run_of(layout)) for layout in space.neighbours(run.layout))
        valid = [each for each in planned if isinstance(each, Run)]
        run = valid[choice % len(valid)]
    texts = patch.patched(found.read, case.changes(case.run, run), run)
    after = run_if_described(read_job(EXAMPLES / name, supplied_for(name), changed=texts).row)
    assert after.shape == run.shape
    assert space.as_planned(space.run_of(after.layout.collapsed(run.shape))).layout == run.layout
    for path, text in texts.items():
        comments = [line[line.index("#") :] for line in path.read_text().splitlines() if "#" in line]
        assert all(comment in text for comment in comments)
        if path.suffix == ".sh":
            subprocess.run(["bash", "-n"], input=text, text=True, check=True)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["megatron.sh", "trainer.sh", "titan.toml"])
def test_the_diff_applies_to_a_file_from_windows_and_the_job_itself_is_untouched(name, project):
    shutil.copy(EXAMPLES / "zero3.json", project.folder)
    job, gpus = project.folder / name, ["--gpus", 16] * name.endswith("toml")
    job.write_bytes(before := b"\xef\xbb\xbf" + (EXAMPLES / name).read_bytes().replace(b"\n", b"\r\n").rstrip())
    own, first, *_ = project.table("advise", name, "--system", "h100-sxm", "--patch", "fix.diff", *gpus)
    assert job.read_bytes() == before and (own["rank"], first["rank"]) == ("0", "1")
    project.call("patch", "-p1", "--binary", "-i", "fix.diff")
    assert job.read_bytes().count(b"\n") == job.read_bytes().count(b"\r\n")
    (again,) = project.table("advise", name, "--system", "h100-sxm", *gpus)
    assert again["run_name"] == first["run_name"]
    assert (
        "replace its own input"
        in project.meshsweep("advise", name, "--system", "h100-sxm", "--patch", name, *gpus, code=2).stderr
    )


def test_a_variable_with_two_uses_is_changed_only_where_the_layout_uses_it(tmp_path):
    job = tmp_path / "job.sh"
    job.write_text(f"N=1\nexport HF_TOKEN=hf_{'a' * 34}\n{SCRIPT}$N --seed $N --tensor-model-parallel-size 8\n")
    found = consult(job)
    assert found.advice.runs[1].layout.micro_batch_size > 1
    (text,) = found.patched().values()
    assert "\nN=1\n" in f"\n{text}" and "--seed $N" in text and "--micro-batch-size $N" not in text
    assert b"hf_" not in patch.diff(found.patched())[0]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("before", "flags", "gone"),
    [
        ("", "--load ck/tp$TP --lr ${TP}e-4", ""),
        ("[ $TP -ge 8 ] || exit 1", "", ""),
        ("ARGS=${ARGS//  / }", "", ""),
        ("", "--recompute-granularity full --distribute-saved-activations", "--distribute-saved-activations"),
        ("", "--attention-head-type multiquery --recompute-granularity full", "--recompute-granularity"),
        ("", "--checkpoint-activations", "--checkpoint-activations"),
        ("", "--swiglu --disable-bias-linear --num-experts 2 --moe-ffn-hidden-size 512 --sequence-parallel", ""),
    ],
)
def test_under_bash_a_patched_script_passes_the_advised_flags_and_keeps_all_others(before, flags, gone, tmp_path):
    def arguments(text):
        stand_in = 'torchrun() { printf "%s " "$@"; }\n'
        printed = subprocess.run(["bash", "-ec", stand_in + text], capture_output=True, text=True, check=True).stdout
        return dict(flag.partition(" ")[::2] for flag in printed.strip().split(" --")[1:])

    script = f'TP=8\nARGS="--seed 1  --tensor-model-parallel-size $TP"\n{before}\n{SCRIPT}1 $ARGS {flags}\n'
    (tmp_path / "job.sh").write_text(script)
    found = consult(tmp_path / "job.sh")
    changes = found.advice.case.changes(*found.advice.runs)
    old, new = arguments(script), arguments(*found.patched().values())
    assert int(new["tensor-model-parallel-size"]) == found.advice.runs[1].layout.tp < 8 and gone[2:] not in new
    assert {name: new.get(name) for name in old.keys() - changes.keys()} == {
        name: old[name] for name in old.keys() - changes.keys()
    }


@pytest.mark.slow
def test_a_time_that_the_job_cannot_have_had_is_left_out(tmp_path):
    with pytest.warns(InputWarning, match="cannot be this job's"):
        assert "step_time_s" not in api.advise(job_with_log(tmp_path, 1, 0.02), system="h100-sxm", n=1)


@pytest.mark.slow
def test_a_job_that_its_own_settings_cannot_cure_hears_what_would():
    advice = api.advise(EXAMPLES / "llama_factory.yaml", system="h100-sxm", gpus=8, model="llama-70B")
    assert len(advice) == 1 and "It would fit with zero_stage: 3" in " ".join(advice.attrs["why"])


@pytest.mark.slow
def test_a_job_that_ran_out_of_memory_gets_the_smallest_cure_even_if_it_was_predicted_to_fit(tmp_path):
    failure = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB\n"
    for micro_batch, words in ((8, "It ran out of memory: it needs"), (1, "though it is predicted to need only")):
        advice = consult(*job_with_log(tmp_path, micro_batch, more=failure)).advice
        assert words in api.advise([tmp_path / "job.sh", tmp_path / "job.log"], system="h100-sxm", n=1).attrs["why"][0]
        changed = {
            name for name, value in vars(advice.cure[0].layout).items() if value != getattr(advice.runs[0].layout, name)
        }
        assert len(changed - {"dp", "batch_accumulation_per_replica", "tp_mode"}) == 1


@pytest.mark.slow
def test_a_gain_is_anchored_on_the_log_and_a_far_slower_job_hears_that_first(tmp_path):
    timer = "    batch-generator ......: (10.0, 4000.0)\n"
    usual = api.advise(job_with_log(tmp_path, "1 --recompute-granularity full", 2.2), system="h100-sxm", n=1)
    slow = api.advise(job_with_log(tmp_path, "1 --recompute-granularity full", 7, timer), system="h100-sxm", n=1)
    for table, step_s in ((usual, 2.2), (slow, 7)):
        assert list(table.expected_step_time_s * table.speed_ratio) == pytest.approx([step_s] * 2)
    assert usual.attrs["why"][0].startswith("It fits, since it ran")
    assert "times as slow as predicted" in slow.attrs["why"][0] and "data loader is slow" in slow.attrs["why"][1]
    assert 1 < slow.speed_ratio[1] < usual.speed_ratio[1]


def write_trace(path, rank, compute_us, loader_us):
    events = [
        ("user_annotation", "ProfilerStep#1", 0, 1000),
        ("kernel", "gemm", 0, compute_us),
        ("kernel", "ncclDevKernel_AllReduce", compute_us, 900 - compute_us - loader_us),
        ("user_annotation", "enumerate(DataLoader)#_SingleProcessDataLoaderIter.__next__", 900 - loader_us, loader_us),
        ("kernel", "gemm", 900, 100),
    ]
    listed = [{"cat": cat, "name": name, "ts": 1e4 * ts, "dur": 1e4 * dur} for cat, name, ts, dur in events]
    path.write_text(json.dumps({"traceEvents": listed, "distributedInfo": {"rank": rank, "world_size": 8}}))


@pytest.mark.parametrize(
    ("times_us", "found"),
    [((300, 300, 0), None), ((300, 800, 0), "Rank 1 is a straggler"), ((300, 300, 400), "waits for it for 40%")],
)
@pytest.mark.slow
def test_traces_show_a_straggler_or_a_slow_loader(times_us, found, tmp_path):
    (tmp_path / "traces").mkdir()
    for rank in (0, 1):
        write_trace(tmp_path / "traces" / f"{rank}.json", rank, times_us[rank], times_us[2])
    advice = consult(job_with_log(tmp_path, 1)[0], tmp_path / "traces").advice
    assert advice.case.measured_s == pytest.approx(10)
    assert [found in each for each in advice.symptoms] == [True] * bool(found)


@pytest.mark.slow
def test_a_network_bench_shows_a_slow_link(data, tmp_path):
    job, benches = job_with_log(tmp_path, 1)[0], data / "nccl-tests"
    assert not consult(job, benches / "v2.17-h100-1node-8gpu-5collectives.log").advice.symptoms
    assert "A link is slow" in consult(job, benches / "aws-a100-2nodes-srun-labels.out").advice.symptoms[0]


@pytest.mark.slow
def test_a_log_of_another_run_is_left_out(tmp_path):
    job, log = job_with_log(tmp_path, 1, 2.2)
    log.write_text(log.read_text().replace("size: 64", "size: 128"))
    with pytest.warns(InputWarning, match="another run than the job: it has global_batch_size 128"):
        assert "step_time_s" not in api.advise([job, log], system="h100-sxm", n=1)


@pytest.mark.slow
def test_a_log_alone_is_enough(data):
    table = api.advise(data / "logs/bigscience-2021-v100-tp4-pp4.out", system="a100-40gb", n=1)
    assert table.step_time_s[0] and "--" in table.changes[1]


def test_an_open_job_is_refused_with_the_options_that_settle_it(tmp_path):
    (tmp_path / "job.sh").write_text(f"python pretrain_gpt.py {GPT} --micro-batch-size $1")
    with pytest.raises(InputError, match=r"line 1: \$1 is not set\). Add --gpus N, --var 1=VALUE"):
        consult(tmp_path / "job.sh")
    assert len(api.advise(tmp_path / "job.sh", system="h100-sxm", gpus=8, variables={1: 1}))


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(set(JOBS) - {"megatron_deepspeed.sh", "titan_older.toml"}))
def test_the_sweep_begins_with_the_jobs_own_layout_and_has_its_settings(name, tmp_path):
    found = of_example(name)
    (tmp_path / "sweep.yaml").write_text(text := sweep_of_advice(found.advice, Site.of("h100-sxm", {}), "results"))
    planned = api.plan(tmp_path / "sweep.yaml")
    assert list(planned.run_name[:2]) == [run.name for run in found.advice.runs]
    if name == "megatron.sh":
        config = yaml.safe_load(text)
        assert config["cluster"] == {
            "partition": "training",
            "account": "lab",
            "submit_options": ["--reservation=autumn"],
        }
        assert "--lr" in config["experiments"]["advise"]["trainer_options"]["arguments"]
