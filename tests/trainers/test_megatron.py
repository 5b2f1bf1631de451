"""Megatron-LM's own parser, checks and model code on the commands that the adapter writes."""

import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from support import TESTS, mtp_count, require
from test_megatron_adapter import MEGATRON, SHAPES, reason_for, started, started_by, training_of

from meshsweep.importing.jobs import Supplied, read_job
from meshsweep.spec.job import Placement
from meshsweep.spec.models.blocks import blocks_of
from meshsweep.spec.models.counts import parameter_count
from meshsweep.trainers import blanks
from meshsweep.trainers.base import RealTraining, Weights
from meshsweep.trainers.logged_settings import logged_settings
from meshsweep.trainers.megatron.flags import layers_by_stage

pytestmark = pytest.mark.slow

RECIPE = {"benchmark_recipe": True}
INTERLEAVED = {"pp_schedule": "interleaved"}
ALL_BIASES = {"qkv_bias": True, "attention_out_bias": True, "mlp_bias": True}
BUILT = {
    "one GPU": training_of("llama-tiny", profiled_steps=2),
    "gpt in fp16": training_of("gpt", "fp16", tp=2, pp=2, tp_mode="all_reduce", grad_dtype="fp32", recompute="full"),
    "fp32": training_of("llama-tiny", "fp32", dp=2, attention="plain", recompute="selective"),
    "tied and uneven": training_of("llama-tiny-tied", pp=3),
    "even and interleaved": training_of("llama-tiny", pp=2, virtual_stages=2, **INTERLEAVED),
    "a stage for the loss": training_of("llama-tiny", pp=5),
    "stages without layers": training_of("llama-tiny", pp=2, virtual_stages=3, **INTERLEAVED),
    "405B as NVIDIA runs it": training_of(
        "llama-405B", tp=8, pp=8, cp=2, cp_mode="ring", virtual_stages=8, zero_stage=1, tp_overlap=True, **INTERLEAVED
    ),
    "tp above the key-value heads": training_of("llama-tiny", tp=4),
    "hybrid cp and ZeRO": training_of("llama-mini", dp=2, cp=4, cp_mode="hybrid", zero_stage=1, zero_group_size=4),
    "ZeRO 2": training_of("llama-tiny", dp=2, tp=2, zero_stage=2, grad_dtype="bf16", fused_loss=True),
    "ZeRO 3": training_of("llama-mini", dp=4, zero_stage=3, zero_group_size=2, fp8="tensorwise", options=RECIPE),
    "qk_norm": training_of("qwen3-8B", tp=2, fp8="blockwise"),
    "qkv_bias": training_of("llama-tiny", shape={"qkv_bias": True}, tp=2),
    "all biases": training_of("llama-tiny", shape=ALL_BIASES, tp=2),
    "a window": training_of("mistral-tiny", cp=2),
    "expert_tp": training_of("mixtral-tiny", dp=2, tp=2, ep=2, expert_tp=2, routing="natural", dispatcher="allgather"),
    "experts under FSDP": training_of("qwen3-moe-tiny", dp=4, ep=2, zero_stage=3),
    "experts under hybrid FSDP": training_of("mixtral-tiny", dp=8, tp=2, ep=4, zero_stage=3, zero_group_size=4),
    "a gated shared expert": training_of(
        "qwen3-moe-tiny",
        shape={"num_experts_per_tok": 1, "shared_expert_intermediate_size": 64, "shared_expert_gate": True},
    ),
    "qwen3-30B": training_of("qwen3-30B-A3B", dp=64, ep=64, zero_stage=1, dispatcher="hybridep", options=RECIPE),
    "deepseek-v3": training_of("deepseek-v3", dp=64, tp=2, pp=4, ep=128, dispatcher="deepep", fp8="mxfp8"),
    "a hybrid": training_of(
        "nemotron-3-nano", dp=4, tp=2, pp=2, cp=2, cp_mode="ring", ep=8, virtual_stages=2, **INTERLEAVED
    ),
    "a hybrid with two depths": training_of("nemotron-h-tiny", shape={"mtp_layers": 2}, pp=2),
    "DeltaNet": training_of("qwen3.5-27B", tp=2, pp=3, cp=2, cp_mode="ring", fp8="tensorwise"),
    "DeltaNet with experts and a depth": training_of("qwen3.5-35B-A3B", shape={"mtp_layers": 1}, dp=8, ep=8),
    "sparse attention": training_of("glm-5", dp=32, pp=4, ep=32),
    "a depth in a pipeline": training_of("deepseek-tiny", shape={"mtp_layers": 1}, pp=2),
    "gpt-oss": training_of("gpt-oss-20B", dp=8, tp=2, ep=16),
    "biases in dense and expert layers": training_of("gpt-oss-tiny", shape={"num_dense_layers": 1}),
}
SELECTIVE = {"recompute": "selective"}
# With the modules that Megatron must end up recomputing.
RECOMPUTED = {
    "selective, dense": (training_of("llama-tiny", **SELECTIVE), ["core_attn"]),
    "selective, experts in FP8": (training_of("mixtral-8x7B", fp8="tensorwise", **SELECTIVE), ["moe_act", "layernorm"]),
    "selective, latent and plain": (
        training_of("deepseek-tiny", attention="plain", **SELECTIVE),
        ["mla_up_proj", "moe_act", "layernorm", "core_attn"],
    ),
    "selective, own modules": (
        training_of("deepseek-tiny", options={"arguments": ["--recompute-modules", "moe"]}, **SELECTIVE),
        ["moe"],
    ),
    "selective, the expansion": (
        training_of("deepseek-tiny", recompute_modules="latent", **SELECTIVE),
        ["mla_up_proj"],
    ),
    "selective, mlp in graphs": (
        training_of("llama-tiny", recompute_modules="mlp", cuda_graphs=True, **SELECTIVE),
        ["mlp"],
    ),
    "selective, no grouped GEMM": (
        training_of("mixtral-tiny", options={"arguments": ["--no-moe-grouped-gemm"]}, **SELECTIVE),
        ["layernorm"],
    ),
}
OVERLAPPED = {"ep_overlap": True, "batch_accumulation_per_replica": 8}
OWN_TOKENIZER = ["--tokenizer-type", "HuggingFaceTokenizer", "--tokenizer-model", "/own"]
VALIDATED = {
    **{name: training_of(name, tp=2, dp=2, zero_stage=1) for name in SHAPES if name[-1] == "B" and "-3." not in name},
    # Only Transformer Engine can build this one.
    "uncompressed queries": training_of("deepseek-tiny", shape={"q_lora_rank": 0}, tp=2),
    "some layers recomputed": training_of("llama-tiny", recompute="full", recompute_layers=3, attention_kernel="fa3"),
    "optimizer on the host": training_of("llama-tiny", zero_stage=1, offload="optimizer", attention_kernel="cudnn"),
    "activations on the host": training_of("llama-tiny", offload="activations", attention_kernel="fa2"),
    "moments in bf16": training_of("llama-tiny", dp=2, zero_stage=1, optimizer="adamw_bf16"),
    "Muon": training_of("mixtral-tiny", dp=2, tp=2, zero_stage=1, optimizer="muon"),
    "Muon without ZeRO": training_of("llama-tiny", dp=2, optimizer="muon"),
    "graphs of experts": training_of("deepseek-tiny", dp=2, ep=2, cuda_graphs=True, options=RECIPE),
    "graphs of a hybrid": training_of("nemotron-h-tiny", cuda_graphs=True),
    "ncclep": training_of("qwen3-30B-A3B", dp=8, ep=8, dispatcher="ncclep", **OVERLAPPED),
    "overlap with biases and graphs": training_of("gpt-oss-20B", dp=8, ep=8, cuda_graphs=True, **OVERLAPPED),
    "deepseek-v3 as NVIDIA runs it": training_of(
        "deepseek-v3",
        shape={"mtp_layers": 1},
        **{"dp": 64, "tp": 2, "pp": 8, "ep": 64, "virtual_stages": 4, "zero_stage": 1, "dispatcher": "deepep"},
        **{"recompute_modules": "latent_and_mlp", "cuda_graphs": True, **SELECTIVE, **INTERLEAVED, **OVERLAPPED},
    ),
    "own data": training_of("llama-tiny", options={"arguments": ["--data-path", "/own", *OWN_TOKENIZER]}),
    "own splits": training_of("llama-tiny", options={"arguments": ["--train-data-path", "/own"]}),
}
TRIAL = training_of(
    "mixtral-tiny", dp=2, tp=2, pp=2, ep=2, zero_stage=1, tp_overlap=True, dispatcher="deepep", profiled_steps=2
)
TRAININGS = BUILT | VALIDATED | {name: training for name, (training, _) in RECOMPUTED.items()}
OWN_TRAINING = "--train-samples 800 --lr 0.01 --save /own --save-interval 5 --data-path /own --split 9,1,0"
EXPORTED = {
    "exported": training_of("mixtral-tiny", dp=2, tp=2, ep=2, zero_stage=1, routing="natural", options=RECIPE),
    "exported with a sigmoid router": training_of("deepseek-tiny", dp=2, ep=2, zero_stage=1, fp8="tensorwise"),
    "exported with FSDP": training_of("llama-tiny", dp=2, zero_stage=3),
    "exported with own arguments": training_of("llama-tiny", options={"arguments": OWN_TRAINING.split()}),
}


