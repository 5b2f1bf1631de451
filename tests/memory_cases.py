"""Seeded small runs of every family and technique, and what real ranks allocate for them."""

import random

from meshsweep.plan.validity import RULES
from meshsweep.spec.families import PRESETS
from meshsweep.spec.rules import first_broken
from meshsweep.spec.run import Run
from meshsweep.trainers import native
from meshsweep.worker.dry.step import tally_step
from meshsweep.worker.parallel.mesh import Mesh

_CHOICES = {
    "hidden_size": (64, 128),
    "vocab_size": (256, 1024, 4096),
    "seq_len": (32, 64, 128),
    "decoder_seq_len": (16, 64),
    "dtype": ("fp32", "fp32", "bf16"),
    "dp": (1, 1, 2),
    "tp": (1, 1, 2),
    "pp": (1, 1, 2, 2, 4),
    "cp": (1, 1, 1, 2),
    "micro_batch_size": (1, 2, 4),
    "batch_accumulation_per_replica": (1, 2, 4, 8),
    "zero_stage": (0, 1, 2, 3),
    "tp_mode": ("reduce_scatter", "all_reduce"),
    "cp_mode": ("ulysses", "ring"),
    "pp_schedule": ("1f1b", "1f1b", "gpipe", "interleaved", "zero_bubble"),
    "recompute": ("none", "none", "selective", "full"),
    "attention": ("flash", "flash", "flash", "plain"),
    "fused_loss": (False, False, True),
}


def cases(count, seed):
    draw, runs = random.Random(seed), []
    while len(runs) < count:
        preset = draw.choice(("llama-tiny", "llama-tiny", "llama-tiny-tied", "gpt-tiny", "t5-tiny", "vit-nano"))
        row = vars(PRESETS[preset]) | {name: draw.choice(values) for name, values in _CHOICES.items()}
        row |= {"head_dim": None, "intermediate_size": 3 * row["hidden_size"], "model": preset}
        row |= {"virtual_stages": 2} if row["pp_schedule"] == "interleaved" else {}
        row |= {"seq_len": None, "patch_size": 4, "vocab_size": 10} if preset == "vit-nano" else {}
        run = Run.from_row(row)
        run = run.with_layout(run.layout.collapsed())
        if run.layout.gpus <= 4 and not first_broken((*RULES, *native.RULES), run):
            runs.append(run)
    return runs


def tracked(device, run):
    return tally_step(run, Mesh(run, "cpu"), run.layout.batch_accumulation_per_replica)
