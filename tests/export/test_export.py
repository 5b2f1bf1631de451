"""`meshsweep export`: what it keeps, drops and marks, and exported jobs under real schedulers and trainers."""

import ast
import importlib.util
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tomllib
from dataclasses import replace
from pathlib import Path

import pytest
import yaml
from odd_models import fill_in, folder_for
from support import ROOT, TESTS, python_without_meshsweep, require, wait_for
from test_nanotron import checkout  # noqa: F401
from test_torchtitan import QWEN_MOE, write_assets

from meshsweep import api
from meshsweep.commands import exporting
from meshsweep.errors import InputError
from meshsweep.importing.jobs import Supplied, read_job
from meshsweep.spec.layout import Layout
from meshsweep.spec.models.constants import Constants
from meshsweep.spec.models.counts import parameter_count
from meshsweep.spec.models.families import FAMILIES
from meshsweep.spec.run import Run
from meshsweep.spec.settings.loading import load_config
from meshsweep.spec.settings.model_source import find_model
from meshsweep.spec.tables.csv_files import to_csv
from meshsweep.table.source import Source
from meshsweep.trainers import find_trainer

PRESETS = FAMILIES["llama"].presets
WORKLOAD = {"model": "llama-tiny", "gpus": 4, "seq_len": 32, "global_batch_size": 8}
SCHEDULE = {"STEPS": 2, "LEARNING_RATE": 0.001, "WARMUP_STEPS": 1, "CHECKPOINT_STEPS": 2}


def row_of(trainer, shape=PRESETS["llama-tiny"], model="llama-tiny", **axes):
    layout = replace(Layout(dp=4, micro_batch_size=2), **axes)
    run = Run(shape, layout, 32, "bf16", trainer, model=model, constants=Constants(1e-5, 500000))
    return run.to_row() | {"system": "h100-sxm", "nnodes": None}


def table_of(folder, *rows):
    (folder / "runs.csv").write_text(to_csv(rows, list(rows[0])))
    return Source(folder / "runs.csv")


def config_of(folder, trainer=None, options=None, experiment=None, **sections):
    if trainer:
        given = WORKLOAD | {"trainer": trainer, "trainer_options": options} | (experiment or {})
        sections["experiments"] = {"e": given}
    (folder / "config.yaml").write_text(yaml.safe_dump(sections))
    return folder / "config.yaml"


def export(folder, row, force=False, **choices):
    return exporting.export(table_of(folder, row), "1", folder / "job", exporting.Choices(**choices), force)


def marks(done):
    return {blank.mark.removeprefix("FILL_IN_") for blank in done.blanks}


def stand_in(folder, name, body):
    (folder / name).write_text(f"#!/bin/bash\n{body}\n")
    (folder / name).chmod(0o755)
    return str(folder / name)


def bash(*arguments, cwd=None, **env):
    env = {"PATH": os.environ["PATH"]} | env
    return subprocess.run(["bash", *arguments], cwd=cwd, env=env, capture_output=True, text=True, timeout=300)


@pytest.mark.parametrize(
    ("trainer", "options", "expected"),
    [
        ("megatron", {}, {*SCHEDULE, "PRETRAIN_GPT", "DATA_PREFIX", "TOKENIZER"}),
        ("nanotron", {}, {*SCHEDULE, "RUN_TRAIN", "DATA_FOLDER"}),
        ("torchtitan", {}, {*SCHEDULE, "TORCHTITAN", "DATASET", "TOKENIZER"}),
        ("torchtitan", {"version": "0.4"}, {*SCHEDULE, "TORCHTITAN", "DATA_FILES", "TOKENIZER"}),
        ("command", {}, {"COMMAND", "STEPS", "LEARNING_RATE"}),
    ],
)
def test_a_bare_row_does_not_start_until_every_listed_place_is_filled_in(trainer, options, expected, tmp_path):
    done, job = export(tmp_path, row_of("native"), trainer=trainer, options=options), tmp_path / "job"
    assert marks(done) == {*expected, "TIME_LIMIT"}
    assert not any("MESHSWEEP_" in (job / name).read_text() for name in done.files)
    refusal = bash(job / "train.slurm", SLURM_JOB_ID="7")
    assert refusal.returncode == 2
    assert sorted(refusal.stderr.splitlines()[1:]) == sorted(f"{b.file}:{b.line}:{b.mark}" for b in done.blanks)
    fill_in(job, **dict.fromkeys(marks(done), 1))
    assert "Nothing is left" in bash(job / "train.slurm").stdout