def exported(training):
    gpus = training.run.layout.gpus
    command = MEGATRON.export(
        RealTraining(training, weights=Weights("/start", False)), Placement("cuda", gpus)
    ).program.command
    return started_by(re.sub(blanks.PATTERN, lambda mark: "1" if "WARMUP" in mark[0] else "2", command), gpus)


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    megatron = os.environ.get("MESHSWEEP_MEGATRON", "")
    require(megatron and Path(megatron, "megatron").is_dir(), "set MESHSWEEP_MEGATRON; see scripts/set-up-megatron.sh")
    folder = tmp_path_factory.mktemp("megatron")
    cases = {name: started(training) | {"arch": 9, "builds": name in BUILT} for name, training in TRAININGS.items()}
    cases["Blackwell"] = started(training_of("llama-tiny", tp=2), "GB200") | {"arch": 10, "builds": False}
    cases["documents"] = started(training_of("llama-tiny", cp=2, document_len=16)) | {"arch": 9, "builds": False}
    cases["trial"] = started(TRIAL, trial_rank=7) | {"arch": 9, "builds": False}
    cases["FSDP with pp"] = started(training_of("llama-tiny", dp=2, pp=2, zero_stage=3)) | {"arch": 9, "builds": True}
    with_depths = training_of("deepseek-tiny", pp=3, options={"arguments": "--mtp-num-layers 2"})
    cases["multi-token prediction"] = started(with_depths) | {"arch": 9, "builds": False}
    cases |= {name: exported(training) | {"arch": 9, "builds": False} for name, training in EXPORTED.items()}
    (folder / "cases.json").write_text(json.dumps(list(cases.values())))
    command = [sys.executable, TESTS / "megatron_on_cpu.py", "cases.json", "results.json"]
    env = os.environ | {"PYTHONPATH": str(Path(megatron).absolute())}
    done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr[-3000:]
    return dict(zip(cases, json.loads((folder / "results.json").read_text()), strict=True))


