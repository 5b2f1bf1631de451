"""The rows of launch scripts and configs."""

import codecs
import json
import shutil
from pathlib import Path

import pytest

from meshsweep import api
from meshsweep.errors import InputError
from meshsweep.importing.jobs import Supplied, read_job
from meshsweep.jobs.header import Request
from meshsweep.spec.models.counts import parameter_count
from meshsweep.spec.settings.model_source import find_model
from meshsweep.trainers.torchtitan.flavors import flavor_shape

EXAMPLES = Path(__file__).with_name("examples")
SIZES = ("gpus", "dp", "tp", "pp", "micro_batch_size", "batch_accumulation_per_replica", "zero_stage", "recompute")
GPT = "--num-layers 24 --hidden-size 1024 --num-attention-heads 16 --seq-length 1024 --vocab-size 50257 --bf16"
GPT += " --micro-batch-size 2"
TRAINER = "--model_name_or_path llama-3.2-1B --per_device_train_batch_size 2 --block_size 512 --bf16"


def read(folder, text, name="job.sh", gpus=None, variables=(), **columns):
    (folder / name).write_text(text)
    return read_job(folder / name, Supplied.of(gpus, columns.pop("model", None), dict(variables), columns))


@pytest.mark.parametrize(
    ("name", "sizes", "others"),
    [
        ("megatron.sh", (32, 2, 8, 2, 1, 128, 1, "full"), {"vocab_size": 129024, "tp_mode": "all_reduce"}),
        ("megatron_deepspeed.sh", (64, 2, 8, 4, 1, 256, 1, "full"), {"vocab_size": 51200, "attention": "plain"}),
        ("trainer.sh", (8, 8, 1, 1, 1, 16, 3, "full"), {"offload": "optimizer", "parameters": 1_235_814_400}),
        ("titan.toml", (16, 2, 8, 1, 2, 1, 3, "full"), {"parameters": 8_030_261_248}),
        ("titan_older.toml", (16, 2, 4, 2, 2, 4, 3, "full"), {"parameters": 6_738_415_616}),
        ("nanotron.yaml", (16, 2, 4, 2, 2, 32, 0, "full"), {"num_key_value_heads": 8, "dtype": "bf16"}),
        ("llama_factory.yaml", (16, 16, 1, 1, 1, 8, 0, "full"), {"lora_rank": 8, "seq_len": 1024}),
        (
            "axolotl.yml",
            (16, 16, 1, 1, 1, 4, 0, "full"),
            {"frozen_bits": 4, "optimizer": "adamw_8bit", "dtype": "bf16"},
        ),
    ],
)
def test_a_job_gives_its_row_however_it_is_saved(name, sizes, others, tmp_path):
    supplied = Supplied({"gpus": 16} if name in ("titan.toml", "llama_factory.yaml", "axolotl.yml") else {})
    row = read_job(EXAMPLES / name, supplied).row
    assert tuple(map(row.get, SIZES)) == sizes
    assert {column: row[column] for column in others} == others
    assert "doubt" not in row and "status" not in row
    shutil.copy(EXAMPLES / "zero3.json", tmp_path)
    for mark, encoding in ((codecs.BOM_UTF8, "utf-8"), (b"", "utf-16")):
        (tmp_path / name).write_bytes(mark + (EXAMPLES / name).read_text().replace("\n", "\r\n").encode(encoding))
        assert read_job(tmp_path / name, supplied).row == row | {"source": str(tmp_path / name)}


