"""Joins the tables of a study's parts."""

from pathlib import Path

from meshsweep.results.tree import Tree
from meshsweep.studies.jobs import join_parts
from meshsweep.sweep.script_log import logged_to

with logged_to(snakemake.log[0]):
    study = Tree(Path(snakemake.params.results)).read_config().studies[snakemake.wildcards.name]
    parts = [Path(verdict).parent for verdict in snakemake.input.verdicts]
    print(f"{join_parts(study, parts, Path(snakemake.output.best).parent)} points")
