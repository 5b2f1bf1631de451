"""A question for `meshsweep best`, and the config of an experiment that asks the same."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import yaml

from meshsweep.commands.systems import AnySystem, as_system
from meshsweep.errors import InputError, suggestion
from meshsweep.predict.calibration import roughly_fitted
from meshsweep.predict.evidence import Evidence
from meshsweep.predict.machine import require_figures
from meshsweep.predict.prediction import on_system
from meshsweep.results.summary import all_results_of
from meshsweep.results.tree import Tree
from meshsweep.search.best import Answer
from meshsweep.spec.layout import AXES
from meshsweep.spec.run import Row, Run
from meshsweep.spec.settings.config import Config
from meshsweep.spec.settings.experiment import ModelChoice
from meshsweep.spec.settings.strategies import DEFAULT_RUNS
from meshsweep.spec.settings.system import System, load_system, system_as_typed
from meshsweep.spec.settings.validation import Section, validate
from meshsweep.spec.settings.values import OneOrMore
from meshsweep.spec.soundness import LIKELY_TO_FIT
from meshsweep.trainers import find_trainer

EXPERIMENT = "best"
Sizes = int | str | Sequence[int | str] | None


@dataclass(frozen=True)
class Site:
    system: System
    typed: Any  # as a config would give it
    results: Mapping[Run, Row] = field(default_factory=dict)
    folder: Path | None = None
    config: Config | None = None  # that of the folder
    path: Path | None = None  # of the results folder or the file that describes it

    @staticmethod
    def of(given: AnySystem, figures: Mapping[str, Any]) -> "Site":
        """`given` may also be a results folder. `figures` replace the system's own."""
        if not isinstance(given, str | os.PathLike):
            site = Site(system := as_system(given), system_as_typed(system))
        elif os.path.exists(Tree(Path(given)).config):  # noqa: PTH110
            site = Site._of_results(Tree(Path(given).absolute()))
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

    def options_of(self, trainer: str) -> dict[str, Any]:
        """The folder's own, which say such things as the trainer's version."""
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

    def settings(self, trainer: str, site: Site) -> dict[str, Any]:
        """The settings of the experiment that asks the same."""
        if unknown := next((name for name in self.axes if name not in (*AXES, "dtype", "mtp_layers")), None):
            raise InputError(f"{unknown} is no axis; {suggestion(unknown, AXES)}")
        if self.global_batch_tokens is None and self.global_batch_size is None:
            raise InputError("the global batch is missing; give it in tokens, such as 4Mi, or in samples")
        sizes = ("seq_len", "global_batch_tokens", "global_batch_size", "train_tokens")
        return {
            "model": _absolute(self.model) if isinstance(self.model, str) else self.model,
            "gpus": list(self.gpus),
            **{name: getattr(self, name) for name in sizes if getattr(self, name) is not None},
            "trainer": trainer,
            "trainer_options": site.options_of(trainer),
            "all_axes": True,
            **({"fp8": "all"} if self.fp8 else {}),
            **({"routing": "natural"} if self._has_router(trainer) else {}),
            **self.axes,
        }

    def _has_router(self, trainer: str) -> bool:
        """A training does not force equal loads on its experts, so neither does the answer."""
        models = validate(_Models, {"model": self.model}, Path()).model
        return "routing" in find_trainer(trainer).axes and any(model.shape.num_experts for model in models)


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


def confirming_sweep(question: Question, answers: Sequence[Answer], results: str) -> str:
    """The text of a config, for a question about one system."""
    (site,), trainer = question.sites, answers[0].space.start.trainer
    gpus = list(dict.fromkeys(each.space.start.layout.gpus for each in answers))
    first = [run for each in answers for run, _ in filter(None, [each.ranking[0], each.riskier])]
    settings = {name: _as_numbers(value) for name, value in question.settings(trainer, site).items()}
    settings |= {"gpus": gpus, "search": "guided", "budget": DEFAULT_RUNS, "first_layouts": [*map(_axes_of, first)]}
    settings |= {"dry_run": "device"} if find_trainer(trainer).has_trials and max(gpus) > 1 else {}
    settings |= {"earlier_results": [str(site.folder)]} if site.folder else {}
    config = {"results": results, "system": site.typed}
    config |= {"cluster": site.config.cluster.model_dump(mode="json", exclude_defaults=True)} if site.config else {}
    header = "# A guided sweep that confirms the answer of meshsweep best. config/README.md explains each key.\n"
    if settings["trainer_options"] and settings["trainer_options"] == find_trainer(trainer).placeholder_options:
        header += "# Fill in the paths under trainer_options, and add your site's `cluster` section.\n"
    config["experiments"] = {EXPERIMENT: settings}
    return header + yaml.safe_dump(config, sort_keys=False, default_flow_style=None, allow_unicode=True)