def test_megatron_keeps_the_user_s_arguments_and_drops_the_benchmark_s(tmp_path):
    own = ["--data-path", "/my data", "--lr", "0.01", "--train-iters", "9", "--seed", "5", "--mock-data", "--profile"]
    options = {"script": "/m/pretrain_gpt.py", "arguments": own, "benchmark_recipe": True}
    config = config_of(tmp_path, "megatron", options, {"model": "mixtral-tiny", "profiler": True, "train_tokens": 2561})
    done = export(tmp_path, row_of("megatron", PRESETS["mixtral-tiny"], ep=2), config=config)
    assert marks(done) == {"TOKENIZER", "WARMUP_STEPS", "CHECKPOINT_STEPS", "AUX_LOSS", "TIME_LIMIT"}
    words = shlex.split((tmp_path / "job/megatron.sh").read_text().replace("\\\n", ""))
    values = {flag: [words[i + 1] for i, word in enumerate(words) if word == flag] for flag in own[:8:2]}
    # 256 tokens in a step.
    assert values == {"--data-path": ["/my data"], "--lr": ["0.01"], "--train-iters": ["11"], "--seed": ["5"]}
    assert not [word for word in words if re.search("mock|profile|force-load|check-for-nan|Null", word)]


def test_torchtitan_keeps_the_user_s_config(tmp_path):
    base = {
        "job": {"dump_folder": "/out"},
        "model": {"hf_assets_path": "/tokenizer"},
        "training": {"steps": 900, "dataset": "c4", "seq_len": 8},
        "optimizer": {"lr": 0.01},
        "lr_scheduler": {"warmup_steps": 30},
        "checkpoint": {"enable": True, "interval": 50},
        "validation": {"enable": True},
        "profiling": {"enable_profiling": True},
    }
    config = config_of(tmp_path, "torchtitan", {"checkout": "/t", "base_config": base}, {"profiler": True})
    assert not export(tmp_path, row_of("torchtitan", QWEN_MOE), config=config, time_limit="2h").blanks
    written = tomllib.loads((tmp_path / "job/torchtitan.toml").read_text())
    base["training"]["seq_len"] = 32
    assert base.pop("profiling") and "profiling" not in written
    assert {name: {key: written[name][key] for key in section} for name, section in base.items()} == base
    assert not written["debug"]["moe_force_load_balance"]


def test_a_layout_that_only_torchtitan_0_4_runs_is_exported_for_it(tmp_path):
    assert "meshsweep_recipe.py" in export(tmp_path, row_of("torchtitan", fused_loss=True)).files


def test_nanotron_keeps_every_stage_and_its_checkpoints(tmp_path):
    stages = [{"start_training_step": step, "data": {"dataset": {"dataset_folder": ["/d"]}}} for step in (1, 900)]
    base = {"data_stages": stages, "checkpoints": {"checkpoints_path": "/c", "checkpoint_interval": 50}}
    base |= {"tokens": {"train_steps": 1000}, "model": {"init_method": {"path": "/start"}}}
    config = config_of(tmp_path, "nanotron", {"script": "/n.py", "base_config": base}, {"learning_rate": 0.01})
    assert marks(export(tmp_path, row_of("nanotron"), config=config)) == {"WARMUP_STEPS", "TIME_LIMIT"}
    written = yaml.safe_load((tmp_path / "job/nanotron.yaml").read_text())
    assert (written["data_stages"], written["checkpoints"]) == (stages, base["checkpoints"])
    assert (written["tokens"]["train_steps"], written["model"]["init_method"]) == (1000, {"path": "/start"})


