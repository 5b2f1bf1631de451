"""The nanotron adapter, and nanotron's own code on what it writes.

MESHSWEEP_NANOTRON lists checkouts of nanotron, separated as in PATH. They need `dacite` on Python's path.
"""

import json
import os
import shlex
import socket
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import yaml
from pydantic import ValidationError
from support import TESTS

from meshsweep.logs.verdict import read_verdict
from meshsweep.spec.job import Placement, Training
from meshsweep.spec.layout import Layout
from meshsweep.spec.models.counts import parameter_count
from meshsweep.spec.models.shape import Shape
from meshsweep.spec.run import Run
from meshsweep.spec.settings.experiment import Experiment
from meshsweep.trainers.nanotron.adapter import CONFIG_FILE, Nanotron, NanotronOptions

SHAPE = Shape(4, 32, 4, 64, 128, 2)
STEPS = 3
CHECKOUTS = [path for path in os.environ.get("MESHSWEEP_NANOTRON", "").split(os.pathsep) if path]


def training_of(base=None, script="/n/run_train.py", shape=SHAPE, dtype="bf16", profiled_steps=0, **axes):
    run = Run(
        shape, Layout(**{"micro_batch_size": 2, "batch_accumulation_per_replica": 2} | axes), 16, dtype, "nanotron"
    )
    options = {"script": str(script), "base_config": base or {}}
    return Training(run, STEPS, 1, profiled_steps, learning_rate=1e-2, options=options)


def program_of(training):
    return Nanotron().program(training, Placement("cuda", training.run.layout.gpus))


def model_config(**keys):
    return {"model": {"model_config": keys}}


@pytest.fixture(scope="module", params=CHECKOUTS or [None], ids=lambda path: Path(path or "none").name)
def checkout(request, tmp_path_factory):
    """A copy whose tensors are made on the CPU."""
    if not request.param:
        pytest.skip("MESHSWEEP_NANOTRON names no checkout of nanotron")
    source, copy = Path(request.param), tmp_path_factory.mktemp("nanotron")
    for file in (source / "run_train.py", *(source / "src").rglob("*.py")):
        target, text = copy / file.relative_to(source), file.read_text()
        target.parent.mkdir(parents=True, exist_ok=True)
        target.write_text(text if file.name == "timers.py" else text.replace('"cuda"', '"cpu"'))
    helper = TESTS / "nanotron_on_cpu.py"
    (copy / "python").write_text(f'#!/bin/sh\nexec {shlex.join([sys.executable, str(helper)])} "$@"\n')
    (copy / "python").chmod(0o755)
    return copy


def train(checkout, folder, **settings):
    """What each rank recorded."""
    training = training_of(script=checkout / "run_train.py", **settings)
    program, gpus = program_of(training), training.run.layout.gpus
    folder.mkdir(exist_ok=True)
    for name, text in program.files.items():
        (folder / name).write_text(text)
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    env = os.environ | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "WORLD_SIZE": str(gpus)}
    env |= {"MESHSWEEP_PYTHON": str(checkout / "python"), "OMP_NUM_THREADS": "1"}
    env["PYTHONPATH"] = os.pathsep.join([str(checkout / "src"), env.get("PYTHONPATH", "")])
    with (folder / "log").open("a") as log:
        ranks = [
            subprocess.Popen(
                ["bash", "-c", program.command],
                cwd=folder,
                env=env | {"RANK": str(rank), "LOCAL_RANK": str(rank)},
                stdout=log,
                stderr=log,
            )
            for rank in range(gpus)
        ]
        try:
            codes = [rank.wait(180) for rank in ranks]
        finally:
            for rank in ranks:
                rank.kill()
    assert not any(codes), (folder / "log").read_text()[-3000:]
    steps = Nanotron().read_steps(folder / "log", training)
    assert [step["step"] for step in steps if step["step_time_s"] > 0] == list(range(1, STEPS + 1))
    assert not read_verdict(folder / "log").cause
    records = [json.loads((folder / f"rank{rank}.json").read_text()) for rank in range(gpus)]
    assert steps[-1]["loss"] == pytest.approx(records[-1]["losses"][-1], rel=0.01)
    return records