def check_model(training, result):
    run = training.run
    assert result["parameters"] == parameter_count(run.shape, run.seq_len) + mtp_count(run.shape)
    assert list(map(len, result["stages"])) == layers_by_stage(run)
    assert [number for stage in result["stages"] for number in stage] == list(range(1, run.shape.total_layers + 1))
    assert result["windows"] == [kind.window for kind in blocks_of(run.shape)]
    assert result["reduces_in_fp32"] == (
        run.layout.grad_dtype == "fp32" if run.layout.grad_dtype else run.dtype == "bf16"
    )


def check_log(training, log):
    row, logged = training.run.to_row(), logged_settings(log)
    assert not logged["doubt"]
    assert "vocab_size" in logged
    stated = {column: logged[column] for column in MEGATRON.logged_columns if column in logged}
    assert stated == {column: row[column] for column in stated}
    return stated.keys()


def check_script(training, log, script):
    """Reading the command gives the columns that Megatron's own parser printed for it."""
    script.write_text(shlex.join(["python", "pretrain_gpt.py", *started(training)["words"]]))
    row = read_job(script, Supplied({"gpus": training.run.layout.gpus})).row
    logged = {name: value for name, value in logged_settings(log).items() if name in MEGATRON.logged_columns and value}
    assert {name: row.get(name) for name in logged} == logged


# One test, so that parallel workers do not each start Megatron.
def test_megatron_takes_every_command_and_builds_our_model(results, tmp_path, subtests):
    assert "rearrange" in results.pop("FSDP with pp")["error"]
    assert {name: result["error"] for name, result in results.items() if "error" in result} == {}
    stated = set()
    for name, training in TRAININGS.items():
        with subtests.test(name):
            assert not reason_for(training)
            if name in BUILT:
                check_model(training, results[name])
            (tmp_path / "log").write_text(results[name]["log"])
            stated |= check_log(training, tmp_path / "log")
            check_script(training, tmp_path / "log", tmp_path / "job.sh")
    assert stated == set(MEGATRON.logged_columns)
    assert results["documents"]["mock_documents"] == [16]
    assert results["own data"]["tokenizer"] == "HuggingFaceTokenizer"
    for name, (_, modules) in RECOMPUTED.items():
        assert results[name]["recomputed"] == modules, name
    for name, training in EXPORTED.items():
        (tmp_path / "log").write_text(results[name]["log"])
        check_log(training, tmp_path / "log")
        assert re.search(r"mock_data \.+ False", results[name]["log"])
        assert re.search(r"check_for_nan_in_loss_and_grad \.+ True", results[name]["log"])
