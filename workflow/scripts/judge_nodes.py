"""Compares every device and node with its peers, and lists the nodes to exclude."""

from pathlib import Path

from meshsweep.health.findings import write_findings
from meshsweep.launch.launcher import Task
from meshsweep.sweep.script_log import logged_to

with logged_to(snakemake.log[0]):
    check = snakemake.params.check
    tasks = [
        Task.read(Path(verdict).parent, nodes)
        for verdict, nodes in zip(snakemake.input.verdicts, check["nodes"], strict=True)
    ]
    folder = Path(snakemake.output.table).parent
    print(write_findings(tasks, check["down"], check["excluded"], check["tolerance"], folder))
