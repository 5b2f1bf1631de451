"""The adapter for torchtitan, and the real 0.2 and 0.4 on its configs."""

import importlib.util
import json
import math
import os
import subprocess
import sys
import tomllib
from dataclasses import replace
from pathlib import Path

import pytest
from pydantic import ValidationError
from support import TESTS, mtp_count, require

from meshsweep.logs.timing import summarize_steps
from meshsweep.plan.validity import rules_for
from meshsweep.results.attempt import LOG_FILE
from meshsweep.results.harvest import write_steps_from_log
from meshsweep.results.outcome import read_steps
from meshsweep.spec.job import Placement, Training
from meshsweep.spec.layout import Layout
from meshsweep.spec.models.counts import parameter_count
from meshsweep.spec.models.shape import Shape
from meshsweep.spec.rules import first_broken
from meshsweep.spec.run import Run
from meshsweep.spec.settings.experiment import Experiment
from meshsweep.spec.settings.model_source import find_model
from meshsweep.spec.settings.validation import TRUSTED_PATHS
from meshsweep.trainers.logged_settings import logged_settings
from meshsweep.trainers.torchtitan.adapter import Torchtitan, TorchtitanOptions

TITAN = Torchtitan()
SEQ_LEN = 32
LLAMA = Shape(2, 64, 4, 192, 2048, 2)
QWEN = replace(LLAMA, head_dim=32, qk_norm=True)
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
QWEN_MOE, MIXTRAL = replace(QWEN, **EXPERTS), replace(LLAMA, **EXPERTS)
LATENT = replace(LLAMA, kv_lora_rank=32, qk_nope_head_dim=32, qk_rope_head_dim=32, v_head_dim=32)
DEEPSEEK = replace(
    LATENT, q_lora_rank=64, shared_expert_intermediate_size=128, num_dense_layers=1, sigmoid_router=True, **EXPERTS
)
QWEN35 = replace(find_model("qwen3.5-tiny", Path()).shape, vocab_size=2048)
SHARDED = {"dp": 2, "zero_stage": 3}
LEAN = {"recompute": "full", "recompute_layers": 1, "master_weights": False}


def training_of(version, shape=LLAMA, base=None, checkout="/opt/torchtitan", **axes):
    layout = replace(Layout(micro_batch_size=2, batch_accumulation_per_replica=2), **axes)
    options = {"checkout": str(checkout), "base_config": base or {}} | ({"version": version} if version else {})
    return Training(Run(shape, layout, SEQ_LEN, "bf16", "torchtitan"), 2, 3, options=options)


def experiment_of(training):
    given = {"model": "llama-tiny", "gpus": 1, "seq_len": 8, "global_batch_size": 1, "trainer": "torchtitan"}
    return Experiment.model_validate(given | {"trainer_options": training.options})


def reason_for(training):
    return first_broken(rules_for(experiment_of(training), "cuda"), training.run)


def program_of(training):
    return TITAN.program(training, Placement("cuda", training.run.layout.gpus))


def started(program, folder, **env):
    """The arguments and variables with which the command starts Python."""
    folder.mkdir(exist_ok=True)
    for name, text in program.files.items():
        (folder / name).write_text(text)
    python = folder / "python"
    python.write_text('#!/bin/sh\necho "$@"\nenv\n')
    python.chmod(0o755)
    env |= {"PATH": os.environ["PATH"], "MESHSWEEP_PYTHON": str(python), "MESHSWEEP_RUN_DIR": str(folder)}
    words, *variables = subprocess.check_output(["bash", "-uec", program.command], env=env, text=True).splitlines()
    assert words.startswith("-m torchtitan.train ")
    return {"arguments": words.split()[2:], "env": dict(line.split("=", 1) for line in variables)}


def checkout_with(folder, number, file):
    for name, text in {"assets/version.txt": number, "torchtitan/__init__.py": "1/0", f"torchtitan/{file}": ""}.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


def check_says(version, folder):
    check = TITAN.needs(experiment_of(training_of(version))).check
    env = os.environ | {"PYTHONPATH": str(folder)}
    return subprocess.check_output([sys.executable, "-c", check], env=env, text=True)


