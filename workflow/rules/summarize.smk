rule check_parity:
    """Whether each layout of an experiment computed what its reference layout did."""
    input:
        rounds=rounds_so_far,
        last_round=last_round,
        results=run_results,
    output:
        table=TREE.parity("{experiment}"),
    log:
        LOGS / "check_parity" / "{experiment}.log",
    localrule: True
    conda:
        own_environment
    params:
        results=lambda wildcards, output: Path(output.table).parents[1],
    message:
        "Checking the parity of {wildcards.experiment}"
    script:
        "../scripts/check_parity.py"


rule calibrate:
    """The system, fitted to all that was measured."""
    input:
        rounds=rounds_so_far,
        last_round=last_round,
        results=run_results,
        parity=PARITY_TABLES,
        earlier=PLAN.earlier,
        network=NETWORK_TABLES,
    output:
        system=TREE.fitted_system,
    log:
        LOGS / "calibrate.log",
    localrule: True
    conda:
        own_environment
    params:
        results=results_folder,
    message:
        "Fitting the system"
    script:
        "../scripts/calibrate.py"


rule summarize_gpu_count:
    """One row for every run at this GPU count, failed ones too."""
    input:
        rounds=rounds_so_far,
        last_round=last_round,
        results=run_results,
        parity=lambda wildcards: [TREE.parity(wildcards.experiment)] if EXPERIMENTS[wildcards.experiment].verify else [],
        system=TREE.fitted_system,
    output:
        table=report(TREE.gpu_summary("{experiment}", "{gpus}"), caption="../report/summary.rst", category="Summaries"),
    log:
        LOGS / "summarize_gpu_count" / "{experiment}_{gpus}.log",
    localrule: True
    conda:
        own_environment
    message:
        "Summarizing {wildcards.experiment} on {wildcards.gpus} GPUs"
    script:
        "../scripts/summarize_gpu_count.py"


rule summarize_all:
    """Every run of the sweep in one table."""
    input:
        summaries=summaries,
    output:
        table=report(TREE.summary, caption="../report/summary.rst", category="Summaries"),
    log:
        LOGS / "summarize_all.log",
    localrule: True
    conda:
        own_environment
    script:
        "../scripts/summarize_all.py"


rule recommend:
    """The best layout for each model and GPU count."""
    input:
        summary=TREE.summary,
        earlier=PLAN.earlier,
        network=NETWORK_TABLES,
    output:
        table=report(TREE.recommendations, caption="../report/recommendations.rst", category="Answer"),
    log:
        LOGS / "recommend.log",
    localrule: True
    conda:
        own_environment
    params:
        results=results_folder,
    script:
        "../scripts/recommend.py"


rule find_longest:
    """The largest size that fits, under each strategy of an experiment."""
    input:
        summaries=summaries,
    output:
        table=TREE.limits("{experiment}"),
    log:
        LOGS / "find_longest" / "{experiment}.log",
    localrule: True
    conda:
        own_environment
    params:
        results=results_folder,
    script:
        "../scripts/find_longest.py"


rule draw_report:
    """The figures, and the page that holds them."""
    input:
        report_inputs,
        lambda wildcards: hooks.redraw_if_missing(workflow, TREE),
    output:
        page=report(TREE.report, caption="../report/page.rst", category="Answer"),
        figures=report(
            directory(TREE.packed_figures), patterns=["{name}.png"], caption="../report/figure.rst", category="Figures"
        ),
    log:
        LOGS / "draw_report.log",
    localrule: True
    conda:
        own_environment
    params:
        results=results_folder,
    script:
        "../scripts/draw_report.py"
