"""The summaries and the report of a sweep as it stands."""

import contextlib
import os
import tempfile
from pathlib import Path

from meshsweep.errors import InputError
from meshsweep.launch.control import refresh_statuses
from meshsweep.report.of_sweep import write_sweep_report
from meshsweep.results.summary import write_summaries
from meshsweep.results.tree import Tree, read_planned
from meshsweep.results.words import closing_words
from meshsweep.search.conclusions import summary_rows
from meshsweep.spec.run import Row, Run
from meshsweep.sweep.ownership import Ownership, summary_files
from meshsweep.sweep.plan_files import PlanFiles


def summarize_now(results: Path, output: Path | None) -> str:
    """Writes the files and returns the closing message. If `results` is read-only, they go to a temporary folder."""
    config, remark = Tree(results).read_config(), ""
    if not output and not os.access(results, os.W_OK):
        output = Path(tempfile.mkdtemp(prefix="meshsweep-"))
        remark = f"{results} cannot be written, so the summaries are in {output}; --output names another folder.\n"
    tree = Tree(results, output)
    ownership = Ownership(tree, config)
    ownership.claim(summary_files(tree, config))
    refresh_statuses(tree)
    earlier: dict[Run, Row] = {}
    with contextlib.suppress(InputError):
        earlier = read_planned(PlanFiles.stored(tree).earlier)
    rows = summary_rows(tree, list(earlier.items()))
    write_summaries(tree, rows)
    write_sweep_report(tree, config)
    ownership.note(summary_files(tree, config))
    return closing_words(rows, tree.report) + remark