def test_the_version_is_told_or_detected_and_detection_is_not_hashed(tmp_path):
    new = checkout_with(tmp_path, "0.4.0", "training_engine.py")
    assert "torchtitan.toml" in program_of(training_of(None)).files
    assert "torchtitan.toml" in program_of(training_of("0.2", checkout=new)).files
    assert list(program_of(training_of(None, checkout=new)).files) == ["meshsweep_recipe.py"]
    assert TorchtitanOptions(checkout=str(new)).model_dump(exclude_defaults=True) == {"checkout": str(new)}
    assert TorchtitanOptions(checkout="/t", version=0.4) == TorchtitanOptions(checkout="/t", version="0.4.0")
    with pytest.raises(ValidationError, match="version"):
        TorchtitanOptions(checkout="/t", version=0.3)


@pytest.mark.parametrize(
    ("planned", "number", "file", "problem"),
    [
        ("0.2", "0.2.2", "config/job_config.py", ""),
        ("0.4", "0.4.0", "training_engine.py", ""),
        (None, "0.4.0", "training_engine.py", "planned for 0.2"),
        ("0.2", "0.2.2", "trainer.py", "only the releases"),
        ("0.4", "0.5.0", "training_engine.py", "only the releases"),
    ],
)
def test_the_check_names_a_wrong_version(planned, number, file, problem, tmp_path):
    said = check_says(planned, checkout_with(tmp_path, number, file))
    assert problem in said
    assert len(said.splitlines()) == bool(problem)


@pytest.mark.parametrize(
    ("env", "expected"),
    [({}, "expandable_segments:True"), ({"PYTORCH_ALLOC_CONF": ""}, ""), ({"PYTORCH_CUDA_ALLOC_CONF": "a:1"}, None)],
)
def test_the_allocator_option_never_replaces_the_users(env, expected, tmp_path):
    assert started(program_of(training_of("0.2")), tmp_path, **env)["env"].get("PYTORCH_ALLOC_CONF") == expected


@pytest.mark.parametrize(
    ("version", "base", "axis"),
    [
        ("0.2", {"model": {"converters": ["quantize.linear.float8"]}}, "fp8"),
        ("0.2", {"parallelism": {"expert_parallel_degree": 8}}, "ep"),
        ("0.2", {"parallelism": {"enable_async_tensor_parallel": True}}, "tp_overlap"),
        ("0.2", {"debug": {"moe_force_load_balance": True}}, "routing"),
        ("0.4", {"training": {"mixed_precision_reduce": "bfloat16"}}, "grad_dtype"),
        ("0.4", {"activation_remat": None}, "recompute"),
    ],
)
def test_a_key_that_an_axis_controls_is_refused(version, base, axis):
    options = training_of(version, base=base).options
    with pytest.raises(ValidationError, match=f"give {axis} instead"):
        TorchtitanOptions.model_validate(options)
    TorchtitanOptions.model_validate(options, context=TRUSTED_PATHS)


def test_reserved_memory_reaches_the_table(tmp_path):
    line = (
        "[titan] - root - INFO - step: {:2}  loss:  7.6  grad_norm:  1.9  memory: {}GiB(3.75%)  tps: 463  mfu: 1.00%\n"
    )
    (tmp_path / LOG_FILE).write_text(line.format(1, 30.25) + line.format(2, 41.5))
    assert not write_steps_from_log(tmp_path, replace(training_of("0.2"), warmup_steps=1))
    assert summarize_steps(read_steps(tmp_path))["peak_reserved_gib"] == 41.5


def test_a_whole_toml_works_on_02_only():
    base = {
        "model": {"flavor": "8B", "hf_assets_path": "/own", "converters": []},
        "training": {"dataset": "c4", "dataset_path": "/data", "seq_len": 8192},
        "parallelism": {"tensor_parallel_degree": 8, "expert_parallel_degree": 1},
        "quantize": {"linear": {"float8": {"enable_fsdp_float8_all_gather": True, "filter_fqns": ["wk"]}}},
    }
    training = training_of(None, base=base)
    TorchtitanOptions.model_validate(training.options)
    config = tomllib.loads(program_of(training).files["torchtitan.toml"])
    assert (config["model"]["hf_assets_path"], config["training"]["dataset_path"]) == ("/own", "/data")
    assert not TITAN.doubts(training)
    assert len(TITAN.doubts(training_of(None, base=base, fp8="tensorwise"))) == 2
    with pytest.raises(ValidationError, match="has no TOML"):
        TorchtitanOptions.model_validate(training_of("0.4", base=base).options)


def test_the_older_key_for_a_tokenizer_counts_too():
    training = training_of("0.2", replace(LLAMA, vocab_size=512), {"model": {"tokenizer_path": "assets/mine"}})
    assert not reason_for(training)
    model = tomllib.loads(program_of(training).files["torchtitan.toml"])["model"]
    assert (model["hf_assets_path"], model.get("tokenizer_path")) == ("/opt/torchtitan/assets/mine", None)