def test_a_released_plug_in_is_exported_and_marked_for_review(tmp_path, monkeypatch, request):
    monkeypatch.syspath_prepend(ROOT / "tests/released/plugin")
    request.addfinalizer(find_trainer.cache_clear)
    assert marks(export(tmp_path, row_of("toy"), time_limit=5)) == {"REVIEW", "STEPS"}
    assert marks(export(tmp_path, row_of("toy"), time_limit=5, steps=2, options={"step_ms": "7"})) == {"REVIEW"}
    assert bash(tmp_path / "job/node.sh", "127.0.0.1", "1").stdout == "toy 1 9\ntoy 2 9\n"


@pytest.mark.parametrize(
    ("trainer", "wanted", "unwanted"),
    [
        ("megatron", "--tensor-model-parallel-size 2", "num-layers"),
        ("torchtitan", "tensor_parallel_degree = 2", "steps"),
        ("nanotron", "  tp: 2", "hidden_size"),
        ("command", "tp=2", "attention"),
    ],
)
def test_flags_are_only_the_layout(trainer, wanted, unwanted, tmp_path):
    table = table_of(tmp_path, row_of("native", tp=2, zero_stage=3 * (trainer == "torchtitan")) | {"system": None})
    flags = exporting.layout_flags(table, "1", exporting.Choices(trainer))
    assert wanted in flags
    assert unwanted not in flags


@pytest.mark.parametrize(
    ("row", "choices", "words"),
    [
        (row_of("native"), {}, "built-in trainer .* --trainer"),
        (row_of("maxtext"), {}, "maxtext has no adapter; add --trainer"),
        (row_of("native"), {"trainer": "megatrom"}, "did you mean megatron"),
        (row_of("native", zero_stage=3), {"trainer": "nanotron"}, "nanotron needs zero_stage 0 or 1"),
        (row_of("megatron", grad_dtype="bf16"), {"trainer": "nanotron"}, "no choice of grad_dtype; .* --trainer nano"),
        (row_of("megatron") | {"constants": "rope_theta=5"}, {}, "line 2: constants: expected JSON"),
        (row_of("megatron") | {"constants": '{"rope_teta": 5}'}, {}, "did you mean rope_theta"),
        (row_of("megatron") | {"constants": '{"dense_layers": [1]}'}, {}, "dense_layers must name 0"),
        (row_of("megatron"), {"model": "llama-mini"}, "not the row's model; its num_hidden_layers is 6"),
        (row_of("megatron"), {"weights": "nowhere"}, "nowhere is no folder"),
        (row_of("command"), {"weights": "/w"}, "command has no place"),
        (row_of("command", tp=2), {"options": {"command": "train"}}, "does not use .tp"),
        (row_of("megatron"), {"options": {"scrip": "a"}}, "did you mean script"),
        (row_of("megatron") | {"system": "theirs"}, {}, "give --system"),
        (row_of("megatron") | {"tp": "two"}, {}, "line 2"),
        (row_of("megatron"), {"scheduler": "lsf"}, "slurm, pbs"),
        (row_of("megatron"), {"time_limit": "soon"}, "--time-limit"),
        (row_of("megatron"), {"steps": 0}, "--steps"),
        (row_of("megatron"), {"experiment": "e"}, "give --config"),
    ],
)
def test_bad_input_gives_one_error_and_writes_nothing(row, choices, words, tmp_path):
    with pytest.raises(InputError, match=words):
        export(tmp_path, row, **choices)
    assert not (tmp_path / "job").exists()


