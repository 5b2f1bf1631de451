"""How fast layouts are evaluated, NERSC's study and its answers, a suggestion and a calibration."""

import tempfile
from pathlib import Path

import yaml
from shared import ROOT, best_time_s, data, example, run, show, sweep, under

from meshsweep.predict.machine import Machine
from meshsweep.predict.prediction import evaluate
from meshsweep.spec.settings.loading import load_config
from meshsweep.spec.settings.system import load_system
from meshsweep.spec.tables.csv_files import read_own_csv, write_run_table
from meshsweep.studies.layouts import layouts_of
from meshsweep.studies.search import best_layouts

STUDIES = load_config([ROOT / "config/examples/nersc-study.yaml"]).config.studies
# Seconds a step, by NERSC's own model.
ANSWERS = {
    ("gpt3_1T", "b200", "1d", 1024): 30.13,
    ("gpt3_1T", "b200", "1d", 16384): 3.23,
    ("gpt3_1T", "b200", "2d-seqp", 16384): 2.96,
    ("gpt3_1T", "b200", "2d", 16384): 3.19,
    ("gpt3_1T", "a100", "1d", 16384): 20.41,
    ("gpt3_1T", "h200", "1d", 16384): 7.44,
    ("vit_era5", "b200", "1d", 16384): None,
    ("vit_era5", "b200", "2d-seqp", 16384): 13.71,
    ("vit_era5", "b200", "2d", 16384): 13.46,
}


def rate():
    study = STUDIES["gpt3_1T"]
    runs, machine = layouts_of(study, 16384, "2d-seqp", 8, study.system).runs, Machine.of(study.system, study.dtype)
    per_second = len(runs) / best_time_s(lambda: evaluate(runs[:], machine), 5)
    show(
        f"time and memory of {len(runs):,} layouts, on one core",
        f"{per_second:,.0f} a second",
        "400,000 (NERSC: 240)",
        per_second >= 4e5,
    )


def answers():
    for (model, device, strategy, gpus), theirs_s in ANSWERS.items():
        study = STUDIES[model].model_copy(update={"strategies": (strategy,)})
        best = next(
            best_layouts(study, load_system(str(ROOT / f"config/examples/systems/nersc-{device}.yaml")), [{}], gpus)
        )
        what, ours_s = f"{model} on {gpus:,} {device}, {strategy}", best.get("predicted_step_time_s")
        what += f": {best['dp']} / {best['tp']}x{best['tp2']} / {best['pp']}" if ours_s else ""
        figure = f"{ours_s:.2f} s" if ours_s else "nothing fits"
        if ours_s and theirs_s:
            show(
                what,
                f"{figure} ({ours_s / theirs_s - 1:+.0%})",
                f"{theirs_s} s, within 25%",
                abs(ours_s / theirs_s - 1) <= 0.25,
            )
        else:
            show(what, figure, f"theirs: {theirs_s or 'nothing fits'}")


def whole_study(folder):
    (wall_s, _, megabytes), _ = sweep(folder, example("examples/nersc-study.yaml"))
    under("NERSC's sweep for both of its models, on this machine's cores", wall_s, 300, "s")
    under("its largest process", megabytes, 2000, "MB")


def suggestion(folder):
    experiment = {
        "model": ["playbook-1B", "playbook-8B", "llama-70B"],
        "nnodes": [1, 2, 4, 8, 16, 32, 64],
        "limit": 100_000,
    }
    experiment |= {"seq_len": [2048, 4096, 8192], "global_batch_size": [512, 1024], "zero_stage": [0, 1, 2, 3]}
    experiment |= {"recompute": ["none", "selective", "full"]}
    (folder / "many.yaml").write_text(
        yaml.safe_dump({"system": "h100-sxm", "max_runs": 100_000, "experiments": {"many": experiment}})
    )
    run("meshsweep", "plan", "--configfile", "many.yaml", "-o", "candidates.csv", cwd=folder)
    run("meshsweep", "predict", "candidates.csv", "--system", "a100-80gb", "-o", "predicted.csv", cwd=folder)
    rows = read_own_csv(folder / "predicted.csv")
    assert len(rows) == 100_000
    # Another system's predictions stand in for measurements; only the time of the command matters here.
    results = [
        {"status": "completed", "step_time_s": row["predicted_step_time_s"] / 2}
        if row["predicted_fits"]
        else {"status": "oom"}
        for row in rows[::50]
    ]
    write_run_table(folder / "measured.csv", [row | result for row, result in zip(rows[::50], results, strict=True)])
    wall_s, _, _ = run(
        "meshsweep",
        "suggest",
        "candidates.csv",
        "--measured",
        "measured.csv",
        "--system",
        "h100-sxm",
        "-n",
        3,
        cwd=folder,
    )
    under("a suggestion over 100,000 candidates and 2,000 measurements", wall_s, 5, "s")


def calibration(folder):
    lines = data("runs/playbook-h100.csv").read_text().splitlines(keepends=True)
    (folder / "runs.csv").write_text("".join(lines[:1001]))
    _, cpu_s, _ = run("meshsweep", "calibrate", "runs.csv", "--system", "h100-sxm", "-o", "ours.yaml", cwd=folder)
    under("calibrate on 1,000 of the Playbook's rows", cpu_s, 3, "CPU-s")


rate()
answers()
for part in (whole_study, suggestion, calibration):
    with tempfile.TemporaryDirectory() as scratch:
        part(Path(scratch))
