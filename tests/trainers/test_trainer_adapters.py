"""What the adapters ask of nanotron, Megatron-LM and torchtitan."""

import json
import os
import subprocess
import sys
import tomllib
from dataclasses import replace
from pathlib import Path
from typing import Any

import pytest
import yaml
from pydantic import ValidationError

from meshsweep.plan.validity import RULES
from meshsweep.spec.job import Placement, Program, Training
from meshsweep.spec.layout import Layout
from meshsweep.spec.models.shape import Dtype, Shape
from meshsweep.spec.rules import first_broken
from meshsweep.spec.run import Run
from meshsweep.spec.settings.experiment import Experiment
from meshsweep.trainers import find_trainer
from meshsweep.trainers.megatron.adapter import flags_of

LLAMA = Shape(16, 2048, 32, 8192, 128256, 8)
OPTIONS: dict[str, dict[str, Any]] = {
    "nanotron": {"script": "/opt/nanotron/run_train.py"},
    "megatron": {"script": "/opt/megatron/pretrain_gpt.py"},
    "torchtitan": {"checkout": "/opt/torchtitan"},
}
HOSTILE = "a b'\"$(touch marker)`touch marker`; touch marker #\n{x}"


def training_of(
    trainer: str,
    *,
    shape: Shape = LLAMA,
    dtype: Dtype = "bf16",
    profiled_steps: int = 0,
    options: dict[str, Any] | None = None,
    **axes: Any,
) -> Training:
    layout = replace(Layout(batch_accumulation_per_replica=8), **axes)
    run = Run(shape, layout, 1024, dtype, trainer)
    return Training(run, 10, 3, profiled_steps, (0,), options=OPTIONS[trainer] | (options or {}))


def program_of(training: Training) -> Program:
    program = find_trainer(training.run.trainer).program(training, Placement("cuda", training.run.layout.gpus))
    assert program
    return program


def reason_for(training: Training) -> str:
    given = {"model": "llama-tiny", "gpus": 1, "seq_len": 8, "global_batch_size": 1}
    experiment = Experiment.model_validate(
        given | {"trainer": training.run.trainer, "trainer_options": training.options}
    )
    return first_broken((*RULES, *find_trainer(training.run.trainer).rules(experiment)), training.run)


def nanotron(**settings: Any) -> dict[str, Any]:
    return yaml.safe_load(program_of(training_of("nanotron", **settings)).files["nanotron.yaml"])


def megatron(**settings: Any) -> dict[str, str]:
    return {flag[2:]: " ".join(values) for flag, *values in flags_of(training_of("megatron", **settings))}


def torchtitan(**settings: Any) -> dict[str, Any]:
    return tomllib.loads(program_of(training_of("torchtitan", **settings)).files["torchtitan.toml"])


def write_files(program: Program, folder: Path) -> None:
    folder.mkdir(exist_ok=True)
    for name, text in program.files.items():
        (folder / name).write_text(text)


def start(training: Training, folder: Path) -> Any:
    """The JSON that a stand-in for the trainer prints."""
    program = program_of(training)
    write_files(program, folder)
    env = {"PATH": os.environ["PATH"], "MESHSWEEP_PYTHON": sys.executable, "MESHSWEEP_RUN_DIR": str(folder)}
    return json.loads(subprocess.check_output(["bash", "-c", program.command], cwd=folder, env=env))


SHARDED = {"dp": 2, "zero_stage": 3}
LAYOUTS = [
    ("nanotron", {"dp": 2, "tp": 2, "pp": 4, "zero_stage": 1}, ""),
    ("nanotron", {"pp": 4, "batch_accumulation_per_replica": 2}, "pp - 1 micro-batches"),
    ("nanotron", {"pp": 4, "batch_accumulation_per_replica": 2, "pp_schedule": "gpipe"}, ""),
    ("nanotron", {"pp": 8}, "without weights"),
    ("nanotron", {"pp": 8, "shape": replace(LLAMA, vocab_size=32000)}, ""),
    ("nanotron", {"dp": 2, "zero_stage": 2}, "zero_stage 0 or 1"),
    ("nanotron", {"dtype": "fp32"}, "bf16 or fp16"),
    ("megatron", {"tp": 2, "pp": 2, "cp": 4, "cp_mode": "hybrid", "zero_stage": 1}, ""),
    ("megatron", {"pp": 3}, ""),
    ("megatron", {"tp": 4, "cp": 4}, "key-value heads"),
    ("megatron", {"pp": 16, "pp_schedule": "gpipe"}, "1f1b or interleaved"),
    ("torchtitan", {"dp": 4}, ""),
    ("torchtitan", {"dp": 2, "tp": 2}, "zero_stage 0 cannot"),
    ("torchtitan", {"tp": 2}, "would train in fp32"),
    ("torchtitan", {"pp": 2}, "would train in fp32"),
    ("torchtitan", {"tp": 2, "dtype": "fp32"}, "plain in fp32"),
    ("torchtitan", {"tp": 2, "dtype": "fp32", "attention": "plain"}, ""),
    ("torchtitan", {"cp": 2, "cp_mode": "ring", "dtype": "fp32", "attention": "plain", **SHARDED}, "needs bf16"),
    ("torchtitan", {"cp": 4, "cp_mode": "ring", "zero_group_size": 2, **SHARDED}, "all of cp"),
    ("torchtitan", {"pp": 2, "pp_schedule": "zero_bubble", **SHARDED}, ""),
    ("torchtitan", {"pp": 2, "pp_schedule": "zero_bubble", "compile": True, **SHARDED}, "cannot compile"),
    ("torchtitan", {"shape": replace(LLAMA, vocab_size=512)}, "test tokenizer"),
    (
        "torchtitan",
        {"shape": replace(LLAMA, vocab_size=512), "options": {"base_config": {"model": {"hf_assets_path": "own"}}}},
        "",
    ),
]


