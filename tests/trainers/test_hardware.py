"""A job that is planned can start on its hardware, in the place and with the memory that its prediction assumes."""

import re

import pytest
from test_megatron_adapter import MEGATRON, started, training_of

from meshsweep import api
from meshsweep.errors import InputError
from meshsweep.predict.prediction import machine_for, predict_rows
from meshsweep.schedulers.script import environment_lines
from meshsweep.schedulers.site import Request
from meshsweep.schedulers.slurm_options import srun
from meshsweep.spec.settings.cluster import Cluster
from meshsweep.spec.settings.system import System, load_system
from meshsweep.trainers.hardware import kernel_rules, lacks_multicast
from meshsweep.trainers.megatron.adapter import MegatronOptions

pytestmark = pytest.mark.filterwarnings("ignore::meshsweep.errors.InputWarning")

OPTIONS = {"megatron": {"script": "/m.py"}, "torchtitan": {"checkout": "/t"}}


def experiment_with(trainer="megatron", version=None, **keys):
    sizes = {"model": "deepseek-v3", "gpus": 256, "seq_len": 4096, "global_batch_size": 256, "micro_batch_size": 1}
    options = OPTIONS[trainer] | ({"version": version} if version else {})
    return {"trainer": trainer, "trainer_options": options, "tp": 1, "pp": 1, "zero_stage": 3} | sizes | keys


def reason_on(system, **keys):
    try:
        api.plan({"system": system, "experiments": {"e": experiment_with(**keys)}})
    except InputError as error:
        return str(error)
    return ""


DEEPEP, HYBRIDEP = {"dispatcher": "deepep"}, {"dispatcher": "hybridep"}
OVERLAP = {"model": "llama-8B", "tp": 2, "tp_overlap": True}


@pytest.mark.parametrize(
    ("system", "keys", "reason"),
    [
        ("h100-sxm", DEEPEP | {"ep": 64}, ""),
        ("h100-sxm", DEEPEP | {"ep": 256}, "144 or 160"),
        ("gb200", DEEPEP | {"ep": 8}, "NVLink spans nodes"),
        ("gb300", DEEPEP | {"ep": 4, "trainer": "torchtitan"}, "NVLink spans nodes"),
        ("mi300x", DEEPEP | {"ep": 8}, "NVIDIA"),
        ("gh200", DEEPEP | {"ep": 4}, ""),
        ("gh200", DEEPEP | {"ep": 8}, "8 GPUs a node"),
        ("a100-80gb", DEEPEP | {"ep": 16}, "Hopper"),
        ("gb200", HYBRIDEP | {"ep": 64, "seq_len": 32768}, ""),
        ("gb200", HYBRIDEP | {"ep": 128, "seq_len": 32768}, "21,844"),
        ("mi355x", HYBRIDEP | {"ep": 8}, "NVIDIA"),
        ("h100-sxm", HYBRIDEP | {"ep": 2, "model": {"base": "mixtral-8x7B", "num_experts": 6}}, "multiple of 4"),
        ("h100-sxm", OVERLAP | {"fp8": "blockwise"}, "excludes fp8 blockwise"),
        ("b200", OVERLAP | {"fp8": "mxfp8"}, ""),
        ("b200", OVERLAP | {"fp8": "mxfp8", "seq_len": 4160}, "multiple of 128"),
        ("h100-sxm", OVERLAP | {"tp": 16}, "within NVLink"),
        ("mi355x", {"trainer": "torchtitan", "fp8": "mxfp8", "model": "llama-8B"}, ""),
        ("mi355x", {"trainer": "torchtitan", "fp8": "mxfp8", "ep": 8}, "Blackwell"),
        ("mi355x", {"trainer": "torchtitan", "version": "0.4", "fp8": "mxfp8", "model": "llama-8B"}, "Blackwell"),
        ("b200", DEEPEP | {"trainer": "torchtitan", "fp8": "mxfp8", "ep": 8}, "does not pad"),
    ],
)
def test_what_a_library_cannot_do_on_a_system_is_left_out(system, keys, reason):
    said = reason_on(system, **keys)
    assert reason in said and bool(said) == bool(reason)


