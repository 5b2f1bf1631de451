"""What a program can depend on in a version of meshsweep. It runs under a release, and under today's code."""

import inspect
import pkgutil
import re
from pathlib import Path

import typer.main

from meshsweep import api
from meshsweep.cli.main import app
from meshsweep.launch.resolved import settle
from meshsweep.launch.tasks import Tasks
from meshsweep.plan.candidates import find_candidates
from meshsweep.results.tree import Tree
from meshsweep.spec.settings.config import Config
from meshsweep.spec.settings.loading import LoadedConfig
from meshsweep.spec.settings.validation import validate
from meshsweep.spec.tables.columns import COLUMNS

# What the manual shows, besides the functions of `api`. A class stands for its methods too.
DOCUMENTED = {
    "errors": "InputError InputWarning",
    "costs.model": "CostModel.load CostModel.part CostModel.stage Costs.standing",
    "trainers.base": "Trainer FIRST_AXES PYTHON RUN_FOLDER Needs RealTraining Exported",
    "trainers.blanks": "REVIEW STEPS",
    "spec.job": "Program Placement Training",
    "spec.rules": "Rule only",
    "spec.settings.validation": "Section",
}
SIZES = {"model": "llama-tiny", "gpus": 8, "seq_len": 64, "global_batch_size": 16, "micro_batch_size": 2}
SPLIT = SIZES | {"tp": 2, "pp": 2}
EXPERIMENTS = {
    "plain": SIZES,
    "zero": SPLIT | {"pp": 1, "zero_stage": [1, 2, 3], "zero_group_size": [2, 4], "tp_mode": "all_reduce"},
    "context": SIZES | {"tp": 1, "pp": 1, "cp": 4, "cp_mode": ["ring", "ulysses", "hybrid"], "packed_qkv": False},
    "schedules": SPLIT | {"pp_schedule": ["gpipe", "interleaved", "zero_bubble"]},
    "kernels": SPLIT | {"recompute": ["selective", "full"], "attention": "plain", "fused_loss": True, "compile": True},
    "experts": SPLIT | {"model": ["mixtral-8x7B", "deepseek-v3"], "ep": [1, 2], "routing": ["balanced", "natural"]},
    "families": SPLIT | {"model": ["gpt-tiny", "t5-tiny", "vit-nano", "llama-tiny-tied"], "dtype": ["bf16", "fp16"]},
    "large": SPLIT | {"model": ["llama-8B", "gpt3-6.7B", "playbook-1B"], "seq_len": 4096},
    "settings": SPLIT | {"steps": 7, "seed": 3, "profiler": True, "verify": "layers", "data": {"log_samples": True}},
    "megatron": SPLIT | {"trainer": "megatron", "trainer_options": {"script": "/m.py", "arguments": ["--x", 1]}},
    "nanotron": SPLIT | {"trainer": "nanotron", "trainer_options": {"script": "/n.py", "base_config": {"a": {"b": 1}}}},
    "torchtitan": SPLIT
    | {"trainer": "torchtitan", "trainer_options": {"checkout": "/t"}, "zero_stage": 3, "vocab_size": 2048},
    "command": SPLIT | {"trainer": "command", "trainer_options": {"command": "train {tp} {pp}", "per": "node"}},
}
SITES = {
    "gpu": {"system": "h100-sxm", "experiments": EXPERIMENTS},
    "container": {
        "system": "gh200",
        "cluster": {"env": {"NCCL_ALGO": "Ring", "N": 4}, "modules": "cuda/12", "prefix": "run", "account": "a"},
        "experiments": {"plain": SPLIT},
    },
    "cpu": {"system": {"device": "cpu", "gpus_per_node": 4, "memory_gib": 1}, "experiments": {"plain": SPLIT}},
}


def job_hashes():
    """By the job's folder, which holds the run's name."""
    hashes = {}
    for site, given in SITES.items():
        config = settle(LoadedConfig(validate(Config, given), site), "local").config
        tasks = Tasks(config, Tree(Path(site)))
        every = [*map(tasks.training, find_candidates(config).runs), tasks.network(8), tasks.matmul("bf16")]
        hashes |= {str(task.folder): task.job.key for task in every}
    return hashes


def parameters_of(value):
    """The names in order, with `=` after an optional one and `*` before one that must be named."""
    if not (inspect.isfunction(inspect.unwrap(value)) or inspect.isclass(value) or inspect.ismethod(value)):
        return None
    try:
        parameters = inspect.signature(value).parameters.values()
    except ValueError:
        return None
    return [
        "*" * (parameter.kind is parameter.KEYWORD_ONLY)
        + parameter.name
        + "=" * (parameter.default is not parameter.empty)
        for parameter in parameters
        if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    ]


def _documented_names():
    names = [f"meshsweep.{module}:{name}" for module, own in DOCUMENTED.items() for name in own.split()]
    names += [f"meshsweep.api:{name}" for name in api.__all__]
    members = vars(pkgutil.resolve_name("meshsweep.trainers.base:Trainer"))
    names += [f"meshsweep.trainers.base:Trainer.{member}" for member in members if not member.startswith("_")]
    return {name: parameters_of(pkgutil.resolve_name(name)) for name in names}


def flags(command=None, name="meshsweep"):
    """Every command with each of its options."""
    command = command or typer.main.get_command(app)
    found = [name, *(f"{name} {flag}" for option in command.params for flag in option.opts + option.secondary_opts)]
    for child, subcommand in getattr(command, "commands", {}).items():
        found += flags(subcommand, f"{name} {child}")
    return found


def config_defaults():
    schema = Config.model_json_schema()
    sections = {"Config": schema} | schema["$defs"]
    return {
        f"{section}.{key}": None if isinstance(default := field.get("default"), dict) else default
        for section, content in sections.items()
        for key, field in content.get("properties", {}).items()
    }


def surface(checkout):
    rules = "".join(path.read_text() for path in [checkout / "Snakefile", *sorted(checkout.glob("workflow/rules/*"))])
    return {
        "flags": flags(),
        "config": config_defaults(),
        "columns": {name: kind.__name__ for name, kind in COLUMNS.items()},
        "rules": re.findall(r"^(?:rule|checkpoint) (\w+):", rules, re.MULTILINE),
        **_documented_names(),
    }
