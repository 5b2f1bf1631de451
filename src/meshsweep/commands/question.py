"""A question for `meshsweep best`, and the config of an experiment that asks the same."""

import os
import re
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import yaml

from meshsweep.commands.systems import AnySystem, as_system
from meshsweep.errors import InputError, InputWarning, suggestion
from meshsweep.predict.calibration import check_scale, roughly_fitted
from meshsweep.predict.evidence import Evidence
from meshsweep.predict.machine import require_figures
from meshsweep.predict.prediction import on_system
from meshsweep.results.summary import all_results_of
from meshsweep.results.tree import Tree
from meshsweep.search.best import Answer
from meshsweep.search.purchase import Goal
from meshsweep.spec.layout import AXES
from meshsweep.spec.run import Row, Run
from meshsweep.spec.settings.config import Config
from meshsweep.spec.settings.experiment import ModelChoice
from meshsweep.spec.settings.strategies import DEFAULT_RUNS
from meshsweep.spec.settings.system import System, load_system, system_as_typed
from meshsweep.spec.settings.validation import Section, validate
from meshsweep.spec.settings.values import Counts, OneOrMore, parse_count
from meshsweep.spec.soundness import LIKELY_TO_FIT
from meshsweep.table.run_table import completed
from meshsweep.table.source import Source
from meshsweep.trainers import find_trainer

EXPERIMENT = "best"
Sizes = int | str | Sequence[int | str] | None


@dataclass(frozen=True)
class Site:
    system: System
    typed: Any  # as a config would give it
    results: Mapping[Run, Row] = field(default_factory=dict)
    folder: Path | None = None  # or table, that holds the results
    config: Config | None = None  # that of the folder
    path: Path | None = None  # of the results folder or the file that describes it

    @staticmethod
    def of(given: AnySystem, figures: Mapping[str, Any]) -> "Site":
        """`given` may also be a results folder or a run table. `figures` replace the system's own."""
        if not isinstance(given, str | os.PathLike):
            site = Site(system := as_system(given), system_as_typed(system))
        elif os.path.exists(Tree(Path(given)).config):  # noqa: PTH110
            site = Site._of_results(Tree(Path(given).absolute()))
        elif Path(given).suffix.lower() in (".csv", ".tsv"):
            site = Site._of_table(Path(given).absolute())
        else:
            site = Site(
                as_system(given), _absolute(given), path=Path(given).absolute() if Path(given).is_file() else None
            )
        require_figures(site.system)
        if not figures:
            return site
        typed = (site.typed if isinstance(site.typed, dict) else {"base": site.typed}) | dict(figures)
        return replace(site, system=load_system(system_as_typed(site.system) | dict(figures)), typed=typed)

    @staticmethod
    def _of_results(tree: Tree) -> "Site":
        config = tree.read_config()
        results = on_system(all_results_of(tree), config.system)
        typed = str(tree.fitted_system) if tree.fitted_system.exists() else system_as_typed(config.system)
        system, evidence = as_system(typed), Evidence.of(results.items())
        if len(evidence.times_s) > system.calibration.runs:
            # The sweep is still going, or had too few runs for a calibration.
            system = roughly_fitted(config.system, evidence)
        return Site(system, typed, results, tree.root, config, tree.root)

    @staticmethod
    def _of_table(path: Path) -> "Site":
        """The system that its rows name, fitted to them."""
        pairs = Source(path).measured(lambda message: warnings.warn(message, InputWarning, stacklevel=1))
        if len(names := {row.get("system") for _, row in pairs}) != 1 or not (name := names.pop()):
            raise InputError(
                f"{path}: its rows must all name one preset or file in the column system; "
                "meshsweep import TABLE --system NAME adds that"
            )
        base = load_system(f"{name}.yaml" if (path.parent / f"{name}.yaml").exists() else name, path.parent)
        results = {run: completed(row | {"run_name": run.name}, base) | {"imported": True} for run, row in pairs}
        if not (evidence := Evidence.of(results.items())).times_s:
            raise InputError(f"{path}: no row has a measured step time; name its system, {name}, instead")
        check_scale(base, evidence)
        system = roughly_fitted(base, evidence)
        return Site(system, system_as_typed(system), results, path, path=path)

    def options_of(self, trainer: str) -> dict[str, Any]:
        """The `trainer_options` of the results folder's first experiment with this trainer, or else placeholders."""
        experiments = self.config.experiments.values() if self.config else ()
        own = (each.trainer_options for each in experiments if each.trainer == trainer)
        return dict(next(own, find_trainer(trainer).placeholder_options))


def _absolute(given: str | os.PathLike[str]) -> str:
    return os.path.abspath(given) if os.path.exists(given) else os.fspath(given)  # noqa: PTH100, PTH110


class _Models(Section):
    model: OneOrMore[ModelChoice]


