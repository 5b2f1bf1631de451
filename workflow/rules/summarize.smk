rule summarize_gpu_count:
    """One row for every run at this GPU count, failed ones too."""
    input:
        last_round,
    output:
        table=report(TREE.gpu_summary("{experiment}", "{gpus}"), caption="../report/summary.rst", category="Summaries"),
    log:
        LOGS / "summarize_gpu_count" / "{experiment}_{gpus}.log",
    localrule: True
    run:
        note(log, stages.summarize_gpu_count(SWEEP, wildcards.experiment, int(wildcards.gpus)))


rule summarize_all:
    """Every run of the sweep in one table."""
    input:
        [TREE.gpu_summary(experiment, gpus) for experiment, gpus in SWEEP.gpu_counts],
    output:
        table=report(TREE.summary, caption="../report/summary.rst", category="Summaries"),
    log:
        LOGS / "summarize_all.log",
    localrule: True
    run:
        note(log, stages.summarize_all(SWEEP))


rule draw_report:
    """The figures, and the page that holds them."""
    input:
        report_inputs,
    output:
        page=report(TREE.report, caption="../report/page.rst", category="Answer"),
        figures=report(
            directory(TREE.figures), patterns=["{name}.png"], caption="../report/figure.rst", category="Figures"
        ),
    log:
        LOGS / "draw_report.log",
    localrule: True
    run:
        note(log, stages.write_report(SWEEP))
