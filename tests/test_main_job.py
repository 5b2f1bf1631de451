"""The whole way from a model to a training, with the real SLURM and the real torchtitan on CPU ranks."""

import importlib.util
import json
import os
import re
import subprocess
from pathlib import Path

import pytest
from odd_models import FILLED, config_of, fill_in, save_reference
from support import ROOT, require, wait_for

from meshsweep.logs.steps import read_steps


def write_text_and_tokenizer(folder):
    """The paragraphs of the project's licence, and a tokenizer that is trained on them."""
    from tokenizers import ByteLevelBPETokenizer

    paragraphs = [" ".join(text.split()) for text in (ROOT / "LICENSE").read_text().split("\n\n") if text.strip()]
    tokenizer = ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(paragraphs, vocab_size=512, special_tokens=["<pad>", "<s>", "</s>"])
    for name in ("tokenizer", "text"):
        (folder / name).mkdir()
    tokenizer.save(str(folder / "tokenizer/tokenizer.json"))
    (folder / "tokenizer/tokenizer_config.json").write_text(json.dumps({"bos_token": "<s>", "eos_token": "</s>"}))
    (folder / "text/data.json").write_text("".join(json.dumps({"text": text}) + "\n" for text in paragraphs))
    return tokenizer


def checkout_for_cpu_ranks(folder, torchao):
    """The job puts it on Python's path, so its sitecustomize.py starts the installed torchtitan without a GPU."""
    paths = [str(Path(__file__).parent), torchao]
    folder.mkdir()
    (folder / "sitecustomize.py").write_text(
        f"import sys\nsys.path += {paths!r}\nimport torchtitan_on_cpu\ntorchtitan_on_cpu.run_as_rank()\n"
    )
    return str(folder)


@pytest.mark.slow
def test_the_winner_of_a_sweep_trains_from_saved_weights_with_the_loss_of_transformers(project, cluster, tmp_path):
    import torch

    installed = os.environ.get("MESHSWEEP_TORCHTITAN_04", "")
    require(installed and importlib.util.find_spec("torchtitan"), "torchtitan is not set up; see docs/torchtitan.md")
    (tmp_path / "config.json").write_text(json.dumps(config_of("qwen3") | {"vocab_size": 512}))
    model, tokenizer = save_reference(tmp_path), write_text_and_tokenizer(tmp_path)
    base = {
        "model": {"hf_assets_path": str(tmp_path / "tokenizer")},
        "training": {"dataset_path": str(tmp_path / "text")},
    }
    base["metrics"] = {"log_freq": 1}
    experiment = {"model": str(tmp_path / "weights"), "gpus": 2, "seq_len": 64, "global_batch_size": 4, "steps": 3}
    experiment |= {"tp": 1, "pp": 1, "zero_stage": 3, "attention": "plain", "trainer": "torchtitan"}
    experiment["trainer_options"] = {
        "checkout": checkout_for_cpu_ranks(tmp_path / "checkout", f"{installed}/for-0.2"),
        "base_config": base,
    }
    site = {
        "account": "bench",
        "poll_s": 1,
        "env": {"GLOO_SOCKET_IFNAME": "lo"},
    }
    project.configure(
        {"qwen": experiment}, system={"device": "cpu", "gpus_per_node": 1, "peak_tflops": 1}, cluster=site
    )
    project.env["SLURM_CONF"] = str(cluster.conf)
    sweep = ("--configfile", project.folder / "sweep.yaml", "--config", f"results={project.results}")
    project.call("snakemake", "recommend", "--profile", "profiles/slurm", *sweep, cwd=ROOT)
    assert [(row["status"], row["nnodes"], row.get("doubt")) for row in project.summary()] == [
        ("completed", 2, None)
    ] * 2

    options = ("--weights", tmp_path / "weights", "--steps", 3, "--time-limit", 5)
    project.meshsweep("export", "results/recommendations.csv", "--run", 1, "-o", "job", *options)
    job = project.folder / "job"
    fill_in(job, DATASET=f'c4_test"\ndataset_path = "{tmp_path / "text"}', **FILLED)
    env = {"PATH": os.environ["PATH"], "SLURM_CONF": str(cluster.conf)}
    command = ["sbatch", "--parsable", f"--output={tmp_path}/log", "train.slurm"]
    job_id = subprocess.check_output(command, cwd=job, env=env, text=True).strip()
    state = wait_for(
        lambda: re.search("JobState=(COMPLETED|FAILED)", cluster.call("scontrol", "show", "job", job_id).stdout), 240
    )
    assert state[1] == "COMPLETED", (tmp_path / "log").read_text()[-3000:]

    by_rank = [
        [pair for line in path.read_text().splitlines() for pair in zip(*json.loads(line), strict=True)]
        for path in job.glob("batches*.jsonl")
    ]
    steps, losses = list(read_steps(tmp_path / "log")), []
    optimizer = torch.optim.AdamW(model.parameters(), FILLED["LEARNING_RATE"], (0.9, 0.95), 1e-8, 0.1)
    for step in range(2):
        tokens, labels = torch.tensor([pair for rank in by_rank for pair in rank[2 * step : 2 * step + 2]]).unbind(1)
        assert tokens.shape == (4, 64) and "License" in tokenizer.decode(tokens.flatten().tolist())
        loss = torch.nn.functional.cross_entropy(model(tokens).logits.flatten(0, 1), labels.flatten())
        losses.append(loss.item())
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
    print(f"losses {[step['loss'] for step in steps[:2]]}, and of transformers {losses}")
    # The second shows that the update was the same too, with the embeddings still tied.
    assert [step["loss"] for step in steps[:2]] == pytest.approx(losses, abs=1e-4)
