"""`meshsweep best`: its speed beside planning and predicting, and where the published layouts rank among its own."""

import tempfile
from pathlib import Path

import numpy as np
import yaml
from shared import FITTED_TRAINERS, RECIPES, published_runs, run, show, under

from meshsweep.plan.optimum import fastest, kind_of
from meshsweep.plan.space import Space, experiment_of
from meshsweep.predict.prediction import predict
from meshsweep.spec.layout import FREE_AXES

QUESTIONS = {"llama-405B": (1024, 8192, 1536), "deepseek-v3": (2048, 4096, 15360)}


def speed(folder):
    for model, (gpus, seq_len, batch) in QUESTIONS.items():
        sizes = "--gpus", gpus, "--seq-len", seq_len, "--global-batch-size", batch
        wall_s, _, peak_mb = run("meshsweep", "best", model, "--system", "h100-sxm", *sizes)
        under(f"best {model} on {gpus:,} GPUs", wall_s, 3, "s")
        under("  its memory", peak_mb, 1000, "MB")
        experiment = {"model": model, "gpus": gpus, "seq_len": seq_len, "global_batch_size": batch}
        experiment |= {"trainer": "megatron", "trainer_options": {"script": "/m.py"}, "zero_stage": 1, "ep": "all"}
        (folder / "sweep.yaml").write_text(yaml.safe_dump({"system": "h100-sxm", "experiments": {"a": experiment}}))
        commands = ("plan", "--configfile", "sweep.yaml", "-o", "runs.csv"), ("predict", "runs.csv")
        peer_s = sum(run("meshsweep", *command, cwd=folder)[0] for command in commands)
        show("  peer: plan and predict, of tp, pp, ep and the micro-batch alone", f"{peer_s:.2f} s")


def fine_tuning():
    for model, gpus, system, bits in (("llama-70B", 8, "h100-sxm", 16), ("llama-8B", 1, "rtx-4090", 4)):
        sizes = "--gpus", gpus, "--seq-len", 4096, "--global-batch-size", 32, "--lora-rank", 16
        wall_s = run("meshsweep", "best", model, "--system", system, *sizes, "--axis", f"frozen_bits={bits}")[0]
        under(f"best {model} on {gpus} x {system}, LoRA over {bits}-bit weights", wall_s, 3, "s")


def ranks():
    """Of each workload's fastest published run, at its precision. The defaults were fitted on these tables."""
    cells = {}
    runs = [each.described for each in published_runs("dense", "moe")]
    for each in sorted(runs, key=lambda each: each.row.get("step_time_s") or np.inf):
        if each.row["status"] == "completed" and each.run.trainer in FITTED_TRAINERS:
            layout = each.run.layout
            cells.setdefault(
                (each.system.name, each.run.workload, layout.gpus, layout.global_batch_size, layout.fp8), each
            )
    found = {"NVIDIA's tuned recipes": [], "other published runs": []}
    for each in cells.values():
        theirs, experiment = each.run.layout, experiment_of(each.run)
        # The published recipes may have gradients in bf16, so ours may too.
        space = Space(each.run, each.system, experiment, (*FREE_AXES, "grad_dtype"))
        ours = [rated for rated in fastest(space).ranking if rated.fits]
        # The tables leave out switches such as tp_overlap, so the layout gets the best of those.
        switches = ("tp_overlap", "grad_dtype", "fused_loss", "compile", "dispatcher", "cuda_graphs", "ep_overlap")
        tuned = fastest(Space(each.run, each.system, experiment, switches), [theirs]).ranking
        tuned = [rated for rated in tuned if kind_of(rated.run.layout) == kind_of(theirs)]
        time_s = tuned[0].step_time_s if tuned else predict([each.run], each.system, {}).step_time_s[0]
        what = f"{each.run.model} on {theirs.gpus} x {each.system.name}, batch {theirs.global_batch_size}, {theirs.fp8}"
        if not ours:
            show(what, "nothing found to fit")
            continue
        place = 1 + len({kind_of(rated.run.layout) for rated in ours if rated.step_time_s < 0.999 * time_s})
        gap, first = time_s / ours[0].step_time_s - 1, ours[0].run.layout
        group = "NVIDIA's tuned recipes" if each.row["published_in"] in RECIPES else "other published runs"
        found[group].append((place, gap, (first.tp, first.pp) == (theirs.tp, theirs.pp)))
        show(what, f"rank {place}, {gap:+.1%}")
    for group, rows in found.items():
        places, gaps, same_meshes = np.array(rows).T
        show(f"{group}, {len(rows)}: median rank", f"{np.median(places):g}")
        show("  among our first five", f"{np.mean(places <= 5):.0%}")
        show("  with the tp and pp of our first", f"{same_meshes.mean():.0%}")
        show("  predicted slower than our first: median, worst", f"{np.median(gaps):.1%}, {gaps.max():.1%}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        speed(Path(scratch))
    fine_tuning()
    ranks()
