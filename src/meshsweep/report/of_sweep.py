"""The report of a results folder."""

from meshsweep.report.page import Report, write_report
from meshsweep.report.sections import sections_of
from meshsweep.spec.measurements import NETWORK_COLUMNS
from meshsweep.spec.table import read_own_csv
from meshsweep.sweep.outcome import standing
from meshsweep.sweep.tree import Tree


def write_sweep_report(tree: Tree) -> None:
    config, rows = tree.read_config(), read_own_csv(tree.summary)
    counts = sorted({row["gpus"] for row in rows if row["gpus"] > 1}) if config.network_bench.enabled else []
    network = [row for gpus in counts for row in read_own_csv(tree.network_table(gpus), NETWORK_COLUMNS)]
    remarks = [
        f"The network bench on {gpus} GPUs failed ({bench['cause']}): {bench['evidence']}"
        for gpus in counts
        if (bench := standing(tree.network_job(gpus), gpus)).get("cause")
    ]
    devices = ", ".join(sorted({row["device_name"] for row in rows if row.get("device_name")}))
    source = f"System {config.system.name}" + (f" ({devices})." if devices else ".")
    imported = {"source" in row for row in network}
    warning = "imported" if imported == {True} else "in part imported" if True in imported else ""
    write_report(Report(source, rows, network, warning, sections_of(rows), remarks), tree.report, tree.figures)
