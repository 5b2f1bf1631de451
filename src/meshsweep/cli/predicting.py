"""Commands that say something about runs without making them."""

from pathlib import Path
from typing import Annotated

import typer

from meshsweep.cli.output import Output, say, show, warn
from meshsweep.errors import InputError
from meshsweep.files import write_atomic

app = typer.Typer()

Table = Annotated[Path, typer.Argument(metavar="RUNS.csv", help="A run table.")]
SystemName = Annotated[str, typer.Option("--system", help="A preset, or a system's YAML file.", show_default=False)]
AnySystemName = Annotated[
    str | None,
    typer.Option("--system", help="A preset, or a system's YAML file. By default, each row's own.", show_default=False),
]
LayerCostsFile = Annotated[
    Path | None, typer.Option(help="A cost model, whose measurements replace the roofline.", show_default=False)
]
_BRIEF = ("model", "gpus", "dp", "tp", "pp", "micro_batch_size")


@app.command()
def predict(
    table: Table, system: AnySystemName = None, layer_costs: LayerCostsFile = None, output: Output = None
) -> None:
    """Add predicted step time and memory to each row. Result columns are never read."""
    from meshsweep.commands import predicting
    from meshsweep.table.source import Source

    brief = (*_BRIEF, "predicted_tok/s/gpu", "predicted_memory_gib", "predicted_fit_chance", "predicted_reason")
    show(*predicting.predict(Source(table), system, layer_costs, warn), output, brief)


@app.command()
def explain(
    table: Table,
    system: AnySystemName = None,
    run: Annotated[str, typer.Option(help="A run_name, or a row's number from 1.")] = "1",
    layer_costs: LayerCostsFile = None,
    output: Output = None,
    operations: Annotated[bool, typer.Option("--operations", help="List each layer's operations instead.")] = False,
) -> None:
    """Show one row's prediction, term by term."""
    from meshsweep.commands import predicting
    from meshsweep.predict.explanation import EXPLANATION_COLUMNS, OPERATION_COLUMNS
    from meshsweep.table.source import Source

    if operations and layer_costs:
        raise InputError("--layer-costs: a layer benchmark times no single operation; leave one of the two out")
    title, rows = predicting.explain(Source(table), system, run, layer_costs, operations)
    say(title)
    show(rows, OPERATION_COLUMNS if operations else EXPLANATION_COLUMNS, output)


@app.command()
def calibrate(
    table: Table,
    system: SystemName,
    network: Annotated[
        list[Path] | None, typer.Option(help="A network bench's CSV, or output of nccl-tests.", show_default=False)
    ] = None,
    output: Output = None,
) -> None:
    """Fit a system to measurements, and write it as YAML."""
    from meshsweep.commands import predicting
    from meshsweep.predict.calibration import as_yaml
    from meshsweep.table.source import Source

    fitted = predicting.calibrate(Source(table), system, network or [], warn)
    write_atomic(output, as_yaml(fitted)) if output else print(as_yaml(fitted), end="")
    if fitted.calibration.median_error is not None:
        runs, median_error = fitted.calibration.runs, fitted.calibration.median_error
        say(f"Fitted to {runs} runs. Median error on runs held out of the fit: {median_error:.1%}.")


@app.command()
def suggest(
    candidates: Annotated[Path, typer.Argument(metavar="CANDIDATES.csv", help="A run table, as from meshsweep plan.")],
    system: SystemName,
    measured: Annotated[
        list[Path] | None, typer.Option(help="A run table of results so far, of any models.", show_default=False)
    ] = None,
    count: Annotated[int, typer.Option("-n", min=1, max=1000, help="Rows for each model and GPU count.")] = 1,
    output: Output = None,
) -> None:
    """Choose the next runs of a guided search. The candidates' result columns are never read."""
    from meshsweep.commands import predicting
    from meshsweep.table.source import Source

    tables = [Source(table) for table in measured or []]
    chosen, columns = predicting.suggest(Source(candidates), system, tables, count, warn)
    show([*chosen.values()], columns, output, (*_BRIEF, "run_name"))


@app.command("dry-run")
def dry_run(
    table: Annotated[Path, typer.Argument(metavar="RUNS.csv", help="A run table, or a run's config.yaml.")],
    output: Output = None,
    on_device: Annotated[
        bool, typer.Option("--on-device", help="Run the worst ranks on one real device, with pretend neighbours.")
    ] = False,
    system: Annotated[
        str | None, typer.Option(help="With --on-device: the device, and a CPU rank's memory.", show_default=False)
    ] = None,
) -> None:
    """Run the built-in trainer on fake tensors, for each row's memory, FLOPs and collectives, or on one device."""
    from meshsweep.commands.dry_running import device_here, dry_run_table

    if system and not on_device:
        raise InputError("--system: a dry run on fake tensors needs none; add --on-device")
    device = device_here(table, system) if on_device else None
    if device and device.device == "cpu":
        say("The trials run on a CPU rank, and their times say nothing about GPUs.")
    brief = (*_BRIEF, "dry_run_memory_gib", *(("dry_run_fits", "dry_run_compute_s") if device else ()), "dry_run_error")
    show(*dry_run_table(table, say, device), output, brief)


@app.command()
def cost(
    model: Annotated[Path, typer.Argument(metavar="COST_MODEL.json", help="From a layer benchmark.")],
    micro_batch_size: Annotated[list[int], typer.Option("--micro-batch-size", "-b", min=1, help="May be repeated.")],
    seq_len: Annotated[list[int], typer.Option("--seq-len", "-s", min=1, help="May be repeated.")],
    decoder_seq_len: Annotated[
        list[int] | None, typer.Option(min=1, help="For T5. By default, seq-len.", show_default=False)
    ] = None,
    tp: int = 1,
    recompute: str = "none",
    layers: Annotated[int, typer.Option(min=0, help="In the stage; for T5, of the encoder.")] = 1,
    decoder_layers: Annotated[int, typer.Option(min=0)] = 0,
    embedding: Annotated[bool, typer.Option("--embedding", help="The stage has the embedding.")] = False,
    head: Annotated[bool, typer.Option("--head", help="The stage has the output head.")] = False,
    output: Output = None,
    part: Annotated[str, typer.Option(help="The kind of those layers, as points.csv names it.")] = "layer",
) -> None:
    """The time and memory of a layer or a stage, for every combination of the sizes."""
    from meshsweep.costs.model import CostModel
    from meshsweep.costs.queries import cost_table

    parts = {"decoder": decoder_layers, "embedding": embedding, "head": head, part: layers}
    sizes = micro_batch_size, seq_len, decoder_seq_len or []
    show(*cost_table(CostModel.load(model), parts, *sizes, tp=tp, recompute=recompute), output)
