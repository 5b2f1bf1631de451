"""Draws the figures and writes the page, from the tables in the results folder."""

from pathlib import Path

from meshsweep.report.figure_files import copy_own_figures
from meshsweep.report.of_sweep import write_sweep_report
from meshsweep.results.tree import Tree
from meshsweep.sweep.script_log import logged_to

with logged_to(snakemake.log[0]):
    tree = Tree(Path(snakemake.params.results))
    write_sweep_report(tree, config := tree.read_config())
    copy_own_figures(tree.figures, config, tree.packed_figures)
    print(snakemake.output.page)
