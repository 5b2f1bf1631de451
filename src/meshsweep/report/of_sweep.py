"""The report of a results folder."""

from collections.abc import Iterator, Sequence

from meshsweep.costs.jobs import MODEL_FILE
from meshsweep.costs.model import CostModel
from meshsweep.health.findings import HEALTH_COLUMNS, HEALTH_FILE
from meshsweep.plan.longest import LIMIT_COLUMNS
from meshsweep.report import size_figures, study_figures
from meshsweep.report.canvas import Picture, styled
from meshsweep.report.figure_files import remove_own_figures
from meshsweep.report.page import Report, Section, sections_of, write_report
from meshsweep.report.tables import table_of
from meshsweep.results.outcome import status_row
from meshsweep.results.ranking import Contest
from meshsweep.results.training_cost import cost_of_run, is_on_system
from meshsweep.results.tree import Tree
from meshsweep.results.words import count_words, layout_words, status_counts, workload_titles
from meshsweep.search.recommendation import RECOMMENDATION_COLUMNS
from meshsweep.spec.run import Row
from meshsweep.spec.settings.config import Config
from meshsweep.spec.settings.study import Study
from meshsweep.spec.settings.system import System, load_system
from meshsweep.spec.tables.csv_files import read_own_csv
from meshsweep.spec.tables.measurements import NETWORK_COLUMNS
from meshsweep.studies.jobs import BEST_FILE
from meshsweep.studies.search import columns_of

_COSTS_SHOWN = ("days_to_train", "days_with_restarts", "gpu_hours_to_train", "cost_to_train", "energy_mwh")
_STUDY_SHOWN = (
    *("gpus", "strategy", "layout", "predicted_step_time_s", "predicted_mfu_causal", "predicted_memory_gib"),
    *_COSTS_SHOWN,
)
_SEARCH_SHOWN = (
    *("workload", "gpus", "layout", "tok/s/gpu", "origin", "confidence_pct"),
    *("runs_spent", "runs_untried", "gpu_hours_spent", "gpu_hours_saved"),
)
_TRAINING_SHOWN = (
    *("workload", "gpus", "origin", *_COSTS_SHOWN),
    *("checkpoint_interval_min", "goodput", "meets_deadline", "is_cheapest"),
)


def _drawn(*pictures: Picture | None) -> list[Picture]:
    return [picture for picture in pictures if picture]


def _experiment_sections(tree: Tree, config: Config) -> Iterator[Section]:
    chosen = {
        name
        for name, experiment in config.experiments.items()
        if experiment.search == "guided" or experiment.train_tokens
    }
    if rows := [
        row for row in read_own_csv(tree.recommendations, RECOMMENDATION_COLUMNS) if row["experiment"] in chosen
    ]:
        text = (
            f"{sum(row['runs_spent'] for row in rows)} runs were made and "
            f"{sum(row['runs_untried'] for row in rows)} left untried. "
            "confidence_pct is the chance that no other layout is over 2% faster; gpu_hours_saved is an estimate."
        )
        titles = workload_titles([Contest([row], []) for row in rows])
        rows = [row | {"workload": title} for row, title in zip(rows, titles, strict=True)]
        tables = [table_of(rows, _SEARCH_SHOWN)]
        if costed := [row for row in rows if "days_to_train" in row]:
            tables.append(table_of(costed, _TRAINING_SHOWN))
        yield Section("search", "Search", text, tables, _drawn(size_figures.training_trade(rows)))
    for index, name in enumerate(name for name, experiment in config.experiments.items() if experiment.longest):
        rows = read_own_csv(tree.limits(name), LIMIT_COLUMNS)
        table = table_of(rows, list(LIMIT_COLUMNS)[1:-1])
        yield Section(
            f"longest-{index}", f"Largest that fits: {name}", "", [table], _drawn(size_figures.longest(name, rows))
        )