@pytest.mark.parametrize("version", ["0.2", "0.4"])
def test_a_setting_without_a_column_is_doubted(version):
    (doubt,) = TITAN.doubts(training_of(version, base={"training": {"dtype": "bfloat16"}}))
    assert "training.dtype = bfloat16" in doubt
    assert bool(TITAN.doubts(replace(training_of(version), warmup_steps=1))) == (version == "0.4")


@pytest.mark.parametrize(
    ("version", "case", "reason"),
    [
        ("0.2", {"shape": QWEN_MOE, "pp": 2, **SHARDED}, "no pipeline"),
        ("0.2", {"shape": replace(QWEN_MOE, num_dense_layers=1)}, "dense layers"),
        ("0.2", {"shape": QWEN_MOE, "ep": 2, "dispatcher": "deepep", **SHARDED}, "deepep only"),
        ("0.2", {"shape": QWEN_MOE, "ep": 2, "dp": 2}, "ZeRO shards over"),
        ("0.2", {"shape": QWEN_MOE, "fp8": "tensorwise"}, "rowwise"),
        ("0.2", {"shape": replace(LLAMA, intermediate_size=200), "fp8": "rowwise"}, "multiples of 16"),
        ("0.2", {"tp": 2, "tp_overlap": True, **SHARDED}, "needs compile"),
        ("0.2", {"grad_dtype": "bf16"}, "in fp32"),
        ("0.4", {"fp8": "rowwise"}, "none or mxfp8"),
        ("0.4", {"shape": QWEN_MOE, "tp": 2}, "at least tp"),
        ("0.4", {"cp": 2, "cp_mode": "ring", **SHARDED}, "ulysses"),
        ("0.4", {"cp": 4, **SHARDED}, "key-value heads"),
    ],
)
def test_what_a_version_cannot_run_is_left_out(version, case, reason):
    assert reason in reason_for(training_of(version, **case))


@pytest.mark.parametrize(
    ("version", "case", "changes"),
    [
        ("0.2", {"shape": QWEN_MOE, "tp": 2}, {"expert_tp": 2}),
        ("0.2", {"shape": QWEN_MOE, "ep": 2, "dispatcher": "alltoall"}, {"dispatcher": ""}),
        ("0.2", {"cp": 2, "cp_mode": "ring", **SHARDED}, {}),
        (
            "0.4",
            {"shape": QWEN_MOE, "dispatcher": "deepep", "grad_dtype": "fp32"},
            {"dispatcher": "", "grad_dtype": ""},
        ),
        ("0.4", {"cp": 2}, {"packed_qkv": False}),
    ],
)
def test_layouts_that_run_alike_collapse(version, case, changes):
    training = training_of(version, **case)
    assert TITAN.collapsed(training.run, experiment_of(training)) == replace(training.run.layout, **changes)


@pytest.mark.parametrize(
    ("version", "case", "has_trial"),
    [
        ("0.2", {"shape": DEEPSEEK, "tp": 2, "ep": 2}, True),
        ("0.2", {"pp": 2}, False),
        ("0.4", {"pp": 2}, True),
        ("0.2", {"tp": 2, "tp_overlap": True, "compile": True}, False),
        ("0.2", {"shape": DEEPSEEK, "ep": 2, "dispatcher": "deepep"}, False),
        ("0.4", {"shape": DEEPSEEK, "ep": 2, "dispatcher": "hybridep"}, False),
    ],
)
def test_a_run_that_needs_real_peers_gets_no_trial(version, case, has_trial):
    assert TITAN.can_try(training_of(version, **case, **SHARDED)) == has_trial


