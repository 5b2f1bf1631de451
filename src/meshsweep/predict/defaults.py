"""Defaults for each GPU generation and trainer, which `benchmarks/fit_defaults.py` fits across published runs."""

import functools
from pathlib import Path
from typing import NamedTuple

import yaml

DEFAULTS_FILE = Path(__file__).with_name("defaults.yaml")
# The tuning of a GPU that names no generation.
ANY_GENERATION = "any"


class Defaults(NamedTuple):
    tuning: dict[str, dict[str, float]]  # by generation, where it differs from `ANY_GENERATION`
    habits: dict[str, dict[str, float]]  # by trainer


@functools.cache
def fitted_defaults() -> Defaults:
    return Defaults(**yaml.safe_load(DEFAULTS_FILE.read_bytes()))