@pytest.mark.parametrize(
    ("trainer", "version", "file"),
    [
        ("megatron", None, "megatron.sh"),
        ("nanotron", None, "nanotron.yaml"),
        ("torchtitan", "0.2", "meshsweep_flavor.py"),
        ("torchtitan", "0.4", "meshsweep_recipe.py"),
    ],
)
def test_a_row_without_constants_does_not_start_until_its_model_is_named(trainer, version, file, tmp_path):
    row = row_of("native", PRESETS["llama-3.2-3B"], "llama-3B") | {"constants": None, "tie_word_embeddings": False}
    choices = {"trainer": trainer, "options": {"version": version} if version else {}, "anyway": True}
    done, unknown = export(tmp_path, row, **choices), {"MODEL", "ROPE_THETA", "NORM_EPS"}
    fill_in(tmp_path / "job", **dict.fromkeys(marks(done) - unknown, 1))
    assert unknown <= marks(done) and bash(tmp_path / "job/train.slurm").returncode == 2
    assert any("--model" in note for note in done.notes)
    model = {"base": "llama-3B", "tie_word_embeddings": False, "rope_theta": 123456}
    config = config_of(tmp_path, "native", {}, {"model": model})
    for row_as_stored, naming in ((row, {"model": model}), (row | {"experiment": "e"}, {"config": config})):
        assert not unknown & marks(export(tmp_path, row_as_stored, force=True, **choices, **naming))
        assert re.search(r"123456(?s:.*)\b32\.0|32\.0(?s:.*)123456", (tmp_path / "job" / file).read_text())


def test_the_user_s_own_constants_win_and_are_pointed_out_unless_they_are_another_model_s(tmp_path):
    options = {"arguments": "--rotary-base 7000 --norm-epsilon 1e-5"}
    assert "MODEL" not in marks(export(tmp_path, row_of("megatron") | {"constants": None}, options=options))
    done = export(tmp_path, row_of("megatron"), options=options)
    assert [note for note in done.notes if "replaces" in note] == [
        "Your --rotary-base 7000 replaces the model's 500000."
    ]
    assert re.findall(r"--rotary-base.*", (tmp_path / "job/megatron.sh").read_text()) == ["--rotary-base 7000 \\"]
    for hidden_size, expected in ((64, 7000), (4096, 500000)):
        base = {"model": {"model_config": {"hidden_size": hidden_size, "rope_theta": 7000}}}
        done = export(tmp_path, row_of("nanotron"), options={"base_config": base})
        written = yaml.safe_load((tmp_path / "job/nanotron.yaml").read_text())
        assert written["model"]["model_config"]["rope_theta"] == expected
        assert any("replaces" in note for note in done.notes) == (expected == 7000)


def test_every_trainer_gets_the_same_optimizer_and_its_starting_weights(tmp_path):
    def written(file, trainer, **options):
        export(tmp_path, row_of(trainer), options=options, weights="/start here", force=True)
        fill_in(tmp_path / "job", **SCHEDULE)
        return (tmp_path / "job" / file).read_text()

    flags = dict(re.findall(r"--(\S+) '?(.+?)'? \\", written("megatron.sh", "megatron")))
    names = ("adam-beta1", "adam-beta2", "adam-eps", "weight-decay", "min-lr")
    found = [(*(float(flags[name]) for name in names), flags["lr-decay-style"], flags["pretrained-checkpoint"])]
    config = yaml.safe_load(written("nanotron.yaml", "nanotron"))
    adam, schedule = (config["optimizer"][name] for name in ("optimizer_factory", "learning_rate_scheduler"))
    adam = adam["adam_beta1"], adam["adam_beta2"], adam["adam_eps"], config["optimizer"]["weight_decay"]
    found += [(*adam, schedule["min_decay_lr"], schedule["lr_decay_style"], config["model"]["init_method"]["path"])]
    config = tomllib.loads(written("torchtitan.toml", "torchtitan"))
    adam = [config["optimizer"][name] for name in ("beta1", "beta2", "eps", "weight_decay")]
    schedule = config["lr_scheduler"]
    found += [(*adam, schedule["min_lr_factor"], schedule["decay_type"], config["checkpoint"]["initial_load_path"])]
    source = written("meshsweep_recipe.py", "torchtitan", version="0.4")
    optim = ast.literal_eval(re.search(r"(?s)^SETTINGS = (.*?)\n\n", source, re.MULTILINE)[1])["optim"]
    adam, schedule = optim["optimizer"], optim["lr_scheduler"]
    start = re.search("'initial_load_path': '(.*?)'", source)[1]
    found += [
        (*adam["betas"], adam["eps"], adam["weight_decay"], schedule["min_lr_factor"], schedule["decay_type"], start)
    ]
    assert found == [(0.9, 0.95, 1e-8, 0.1, 0, "cosine", "/start here")] * 4


