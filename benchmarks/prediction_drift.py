"""How far predictions differ from another checkout's, over seeded layouts of every preset and trainer.

Usage: python benchmarks/prediction_drift.py OTHER_CHECKOUT [CHANGES.csv]
"""

import os
import random
import sys
import tempfile
from pathlib import Path

import pandas as pd
from shared import ROOT, run, show

from meshsweep.plan.validity import RULES
from meshsweep.spec.models.families import PRESETS
from meshsweep.spec.rules import first_broken
from meshsweep.spec.run import Run
from meshsweep.spec.tables.csv_files import write_run_table

TRAINERS = ("native", "megatron", "torchtitan", "nanotron", "command")
LAYOUTS, NOTABLE = 24, 0.03
CHOICES = {
    "system": ("h100-sxm", "h100-sxm", "gb200", "mi300x"),
    "seq_len": (2048, 4096, 4096, 32768),
    "dp": (1, 2, 8, 32),
    "tp": (1, 1, 2, 4, 8),
    "pp": (1, 1, 2, 4, 8),
    "cp": (1, 1, 1, 2),
    "micro_batch_size": (1, 1, 2, 4),
    "batch_accumulation_per_replica": (1, 8, 32),
    "zero_stage": (0, 1, 1, 2, 3),
    "tp_mode": ("reduce_scatter", "reduce_scatter", "all_reduce"),
    "cp_mode": ("ulysses", "ring"),
    "pp_schedule": ("1f1b", "1f1b", "gpipe", "interleaved", "zero_bubble"),
    "recompute": ("none", "none", "selective", "full"),
    "attention": ("flash",) * 5 + ("plain",),
    "fp8": ("none",) * 3 + ("tensorwise",),
    **dict.fromkeys(("fused_loss", "compile", "tp_overlap"), (False, False, True)),
}
OF_EXPERTS = {"ep": (1, 2, 8, 8), "expert_tp": (1, 1, 2), "routing": ("balanced", "natural")}


def sample(model, trainer):
    draw, shape, rows = random.Random(f"{model} {trainer}"), PRESETS[model], []
    while len(rows) < LAYOUTS:
        choices = CHOICES | (OF_EXPERTS if shape.num_experts else {})
        row = vars(shape) | {name: draw.choice(values) for name, values in choices.items()}
        row |= {"model": model, "trainer": trainer, "virtual_stages": 1 + (row["pp_schedule"] == "interleaved")}
        drawn = Run.from_row(row | ({"seq_len": None} if shape.patch_size else {}))
        drawn = drawn.with_layout(drawn.layout.collapsed(shape))
        if not first_broken(RULES, drawn):
            rows.append(drawn.to_row() | {"system": row["system"], "nnodes": None})
    return rows


def predictions(checkout, folder):
    environment = os.environ | {"PYTHONPATH": str(Path(checkout, "src").absolute())}
    run("meshsweep", "predict", "runs.csv", "-o", "predicted.csv", cwd=folder, env=environment)
    return pd.read_csv(folder / "predicted.csv", low_memory=False)


with tempfile.TemporaryDirectory() as scratch:
    write_run_table(Path(scratch, "runs.csv"), [row for m in PRESETS for t in TRAINERS for row in sample(m, t)])
    old, new = predictions(sys.argv[1], Path(scratch)), predictions(ROOT, Path(scratch))
changes = new[["model", "trainer", *CHOICES, *OF_EXPERTS]].copy()
for name, column in {"time": "predicted_step_time_s", "memory": "predicted_memory_gib"}.items():
    changes[name] = new[column] / old[column] - 1
    size = changes[name].abs()
    show(f"{name} of {size.count():,} runs: median and largest change", f"{size.median():.2%}, {size.max():.1%}")
    show(f"runs whose {name} changed by over {NOTABLE:.0%}", f"{(size > NOTABLE).sum():,}")
if sys.argv[2:]:
    changes.to_csv(sys.argv[2], index=False)