@dataclass(frozen=True)
class Question:
    """The sizes are as a user types them, such as 4Mi. Several of one size are answered side by side."""

    model: str | Mapping[str, Any]
    gpus: Sequence[int | str]
    sites: Sequence[Site]
    seq_len: Sizes
    global_batch_tokens: Sizes
    global_batch_size: Sizes = None
    trainer: str | None = None
    fp8: bool = False
    axes: Mapping[str, Any] = field(default_factory=dict)
    train_tokens: int | str | None = None
    min_fit_chance: float = LIKELY_TO_FIT
    goal: Goal = field(default_factory=Goal)

    def settings(self, trainer: str, site: Site) -> dict[str, Any]:
        """The settings of the experiment that asks the same."""
        if unknown := next((name for name in self.axes if name not in (*AXES, "dtype", "mtp_layers")), None):
            raise InputError(f"{unknown} is no axis; {suggestion(unknown, AXES)}")
        if self.global_batch_tokens is None and self.global_batch_size is None:
            raise InputError("the global batch is missing; give it in tokens, such as 4Mi, or in samples")
        sizes = ("seq_len", "global_batch_tokens", "global_batch_size", "train_tokens")
        return {
            "model": _absolute(self.model) if isinstance(self.model, str) else self.model,
            "gpus": [count for given in self.gpus for count in _counts_in(given)],
            **{name: getattr(self, name) for name in sizes if getattr(self, name) is not None},
            "trainer": trainer,
            "trainer_options": site.options_of(trainer),
            "all_axes": True,
            **({"fp8": "all"} if self.fp8 else {}),
            **({"routing": "natural"} if self._has_router(trainer) else {}),
            **self.axes,
        }

    def _has_router(self, trainer: str) -> bool:
        """Whether the answer assumes natural routing, since a real training does not force equal loads on experts."""
        models = validate(_Models, {"model": self.model}, Path()).model
        return "routing" in find_trainer(trainer).axes and any(model.shape.num_experts for model in models)


def _counts_in(given: int | str) -> list[int | str]:
    """A range such as 64-1024 stands for its ends and the powers of two between them."""
    if not (match := re.fullmatch(r"\s*(\w+)\s*(?:-|:|\.\.)\s*(\w+)\s*", str(given))):
        return [given]
    try:
        low, high = sorted(map(parse_count, match.groups()))
    except ValueError as error:
        raise InputError(f"gpus: {error}") from None
    return [low, *Counts(low=low, high=high).doublings(), high]


def _binary(count: int) -> tuple[int, str]:
    """What a count of whole thousands or millions would be with a binary suffix."""
    for power, suffix in ((2, "Mi"), (1, "Ki")):
        if count % 1000**power == 0:
            return count // 1000**power * 1024**power, f"{count // 1000**power}{suffix}"
    return count, ""


def samples_in(tokens: int, seq_len: int) -> int:
    if tokens % seq_len == 0:
        return tokens // seq_len
    (more, batch_text), (longer, length_text) = _binary(tokens), _binary(seq_len)
    hints = {
        f"did you mean {batch_text}, which is {more:,}?": more % seq_len == 0,
        f"did you mean a seq_len of {length_text}, which is {longer:,}?": tokens % longer == 0,
        f"did you mean {batch_text} and {length_text}?": more % longer == 0,
        f"the nearest that it divides is {max(1, round(tokens / seq_len)) * seq_len}": True,
    }
    hint = next(text for text, applies in hints.items() if applies)
    raise InputError(f"global_batch_tokens: seq_len {seq_len:,} does not divide {tokens:,}; {hint}")


def _as_numbers(value: Any) -> Any:
    if isinstance(value, list):
        return [*map(_as_numbers, value)]
    return int(value) if isinstance(value, str) and value.isdecimal() else value


def _axes_of(run: Run) -> dict[str, Any]:
    values = vars(run.layout)
    return {name: values[name] for name, axis in AXES.items() if axis.is_always_named or values[name] != axis.default}


def sweep_config(
    question: Question,
    first: Sequence[Run],
    results: str,
    command: str = EXPERIMENT,
    options: Mapping[str, Any] | None = None,
    cluster: Mapping[str, Any] | None = None,
) -> str:
    """The text of the config of a guided sweep that begins with these runs, for a question about one system."""
    (site,), trainer = question.sites, first[0].trainer
    gpus = list(dict.fromkeys(run.layout.gpus for run in first))
    settings = {name: _as_numbers(value) for name, value in question.settings(trainer, site).items()}
    settings |= {"gpus": gpus, "search": "guided", "budget": DEFAULT_RUNS, "first_layouts": [*map(_axes_of, first)]}
    settings |= {"trainer_options": options} if options is not None else {}
    settings |= {"dry_run": "device"} if find_trainer(trainer).has_trials and max(gpus) > 1 else {}
    settings |= {"earlier_results": [str(site.folder)]} if site.folder else {}
    config = {"results": results, "system": site.typed}
    known = site.config.cluster.model_dump(mode="json", exclude_defaults=True) if site.config else {}
    config |= {"cluster": known | dict(cluster or {})} if site.config or cluster else {}
    header = f"# A guided sweep that confirms the answer of meshsweep {command}. config/README.md explains each key.\n"
    if "/path/to/" in str(settings["trainer_options"]):
        header += "# Fill in the paths under trainer_options.\n"
    if not site.config:
        header += "# Under `cluster`, add what your site's jobs need, such as its modules or its container.\n"
    config["experiments"] = {command: settings}
    return header + yaml.safe_dump(config, sort_keys=False, default_flow_style=None, allow_unicode=True)


def confirming_sweep(question: Question, answers: Sequence[Answer], results: str) -> str:
    first = [run for each in answers for run, _ in filter(None, [each.ranking[0], each.riskier])]
    return sweep_config(question, first, results)