def _study_section(id: str, name: str, study: Study, system: System, rows: Sequence[Row]) -> Section:
    def described(row: Row) -> Row:
        layout = layout_words(
            row | {"batch_accumulation_per_replica": study.global_batch_size // (row["dp"] * row["micro_batch_size"])}
        )
        cost = cost_of_run(row | {"tok/s/gpu": row["predicted_tok/s/gpu"]}, study.train_tokens, system)
        return row | cost | {"layout": layout + (f", tp2 {row['tp2']}" if row["tp2"] > 1 else "")}

    point = study_figures.middle_point(study)
    fitting = [described(row) for row in study_figures.at_point(rows, point) if "rank" in row]
    sizes = [f"sequence {study.seq_len:,}"] if study.seq_len else []
    sizes.append(f"batch {study.global_batch_size:,}")
    sizes += [f"{count_words(study.train_tokens)} tokens to train"] if study.train_tokens else []
    where = " and ".join(f"{field} {value:g}" for field, value in point.items())
    text = f"Predictions, not measurements, for {study.model.name or name} on {system.name}: {', '.join(sizes)}. "
    text += ("The table has the best layouts" if fitting else "Nothing fits") + (f" with {where}." if where else ".")
    text = " ".join([text, *dict.fromkeys(row["cost_remark"] for row in fitting if row["cost_remark"])])
    pictures = _drawn(study_figures.scaling_curves(name, study, rows), study_figures.heat_maps(name, study, rows))
    return Section(id, f"What if: {name}", text, [table_of(fitting, _STUDY_SHOWN)] if fitting else [], pictures)


def _source_words(rows: Sequence[Row], config: Config) -> str:
    if config.studies and not (config.experiments or config.layer_costs):
        studied = (
            f"{study.model.name or name} on {(study.system or config.system).name}"
            for name, study in config.studies.items()
        )
        return f"Predictions for {', '.join(dict.fromkeys(studied))}."
    devices = ", ".join(sorted({row["device_name"] for row in rows if row.get("device_name")}))
    systems = ", ".join(sorted({row["system"] for row in rows if "system" in row})) or config.system.name
    return f"System {systems}" + (f" ({devices})." if devices else ".")


def _target_sections(tree: Tree, config: Config) -> Iterator[Section]:
    for index, name in enumerate(name for name in config.layer_costs if (tree.layer_costs(name) / MODEL_FILE).exists()):
        model = CostModel.load(tree.layer_costs(name) / MODEL_FILE)
        jobs = table_of(
            [{"job": job} | facts for job, facts in model.about["jobs"].items()], ("job", "status", "groups", "wall_s")
        )
        text = f"{model.about['model']} on {model.about['device_name']}. Points: {status_counts(model.points)}."
        yield Section(
            f"layer-costs-{index}", f"Layer costs: {name}", text, [jobs], _drawn(size_figures.layer_costs(name, model))
        )
    for index, (name, study) in enumerate(config.studies.items()):
        if rows := read_own_csv(tree.study(name) / BEST_FILE, columns_of(study)):
            yield _study_section(f"study-{index}", name, study, study.system or config.system, rows)
    if rows := read_own_csv(tree.health / HEALTH_FILE, HEALTH_COLUMNS):
        suspect = [row for row in rows if row["verdict"] != "ok"]
        text = f"{len(suspect)} of {len(rows)} checks found something."
        yield Section("health", "Cluster health", text, [table_of(suspect, HEALTH_COLUMNS)] if suspect else [])


def write_sweep_report(tree: Tree, config: Config) -> None:
    rows = read_own_csv(tree.summary) if config.experiments else []
    counts = sorted({row["gpus"] for row in rows if row["gpus"] > 1}) if config.network_bench.enabled else []
    network = [row for gpus in counts for row in read_own_csv(tree.network_table(gpus), NETWORK_COLUMNS)]
    remarks = [
        f"The network bench on {gpus} GPUs failed ({bench['cause']}): {bench['evidence']}"
        for gpus in counts
        if (bench := status_row(tree.network_job(gpus), gpus)).get("cause")
    ]
    imported = {"source" in row for row in network}
    warning = "imported" if imported == {True} else "in part imported" if True in imported else ""
    with styled():
        sections = [*_experiment_sections(tree, config), *sections_of(rows), *_target_sections(tree, config)]
    fitted = load_system(str(tree.fitted_system)) if rows and tree.fitted_system.exists() else config.system

    def system_of(row: Row) -> System | None:
        return fitted if is_on_system(row, config.system) else None

    def cost_of(row: Row) -> Row:
        experiment = config.experiments.get(row["experiment"])
        return cost_of_run(row, experiment.train_tokens if experiment else None, system_of(row) and config.system)

    source = _source_words(rows, config)
    report = Report(source, rows, network, warning, sections, remarks, system_of, cost_of, tree.summary)
    remove_own_figures(tree.figures, config)
    write_report(report, tree.report, tree.figures)
