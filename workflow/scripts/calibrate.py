"""Fits the system to the sweep's runs, the earlier results and the network bench."""

from pathlib import Path

from meshsweep.results.summary import read_results
from meshsweep.results.tree import Tree, read_planned
from meshsweep.search.conclusions import evidence_of, write_fitted_system
from meshsweep.sweep.script_log import logged_to

with logged_to(snakemake.log[0]):
    rounds = [*snakemake.input.rounds, snakemake.input.last_round]
    results = read_results(rounds, snakemake.input.results, snakemake.input.parity)
    earlier = read_planned(Path(snakemake.input.earlier))
    config = Tree(Path(snakemake.params.results)).read_config()
    evidence = evidence_of(results, list(earlier.items()), map(Path, snakemake.input.network), config.system)
    system = write_fitted_system(Path(snakemake.output.system), config, evidence)
    print(f"fitted to {system.calibration.runs} runs")