@pytest.mark.parametrize(
    ("start", "gpus"),
    [
        ("torchrun --nproc-per-node=4 --nnodes 2", 8),
        ("torchrun --standalone --nproc_per_node 4", 4),
        ("#SBATCH -N 3\n#SBATCH --gres=gpu:a100:4\nsrun torchrun --nnodes $(wc -l < h) --nproc_per_node gpu", 12),
        ("#SBATCH --nodes 2 --ntasks-per-node=8\nsrun -l python", 16),
        ("#SBATCH --nodes 4 --ntasks-per-node=8\nsrun -N 1 --mpi pmix python", 8),
        ("#PBS -l select=2:ngpus=4\nmpirun -np 8 --map-by node python", 8),
        ("deepspeed --include localhost:0,1,2,3", 4),
        ("accelerate launch --num_processes 16 --num_machines 2", 16),
        ("CUDA_VISIBLE_DEVICES=0,1 deepspeed", 2),
        ("echo\n#SBATCH --nodes 2 --ntasks-per-node=8\nsrun python", None),
        ("torchrun --nnodes $N --nproc_per_node 8", None),
        ("torchrun $DISTRIBUTED_ARGS", None),
        ("deepspeed --hostfile hosts --num_gpus 8", None),
        ("python", None),
    ],
)
def test_the_gpus_come_from_the_launcher_and_the_header(start, gpus, tmp_path):
    found = read(tmp_path, f"{start} pretrain_gpt.py {GPT}")
    assert found.row.get("gpus") == found.row.get("dp") == gpus
    assert ("gpus" in found.unsettled) == (gpus is None)


def test_what_is_not_settled_stays_empty_and_is_named_with_its_line(tmp_path):
    text = f'A="{GPT}"\nif [ "$(hostname)" = x ]; then A="$A --recompute-activations"; fi\n'
    text += "torchrun --nproc_per_node 8 pretrain_gpt.py $A \\\n --tensor-model-parallel-size $TP"
    found = read(tmp_path, text)
    assert not found.row.keys() & {"tp", "dp", "recompute", "vocab_size", "global_batch_size"}
    assert (found.row["gpus"], found.row["hidden_size"], found.row["pp"]) == (8, 1024, 1)
    assert "tp, vocab_size, expert_tp (job.sh, line 4: $TP is not set)" in found.row["doubt"]
    assert "recompute (job.sh, line 2: it is the output of hostname, which is not run)" in found.row["doubt"]
    row = read(tmp_path, text, variables={"TP": 2}, recompute="none").row
    assert (row["tp"], row["dp"], row["vocab_size"], row["recompute"], row.get("doubt")) == (2, 4, 50432, "none", None)


def test_a_template_for_too_few_gpus_gives_the_rest_of_its_row(tmp_path):
    text = f"torchrun --nproc_per_node 8 --nnodes 1 p.py {GPT} --tensor-model-parallel-size 16 --global-batch-size 64"
    row = read(tmp_path, text).row
    assert (row["tp"], row["global_batch_size"], row.get("gpus")) == (16, 64, None)
    assert "16, which does not divide its 8 GPUs" in row["doubt"]
    assert read(tmp_path, text, gpus=32).row["batch_accumulation_per_replica"] == 16


def test_a_tokenizer_decides_the_vocabulary(tmp_path):
    text = f"python pretrain_gpt.py {GPT.replace('--vocab-size 50257', '--vocab-file v.json')}"
    assert list(read(tmp_path, text, gpus=1).unsettled) == ["vocab_size"]
    assert read(tmp_path, text, gpus=1, model="gpt2").row["vocab_size"] == 50304
    (tmp_path / "v.json").write_text(json.dumps({str(token): token for token in range(130)}))
    assert read(tmp_path, text, gpus=1).row["vocab_size"] == 256


def test_a_model_that_is_only_a_name_leaves_the_rest_of_the_row(tmp_path):
    row = read(tmp_path, f"torchrun --nproc_per_node 4 t.py {TRAINER} --model_name_or_path /far/Own-7B").row
    assert (row["model"], row["global_batch_size"], row["seq_len"], row.get("hidden_size")) == ("Own-7B", 8, 512, None)
    assert "the model's shape (job.sh, line 1: /far/Own-7B: no such file)" in row["doubt"]


