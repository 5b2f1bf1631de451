LAYERS_FOLDER = TREE.layer_costs("{name}") / "{job}"
STUDY_FOLDER = TREE.study("{name}") / "{job}"
HEALTH_FOLDER = TREE.health / "{job}"


rule layer_costs:
    """The cost models of the config, and nothing else."""
    input:
        target_files("layer_costs"),
    localrule: True


rule studies:
    """The what-if studies of the config, and nothing else."""
    input:
        target_files("studies"),
    localrule: True


rule health:
    """The check of every node."""
    input:
        TREE.health / "health.csv",
        TREE.health / "exclude.txt",
        unpack(target_inputs("health")),
    localrule: True


rule stage_target:
    """The list of a target's jobs, and their folders."""
    input:
        lambda wildcards: hooks.force_if_missing(workflow, TARGETS.get(wildcards.kind, wildcards.name).stamp),
    output:
        stamp=TREE.private / "stamps" / "{kind}" / "{name}" / "{stamp}",
    log:
        LOGS / "stage_target" / "{kind}_{name}_{stamp}.log",
    localrule: True
    run:
        write_log(log, TARGETS.get(wildcards.kind, wildcards.name).stage())


# The grid of one tensor-parallel degree.
use rule train as time_layers with:
    input:
        job_inputs(LAYERS_FOLDER, TARGETS),
    output:
        verdict=LAYERS_FOLDER / VERDICT_FILE,
    log:
        LAYERS_FOLDER / RULE_LOG_FILE,
    priority: in_planned_order(LAYERS_FOLDER)


# One part of a study. It takes a core and no device.
use rule train as search_study with:
    input:
        job_inputs(STUDY_FOLDER, TARGETS),
    output:
        verdict=STUDY_FOLDER / VERDICT_FILE,
    log:
        STUDY_FOLDER / RULE_LOG_FILE,
    priority: in_planned_order(STUDY_FOLDER)
    threads: int(IS_LOCAL)


# A matrix multiply or the network bench, on a given node or pair.
use rule train as check_nodes with:
    input:
        job_inputs(HEALTH_FOLDER, TARGETS),
    output:
        verdict=HEALTH_FOLDER / VERDICT_FILE,
    log:
        HEALTH_FOLDER / RULE_LOG_FILE,
    priority: in_planned_order(HEALTH_FOLDER)


rule write_cost_model:
    """The measured points, as a table and as a cost model."""
    input:
        unpack(target_inputs("layer_costs")),
    output:
        model=TREE.layer_costs("{name}") / "cost_model.json",
        table=report(TREE.layer_costs("{name}") / "points.csv", caption="../report/layers.rst", category="Layer costs"),
    log:
        LOGS / "write_cost_model" / "{name}.log",
    localrule: True
    conda:
        own_environment
    params:
        results=results_folder,
    script:
        "../scripts/write_cost_model.py"


rule join_study:
    """The best layout of each point, and the best ten."""
    input:
        unpack(target_inputs("studies")),
    output:
        best=TREE.study("{name}") / "best.csv",
        layouts=TREE.study("{name}") / "layouts.csv",
    log:
        LOGS / "join_study" / "{name}.log",
    localrule: True
    conda:
        own_environment
    params:
        results=results_folder,
    script:
        "../scripts/join_study.py"


rule judge_nodes:
    """Slow devices and nodes, and the list of nodes to exclude."""
    input:
        unpack(target_inputs("health")),
    output:
        table=TREE.health / "health.csv",
        exclude=TREE.health / "exclude.txt",
    log:
        LOGS / "judge_nodes.log",
    localrule: True
    conda:
        own_environment
    params:
        check=lambda wildcards: hooks.health(TARGETS).settings,
    script:
        "../scripts/judge_nodes.py"
