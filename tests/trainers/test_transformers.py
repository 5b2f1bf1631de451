"""The transformers Trainer: its configs, and the real one on CPU ranks under SLURM."""

import contextlib
import json
import os
import re
import runpy
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import yaml
from pydantic import ValidationError
from support import ROOT, python_without_meshsweep, require, thorough, wait_for

from meshsweep import api
from meshsweep.errors import InputError
from meshsweep.spec.job import Placement, Training
from meshsweep.spec.layout import Layout
from meshsweep.spec.models.counts import adapter_count, parameter_count
from meshsweep.spec.models.families import PRESETS
from meshsweep.spec.run import Run
from meshsweep.spec.settings.model_source import find_model
from meshsweep.trainers.transformers.adapter import Transformers, TransformersOptions
from meshsweep.trainers.transformers.model import library_config

TRAINER = Transformers()
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MODEL = {"num_hidden_layers": 4, "hidden_size": 256, "num_attention_heads": 4, "num_key_value_heads": 2}
MODEL |= {"intermediate_size": 768, "vocab_size": 2048}
SWEPT = {"trainer": "transformers", "model": MODEL, "gpus": 2, "seq_len": 256, "global_batch_size": 4}
SWEPT |= {"micro_batch_size": 2, "steps": 3, "warmup_steps": 1}
CPU = {"device": "cpu", "gpus_per_node": 1, "peak_tflops": 1}


def with_adapters(model, run, folder):
    """By the script that a job gets."""
    for name, text in TRAINER.program(Training(run, 1, 0, options={}), Placement("cpu", 1)).files.items():
        (folder / name).write_text(text)
    with contextlib.chdir(folder):
        return runpy.run_path("train.py")["with_adapters"](model)


def left_out(**axes):
    experiment = {"trainer": "transformers", "model": "llama-8B", "gpus": 8, "seq_len": 4096, "global_batch_size": 8}
    with pytest.raises(InputError) as caught:
        api.plan({"system": "a100-80gb", "experiments": {"e": experiment | axes}})
    return str(caught.value)


@pytest.mark.parametrize(
    ("axes", "reason"),
    [
        ({"tp": 2}, "transformers needs tp 1"),
        ({"optimizer": "adamw_8bit", "zero_stage": 3}, "bitsandbytes needs zero_stage 0"),
        ({"model": "gemma-4-26B-A4B", "attention_kernel": "fa2"}, "heads of up to 256"),
        ({"model": "qwen3.5-27B", "trainer": "native"}, "a slow stand-in would rank layouts wrongly"),
        ({"attention_kernel": "fa3"}, "needs a Hopper GPU"),
        ({"trainer": "megatron", "trainer_options": {"script": "/m.py"}, "lora_rank": 8}, "megatron has no LoRA"),
    ],
)
def test_what_cannot_work_is_left_out_with_its_reason(axes, reason):
    assert reason in left_out(**axes)


def test_an_argument_that_an_axis_controls_is_refused():
    with pytest.raises(ValidationError, match="gradient_checkpointing follows from recompute"):
        TransformersOptions(training_arguments={"gradient_checkpointing": True})


def test_a_step_has_its_worst_rank_and_a_loss_that_is_no_number(tmp_path):
    line = "timed step {}: step_time_s={} loss={} grad_norm=1 peak_memory_gib={} reserved_gib=0\n"
    lines = [(1, 2.0, 7, 3), (1, 2.5, 7, 1), (2, 1.0, "nan", 3), (2, 1.0, 7, 3)]
    (tmp_path / "log").write_text("".join(line.format(*each) for each in lines))
    first, second = TRAINER.read_steps(tmp_path / "log", None)
    assert (first["step_time_s"], first["peak_memory_gib"], str(second["loss"])) == (2.5, 3, "nan")


@pytest.mark.slow
def test_the_library_and_peft_count_every_preset_as_we_do(subtests, tmp_path):
    import torch
    import transformers

    for name in (name for name, shape in PRESETS.items() if shape.family in ("llama", "gpt")):
        model = find_model(name, Path())
        layers = model.shape.num_hidden_layers
        if layers > 32 and not name.startswith("gemma"):
            continue
        with subtests.test(name), torch.device("meta"):
            targets = "attention" if name.startswith("qwen3-") and not model.shape.num_experts else "all"
            run = Run(model.shape, Layout(lora_rank=8, lora_targets=targets), 16, "bf16", "transformers")
            config = transformers.AutoConfig.for_model(**library_config(model.shape, model.constants))
            built = transformers.AutoModelForCausalLM.from_config(config)
            trained, everything = with_adapters(built, run, tmp_path).get_nb_trainable_parameters()
            assert (trained, everything - trained) == (
                adapter_count(run.shape, run.layout.mode),
                parameter_count(run.shape),
            )


SWEEPS = {
    "ZeRO, recomputation and LoRA": {
        "whole": {"zero_stage": [0, 2, 3]},
        "lora": {"zero_stage": 3, "lora_rank": 8, "recompute": ["none", "full"], "recompute_layers": 2},
    },
    "hybrids": {
        name: {"model": name, "zero_stage": [0, 3], "recompute": "full", "routing": "natural"}
        for name in ("nemotron-h-tiny", "qwen3.5-tiny")
    },
    "further": {
        "whole": {"zero_stage": [0, 1], "micro_batch_size": 1, "dry_run": "device", "profiler": {"steps": 1}},
        "lora": {"zero_stage": [0, 3], "lora_rank": 8, "frozen_bits": 4},
    },
}