@pytest.mark.parametrize(("trainer", "settings", "words"), LAYOUTS)
def test_layouts_are_left_out_with_their_reason(trainer: str, settings: dict[str, Any], words: str) -> None:
    reason = reason_for(training_of(trainer, **settings))
    assert words in reason if words else not reason


@pytest.mark.parametrize("trainer", OPTIONS)
def test_hostile_text_stays_text(trainer: str, tmp_path: Path) -> None:
    checkout = tmp_path / HOSTILE
    script = checkout / "torchtitan" / "train.py"
    script.parent.mkdir(parents=True)
    (script.parent / "__init__.py").touch()
    script.write_text("import json, sys; print(json.dumps(sys.argv))")
    options: dict[str, dict[str, Any]] = {
        "nanotron": {"script": str(script)},
        "megatron": {"script": str(script), "arguments": ["--wandb-project", HOSTILE]},
        "torchtitan": {"checkout": str(checkout)},
    }
    words = start(training_of(trainer, options=options[trainer]), tmp_path / "run")
    assert words[0] == str(script)
    assert trainer != "megatron" or words[1:3] == ["--wandb-project", HOSTILE]
    assert not list(tmp_path.rglob("marker"))


def test_nanotron_takes_the_run_over_the_base_config() -> None:
    base: dict[str, Any] = {
        "general": {"project": HOSTILE},
        "parallelism": {"dp": 64, "context_parallel_size": 2, "expert_parallel_size": 2},
        "model": {"init_method": {"use_mup": True}, "model_config": {"is_qwen2_config": True, "hidden_size": 8}},
        "checkpoints": {"checkpoints_path": "/precious", "resume_checkpoint_path": "/precious"},
    }
    config = nanotron(dp=2, tp=4, micro_batch_size=3, options={"base_config": base})
    assert config["general"]["project"] == HOSTILE
    assert [config["parallelism"][axis] for axis in ("dp", "tp", "pp")] == [2, 4, 1]
    assert not [key for key in config["parallelism"] if key.endswith("parallel_size")]
    assert (config["tokens"]["micro_batch_size"], config["tokens"]["batch_accumulation_per_replica"]) == (3, 8)
    assert config["model"]["init_method"] == {"std": 0.02}
    assert config["model"]["model_config"]["hidden_size"] == 2048
    assert "is_llama_config" not in config["model"]["model_config"]
    assert "precious" not in str(config)


@pytest.mark.parametrize("count", [1, 2])
def test_nanotron_profiles_just_the_last_steps(count: int) -> None:
    profiler = nanotron(profiled_steps=count)["profiler"]
    first = profiler["skip_first"] + profiler["wait"] + profiler["warmup"]
    assert (first, profiler["active"]) == (11 - count, count)
    # nanotron asserts this.
    assert profiler["skip_first"] + profiler["repeat"] * profiler["active"] <= 10


def test_a_nanotron_stage_without_a_loss_can_log(tmp_path: Path) -> None:
    (tmp_path / "nanotron").mkdir()
    (tmp_path / "nanotron" / "__init__.py").touch()
    (tmp_path / "nanotron" / "trainer.py").write_text(
        "import json, sys\n"
        "class DistributedTrainer:\n"
        "    def train_step_logs(self, outputs, loss_avg): print(json.dumps([loss_avg, *sys.argv]))\n"
    )
    (tmp_path / "torch.py").write_text("def zeros(size): return 0")
    script = tmp_path / "run_train.py"
    script.write_text(
        "from nanotron.trainer import DistributedTrainer\n"
        "if __name__ == '__main__': DistributedTrainer().train_step_logs(outputs=[], loss_avg=None)\n"
    )
    printed = start(training_of("nanotron", pp=2, options={"script": str(script)}), tmp_path / "run")
    assert printed == [0, str(script), "--config-file", "nanotron.yaml"]