@pytest.mark.parametrize(
    ("flags", "columns"),
    [
        ('--fsdp "full_shard auto_wrap"', {"zero_stage": 3}),
        ("--fsdp shard_grad_op offload", {"zero_stage": 2, "offload": "all"}),
        ("--bf16 False --fp16 true --gradient_checkpointing=True", {"dtype": "fp16", "recompute": "full"}),
        ("--deepspeed missing.json", {"zero_stage": None, "offload": None, "micro_batch_size": 2}),
        ("""--deepspeed '{"zero_optimization": {"stage": 2}}'""", {"zero_stage": 2}),
        ('--fsdp "hybrid_shard auto_wrap"', {"zero_stage": 3, "zero_group_size": 4}),
        ("--use_peft --lora_r 16 --load_in_4bit", {"lora_rank": 16, "frozen_bits": 4}),
    ],
)
def test_the_trainers_flags(flags, columns, tmp_path):
    row = read(tmp_path, f"torchrun --nproc_per_node 4 t.py {TRAINER} {flags}").row
    assert {name: row.get(name) for name in columns} == columns


@pytest.mark.parametrize(
    ("flags", "columns"),
    [
        ("--attention-head-type multiquery --use-flash-attn", {"num_key_value_heads": 1, "attention": "flash"}),
        ("--num-key-value-heads 4 --swiglu", {"num_key_value_heads": 4, "intermediate_size": 2688}),
        ("--pad-vocab-size-to 65536", {"vocab_size": 65536}),
        ("--deepspeed --deepspeed_config gone.json --zero-stage=2", {"zero_stage": 2}),
        ("--pipeline-model-parallel-size 2 --num-layers-per-virtual-pipeline-stage 3", {"virtual_stages": 4}),
        ("--swiglu --disable-bias-linear --num-experts 8", {"num_experts_per_tok": 2, "dispatcher": "allgather"}),
    ],
)
def test_megatrons_defaults_and_its_forks_flags(flags, columns, tmp_path):
    row = read(tmp_path, f"torchrun --nproc_per_node 4 pretrain_gpt.py {GPT} {flags}").row
    assert {name: row.get(name) for name in columns} == columns


@pytest.mark.parametrize(
    "flags", ["--qk-clip", "--of-a-fork 3", "--rampup-batch-size 8 8 100", "--bf16 $MORE", "--moe-layer-recompute"]
)
def test_a_setting_that_no_column_describes_gives_a_doubt(flags, tmp_path):
    found = read(tmp_path, f"torchrun --nproc_per_node 4 pretrain_gpt.py {GPT} {flags}")
    assert not found.unsettled and "job.sh, line 1" in found.row["doubt"]


def test_a_script_is_followed_into_its_config_and_its_flags_win(tmp_path):
    shutil.copy(EXAMPLES / "titan.toml", tmp_path)
    (tmp_path / "inner.sh").write_text('torchrun --nproc_per_node 8 -m torchtitan.train --job.config_file $C "$@"')
    row = read(tmp_path, 'C=titan.toml bash "$(dirname "$0")/inner.sh" --parallelism.tensor-parallel-degree 2').row
    assert (row["trainer"], row["tp"], row["dp"], row["seq_len"]) == ("torchtitan", 2, 4, 4096)
    assert str(read(tmp_path, "C=gone.toml ./inner.sh").unsettled["tp"]) == "job.sh, line 1: gone.toml is not here"


@pytest.mark.parametrize(
    ("command", "columns"),
    [
        (
            "python -m torchtitan.train --job.config_file titan.toml --activation_checkpoint.mode none",
            {"recompute": "none"},
        ),
        (
            "python -m torchtitan.train --job.config_file titan.toml --compile.enable --compile.no-enable",
            {"compile": False},
        ),
        (
            "python -m torchtitan.train --job.config_file titan.toml --parallelism.tensor_parallel_degree 16",
            {"dtype": "fp32"},
        ),
        ("llamafactory-cli train llama_factory.yaml lora_rank=4 cutoff_len=64", {"lora_rank": 4, "seq_len": 64}),
        (
            f"accelerate launch --use_deepspeed --deepspeed_config_file zero3.json t.py {TRAINER}",
            {"zero_stage": 3, "offload": "optimizer"},
        ),
        (f"accelerate launch --use_fsdp --fsdp_sharding_strategy 2 t.py {TRAINER}", {"zero_stage": 2}),
    ],
)
def test_a_command_overrules_or_completes_its_config(command, columns, tmp_path):
    shutil.copytree(EXAMPLES, tmp_path, dirs_exist_ok=True)
    row = read(tmp_path, command, gpus=16).row
    assert {name: row.get(name) for name in columns} == columns


