import re
import sys
from pathlib import Path

from meshsweep.results.attempt import RESULT_FILE, RULE_LOG_FILE, VERDICT_FILE
from meshsweep.spec.tables.measurements import PROFILE_FILE, STEPS_FILE
from meshsweep.sweep import hooks
from meshsweep.sweep.ownership import TARGET_FILES

SWEEP, TARGETS = hooks.open_sweep(workflow, config)
TREE, PLAN, EXPERIMENTS = SWEEP.tree, SWEEP.files, SWEEP.config.experiments
LOGS = TREE.root / "logs"
RUN_FOLDER = TREE.root / "{experiment}" / "{gpus}_GPUS" / "{run}"
TRIAL_FOLDER = TREE.trial("{experiment}", "{run}")
NETWORK_TABLES = [TREE.network_table(gpus) for gpus in SWEEP.network_counts]
PARITY_TABLES = [TREE.parity(name) for name in SWEEP.config.verified_experiments]
BENCH_VERDICTS = {task.folder: task.folder / VERDICT_FILE for task in SWEEP.benches}
IS_LOCAL = SWEEP.invocation.setting.backend.name == "local"

# Snakemake hands over more jobs than may be in flight, so that the next one is always at hand.
workflow.register_resource("handed_over", 2 * SWEEP.config.cluster.max_jobs)


wildcard_constraints:
    experiment="|".join(map(re.escape, EXPERIMENTS)) or "none",
    kind="layer_costs|studies|health",
    name=r"[^/]+",
    job=r"[^/]+",
    stamp=r"[0-9a-f]+",
    gpus=r"\d+",
    number=r"[1-9]\d*",
    run=r"dp-[^/]+",


def folder_of(template, wildcards):
    return Path(str(template).format(**wildcards))


def job_inputs(template, planner=SWEEP):
    """A timed rule reads the list of jobs to do, and a run also the network table of its GPU count."""
    return lambda wildcards: hooks.inputs_of_job(planner, folder_of(template, wildcards))


def in_planned_order(template):
    return lambda wildcards: -SWEEP.invocation.supervisor.order(folder_of(template, wildcards))


def ticket(wildcards, output):
    return hooks.hand_over(workflow, SWEEP, Path(output.verdict).parent)


def own_environment(wildcards):
    """The scripts import meshsweep, so they need the environment that runs Snakemake, whatever kind it is."""
    return sys.prefix if Path(sys.prefix, "conda-meta").exists() else None


def results_folder(wildcards):
    return TREE.root


def rounds_so_far(wildcards):
    return [PLAN.round(number) for number in range(SWEEP.open_round)]


def last_round(wildcards):
    """Snakemake waits here until an empty round has ended the sweep."""
    return checkpoints.plan_round.get(number=SWEEP.open_round).output.table


def run_results(wildcards):
    """The result.csv of every run so far, or of those of the wildcards' experiment and GPU count."""
    return [
        f"{folder}/{RESULT_FILE}" for folder in SWEEP.run_folders(wildcards.get("experiment"), wildcards.get("gpus"))
    ]


def summaries(wildcards):
    names = [wildcards.experiment] if wildcards else EXPERIMENTS
    return [TREE.gpu_summary(name, gpus) for name in names for gpus in sorted(SWEEP.gpu_counts_of(name))]


def derived_files(wildcards):
    names = {
        name: [RESULT_FILE, STEPS_FILE, *[PROFILE_FILE] * bool(EXPERIMENTS[name].profiler)] for name in EXPERIMENTS
    }
    of_runs = [f"{folder}/{file}" for name in names for folder in SWEEP.run_folders(name) for file in names[name]]
    network_logs = map(TREE.network_log, SWEEP.network_counts)
    return [*of_runs, *summaries(wildcards), *PARITY_TABLES, *network_logs, TREE.fitted_system]


def target_files(*kinds):
    """The outputs of the targets beside the sweep."""
    targets = [(kind, name) for kind in kinds for name in getattr(SWEEP.config, kind)]
    return [TREE.root / kind / name / file for kind, name in targets for file in TARGET_FILES[kind]]


def target_inputs(kind):
    def inputs(wildcards):
        target = hooks.health(TARGETS) if kind == "health" else TARGETS.get(kind, wildcards.name)
        return {"stamp": target.stamp, "verdicts": target.verdicts}

    return inputs


def report_inputs(wildcards):
    longest = [TREE.limits(name) for name in EXPERIMENTS if EXPERIMENTS[name].longest]
    conclusions = [TREE.summary, TREE.recommendations, TREE.fitted_system]
    of_sweep = [*conclusions, *NETWORK_TABLES, *longest] if EXPERIMENTS else []
    cost_models = [TREE.layer_costs(name) / "cost_model.json" for name in SWEEP.config.layer_costs]
    return [*of_sweep, *cost_models, *(TREE.study(name) / "best.csv" for name in SWEEP.config.studies)]


def write_log(log, text):
    Path(log[0]).write_text(f"{text}\n")
