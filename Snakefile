from snakemake.utils import min_version

min_version("9.27")


report: "workflow/report/workflow.rst"


include: "workflow/rules/common.smk"
include: "workflow/rules/plan.smk"
include: "workflow/rules/train.smk"
include: "workflow/rules/bench.smk"
include: "workflow/rules/targets.smk"
include: "workflow/rules/summarize.smk"


# Snakemake makes a missing file behind a finished one only if it is asked for itself, so every derived file is here.
rule all:
    """All that the config holds, up to the report."""
    default_target: True
    input:
        TREE.report,
        TREE.packed_figures,
        report_inputs,
        target_files("layer_costs", "studies"),
        [last_round, derived_files] if EXPERIMENTS else [],
    message:
        "Everything is up to date."


onstart:
    hooks.on_start(workflow, SWEEP, TARGETS)


onsuccess:
    hooks.on_success(SWEEP, TARGETS)


onerror:
    hooks.on_error(SWEEP)
