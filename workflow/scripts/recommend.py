"""Names the best layout of each model and GPU count, with how sure that is."""

from pathlib import Path

from meshsweep.results.tree import Tree, read_planned
from meshsweep.search.conclusions import evidence_of, write_recommendations
from meshsweep.sweep.script_log import logged_to

with logged_to(snakemake.log[0]):
    results, earlier = read_planned(Path(snakemake.input.summary)), read_planned(Path(snakemake.input.earlier))
    config = Tree(Path(snakemake.params.results)).read_config()
    evidence = evidence_of(results, list(earlier.items()), map(Path, snakemake.input.network), config.system)
    print(f"{write_recommendations(Path(snakemake.output.table), config, results, evidence)} recommendations")