def test_weights_must_be_the_model_s_and_in_a_format_that_the_trainer_reads(tmp_path):
    folder = folder_for("llama", tmp_path)
    (folder / "model.safetensors").touch()
    row = row_of("torchtitan", find_model(str(folder), folder).shape)
    with pytest.raises(InputError, match=r"their norm_eps is 0\.03, and the row's is 1e-05"):
        export(tmp_path, row, weights=folder)
    row["constants"] = None
    assert "MODEL" not in marks(export(tmp_path, row, weights=folder))
    for trainer in ("megatron", "nanotron"):
        with pytest.raises(InputError, match="Hugging Face's format"):
            export(tmp_path, row, weights=folder, trainer=trainer)


def test_a_job_that_is_unlikely_to_fit_is_written_only_on_request(tmp_path):
    sizes = {"dp": 8, "pp": 4, "ep": 8, "zero_stage": 1, "micro_batch_size": 1, "batch_accumulation_per_replica": 16}
    row = row_of("megatron", PRESETS["mixtral-8x7B"], dispatcher="alltoall", **sizes) | {"seq_len": 4096}
    (predicted,) = api.predict(table_of(tmp_path, row).path).to_dict("records")
    # It has room for the balanced benchmark, and not for a real router.
    system = {"base": "h100-sxm", "memory_gib": predicted["predicted_memory_gib"] + 6}
    assert api.predict(table_of(tmp_path, row).path, system=system).predicted_fits[0]
    tight = {"status": "completed", "peak_memory_gib": 75}
    for known, choices in (({}, {"system": system}), ({"status": "oom"}, {}), (tight, {})):
        with pytest.raises(InputError, match=r"unlikely to fit.*--anyway"):
            export(tmp_path, row | known, force=True, **choices)
    assert not (tmp_path / "job").exists()
    assert export(tmp_path, row, system=system, anyway=True).files
    assert export(tmp_path, row | tight | {"routing": "natural"}, system=system).files


def test_the_job_is_predicted_on_the_system_that_best_was_asked_about(tmp_path):
    (tmp_path / "ours").mkdir()
    (tmp_path / "ours/big.yaml").write_text("{base: h100-sxm, name: h100-sxm, memory_gib: 400}")
    found = api.best("llama-8B", gpus=1, system=tmp_path / "ours/big.yaml", seq_len=4096, global_batch_size=1, n=1)
    assert "fitting in 400 GiB" in api.export(found, 1, tmp_path / "job").notes[0]


@pytest.mark.parametrize("trainer", ["megatron", "command", "nanotron"])
def test_the_names_of_our_variables_stay_as_they_are_in_a_user_s_text(trainer, tmp_path):
    name = 'MESHSWEEP_PYTHON "$MESHSWEEP_RUN_DIR" it\'s'
    options = {"command": {"command": "{python} {model} {micro_batch_size}"}, "megatron": {"script": name}}.get(
        trainer, {"script": name}
    )
    done = export(tmp_path, row_of(trainer, model=name), options=options, steps=1)
    start = next(file for file in done.files if file.endswith(".sh"))
    python = stand_in(tmp_path, "python", 'printf "%s\\n" "$@"')
    assert name in bash(start, cwd=tmp_path / "job", JOB_PYTHON=python).stdout.splitlines()


def test_one_name_on_two_systems_needs_a_number(tmp_path):
    row = row_of("megatron", dp=8)
    table = table_of(tmp_path, row, row | {"system": "gb200"})
    with pytest.raises(InputError, match="rows 1, 2"):
        exporting.export(table, row["run_name"], tmp_path / "job", exporting.Choices())
    exporting.export(table, "2", tmp_path / "job", exporting.Choices())
    assert {"#SBATCH --nodes=2", "#SBATCH --gres=gpu:4"} <= set((tmp_path / "job/train.slurm").read_text().split("\n"))


