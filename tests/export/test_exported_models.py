"""An exported job trains the model that was named: each trainer's own model gives the logits of transformers."""

import importlib.util
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from odd_models import FILLED, MODELS, exported, fill_in, folder_for, save_reference
from support import TESTS, require
from test_megatron_adapter import started_by
from test_nanotron import checkout  # noqa: F401
from test_torchtitan import write_assets

from meshsweep.errors import InputError

# With the words that say why. Every other model must be built.
_NOWHERE = {"granite": "embedding_multiplier 3.0.*residual_multiplier 0.4", "llama, with GELU": "hidden_act gelu"}
_NOWHERE |= {"gemma2": "post_norms|sliding_window|head_dim", "gemma3_text": "post_norms|sliding_window|qk_norm"}
_NOWHERE |= {"olmo2": "qk_norm"}
_ONLY_IN_MEGATRON = {
    **{"llama, with biases": "qkv_bias", "mistral": "sliding_window", "qwen2": "sliding_window", "gpt2": "family"},
    **{"phi3": "partial_rotary_factor", "smollm3": "layers_without_rope|tie", "qwen2_moe": "qkv_bias|num_experts"},
    **{"gpt_oss": "sliding_window|num_experts", "qwen3, YaRN": "rope_scaling yarn|qk_norm"},
}
_TORCHTITAN = _NOWHERE | _ONLY_IN_MEGATRON | {"llama, linear": "rope_scaling linear", "deepseek_v2": "n_group"}
_TORCHTITAN |= {"deepseek_v3, odd groups": "mscale"}
REFUSED = {
    "megatron": _NOWHERE | {"llama, scaled early": "low_freq_factor 1.5", "deepseek_v2, lite": "without q_lora_rank"},
    "0.2": _TORCHTITAN | {"qwen3_moe, dense late": "dense layers"},
    "0.4": _TORCHTITAN,
    "nanotron": {name: "num_experts" for name in MODELS if "moe" in name or name.startswith(("deepseek", "mixtral"))}
    | (_NOWHERE | _ONLY_IN_MEGATRON | {"qwen3": "qk_norm"}),
}
# Of a logit, over the spread of all logits. The constants of another model give a hundred times as much.
TOLERANCE = 1e-3


def choices_for(trainer):
    is_version = trainer[0].isdigit()
    return {"trainer": "torchtitan", "options": {"version": trainer}} if is_version else {"trainer": trainer}


@pytest.mark.parametrize("trainer", REFUSED)
def test_what_a_trainer_cannot_build_is_refused_by_name(trainer, tmp_path):
    for name, words in REFUSED[trainer].items():
        folder = folder_for(name, tmp_path)
        with pytest.raises(InputError, match=words):
            exported(folder, **choices_for(trainer))
        assert not (folder / "job").exists()


def references_for(trainer, parent):
    """With a control, whose weights are Llama's and whose job gets the usual constants in place of the odd ones."""
    folders = {name: folder_for(name, parent) for name in MODELS if name not in REFUSED[trainer]}
    (parent / "control").mkdir()
    folders["control"] = folder_for("llama", parent / "control")
    for folder in folders.values():
        save_reference(folder)
    usual = json.loads((folders["control"] / "config.json").read_text()) | {"rope_theta": 10000}
    (folders["control"] / "config.json").write_text(json.dumps(usual))
    return folders


def check_errors(results):
    assert {name: result["error"] for name, result in results.items() if "error" in result} == {}
    errors = {name: result["logit_error"] for name, result in results.items()}
    assert errors.pop("control") > 100 * TOLERANCE
    assert {name: error for name, error in errors.items() if not error < TOLERANCE} == {}


@pytest.mark.slow
def test_megatron_gives_the_logits_of_transformers(tmp_path):
    megatron = os.environ.get("MESHSWEEP_MEGATRON", "")
    require(megatron and Path(megatron, "megatron").is_dir(), "set MESHSWEEP_MEGATRON; see scripts/set-up-megatron.sh")
    folders, cases = references_for("megatron", tmp_path), []
    for folder in folders.values():
        job = exported(folder, "megatron")
        fill_in(job, **FILLED)
        case = started_by((job / "megatron.sh").read_text(), 1, {"JOB_PYTHON": "python"})
        case["start"] = (job / "meshsweep_start.py").exists() and str(job / "meshsweep_start.py")
        case["reference"] = str(folder / "reference.pt")
        cases.append(case | {"arch": 9, "builds": False})
    (tmp_path / "cases.json").write_text(json.dumps(cases))
    command = [sys.executable, TESTS / "megatron_on_cpu.py", "cases.json", "results.json"]
    subprocess.run(command, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(Path(megatron).absolute())}, check=True)
    results = dict(zip(folders, json.loads((tmp_path / "results.json").read_text()), strict=True))
    check_errors(results)
    settings = {"adam_beta2": 0.95, "weight_decay": 0.1, "lr_decay_style": "cosine", "init_method_std": 0.011}
    for name, value in settings.items():
        assert f" {value}\n" in next(line for line in results["llama"]["log"].splitlines(True) if f" {name} ." in line)


