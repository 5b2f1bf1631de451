"""Collects the points of a layer benchmark into a table and a cost model."""

from pathlib import Path

from meshsweep.costs.jobs import write_cost_model
from meshsweep.launch.launcher import Task
from meshsweep.results.tree import Tree
from meshsweep.sweep.script_log import logged_to

with logged_to(snakemake.log[0]):
    tasks = [Task.read(Path(verdict).parent) for verdict in snakemake.input.verdicts]
    config, folder = Tree(Path(snakemake.params.results)).read_config(), Path(snakemake.output.model).parent
    print(write_cost_model(config, snakemake.wildcards.name, tasks, folder))
