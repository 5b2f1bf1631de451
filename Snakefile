from snakemake.utils import min_version

min_version("9.27")


report: "workflow/report/workflow.rst"


include: "workflow/rules/common.smk"
include: "workflow/rules/plan.smk"
include: "workflow/rules/bench.smk"
include: "workflow/rules/train.smk"
include: "workflow/rules/summarize.smk"


rule all:
    """The whole sweep, up to its report."""
    default_target: True
    input:
        TREE.report,
        TREE.summary,


onstart:
    hooks.on_start(workflow, SWEEP)


onsuccess:
    hooks.on_success(SWEEP)


onerror:
    hooks.on_error(SWEEP)