# Each runs as its last rank, on a fake process group, and says how far a CPU gets with it.
CASES = {
    "0.2": {
        "llama": ("train", {"shape": replace(LLAMA, intermediate_size=1001), "recompute": "selective"}),
        "llama-zero-bubble": ("start", {"pp": 2, "pp_schedule": "zero_bubble", **SHARDED}),
        "llama-tp-hsdp": ("train", {"tp": 2, "dp": 4, "zero_stage": 2, "zero_group_size": 2}),
        "llama-cp": ("start", {"cp": 2, "cp_mode": "ring", **SHARDED}),
        "llama-lean": ("train", {"offload": "all", **LEAN, **SHARDED}),
        "llama-interleaved": (
            "start",
            {
                "shape": replace(LLAMA, num_hidden_layers=4),
                "pp": 2,
                "pp_schedule": "interleaved",
                "virtual_stages": 2,
                **SHARDED,
            },
        ),
        "llama-tensorwise": ("build", {"fp8": "tensorwise", "tp": 2, "tp_overlap": True, "compile": True, **SHARDED}),
        "qwen-tied": ("train", {"shape": replace(QWEN, tie_word_embeddings=True), "tp": 2, **SHARDED}),
        "qwen-ep": ("train", {"shape": QWEN_MOE, "ep": 2, "recompute": "full", **SHARDED}),
        "qwen-ep-selective": ("train", {"shape": QWEN_MOE, "ep": 2, "recompute": "selective", **SHARDED, "dp": 4}),
        "mixtral-tp": ("train", {"shape": MIXTRAL, "tp": 2, "expert_tp": 2, "routing": "natural", **SHARDED}),
        "latent": ("train", {"shape": LATENT}),
        "deepseek-etp": ("train", {"shape": DEEPSEEK, "tp": 2, "ep": 2, "expert_tp": 2, **SHARDED}),
        "deepseek-pp": ("start", {"shape": DEEPSEEK, "tp": 2, "pp": 2, "ep": 4, **SHARDED}),
        "deepseek-rowwise": ("build", {"shape": DEEPSEEK, "fp8": "rowwise", "ep": 2, **SHARDED}),
        "deepseek-mxfp8": ("build", {"shape": DEEPSEEK, "fp8": "mxfp8", "ep": 2, **SHARDED}),
    },
    "0.4": {
        "llama": ("train", {"shape": replace(LLAMA, tie_word_embeddings=True), "fused_loss": True}),
        "llama-tp": ("train", {"tp": 2, "dp": 2, "tp_mode": "all_reduce", "grad_dtype": "bf16", "recompute": "full"}),
        "llama-cp": ("train", {"cp": 2, "compile": True, **SHARDED}),
        "llama-pp": ("start", {"pp": 2, **SHARDED}),
        "llama-lean": ("train", {"offload": "all", "document_len": 8, **LEAN, **SHARDED}),
        "deepseek-mtp": ("train", {"shape": replace(DEEPSEEK, mtp_layers=1)}),
        "qwen3.5": ("start", {"shape": QWEN35, "tp": 2, **SHARDED}),
        "qwen3.5-moe": ("build", {"shape": find_model("qwen3.5-35B-A3B", Path()).shape, "ep": 2, **SHARDED}),
        "llama-lora": ("train", {"lora_rank": 4}),
        # The CPU's fused AdamW takes no moments in bf16.
        "llama-moments": ("start", {"optimizer": "adamw_bf16"}),
        "qwen-lora": ("train", {"shape": QWEN_MOE, "tp": 2, "ep": 2, "lora_rank": 4, "lora_targets": "attention"}),
        "llama-overlap": ("build", {"tp": 2, "tp_overlap": True}),
        "qwen-ep": ("train", {"shape": QWEN_MOE, "tp": 2, "ep": 4, "recompute": "selective", **SHARDED}),
        "mixtral": (
            "train",
            {"shape": replace(MIXTRAL, num_dense_layers=1, shared_expert_intermediate_size=96), "routing": "natural"},
        ),
        "latent-cp": ("train", {"shape": LATENT, "cp": 2, "zero_stage": 2}),
        "deepseek-ep": ("train", {"shape": DEEPSEEK, "ep": 2, **SHARDED}),
        "deepseek-deepep": ("build", {"shape": DEEPSEEK, "ep": 2, "dispatcher": "deepep", **SHARDED}),
        "deepseek-hybridep": ("build", {"shape": DEEPSEEK, "ep": 2, "dispatcher": "hybridep", **SHARDED}),
        "deepseek-mxfp8": ("build", {"shape": DEEPSEEK, "fp8": "mxfp8", "ep": 2, **SHARDED}),
    },
}


def write_assets(checkout):
    """A tokenizer of 256 words and some short documents, where the repository has its own."""
    from tokenizers import Tokenizer, models, pre_tokenizers

    folder, data = checkout / "tests/assets/tokenizer", checkout / "tests/assets/c4_test"
    folder.mkdir(parents=True)
    data.mkdir()
    tokenizer = Tokenizer(models.WordLevel({f"w{index}": index for index in range(256)}, unk_token="w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"bos_token": "w1", "eos_token": "w2"}))
    texts = [" ".join(f"w{3 + index * word % 250}" for word in range(5 + index % 9)) for index in range(200)]
    (data / "data.json").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))


