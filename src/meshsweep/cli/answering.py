"""The command that answers without a config."""

import shlex
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from meshsweep.cli.guard import GuardedCommand
from meshsweep.cli.output import Output, say, show, warn
from meshsweep.errors import InputError
from meshsweep.files import write_atomic
from meshsweep.spec.soundness import LIKELY_TO_FIT

if TYPE_CHECKING:
    from meshsweep.search.best import Answer

app = typer.Typer()


def _option(meaning: str, *names: str, metavar: str = "N") -> Any:
    return typer.Option(*names, help=meaning, metavar=metavar, show_default=False)


def _axes(pairs: Sequence[str]) -> dict[str, Any]:
    if bad := [pair for pair in pairs if "=" not in pair]:
        raise InputError(f"--axis: expected NAME=VALUES, such as tp=4,8, not {bad[0]}")
    axes: dict[str, list[str]] = {}
    for name, _, values in (pair.partition("=") for pair in pairs):
        axes.setdefault(name.strip(), []).extend(value.strip() for value in values.split(","))
    return axes


def _one_or_more(values: list[str] | None) -> str | list[str] | None:
    return values[0] if values and len(values) == 1 else values or None


def _with_progress(searches: list[Any]) -> Iterable[Any]:
    from rich.console import Console
    from rich.progress import track

    is_quiet = len(searches) < 3 or not sys.stderr.isatty()
    return track(searches, "Searching", console=Console(stderr=True), transient=True, disable=is_quiet)


def _tell(answers: Sequence["Answer"], count: int, has_tables: bool) -> None:
    from meshsweep.report import answer_text

    rows = [each.rows(count) for each in answers]
    winners = [own[0] for own in rows]
    for each, own in zip(answers, rows, strict=True):
        say(answer_text.title(each, winners))
        if has_tables:
            show(*answer_text.layouts_table(own))
        say("\n".join([*each.reasons(count), *answer_text.costs(each, own[0]), ""]))
    if len(answers) > 1 and has_tables:
        say("Side by side:")
        show(*answer_text.winners_table(winners))
    elif len(answers) > 1:
        say(answer_text.ratios(winners))


class _EachOptionCounts(GuardedCommand):
    """Refuses a single-valued option that is given twice, since many of this command's options may be repeated."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        given = self.make_parser(ctx).parse_args(list(args))[2]
        if twice := [each for each in given if given.count(each) > 1 and not getattr(each, "multiple", True)]:
            raise InputError(f"{twice[0].opts[0]} is given twice, and takes one value; ask once for each")
        return super().parse_args(ctx, args)


@app.command(cls=_EachOptionCounts)
def best(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A preset, a Hugging Face config.json, or a hub id.")],
    gpus: Annotated[list[str], _option("A count, or a range such as 64-1024. May be repeated.")],
    system: Annotated[
        list[str],
        _option("A preset, a system's file, a results folder or a run table. May be repeated.", metavar="SYSTEM"),
    ],
    seq_len: Annotated[list[str] | None, _option("Tokens in a sample, such as 8Ki. May be repeated.")] = None,
    global_batch_tokens: Annotated[list[str] | None, _option("Tokens in a step, such as 4Mi. May be repeated.")] = None,
    global_batch_size: Annotated[list[str] | None, _option("Or samples in a step. May be repeated.")] = None,
    trainer: Annotated[
        str | None,
        _option("By default transformers for LoRA; else a results folder's, or megatron if it can.", metavar="NAME"),
    ] = None,
    count: Annotated[int, typer.Option("-n", min=1, max=1000, help="Layouts for each system and GPU count.")] = 5,
    fp8: Annotated[bool, typer.Option("--fp8", help="Allow FP8, which changes the numerics.")] = False,
    lora_rank: Annotated[list[str] | None, _option("Fine-tune with LoRA of this rank. May be repeated.")] = None,
    axis: Annotated[
        list[str] | None, _option("Narrows an axis, as in tp=4,8. May be repeated.", metavar="NAME=VALUES")
    ] = None,
    min_fit_chance: Annotated[
        float, typer.Option(help="A layout is listed if it is this likely to fit.")
    ] = LIKELY_TO_FIT,
    train_tokens: Annotated[str | None, _option("Of the whole training, such as 15T, for its days and cost.")] = None,
    deadline_days: Annotated[float | None, _option("Names the cheapest choice that is done in time.")] = None,
    budget: Annotated[str | None, _option("The most that the training may cost, such as 500K.")] = None,
    gpu_hour_price: Annotated[list[float] | None, _option("One for each --system.")] = None,
    gpu_power_w: Annotated[list[float] | None, _option("One for each --system. By default, the preset's.")] = None,
    gpu_mtbf_hours: Annotated[float | None, _option("GPU-hours between two failures.")] = None,
    checkpoint_s: Annotated[float | None, _option("How long a checkpoint stops the training.")] = None,
    restart_s: Annotated[float | None, _option("From a failure until training goes on.")] = None,
    sweep: Annotated[
        Path | None, _option("Write the guided sweep that would confirm the answer.", metavar="FILE")
    ] = None,
    output: Output = None,
) -> None:
    """Predict the fastest layouts that are likely to fit, over every axis that the trainer has."""
    from meshsweep.commands import answering
    from meshsweep.commands.question import Question, Site, confirming_sweep
    from meshsweep.search.purchase import Goal

    if sweep and len(system) > 1:
        raise InputError("--sweep: a sweep runs on one system")
    if sweep and (sweep.exists() or (output and sweep.resolve() == output.resolve())):
        raise InputError(f"--sweep: {sweep} is taken; name a new file")
    of_each = {"gpu_hour_price": gpu_hour_price, "gpu_power_w": gpu_power_w}
    for name in (name for name, values in of_each.items() if values and len(values) != len(system)):
        raise InputError(f"--{name.replace('_', '-')}: give one for each of the {len(system)} systems")
    shared = {"gpu_mtbf_hours": gpu_mtbf_hours, "checkpoint_s": checkpoint_s, "restart_s": restart_s}
    shared = {name: value for name, value in shared.items() if value is not None}
    sites = [
        Site.of(given, shared | {name: values[index] for name, values in of_each.items() if values})
        for index, given in enumerate(system)
    ]
    length, tokens, samples = map(_one_or_more, (seq_len, global_batch_tokens, global_batch_size))
    axes = _axes([*(axis or []), *(f"lora_rank={rank}" for rank in lora_rank or [])])
    goal, sizes = Goal.of(deadline_days, budget), (length, tokens, samples)
    question = Question(model, gpus, sites, *sizes, trainer, fp8, axes, train_tokens, min_fit_chance, goal)
    answers, on_terminal = answering.answer(question, warn, _with_progress), sys.stdout.isatty()
    if sweep:
        write_atomic(sweep, confirming_sweep(question, answers, f"results-{sweep.stem}"))
    if output or not on_terminal:
        show(*answering.table_of(answers, count, goal), output)
    _tell(answers, count, on_terminal)
    for remark in answering.remarks(answers, goal):
        say(remark)
    if sweep:
        say(f"Wrote {sweep}. Check it, and start it with: meshsweep run --configfile {shlex.quote(str(sweep))}")