@pytest.mark.slow
def test_zero_1_shards_the_optimizer_and_trains_as_zero_0_does(checkout, tmp_path):
    whole, sharded = (train(checkout, tmp_path / str(stage), dp=2, zero_stage=stage) for stage in (0, 1))
    count = parameter_count(SHAPE)
    assert [(rank["parameters"], rank["moments"]) for rank in whole] == [(count, count)] * 2
    assert [(rank["parameters"], rank["moments"]) for rank in sharded] == [(count, count // 2)] * 2
    assert sharded[0]["weight_sum"] == sharded[1]["weight_sum"] == pytest.approx(whole[0]["weight_sum"], rel=1e-4)
    assert sharded[0]["losses"] == pytest.approx(whole[0]["losses"], rel=1e-3)


CASES = {
    "tied": {"shape": replace(SHAPE, tie_word_embeddings=True), "recompute": "full", "profiled_steps": 1},
    "tp": {"tp": 2},
    "tp_all_reduce": {"tp": 2, "tp_mode": "all_reduce", "dtype": "fp16"},
    "gpipe": {"pp": 2, "pp_schedule": "gpipe"},
    "pp_zero": {"pp": 2, "dp": 2, "zero_stage": 1},
    "qwen2": {"base": model_config(is_qwen2_config=True), "dp": 2, "zero_stage": 1},
}


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_nanotron_trains_the_model_of_the_row(checkout, tmp_path, case):
    first, *_ = train(checkout, tmp_path, **CASES[case])
    run = training_of(**CASES[case]).run
    # nanotron counts the norms once on each tensor-parallel rank.
    copies = (run.layout.tp - 1) * (2 * SHAPE.num_hidden_layers + 1) * SHAPE.hidden_size
    assert first["parameters"] == parameter_count(run.shape) + copies
    assert first["model"] == ("Qwen2ForTraining" if case == "qwen2" else "LlamaForTraining")


@pytest.mark.parametrize(
    ("keys", "column"),
    [
        ({"moe_config": {}}, "num_experts"),
        ({"sliding_window_size": 128}, "sliding_window"),
        ({"flex_attention_mask": "document"}, "attention"),
        ({"attention_bias": True}, "qkv_bias"),
        ({"_attn_implementation": "sdpa"}, "attention"),
    ],
)
def test_a_key_that_contradicts_a_column_is_refused(keys, column):
    with pytest.raises(ValidationError, match=f"model.model_config.{next(iter(keys))} .* {column}"):
        NanotronOptions.model_validate(training_of(model_config(**keys)).options)


def test_a_whole_config_of_nanotron_s_is_taken_without_doubt():
    base = model_config(moe_config=None, attention_bias=False, _attn_implementation="flash_attention_2", hidden_size=8)
    data = {"dataset": {"dataset_folder": ["/mine"]}, "seed": 1}
    stages = [{"name": str(step), "start_training_step": step, "sequence_length": 8, "data": data} for step in (1, 900)]
    base |= {"tokenizer": {"tokenizer_name_or_path": "mine"}, "data_stages": stages, "parallelism": {"tp": 8}}
    config = yaml.safe_load(program_of(training_of(base)).files[CONFIG_FILE])
    assert config["tokenizer"] == base["tokenizer"]
    assert config["data_stages"] == [{"name": "1", "start_training_step": 1, "data": data}]
    assert not Nanotron().doubts(training_of(base))


@pytest.mark.parametrize(
    ("base", "key"),
    [
        ({"optimizer": {"accumulate_grad_in_fp32": False}}, "accumulate_grad_in_fp32"),
        ({"optimizer": {"optimizer_factory": {"name": "sgd"}}}, "sgd"),
        (model_config(hidden_act="gelu"), "hidden_act"),
        (model_config(z_loss_enabled=True), "z_loss_enabled"),
        (model_config(no_rope_layer=4), "no_rope_layer"),
        # A run that finished before such keys were refused.
        (model_config(sliding_window_size=4), "sliding_window_size"),
        (model_config(is_qwen2_config=True) | {"data_stages": [{"data": {"dataset": {"a": 1}}}]}, "_use_doc_masking"),
    ],
)
def test_other_changes_to_the_model_are_doubted(base, key):
    (doubt,) = Nanotron().doubts(training_of(base))
    assert key in doubt


def test_a_recommended_config_comes_with_the_mends():
    assert set(Nanotron().config_files_of(training_of())) == set(program_of(training_of()).files)


@pytest.mark.parametrize(("given", "expected"), [({}, "1"), ({"CUDA_DEVICE_MAX_CONNECTIONS": "8"}, "8")])
def test_the_user_s_environment_wins(tmp_path, given, expected):
    (tmp_path / "run_train.py").write_text("import os; print(os.environ['CUDA_DEVICE_MAX_CONNECTIONS'])")
    program = program_of(training_of(script=tmp_path / "run_train.py"))
    for name, text in program.files.items():
        (tmp_path / name).write_text(text)
    env = {"PATH": os.environ["PATH"], "MESHSWEEP_PYTHON": sys.executable} | given
    assert (
        subprocess.check_output(["bash", "-c", program.command], cwd=tmp_path, env=env, text=True).strip() == expected
    )


@pytest.mark.parametrize(
    ("schedules", "pp", "micro_batches", "expected"),
    [
        (["1f1b", "gpipe"], 2, 1, "1f1b"),
        (["1f1b", "gpipe"], 2, 2, "gpipe"),
        (["1f1b", "gpipe"], 4, 1, "gpipe"),
        (["gpipe"], 2, 1, "gpipe"),
    ],
)
def test_one_micro_batch_has_one_schedule(schedules, pp, micro_batches, expected):
    given = {"model": "llama-tiny", "gpus": pp, "seq_len": 8, "global_batch_size": 1, "pp_schedule": schedules}
    run = training_of(pp=pp, pp_schedule="gpipe", batch_accumulation_per_replica=micro_batches).run
    assert Nanotron().collapsed(run, Experiment.model_validate(given)).pp_schedule == expected
