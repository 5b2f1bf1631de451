rule train:
    """One run, with all its attempts. A failure is a verdict like any other."""
    input:
        for_job(RUN_FOLDER, before_job),
    output:
        verdict=RUN_FOLDER / VERDICT_FILE,
    log:
        RUN_FOLDER / EVENTS_FILE,
    priority: for_job(RUN_FOLDER, earliness)
    threads: timed_threads()
    resources:
        handed_over=1,
    params:
        ticket=for_job(RUN_FOLDER, ticket),
    run:
        measure(output)


rule parse_traces:
    """Where each profiled rank's time went."""
    input:
        verdict=RUN_FOLDER / VERDICT_FILE,
    output:
        table=RUN_FOLDER / PROFILE_FILE,
    log:
        LOGS / "parse_traces" / "{experiment}_{gpus}_{run}.log",
    localrule: True
    run:
        note(log, stages.parse_traces(Path(output.table).parent))
