"""Writes the JSON Schema and config/README.md from the config's models. With --check, only compares."""

import json
import sys
from pathlib import Path

from pydantic_core import PydanticUndefined

from meshsweep.spec.models.families import FAMILIES
from meshsweep.spec.settings.cluster import Cluster
from meshsweep.spec.settings.config import Config, NetworkBench
from meshsweep.spec.settings.constants import ModelConstants, RopeScalingSection
from meshsweep.spec.settings.experiment import DataSection, Experiment, Profiler
from meshsweep.spec.settings.habits import TrainerHabits
from meshsweep.spec.settings.model_source import ModelShape
from meshsweep.spec.settings.strategies import Budget, Longest
from meshsweep.spec.settings.study import Study
from meshsweep.spec.settings.system import PRESETS, System
from meshsweep.spec.settings.targets import Health, LayerCosts
from meshsweep.spec.settings.tuning import Calibration, Tuning
from meshsweep.spec.settings.validation import Section
from meshsweep.spec.settings.values import Counts
from meshsweep.trainers import find_trainer

ROOT = Path(__file__).parents[1]
INTRODUCTION = """\
# The config

`config.yaml` is the demo, and `examples/` has more. Name your own with `--configfile`: its experiments replace the
demo's. `--config key=value` overrides a key. A key that is not listed here is an error.

- A **count** may have a suffix: `1M` is 10^6 and `1Mi` is 2^20.
  There are also `K`, `G` or `B`, `T`, `Ki` and `Gi`.
- An **axis** takes one value, a list, or `{min: , max: , step: }`. A range without a step stands for the valid values
  in it (`tp`, `pp`, `cp`, `dp`), or for its powers of two.
- Any axis of the layout also takes `all`: every value that is valid for the trainer, the model and the system.
  [`all_axes`](../docs/search.md#opening-every-axis) opens all of them at once.
- A relative **path** is looked for in the working directory, and then beside the config.
- Only the keys marked as shell commands ever run as code. All other text stays text, except that plain
  `snakemake` itself runs the templates of a file that sets `__use_yte__`.
- Limits: a file of 1 MiB, 10,000 values on an axis, 500,000 combinations in an experiment, and `max_runs`.

`scripts/write_reference.py` writes this page and `workflow/schemas/config.schema.json` from the code.
"""
SECTIONS = {
    "Top level": Config,
    "`experiments.NAME`": Experiment,
    "`model`, as a mapping": ModelShape,
    "A model's constants": ModelConstants,
    "`rope_scaling`": RopeScalingSection,
    "`profiler`": Profiler,
    "`data`": DataSection,
    "`budget`": Budget,
    "`longest`": Longest,
    **{
        f"`trainer_options` of `{name}`": find_trainer(name).options
        for name in ("nanotron", "megatron", "torchtitan", "command")
    },
    "`system`": System,
    "`system.tuning`": Tuning,
    "`system.habits.TRAINER`": TrainerHabits,
    "`system.calibration`": Calibration,
    "`cluster`": Cluster,
    "`network_bench`": NetworkBench,
    "`layer_costs.NAME`": LayerCosts,
    "`studies.NAME`": Study,
    "`health`": Health,
}


def default_of(field):
    default = field.default
    if field.is_required():
        return "required"
    if default == Counts(low=1):
        return "all"
    if isinstance(default, Counts):
        default = default.listed or f"{{min: {default.low}, max: {default.high}}}"
    if default in (None, (), "", ("",), PydanticUndefined) or isinstance(default, Section):
        return ""
    words = [
        str(value).lower() if isinstance(value, bool) else str(value)
        for value in (default if isinstance(default, tuple) else [default])
    ]
    return f"`{words[0]}`" if len(words) == 1 else "all"


def choices_of(schema):
    nested = [*schema.get("anyOf", []), *filter(None, [schema.get("items")])]
    return [*filter(lambda choice: choice != "", schema.get("enum", []))] or next(
        filter(None, map(choices_of, nested)), []
    )


def table(kind):
    schema = kind.model_json_schema()["properties"]
    lines = ["| Key | Default | Meaning |", "|---|---|---|"]
    for name, field in kind.model_fields.items():
        choices = [
            choice
            for choice in choices_of(schema[name])
            if f"`{choice}`" not in field.description or len(choices_of(schema[name])) > 3
        ]
        listed = f" Values: {', '.join(f'`{choice}`' for choice in choices_of(schema[name]))}." if choices else ""
        lines.append(f"| `{name}` | {default_of(field)} | {field.description}{listed} |")
    return "\n".join(lines)


def page():
    presets = [
        f"- {name}: {', '.join(f'`{preset}`' for preset in family.presets)}" for name, family in FAMILIES.items()
    ]
    presets.append(f"- systems: {', '.join(f'`{path.stem}`' for path in sorted(PRESETS.glob('*.yaml')))}")
    sections = [f"## {title}\n\n{table(kind)}\n" for title, kind in SECTIONS.items()]
    return "\n".join([INTRODUCTION, *sections, "## Presets\n", *presets, ""])


FILES = {
    ROOT / "config" / "README.md": page(),
    ROOT / "workflow" / "schemas" / "config.schema.json": json.dumps(Config.model_json_schema(), indent=1) + "\n",
}
for path, text in FILES.items():
    if "--check" not in sys.argv:
        path.write_text(text)
    elif path.read_text() != text:
        sys.exit(f"{path} is out of date; run scripts/write_reference.py")