@pytest.mark.parametrize("name", ["titan_older.toml", "nanotron.yaml"])
def test_a_gpu_count_that_contradicts_the_degrees_is_refused(name):
    with pytest.raises(InputError, match="its degrees need 16 GPUs, and it is given 32"):
        read_job(EXAMPLES / name, Supplied({"gpus": 32}))


def test_flags_that_a_comment_cuts_off_are_named(tmp_path):
    row = read(tmp_path, f"python p.py {GPT} \\\n # --swiglu \\\n --fp8-format hybrid", gpus=1).row
    assert row["fp8"] == "none" and "line 3: these flags follow the end of a command" in row["doubt"]


def test_a_deepspeed_config_alone_gives_what_it_has(tmp_path):
    config = {"train_batch_size": 64, "train_micro_batch_size_per_gpu": 2, "fp16": {"enabled": True}}
    row = read(tmp_path, json.dumps(config | {"zero_optimization": {"stage": 2}}), "ds.json", gpus=8).row
    assert tuple(map(row.get, (*SIZES, "dtype"))) == (8, 8, 1, 1, 2, 4, 2, None, "fp16")


@pytest.mark.parametrize(
    ("name", "flavor", "parameters"),
    [("llama2", "13B", 13_015_864_320), ("qwen3", "0.6B", 596_049_920), ("deepseek_v3", "16B", 15_706_484_224)],
)
def test_a_flavor_has_its_published_size(name, flavor, parameters):
    assert parameter_count(find_model(flavor_shape(name, flavor), Path()).shape) == parameters


@pytest.mark.parametrize(
    ("name", "text", "words"),
    [
        ("a.sh", "echo hello", "comes to no command"),
        ("a.sh", f"exit 0\npython p.py {GPT}", "line 1: the script comes to exit"),
        ("a.yaml", "a: [1", "line 1: not YAML"),
        ("a.yaml", "results: x", "no config of"),
        ("a.toml", "[a", "not TOML"),
        (
            "a.yaml",
            "a: &a [1, 1, 1, 1]\n"
            + "".join(f"{b}: &{b} [{f'*{a}, ' * 9}]\n" for a, b in zip("abcdefg", "bcdefgh", strict=True)),
            "over 10,000",
        ),
    ],
    ids=range(6),
)
def test_a_file_that_is_no_job_gets_one_error(name, text, words, tmp_path):
    (tmp_path / name).write_text(text)
    with pytest.raises(InputError, match=words):
        api.load(tmp_path / name)


def test_a_config_in_python_is_refused_as_such(tmp_path):
    (tmp_path / "job.sh").write_text("torchrun -m torchtitan.train --module llama3 --config llama3_8b")
    with pytest.raises(InputError, match="Python function"):
        read_job(tmp_path / "job.sh", Supplied())


@pytest.mark.parametrize(
    ("lines", "options"),
    [
        ("#PBS -A mine -qgpu\n#PBS -N llama-A100\n#PBS -N big-qwen", {"partition": "gpu", "account": "mine"}),
        ("#SBATCH --exclusive -K 1", {"exclusive": ""}),
    ],
)
def test_a_schedulers_options_are_whole_words(lines, options):
    assert Request.of_script(lines).options == options


def test_a_range_of_nodes_settles_their_number_only_if_it_holds_one():
    assert [Request({"nodes": given}).nodes for given in ("2-2", "2-4")] == [2, None]
