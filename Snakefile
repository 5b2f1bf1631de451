from snakemake.utils import min_version

min_version("9.27")


report: "workflow/report/workflow.rst"


include: "workflow/rules/common.smk"
include: "workflow/rules/plan.smk"
include: "workflow/rules/bench.smk"
include: "workflow/rules/train.smk"
include: "workflow/rules/targets.smk"
include: "workflow/rules/summarize.smk"


rule all:
    """All that the config holds, up to the report."""
    default_target: True
    input:
        TREE.report,
        report_inputs,
        stamps("layer_costs", "studies"),
        SWEEP.round_file(0) if SWEEP.config.experiments else [],


onstart:
    hooks.on_start(workflow, SWEEP, TARGETS)


onsuccess:
    hooks.on_success(SWEEP, TARGETS)


onerror:
    hooks.on_error(SWEEP)