def test_an_edited_export_is_replaced_only_by_force(tmp_path):
    job = tmp_path / "job"
    export(tmp_path, row_of("nanotron"))
    (job / "notes").write_text("mine")
    done = export(tmp_path, row_of("megatron"))
    assert {path.name for path in job.iterdir()} == {*done.files, "notes", ".export.json"}
    fill_in(job, STEPS=12345)
    before = {path: path.read_bytes() for path in job.iterdir()}
    with pytest.raises(InputError, match=r"changes to megatron\.sh;"):
        export(tmp_path, row_of("megatron", dp=8))
    assert {path: path.read_bytes() for path in job.iterdir()} == before
    export(tmp_path, row_of("megatron", dp=8), force=True)
    assert "12345" not in (job / "megatron.sh").read_text()


def test_pbs_starts_each_node_behind_the_container_and_text_stays_text(tmp_path):
    text = 'it\'s $(touch ran) `touch ran` "a"'
    cluster = {"account": "A1", "time_limit": 5, "submit_options": ["-l walltime=00:05:00", "-l filesystems=home"]}
    cluster |= {"env": {"TEXT": text}, "setup": "cd /", "prefix": "env TEXT=image", "master_addr": "{short_host}i"}
    cluster |= {"launch_options": ["--mount={results}"]}
    options = {"command": 'echo "$TEXT" {model} {node_rank} {master_addr} {steps}', "per": "node"}
    config = config_of(tmp_path, "command", options, cluster=cluster)
    row = row_of("command", model=f"{text}\ntouch ran", dp=16, micro_batch_size=1)
    export(tmp_path, row, config=config, scheduler="pbs", steps=9, time_limit="48h")
    job = (tmp_path / "job").rename(tmp_path / "moved job's")
    script = shutil.copy(job / "train.pbs", tmp_path / "spooled")
    header = re.findall(r"^#PBS (.*)", script.read_text(), re.MULTILINE)
    assert {"-A A1", "-l filesystems=home", "-l select=2:mpiprocs=1:ngpus=8"} <= set(header)
    assert [option for option in header if "walltime" in option] == ["-l walltime=48:00:00"]
    stand_in(tmp_path, "mpiexec", 'echo "$3"; for n in $(seq 0 $(($2 - 1))); do PALS_RANKID=$n "${@:4}"; done')
    stand_in(tmp_path, "uname", "echo x1.site")
    env = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "PBS_JOBID": "8.pbs"}
    lines = "".join(f"{text} {row['model']} {node} x1i 9\n" for node in (0, 1))
    assert bash(script, PBS_O_WORKDIR=str(job), **env).stdout == f"--mount={job}\n{lines}"
    assert not list(tmp_path.rglob("ran"))


def test_a_results_folder_brings_its_config_and_a_file_can_replace_its_cluster(tmp_path):
    config = config_of(tmp_path, "megatron", {"script": "/m/own.py"}, cluster={"account": "bench"})
    results, row = tmp_path / "results", row_of("megatron") | {"experiment": "e"}
    (results / "e").mkdir(parents=True)
    (results / "sweep.yaml").write_text(yaml.safe_dump(load_config([config]).config.to_stored()))
    table = table_of(results / "e", row)

    def written(source, run=row["run_name"], **choices):
        exporting.export(source, run, tmp_path / "job", exporting.Choices(**choices))
        return "".join((tmp_path / "job" / name).read_text() for name in ("train.slurm", "megatron.sh"))

    # Without a plan, that file is somebody's own config.
    assert "own.py" not in written(table)
    shutil.copy(table.path, results / "plan.csv")
    assert re.search(r"(?s)--account=bench.*own\.py", written(table))
    (results / "recommendations.csv").write_text(f"experiment,run_name\ne,{row['run_name']}\n")
    assert written(Source(results / "recommendations.csv"), "1") == written(table)
    assert re.search(
        r"(?s)--account=real.*own\.py",
        written(Source(results), config=config_of(tmp_path, cluster={"account": "real"})),
    )