def test_megatron_gets_the_batch_and_the_degrees() -> None:
    degrees = {"dp": 4, "tp": 2, "pp": 2, "cp": 8, "cp_mode": "hybrid", "zero_stage": 1, "zero_group_size": 8}
    flags = megatron(micro_batch_size=3, pp_schedule="interleaved", virtual_stages=4, **degrees)
    assert flags["global-batch-size"] == "96"
    assert flags["num-layers-per-virtual-pipeline-stage"] == "2"
    assert flags["hierarchical-context-parallel-sizes"] == "4 2"
    assert flags["num-distributed-optimizer-instances"] == "4"
    assert {"sequence-parallel", "use-distributed-optimizer", "bf16"} <= flags.keys()


@pytest.mark.parametrize("added_tokens", [0, 1])
@pytest.mark.parametrize("tp", [1, 8])
def test_megatron_pads_to_the_vocabulary_whatever_its_tokenizer_adds(tp: int, added_tokens: int) -> None:
    flags = megatron(tp=tp)
    size, multiple = int(flags["vocab-size"]) + added_tokens, int(flags["make-vocab-size-divisible-by"]) * tp
    assert size + -size % multiple == LLAMA.vocab_size


@pytest.mark.parametrize("count", [1, 2])
def test_megatron_profiles_no_timed_step(count: int) -> None:
    flags, training = megatron(profiled_steps=count), training_of("megatron", profiled_steps=count)
    first, end = int(flags["profile-step-start"]), int(flags["profile-step-end"])
    assert end - first == count
    assert end <= int(flags["train-iters"])
    assert {training.phase(step) for step in range(first - 1, end + 1)} == {"profiled"}
    assert Path(flags["tensorboard-dir"]).parent == Path("profiler")


def test_megatron_begins_fp16_with_a_small_loss_scale() -> None:
    assert megatron(dtype="fp16")["initial-loss-scale"] == "1024"
    assert not {"initial-loss-scale", "fp32"} & megatron(dtype="fp32", attention="plain").keys()


@pytest.mark.parametrize(("pp", "local_batch"), [(1, 3), (2, 24)])
def test_torchtitan_gets_the_batch_and_the_degrees(pp: int, local_batch: int) -> None:
    config = torchtitan(dp=8, cp=2, pp=pp, cp_mode="ring", zero_stage=3, zero_group_size=4, micro_batch_size=3)
    degrees = config["parallelism"]
    assert (degrees["data_parallel_shard_degree"], degrees["data_parallel_replicate_degree"]) == (2, 4)
    assert (config["training"]["local_batch_size"], config["training"]["global_batch_size"]) == (local_batch, 192)


@pytest.mark.parametrize(("zero_stage", "pp", "policy"), [(2, 1, "never"), (3, 1, "default"), (3, 2, "always")])
def test_torchtitan_reshards_as_the_zero_stage_says(zero_stage: int, pp: int, policy: str) -> None:
    assert torchtitan(dp=2, pp=pp, zero_stage=zero_stage)["parallelism"]["fsdp_reshard_after_forward"] == policy


def test_torchtitan_takes_the_run_over_the_base_config() -> None:
    base: dict[str, Any] = {
        "model": {"flavor": "8B", "hf_assets_path": "./assets/hf/own"},
        "training": {"dataset": "c4", "steps": 1000},
        "parallelism": {"pipeline_parallel_layers_per_stage": 3},
        "validation": {"enable": True},
        "metrics": {"save_tb_folder": HOSTILE},
    }
    config = torchtitan(options={"base_config": base})
    assert config["model"]["flavor"] == "meshsweep"
    assert config["model"]["hf_assets_path"] == "/opt/torchtitan/assets/hf/own"
    assert config["training"]["steps"] == 10
    assert "dataset_path" not in config["training"]
    assert "pipeline_parallel_layers_per_stage" not in config["parallelism"]
    assert not config["validation"]["enable"]
    assert config["metrics"]["save_tb_folder"] == HOSTILE
    assert "pipeline_parallel_layers_per_stage" in base["parallelism"]


@pytest.mark.parametrize("base", [{"training": {"dataset_path": None}}, {"model": "llama3"}])
def test_torchtitan_refuses_a_base_config_that_is_not_its_toml(base: dict[str, Any]) -> None:
    with pytest.raises(ValidationError, match=r"TOML cannot hold|must be a section"):
        find_trainer("torchtitan").options.model_validate({"checkout": "/opt/torchtitan", "base_config": base})
