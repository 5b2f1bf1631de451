"""From a question about a model and a cluster to its fastest layouts."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from meshsweep.commands.question import EXPERIMENT, Question, Site, samples_in
from meshsweep.commands.systems import require_time_figures, with_explicit_device
from meshsweep.errors import InputError
from meshsweep.export.model import weights_named_by
from meshsweep.plan.enumeration import batch_tokens, gpu_counts, workloads_of
from meshsweep.plan.remarks import untimed_of
from meshsweep.plan.space import Space, on_gpus, trainings_of
from meshsweep.predict.habits import ANY_TRAINER
from meshsweep.predict.machine import is_cpu
from meshsweep.results.training_cost import COST_COLUMNS
from meshsweep.search.best import Answer, best_layouts, speed_ratio
from meshsweep.search.purchase import Goal, cheapest, nearby_sizes, purchase_words
from meshsweep.spec.layout import TRAINING_AXES
from meshsweep.spec.run import BUILT_IN_TRAINER, FINE_TUNING_TRAINER, Row
from meshsweep.spec.settings.experiment import Experiment
from meshsweep.spec.settings.validation import validate
from meshsweep.spec.tables.columns import PLANNED, PREDICTION, RESULT
from meshsweep.spec.tables.csv_files import versioned
from meshsweep.table.source import Warn

ANSWER_COLUMNS: dict[str, type] = {"rank": int, "origin": str, "predicted_headroom_gib": float, "speed_ratio": float}
GOAL_COLUMNS: dict[str, type] = {"meets_goal": bool, "is_cheapest": bool}
# Where the system is described, if it is no preset. An export predicts its job on the same one.
SYSTEM_PATH = "system_path"
# The weights that came with the model's name, from which an export for transformers starts.
WEIGHTS = "weights"
MAX_ANSWERS = 64
# Gives the searches back one by one, so that it can show their progress.
Follow = Callable[[list[tuple[Site, Space]]], Iterable[tuple[Site, Space]]]


def _spaces(question: Question, site: Site, trainer: str) -> list[Space]:
    experiment = validate(Experiment, question.settings(trainer, site), Path())
    system = with_explicit_device(site.system)
    workloads, counts = workloads_of(EXPERIMENT, experiment, system), gpu_counts(experiment, system)
    for workload in workloads:
        require_time_figures(system, workload.dtype)
    batches = [
        (training, samples_in(tokens, workload.seq_len))
        for workload in workloads
        for training in trainings_of(workload, experiment)
        for tokens in filter(None, batch_tokens(experiment, workload.seq_len))
    ]
    if len(batches) * len(counts) * len(question.sites) > MAX_ANSWERS:
        raise InputError(
            f"the limit is {MAX_ANSWERS} combinations of a system, a GPU count, a batch and a way to train"
        )
    starts = (on_gpus(workload, system, gpus, samples) for workload, samples in batches for gpus in counts)
    return [replace(Space.of(start, system, experiment), least_fit_chance=question.min_fit_chance) for start in starts]


def _trainers(question: Question) -> list[str]:
    """The trainers to try, in order. The first that can run the model is taken."""
    if question.trainer:
        return [question.trainer]
    measured = [run.trainer for site in question.sites for run, row in site.results.items() if row.get("tok/s/gpu")]
    on_cpu = any(is_cpu(site.system) for site in question.sites)
    usual = [BUILT_IN_TRAINER] if on_cpu else ["megatron", BUILT_IN_TRAINER]
    # FINE_TUNING_TRAINER is the only one that has every way to fine-tune.
    known = [*sorted(set(measured), key=measured.count, reverse=True), *usual, FINE_TUNING_TRAINER]
    known += [ANY_TRAINER] if not on_cpu and not question.axes.keys() & TRAINING_AXES else []
    return [FINE_TUNING_TRAINER] if question.axes.get("lora_rank") else list(dict.fromkeys(known))


def _with_paths(found: Answer, site: Site, weights: str | None) -> Answer:
    column = {SYSTEM_PATH: str(site.path)} if site.path else {}
    column |= {WEIGHTS: weights} if weights else {}
    return replace(found, ranking=[(run, row | column) for run, row in found.ranking])


def answer(question: Question, warn: Warn, follow: Follow = iter) -> list[Answer]:
    """An answer for each system, workload and GPU count on which a layout is likely to fit."""
    if not 0 < question.min_fit_chance < 1:
        raise InputError(f"min_fit_chance: expected a number between 0 and 1, not {question.min_fit_chance}")
    if not question.sites:
        raise InputError("system: give at least one")
    question.goal.check(bool(question.train_tokens), all(site.system.gpu_hour_price for site in question.sites))
    passed_over, weights = list[str](), weights_named_by(question.model)
    for trainer in _trainers(question):
        searches = [(site, space) for site in question.sites for space in _spaces(question, site, trainer)]
        answers = [_with_paths(best_layouts(space, site.results), site, weights) for site, space in follow(searches)]
        # The transformers Trainer has no expert parallelism. As a fallback for experts, it needs a layout that fits.
        is_stand_in = trainer == FINE_TUNING_TRAINER and passed_over and answers[0].space.start.shape.num_experts
        if any(each.ranking if is_stand_in else each.is_runnable for each in answers):
            break
        passed_over.append(answers[0].obstacle)
    else:
        raise InputError(passed_over[0])
    if not (fitting := [each for each in answers if each.ranking]):
        raise InputError("; ".join(each.obstacle for each in answers))
    for message in (
        *passed_over,
        *untimed_of(fitting[0].space.experiment),
        *(each.obstacle for each in answers if each.obstacle),
    ):
        warn(message)
    if question.fp8 and (
        plain := [each.space.system.name for each in fitting if "fp8" not in each.space.system.peak_tflops]
    ):
        warn(f"{plain[0]} has no FP8, so its layouts do without")
    return fitting


def remarks(answers: Sequence[Answer], goal: Goal) -> list[str]:
    """Remarks on all the answers together. Nearby sizes are tried only if there is a single answer."""
    nearby = nearby_sizes(answers[0]) if len(answers) == 1 else ""
    return [*purchase_words([each.rows(1)[0] for each in answers], goal), *filter(None, [nearby])]


def table_of(answers: Sequence[Answer], count: int, goal: Goal) -> tuple[list[Row], list[str]]:
    """`speed_ratio` is the whole job's throughput over that of the first row."""
    if count < 1:
        raise InputError(f"n: expected at least 1, not {count}")
    rows = [row for each in answers for row in each.rows(count)]
    rows = versioned(row | {"speed_ratio": speed_ratio(row, rows[0])} for row in rows)
    if goal != Goal():
        chosen = cheapest([row for row in rows if row["rank"] == 1], goal)
        rows = [row | {"meets_goal": goal.is_met(row), "is_cheapest": row in chosen} for row in rows]
    known = [
        name
        for name in (*RESULT, *COST_COLUMNS, *GOAL_COLUMNS, SYSTEM_PATH, WEIGHTS)
        if any(row.get(name) is not None for row in rows)
    ]
    return rows, list(dict.fromkeys([*PLANNED, *PREDICTION, *ANSWER_COLUMNS, *known, "format_version"]))