TRAIN = """\
import importlib.util, os, sys
import torch, torch.distributed as dist

assert not importlib.util.find_spec("meshsweep")
assert not [name for name in os.environ if name.startswith("MESHSWEEP")]
dist.init_process_group("gloo")
total = torch.tensor(dist.get_rank() + 1)
dist.all_reduce(total)
sys.stdout.write(f"{os.environ['SLURMD_NODENAME']} summed {total.item()} for {' '.join(sys.argv[1:])}\\n")
dist.destroy_process_group()
"""


@pytest.mark.slow
def test_plain_sbatch_refuses_the_job_and_then_runs_it_on_two_nodes(project, cluster, tmp_path):
    (project.folder / "train.py").write_text(TRAIN)
    settings = {"account": "bench", "time_limit": 1, "python": python_without_meshsweep(tmp_path)}
    settings |= {"env": {"GLOO_SOCKET_IFNAME": "lo"}}
    options = {"command": "{python} train.py {steps} {micro_batch_size}"}
    config_of(project.folder, "command", options, system={"device": "cpu", "gpus_per_node": 1}, cluster=settings)
    table_of(project.folder, row_of("command", dp=2))
    said = project.meshsweep("export", "runs.csv", "--run", 1, "-o", "job", "--config", "config.yaml").stderr
    assert "job/command.sh:2: FILL_IN_STEPS" in said

    def submit(*options):
        env = {"PATH": os.environ["PATH"], "SLURM_CONF": str(cluster.conf)}
        command = ["sbatch", "--parsable", *options, f"--output={tmp_path}/%j.out", "job/train.slurm"]
        job_id = subprocess.check_output(command, cwd=project.folder, env=env, text=True).strip()
        ended = re.compile(r"(?s)Account=bench.*JobState=(COMPLETED|FAILED).*TimeLimit=(\S+)")
        state = wait_for(lambda: ended.search(cluster.call("scontrol", "show", "job", job_id).stdout))
        return *state.groups(), "" if options else (tmp_path / f"{job_id}.out").read_text()

    state, _, log = submit()
    assert (state, "not ready" in log, "command.sh:2:FILL_IN_STEPS" in log) == ("FAILED", True, True)
    fill_in(project.folder / "job", STEPS=500)
    script = project.folder / "job/train.slurm"
    script.write_text(re.sub("# FILL_IN_TIME_LIMIT.* such as ", "", script.read_text()))
    state, limit, log = submit()
    assert (state, limit) == ("COMPLETED", "2-00:00:00"), log
    assert len(set(re.findall(r"(\w+) summed 3 for 500 2", log))) == 2

    # The last task of an array has the array's own id, for which scontrol lists every task.
    submit("--array=1-2%1")
    wait_for(lambda: not cluster.call("squeue", "--noheader").stdout)
    assert sum("summed 3" in path.read_text() for path in tmp_path.glob("*.out")) == 3


@pytest.mark.slow
@pytest.mark.parametrize("version", ["0.2", "0.4"])
def test_torchtitan_trains_the_export_and_saves_a_checkpoint(version, tmp_path):
    installed = os.environ.get("MESHSWEEP_TORCHTITAN_04", "")
    require(installed, "run scripts/set-up-torchtitan.sh DIR, and set MESHSWEEP_TORCHTITAN_04 to DIR")
    require(version == "0.4" or importlib.util.find_spec("torchtitan"), "torchtitan 0.2 is not installed")
    job, data = tmp_path / "job", tmp_path / "tests/assets/c4_test"
    export(tmp_path, row_of("torchtitan", QWEN_MOE, dp=1), options={"version": version})
    write_assets(tmp_path)
    texts = {"DATASET": f'c4_test"\ndataset_path = "{data}', "DATA_FILES": data / "*.json"}
    fill_in(job, TOKENIZER=data.with_name("tokenizer"), TORCHTITAN=tmp_path, **texts, **SCHEDULE)
    words = bash(job / "start.sh", JOB_PYTHON=stand_in(tmp_path, "python", 'echo "${@:3}"')).stdout.split()
    (job / "start.json").write_text(json.dumps({"arguments": words, "env": {}, "depth": "train", "fake_ranks": 1}))
    env = os.environ | {"PYTHONPATH": installed if version == "0.4" else f"{installed}/for-0.2", "WORLD_SIZE": "1"}
    command = [sys.executable, TESTS / "torchtitan_on_cpu.py", version, job]
    subprocess.run(command, env=env | {"RANK": "0"}, check=True, timeout=600)
    found = json.loads((job / "found.json").read_text())
    assert "error" not in found, found["error"]
    assert found["parameters"] == parameter_count(QWEN_MOE)
    assert not any("RoundRobin" in name for name in found["classes"].values())
    assert list(job.glob("outputs/checkpoint/step-2/*"))


