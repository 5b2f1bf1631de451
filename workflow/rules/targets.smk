LAYERS_FOLDER = TREE.layer_costs("{name}") / "{job}"
STUDY_FOLDER = TREE.study("{name}") / "{job}"
HEALTH_FOLDER = TREE.health / "{job}"


rule layer_costs:
    """The cost models of the config, and nothing else."""
    input:
        COST_MODELS,
        stamps("layer_costs"),
    localrule: True


rule studies:
    """The what-if studies of the config, and nothing else."""
    input:
        STUDY_TABLES,
        stamps("studies"),
    localrule: True


rule stage_target:
    """The folders of a target's jobs."""
    output:
        stamp=TREE.private / "stamps" / "{kind}" / "{name}" / "{stamp}",
    log:
        LOGS / "stage_target" / "{kind}_{name}_{stamp}.log",
    localrule: True
    run:
        note(log, TARGETS.get(wildcards.kind, wildcards.name).stage())


rule time_layers:
    """The grid of one tensor-parallel degree."""
    input:
        for_job(LAYERS_FOLDER, TARGETS.before),
    output:
        verdict=LAYERS_FOLDER / VERDICT_FILE,
    log:
        LAYERS_FOLDER / EVENTS_FILE,
    priority: for_job(LAYERS_FOLDER, earliness)
    threads: timed_threads()
    resources:
        handed_over=1,
    params:
        ticket=for_job(LAYERS_FOLDER, ticket),
    run:
        measure(output)


rule write_cost_model:
    """The measured points, as a table and as a cost model."""
    input:
        target_of("layer_costs"),
    output:
        model=TREE.layer_costs("{name}") / "cost_model.json",
        table=report(TREE.layer_costs("{name}") / "points.csv", caption="../report/layers.rst", category="Layer costs"),
    log:
        LOGS / "write_cost_model" / "{name}.log",
    localrule: True
    run:
        note(log, TARGETS.get("layer_costs", wildcards.name).collect())


rule search_study:
    """One part of a study. It takes a core and no device."""
    input:
        for_job(STUDY_FOLDER, TARGETS.before),
    output:
        verdict=STUDY_FOLDER / VERDICT_FILE,
    log:
        STUDY_FOLDER / EVENTS_FILE,
    priority: for_job(STUDY_FOLDER, earliness)
    threads: int(IS_LOCAL)
    resources:
        handed_over=1,
    params:
        ticket=for_job(STUDY_FOLDER, ticket),
    run:
        measure(output)


rule join_study:
    """The best layout of each point, and the best ten."""
    input:
        target_of("studies"),
    output:
        best=TREE.study("{name}") / "best.csv",
        layouts=TREE.study("{name}") / "layouts.csv",
    log:
        LOGS / "join_study" / "{name}.log",
    localrule: True
    run:
        note(log, TARGETS.get("studies", wildcards.name).collect())


rule check_nodes:
    """A matrix multiply or the network bench, on a given node or pair."""
    input:
        for_job(HEALTH_FOLDER, TARGETS.before),
    output:
        verdict=HEALTH_FOLDER / VERDICT_FILE,
    log:
        HEALTH_FOLDER / EVENTS_FILE,
    priority: for_job(HEALTH_FOLDER, earliness)
    threads: timed_threads()
    resources:
        handed_over=1,
    params:
        ticket=for_job(HEALTH_FOLDER, ticket),
    run:
        measure(output)


rule health:
    """The check of every node."""
    input:
        TREE.health / "health.csv",
        target_of("health"),
    localrule: True


rule judge_nodes:
    """Slow devices and nodes, and the list of nodes to exclude."""
    input:
        target_of("health"),
    output:
        table=TREE.health / "health.csv",
        exclude=TREE.health / "exclude.txt",
    log:
        LOGS / "judge_nodes.log",
    localrule: True
    run:
        note(log, TARGETS.get("health").collect())