def rename_for_torchtitan(folder):
    """Mixtral's tensors get the names of Qwen3's, and DeepSeek-V2's routers a bias of zero."""
    from safetensors.torch import load_file, save_file

    names = {"block_sparse_moe": "mlp", ".w1.": ".gate_proj.", ".w2.": ".down_proj.", ".w3.": ".up_proj."}
    pattern, given = "|".join(map(re.escape, names)), load_file(folder / "model.safetensors")
    weights = {re.sub(pattern, lambda match: names[match[0]], name): value.clone() for name, value in given.items()}
    routers = [name for name in weights if name.endswith("mlp.gate.weight")]
    weights |= {name.replace("weight", "e_score_correction_bias"): 0 * weights[name][:, 0] for name in routers}
    save_file(weights, folder / "model.safetensors")
    (folder / "config.json").unlink()


@pytest.mark.slow
@pytest.mark.parametrize("version", ["0.2", "0.4"])
def test_torchtitan_loads_the_weights_and_gives_the_logits_of_transformers(version, tmp_path):
    installed = os.environ.get("MESHSWEEP_TORCHTITAN_04", "")
    require(installed, "run scripts/set-up-torchtitan.sh DIR, and set MESHSWEEP_TORCHTITAN_04 to DIR")
    require(version == "0.4" or importlib.util.find_spec("torchtitan"), "torchtitan 0.2 is not installed")
    folders, data = references_for(version, tmp_path), tmp_path / "tests/assets/c4_test"
    write_assets(tmp_path)
    texts = {"DATASET": f'c4_test"\ndataset_path = "{data}', "DATA_FILES": data / "*.json"}
    for name in ("mixtral", "deepseek_v2, lite"):
        with pytest.raises(InputError, match="cannot read the tensors"):
            exported(folders[name], **choices_for(version), weights=folders[name] / "weights")
        rename_for_torchtitan(folders[name] / "weights")
    for folder in folders.values():
        job = exported(folder, **choices_for(version), weights=folder / "weights", model=folder)
        fill_in(job, TOKENIZER=data.with_name("tokenizer"), TORCHTITAN=tmp_path, **texts, **FILLED)
        words = started_by((job / "start.sh").read_text(), 1, {"JOB_PYTHON": "python", "JOB_DIR": str(job)})["words"]
        start = {"arguments": words[1:], "env": {}, "depth": "logits", "fake_ranks": 1}
        (job / "start.json").write_text(json.dumps(start))
    env = os.environ | {"PYTHONPATH": installed if version == "0.4" else f"{installed}/for-0.2", "WORLD_SIZE": "1"}
    command = [sys.executable, TESTS / "torchtitan_on_cpu.py", version]
    subprocess.run([*command, *(folder / "job" for folder in folders.values())], env=env | {"RANK": "0"}, check=True)
    check_errors({name: json.loads((folder / "job/found.json").read_text()) for name, folder in folders.items()})


@pytest.mark.slow
def test_nanotron_gives_the_logits_of_transformers(checkout, tmp_path):  # noqa: F811
    results = {}
    for name, folder in references_for("nanotron", tmp_path).items():
        job = exported(folder, "nanotron")
        fill_in(job, RUN_TRAIN=checkout / "run_train.py", **FILLED)
        config = yaml.safe_load((job / "nanotron.yaml").read_text())
        # With made-up tokens, and in fp32.
        config["data_stages"][0]["data"]["dataset"] = config["checkpoints"]["resume_checkpoint_path"] = None
        config["model"]["dtype"], config["optimizer"]["accumulate_grad_in_fp32"] = "float32", False
        (job / "nanotron.yaml").write_text(yaml.safe_dump(config))
        env = {
            "PYTHONPATH": f"{checkout}/src:{os.environ.get('PYTHONPATH', '')}",
            "JOB_PYTHON": str(checkout / "python"),
        }
        env |= {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}
        subprocess.run(["bash", "start.sh"], cwd=job, env=os.environ | env, check=True, timeout=120)
        results[name] = json.loads((job / "rank0.json").read_text())
    check_errors(results)