@pytest.mark.slow
def test_nanotron_parses_the_export(checkout, tmp_path):  # noqa: F811
    export(tmp_path, row_of("nanotron", dp=1))
    fill_in(tmp_path / "job", DATA_FOLDER=tmp_path, **SCHEDULE)
    (tmp_path / "tokens.metadata").write_text("tokenizer|2")
    (tmp_path / "parse.py").write_text(
        "import pathlib\n"
        "from nanotron.config import CheckpointsArgs, config, get_config_from_file\n"
        # `transformers` and `datasets`, which has this field's subclass of Path, are stubs here.
        "config.AutoTokenizer.from_pretrained().get_vocab = lambda: range(512)\n"
        "CheckpointsArgs.__annotations__['resume_checkpoint_path'] = pathlib.Path\n"
        "config = get_config_from_file('nanotron.yaml')\n"
        "print(config.tokens.train_steps, *config.data_stages[0].data.dataset.dataset_folder)\n"
    )
    env = {"PYTHONPATH": f"{checkout}/src:{os.environ.get('PYTHONPATH', '')}", "RANK": "0", "WORLD_SIZE": "1"}
    env |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}
    done = bash(checkout / "python", tmp_path / "parse.py", cwd=tmp_path / "job", **env)
    assert done.stdout.endswith(f"2 {tmp_path}\n"), done.stderr[-3000:]


@pytest.mark.parametrize("trainer", ["megatron", "nanotron", "torchtitan"])
def test_an_exported_job_reads_back_as_its_row(trainer, tmp_path):
    row = row_of(trainer, PRESETS["llama-8B"], "llama-8B", dp=8, tp=4, batch_accumulation_per_replica=3)
    export(tmp_path, row | {"zero_stage": 3 if trainer == "torchtitan" else 1})
    for path in (tmp_path / "job").iterdir():
        path.write_text(re.sub("FILL_IN_[A-Z_]+", "10", path.read_text()))
    # torchtitan's job has its model in Python, which is not read.
    supplied = Supplied(model="llama-8B" if trainer == "torchtitan" else None)
    read = read_job(tmp_path / "job/train.slurm", supplied).row
    names = ("trainer", "gpus", "dp", "tp", "micro_batch_size", "global_batch_size", "seq_len", "hidden_size")
    assert {name: read.get(name) for name in names} == {name: row[name] for name in names}


@pytest.mark.parametrize(("data", "is_local"), [("teknium/OpenHermes-2.5", False), ("later/texts.jsonl", True)])
def test_a_dataset_on_the_hub_may_have_a_dot_in_its_name(data, is_local):
    found = find_trainer("transformers").export_options(Run.from_row(row_of("transformers")), {"data": data}, None)
    assert found["data"] == (str(Path.cwd() / data) if is_local else data)


def test_steps_replace_a_schedule_in_samples_whole(tmp_path):
    schedule = ["--train-samples", "1000", "--lr-warmup-samples", "10", "--lr-decay-samples", "900"]
    (tmp_path / "pretrain_gpt.py").touch()
    config = config_of(tmp_path, "megatron", {"script": "pretrain_gpt.py", "arguments": schedule})
    export(tmp_path, row_of("megatron"), config=config, steps=50)
    script = (tmp_path / "job/megatron.sh").read_text()
    assert "--train-iters 50" in script and "-samples" not in script
