"""Which files of a results folder meshsweep may replace: those that it wrote, and that nobody has changed since."""

import contextlib
import hashlib
from collections.abc import Iterable
from pathlib import Path

from meshsweep.errors import InputError
from meshsweep.files import digest, write_atomic
from meshsweep.health.findings import HEALTH_COLUMNS, HEALTH_FILE
from meshsweep.plan.longest import LIMIT_COLUMNS
from meshsweep.report.figure_files import figure_names, refuse_other_figures
from meshsweep.results.tree import Tree
from meshsweep.search.recommendation import RECOMMENDATION_COLUMNS
from meshsweep.spec.layer_grid import POINT_COLUMNS
from meshsweep.spec.settings.config import Config
from meshsweep.spec.tables.columns import COLUMNS
from meshsweep.spec.tables.measurements import NETWORK_COLUMNS

_OUR_COLUMNS = {*COLUMNS, *NETWORK_COLUMNS, *POINT_COLUMNS, *HEALTH_COLUMNS, *LIMIT_COLUMNS, *RECOMMENDATION_COLUMNS}
_MARKS = {".html": b"<footer>Made by meshsweep", ".yaml": b"# Written by meshsweep", ".json": b'"format_version"'}
TARGET_FILES = {"layer_costs": ("cost_model.json", "points.csv"), "studies": ("best.csv", "layouts.csv")}
_RULE_LOGS = ("plan", "calibrate", "summarize_all", "recommend", "draw_report", "judge_nodes")


def summary_files(tree: Tree, config: Config) -> list[Path]:
    """The files that `meshsweep summarize` may write. A GPU count's summary is listed only if it exists."""
    files = [tree.report, tree.summary, tree.fitted_system, tree.recommendations]
    for name, experiment in config.experiments.items():
        files += (tree.summaries / name).glob("*_GPUS/*_GPUS_summary_results.csv")
        files += [tree.parity(name)] * bool(experiment.verify) + [tree.limits(name)] * bool(experiment.longest)
    return files


def _workflow_files(tree: Tree, config: Config) -> list[Path]:
    network = tree.network_table(1).parent
    targets = [(kind, name) for kind in TARGET_FILES for name in getattr(config, kind)]
    return [
        *summary_files(tree, config),
        *network.glob("network_*_gpus.csv"),
        *network.glob("log_*_gpus.out"),
        *(tree.root / kind / name / file for kind, name in targets for file in TARGET_FILES[kind]),
    ]


def _not_ours(path: Path) -> InputError:
    return InputError(
        f"{path}: meshsweep did not write this, or it was changed since, and it would be replaced; "
        "move or delete it, or choose another folder for the results"
    )


class Ownership:
    """A file's hash is noted once it is written. Without a note, as after a kill or an upgrade, its form decides."""

    def __init__(self, tree: Tree, config: Config) -> None:
        self._tree, self._config = tree, config
        self._notes = Tree(tree.summaries).private / "written"
        self._claimed: set[Path] = set()

    def check_all(self, has_jobs: bool, has_health: bool = False) -> None:
        """Checks the files before a workflow starts. With no jobs to do, the summaries are left to `claim`."""
        tree = self._tree
        # These are rewritten or added to as the sweep goes on, and rebuilt when they are damaged.
        records = [tree.plan, tree.config, tree.node_faults, *(tree.root / f"logs/{rule}.log" for rule in _RULE_LOGS)]
        for path in (path for path in records if path.exists()):
            if not (self._is_our_folder() and self._is_our_record(path)):
                raise _not_ours(path)
        self.check(_workflow_files(tree, self._config) if has_jobs else ())
        self.check(tree.health / name for name in (HEALTH_FILE, "exclude.txt") if has_health)

    def check(self, paths: Iterable[Path]) -> None:
        for path in paths:
            if path == self._tree.report:
                refuse_other_figures(self._tree.figures, figure_names(self._config))
            if path.exists() and not self._is_ours(path):
                raise _not_ours(path)

    def claim(self, paths: Iterable[Path]) -> None:
        """Checks files just before they are replaced, and drops their hashes. Jobs' and private files are skipped."""
        outside_jobs = (path for path in paths if not (path.parent / "attempt.json").exists())
        wanted = [path for path in outside_jobs if not path.is_relative_to(self._tree.private)]
        self.check(wanted)
        for path in wanted:
            if path.exists() and not self._note_of(path).exists():
                # Without a hash we cannot tell whether the user edited it, so a copy is kept.
                write_atomic(
                    self._notes.with_name("replaced") / path.relative_to(self._tree.summaries), path.read_bytes()
                )
            self._note_of(path).unlink(missing_ok=True)
        self._claimed.update(wanted)

    def note_claimed(self) -> None:
        self.note(list(self._claimed))

    def note(self, paths: Iterable[Path]) -> None:
        for path in paths:
            with contextlib.suppress(OSError):
                if self._looks_like_ours(path):
                    write_atomic(self._note_of(path), hashlib.sha256(path.read_bytes()).hexdigest())

    def _note_of(self, path: Path) -> Path:
        return self._notes / digest(str(path.relative_to(self._tree.summaries)), 24)

    def _is_ours(self, path: Path) -> bool:
        if not path.is_file():
            return False
        note = self._note_of(path)
        if note.exists() and path.stat().st_size:
            return note.read_bytes().decode(errors="replace") == hashlib.sha256(path.read_bytes()).hexdigest()
        return self._is_our_folder() and self._looks_like_ours(path)

    def _is_our_folder(self) -> bool:
        # An earlier release left no notes in the folder of `summarize -o`, but always its page.
        page, has_own_jobs = self._tree.report, not self._tree.output
        has_our_page = page.is_file() and page.stat().st_size > 0 and self._looks_like_ours(page)
        return self._notes.parent.exists() or has_our_page or (has_own_jobs and bool(self._tree.job_folders()))

    def _looks_like_ours(self, path: Path) -> bool:
        content = path.read_bytes()
        if path.suffix == ".csv" and content:
            return len(_OUR_COLUMNS & {*content.partition(b"\n")[0].decode(errors="replace").strip().split(",")}) >= 3
        if path.name == "exclude.txt":
            return (path.parent / HEALTH_FILE).exists()
        return not content or _MARKS.get(path.suffix, b"") in content

    def _is_our_record(self, path: Path) -> bool:
        if path == self._tree.config:
            content = path.read_bytes()
            is_cut = self._config.to_yaml().encode().startswith(content.rstrip(b"\0"))
            return is_cut or (
                content.startswith(b"system:\n") and b"\nmax_runs: " in content and b"\nresults:" not in content
            )
        return path != self._tree.plan or self._looks_like_ours(path)
