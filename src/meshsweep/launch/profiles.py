"""Finding the packaged workflow, and a Snakemake profile."""

from pathlib import Path

import meshsweep


def workflow_folder() -> Path:
    package = Path(meshsweep.__file__).parent
    return package / "_workflow" if (package / "_workflow").exists() else package.parents[1]


def find_profile(name: str) -> Path:
    """A name stands for the project's own profile, as `init` writes it, or else for the packaged one."""
    places = (Path(name), Path("profiles", name), workflow_folder() / "profiles" / name) if "/" not in name else ()
    return next((folder for folder in places if (folder / "config.yaml").is_file()), Path(name))
