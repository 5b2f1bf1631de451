"""Writes the largest size that fitted under each strategy of an experiment."""

from pathlib import Path

from meshsweep.plan.longest import write_limits
from meshsweep.results.tree import Tree, read_planned
from meshsweep.sweep.script_log import logged_to

with logged_to(snakemake.log[0]):
    experiment = Tree(Path(snakemake.params.results)).read_config().experiments[snakemake.wildcards.experiment]
    results = {run: row for summary in snakemake.input.summaries for run, row in read_planned(Path(summary)).items()}
    print(f"{write_limits(Path(snakemake.output.table), experiment, results)} strategies")
