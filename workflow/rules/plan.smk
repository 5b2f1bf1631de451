rule plan:
    """The first round's run table, and a config.yaml and bench.slurm for each of its jobs."""
    output:
        table=SWEEP.round_file(0),
    log:
        LOGS / "plan.log",
    localrule: True
    run:
        note(log, SWEEP.write_first_round())


checkpoint plan_round:
    """The runs that the results so far call for. An empty round ends the sweep."""
    input:
        previous_round,
    output:
        table=SWEEP.round_file("{number}"),
    log:
        LOGS / "plan_round" / "{number}.log",
    localrule: True
    run:
        note(log, SWEEP.write_round(int(wildcards.number)))
