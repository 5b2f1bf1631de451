NETWORK_FOLDER = TREE.network_job("{gpus}")
MATMUL_FOLDER = TREE.matmul_job("{dtype}")


rule network_bench:
    """Collectives over a scan of message sizes, at one GPU count."""
    input:
        for_job(NETWORK_FOLDER, before_job),
    output:
        verdict=NETWORK_FOLDER / VERDICT_FILE,
    log:
        NETWORK_FOLDER / EVENTS_FILE,
    priority: for_job(NETWORK_FOLDER, earliness)
    threads: timed_threads()
    resources:
        handed_over=1,
    params:
        ticket=for_job(NETWORK_FOLDER, ticket),
    run:
        measure(output)


rule collect_network:
    """The bench's table and log, whether or not it completed."""
    input:
        network_job,
    output:
        table=report(TREE.network_table("{gpus}"), caption="../report/network.rst", category="Network"),
        text=TREE.network_log("{gpus}"),
    log:
        LOGS / "collect_network" / "{gpus}.log",
    localrule: True
    run:
        note(log, stages.collect_network(SWEEP, int(wildcards.gpus)))


rule measure_peak:
    """A matrix multiply, for a system that states no peak FLOP/s."""
    input:
        for_job(MATMUL_FOLDER, before_job),
    output:
        verdict=MATMUL_FOLDER / VERDICT_FILE,
    log:
        MATMUL_FOLDER / EVENTS_FILE,
    priority: for_job(MATMUL_FOLDER, earliness)
    threads: timed_threads()
    resources:
        handed_over=1,
    params:
        ticket=for_job(MATMUL_FOLDER, ticket),
    run:
        measure(output)