def test_overlap_without_multicast_is_used_only_when_named_and_then_does_without():
    question = {"gpus": 8, "seq_len": 4096, "global_batch_size": 8, "axes": {"tp": 8}}
    assert api.best("llama-8B", system="h100-sxm", **question).tp_overlap[0]
    assert not api.best("llama-8B", system="a100-80gb", **question).tp_overlap.any()
    assert not reason_on("a100-80gb", **OVERLAP)
    training = training_of("llama-8B", tp=2, tp_overlap=True)
    assert [started(training, gpu)["env"].get("UB_SKIPMC") for gpu in ("A100", "GH200", "H200")] == ["1", "1", None]


@pytest.mark.parametrize(("system", "copies"), [("h100-sxm", 2), ("gb200", 1)])
def test_fp8_copies_of_the_weights_are_counted_unless_the_job_gathers_in_fp8(system, copies):
    for stage, expected in ((0, copies), (1, 0)):
        trainings = [training_of("llama-8B", dp=8, zero_stage=stage, fp8=fp8) for fp8 in ("none", "tensorwise")]
        before, after = predict_rows([each.run for each in trainings], load_system(system))
        more_gib = after["predicted_memory_gib"] - before["predicted_memory_gib"]
        assert more_gib * 2**30 / 8.03e9 == pytest.approx(expected, abs=0.15)
        assert ("--fp8-param-gather" in started(trainings[1])["words"]) == (expected == 0)


def test_the_fused_loss_is_the_kernel_that_is_counted():
    assert "--cross-entropy-fusion-impl te" in " ".join(started(training_of("llama-8B", fused_loss=True))["words"])


@pytest.mark.parametrize(("gpus", "segment"), [(4, None), (32, 8), (72, 18), (256, 16), (76, 1)])
def test_a_job_asks_for_the_share_of_a_rack_that_is_predicted(project, gpus, segment):
    experiment = experiment_with(model="llama-tiny", gpus=gpus, global_batch_size=gpus)
    project.configure({"e": experiment}, system="gb200")
    project.meshsweep("plan", "--configfile", "sweep.yaml", "--scripts", "scripts", "-o", "plan.csv")
    api.export(project.folder / "plan.csv", 1, project.folder / "job")
    for script in (next(project.folder.glob("scripts/e/**/bench.slurm")), project.folder / "job/train.slurm"):
        assert re.findall(r"^#SBATCH --segment=(\d+)", script.read_text(), re.MULTILINE) == [str(segment)] * bool(
            segment
        )
    domain = machine_for(load_system("gb200"), [training_of("llama-tiny", dp=gpus).run]).fast_domain
    assert min(domain[0], gpus) == 4 * (segment or 1)


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ("--rotary-base 500000 --norm-epsilon 1e-5", ["--rotary-base", "500000", "--norm-epsilon", "1e-5"]),
        (["--lr 0.1", "--data-path", "/my data"], ["--lr", "0.1", "--data-path", "/my data"]),
        ("--lr=0.1 --data-path '/my data' \\\n--finetune", ["--lr=0.1", "--data-path", "/my data", "--finetune"]),
        ("--data-path=/my data", ["--data-path=/my data"]),
    ],
)
def test_options_that_are_typed_as_one_line_become_words(given, words):
    assert list(MegatronOptions(script="/m.py", arguments=given).arguments) == words
    command = srun(Cluster(launch_options=given), Request(1, 1, 1, 0, 0, False))
    assert command[-len(words) :] == words


def test_a_line_hides_no_flag_and_no_module():
    assert "--tp-comm-overlap contradicts" in reason_on(
        "h100-sxm", trainer_options={"script": "/m.py", "arguments": "--lr 0.1 --tp-comm-overlap"}
    )
    assert MEGATRON.doubts(training_of("llama-8B", options={"arguments": "--lr 0.1 --squared-relu"}))
    assert environment_lines(Cluster(modules="cuda/12 nccl"))[0] == "module load cuda/12 nccl"


@pytest.mark.parametrize("name", ["NVIDIA H100 80GB", "h100", "nvidia_h100"])
def test_a_gpu_is_known_however_its_name_is_spelled(name):
    assert not kernel_rules(System(gpu_model=name))
    assert lacks_multicast(name.replace("h100", "a100").replace("H100", "A100"))