@pytest.mark.slow
@pytest.mark.parametrize("name", ["ZeRO, recomputation and LoRA", "hybrids", thorough("further")])
def test_a_sweep_under_slurm_trains_alike_and_needs_the_predicted_memory(name, project, cluster):
    project.env["SLURM_CONF"] = str(cluster.conf)
    experiments = {key: SWEPT | axes for key, axes in SWEEPS[name].items()}
    project.configure(experiments, system=CPU, cluster={"poll_s": 1, "env": {"GLOO_SOCKET_IFNAME": "lo"}})
    project.measure(profile="slurm")
    rows = project.summary()
    assert [(row["status"], row.get("doubt"), row["nnodes"]) for row in rows] == [("completed", None, 2)] * len(rows)
    with pytest.warns(UserWarning, match="no step time"):
        predicted = api.predict(project.results / "global_summary.csv", system=CPU)
    # A hybrid's peak here is that of scans in plain PyTorch, which no GPU run has.
    peaks = pytest.approx(list(predicted.peak_memory_gib), rel=0.1 if name == "hybrids" else 0.05)
    assert list(predicted.predicted_memory_gib) == peaks
    for experiment in experiments:
        losses = [row["loss"] for row in rows if row["experiment"] == experiment]
        assert len(losses) > 1 and losses == pytest.approx([losses[0]] * len(losses), rel=1e-3)
    if "lora" not in experiments:
        return
    run = Run.from_row(project.by_experiment()["lora"])
    trained = adapter_count(run.shape, run.layout.mode)
    counts = f"trained and all parameters: {trained} {trained + parameter_count(run.shape)}"
    assert counts in (project.folders("lora")[0] / "log.out").read_text()


def test_an_export_without_weights_or_data_has_marks(tmp_path):
    table = api.best("llama-8B", gpus=1, system="rtx-4090", seq_len=1024, global_batch_size=8, lora_rank=8, n=1)
    api.export(table, run=1, output=tmp_path / "job")
    job = json.loads((tmp_path / "job/job.json").read_text())
    assert (job["weights"], job["data"]) == ("FILL_IN_WEIGHTS", "FILL_IN_TEXTS")
    assert "peft" in (tmp_path / "job/requirements.txt").read_text().split()


def test_a_trial_and_a_run_have_the_same_configs():
    run = Run(PRESETS["llama-tiny"], Layout(dp=4, zero_stage=3), 32, "bf16", "transformers")
    training, placement = Training(run, 3, 1, options={}), Placement("cuda", 4)
    trial, whole = TRAINER.trial_program(training, placement, 0), TRAINER.program(training, placement)
    assert trial.files["training_args.json"] == whole.files["training_args.json"]
    assert not TRAINER.can_try(replace(training, run=run.with_layout(Layout(dp=4, zero_stage=2))))


LOAD_ADAPTER = """
import sys, peft, torch, transformers
model = peft.AutoPeftModelForCausalLM.from_pretrained(sys.argv[1], dtype=torch.float32)
tokenizer = transformers.AutoTokenizer.from_pretrained(sys.argv[1])
tokens = tokenizer(open(sys.argv[2]).read(), return_tensors="pt").input_ids
with torch.no_grad():
    tuned = model(tokens[:, :256], labels=tokens[:, :256]).loss.item()
    with model.disable_adapter():
        print(model(tokens[:, :256], labels=tokens[:, :256]).loss.item(), tuned)
"""


@pytest.mark.slow
def test_from_a_hub_id_to_an_adapter_under_plain_sbatch(project, cluster, tmp_path):
    datasets = os.environ.get("MESHSWEEP_DATASETS")
    require(datasets, "run scripts/set-up-datasets.sh DIR, and set MESHSWEEP_DATASETS to DIR")
    text = ROOT / "docs/search.md"
    records = [{"text": text.read_text()[:2500]}] * 3
    records += [{"messages": [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Good day"}]}]
    (project.folder / "texts.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    settings = {"time_limit": 5, "python": python_without_meshsweep(tmp_path)}
    settings["env"] = {"GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": datasets, "HF_DATASETS_CACHE": str(tmp_path / "cache")}
    options = {"training_arguments": {"learning_rate": 0.002, "logging_steps": 1}}
    experiment = {"trainer": "transformers", "trainer_options": options, "model": SMOL, "gpus": 2, "zero_stage": 3}
    experiment |= {"seq_len": 64, "global_batch_size": 4, "micro_batch_size": 2, "lora_rank": 8}
    config = {"system": CPU, "cluster": settings, "experiments": {"smol": experiment}}
    (project.folder / "config.yaml").write_text(yaml.safe_dump(config))
    project.meshsweep("plan", "--configfile", "config.yaml", "-o", "runs.csv")
    choices = ("--config", "config.yaml", "--weights", SMOL, "--option", "data=texts.jsonl", "--steps", 8)
    choices += ("--time-limit", 5)
    assert "FILL_IN" not in project.meshsweep("export", "runs.csv", "--run", 1, "-o", "job", *choices).stderr

    command = ["sbatch", "--parsable", f"--output={tmp_path}/job.out", "job/train.slurm"]
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"} | {
        "SLURM_CONF": str(cluster.conf)
    }
    job_id = subprocess.check_output(command, cwd=project.folder, env=env, text=True).strip()
    ended = re.compile(r"JobState=(COMPLETED|FAILED|TIMEOUT)")
    state = wait_for(lambda: ended.search(cluster.call("scontrol", "show", "job", job_id).stdout), 360)
    assert state[1] == "COMPLETED", (tmp_path / "job.out").read_text()[-3000:]
    said = project.call(sys.executable, "-c", LOAD_ADAPTER, "job/trained", text).stdout
    before, after = map(float, said.split()[-2:])
    assert 2 < before < 6 and after < before - 0.2