def check_run(version, training, depth, folder):
    run, found = training.run, json.loads((folder / "found.json").read_text())
    assert "error" not in found, found["error"]
    assert found["parameters"] - found["adapters"] == parameter_count(run.shape) + mtp_count(run.shape)
    assert found["trained"] == (found["adapters"] if run.layout.lora_rank else found["parameters"])
    assert bool(found["adapters"]) == bool(run.layout.lora_rank)
    assert found["dtypes"] == ["torch.float32" if run.layout.master_weights else "torch.bfloat16"]
    routers_and_head = ("output", "lm_head", "gate")
    linears = {name: kind for name, kind in found["classes"].items() if "Linear" in kind and kind != "QKVLinear"}
    for name, kind in linears.items():
        is_fp8 = run.layout.fp8 != "none" and not name.endswith(routers_and_head)
        assert ("Float8" in kind or "MX" in kind) == is_fp8, name
    if version == "0.4" and run.layout.tp_overlap:
        assert "AsyncRowParallelLinear" in linears.values()
    if version == "0.4" and run.shape.num_experts:
        classes = " ".join(found["classes"].values()).lower()
        assert ("roundrobin" in classes) == (run.layout.routing == "balanced")
        assert run.layout.dispatcher in classes
    if version == "0.2":
        assert (found["rotation"] == "ALL_TO_ALL") == (run.layout.cp > 1)
        experts = [kind for name, kind in found["weights"].items() if ".experts." in name]
        assert all((kind != "Tensor") == (run.layout.fp8 != "none") for kind in experts)
    row, logged = run.to_row(), logged_settings(folder / "log.txt")
    stated = {column: logged[column] for column in TITAN.logged_columns if column in logged}
    assert stated == {column: row[column] for column in stated}
    if depth == "build":
        return
    assert {"dp", "tp", "pp", "cp", "micro_batch_size", "global_batch_size", "seq_len"} <= set(stated)
    assert logged.get("recompute", "none") == run.layout.recompute
    if depth == "start":
        return
    steps = TITAN.read_steps(folder / "log.txt", training)
    assert [(step["step"], step["reserved_gib"]) for step in steps] == [(1, 3), (2, 3)]
    if run.layout.gpus == 1:
        assert steps[0]["loss"] == pytest.approx(
            math.log(run.shape.vocab_size) * (1 + 0.3 * run.shape.mtp_layers), abs=1
        )
    if run.layout.recompute_layers:
        assert (logged["recompute_layers"], logged["offload"]) == (1, "all")
    if version == "0.4":
        span = run.layout.document_len or SEQ_LEN
        assert found["sequences"] == [span] * (SEQ_LEN // span * run.layout.micro_batch_size)


@pytest.mark.slow
@pytest.mark.parametrize("version", CASES)
def test_torchtitan_itself_runs_the_configs(version, tmp_path):
    installed = os.environ.get("MESHSWEEP_TORCHTITAN_04", "")
    require(installed, "run scripts/set-up-torchtitan.sh DIR, and set MESHSWEEP_TORCHTITAN_04 to DIR")
    require(version == "0.4" or importlib.util.find_spec("torchtitan"), "torchtitan 0.2 is not installed")
    path = installed if version == "0.4" else f"{installed}/for-0.2"
    assert not check_says(version, path)
    write_assets(tmp_path)
    trainings = {name: training_of(version, checkout=tmp_path, **case) for name, (_, case) in CASES[version].items()}
    for name, training in trainings.items():
        assert not reason_for(training), name
        gpus = training.run.layout.gpus
        if version == "0.2" and training.run.layout.pp > 1:
            start = started(program_of(training), tmp_path / name) | {"fake_ranks": gpus}
        else:
            start = started(TITAN.trial_program(training, Placement("cuda", gpus), gpus - 1), tmp_path / name)
        (tmp_path / name / "start.json").write_text(json.dumps(start | {"depth": CASES[version][name][0]}))
    script = TESTS / "torchtitan_on_cpu.py"
    command = [sys.executable, script, version, *(tmp_path / name for name in trainings)]
    subprocess.run(command, env=os.environ | {"PYTHONPATH": path}, check=True, timeout=600)
    failures = []
    for name, training in trainings.items():
        try:
            check_run(version, training, CASES[version][name][0], tmp_path / name)
        except AssertionError as error:
            failures.append(f"{name}: {error}")
    assert not failures, "\n".join(failures)
