"""The files of one plan of a sweep, and whether a stored plan is that of today's config."""

import re
from dataclasses import dataclass
from pathlib import Path

import yaml

from meshsweep.files import digest
from meshsweep.results.tree import Tree
from meshsweep.spec.settings.config import Config


@dataclass(frozen=True)
class PlanFiles:
    """A sweep with anything left to do gets a new plan, whose missing files are what makes Snakemake act."""

    folder: Path

    @staticmethod
    def stored(tree: Tree) -> "PlanFiles":
        return PlanFiles(tree.private / tree.read_state().get("rounds", "none"))

    @staticmethod
    def new(tree: Tree) -> "PlanFiles":
        numbers = (re.fullmatch(r"rounds-(\d{1,7})", folder.name) for folder in tree.private.glob("rounds-*"))
        return PlanFiles(tree.private / f"rounds-{max((int(match[1]) for match in numbers if match), default=0) + 1}")

    def round(self, number: int | str) -> Path:
        """The run table of a round."""
        return self.folder / f"round_{number}.csv"

    def jobs(self, number: int | str) -> Path:
        """The list of a round's jobs that were still to do."""
        return self.folder / f"jobs_{number}.csv"

    @property
    def earlier(self) -> Path:
        """The runs of `earlier_results`."""
        return self.folder / "earlier.csv"

    @property
    def saved_network(self) -> Path:
        return self.folder / "saved_network.csv"


def plan_digest(config: Config, borrowed: object) -> str:
    """`borrowed` is what the config's files hold. Defaults are left out, so that an upgrade changes no digest."""
    settings = config.model_dump(mode="json", exclude={"retry", "results"}, exclude_defaults=True)
    return digest([settings, borrowed], 16)


def was_planned_for(tree: Tree, config: Config, borrowed: object) -> bool:
    """Raises InputError if sweep.yaml is missing or damaged."""
    stored, wanted, stored_config = tree.read_state().get("digest"), plan_digest(config, borrowed), tree.read_config()
    # 0.1.0 hashed its version and its sweep.yaml, defaults and all.
    is_of_first_release = stored == digest(["0.1.0", yaml.safe_load(tree.config.read_bytes()), borrowed], 16)
    return (stored == wanted or is_of_first_release) and plan_digest(stored_config, borrowed) == wanted
