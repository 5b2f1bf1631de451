"""Snakemake hooks: load the config, handle SIGINT and print the final summary."""

import atexit
import contextlib
import os
import signal
import sys
import threading
import traceback
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from snakemake.common.configfile import load_configfile
from snakemake.exceptions import WorkflowError
from snakemake.utils import update_config

from meshsweep.errors import InputError
from meshsweep.health.findings import HEALTH_COLUMNS, HEALTH_FILE, words_on
from meshsweep.launch.disk import why_no_room
from meshsweep.launch.resolved import settle, settled_cluster
from meshsweep.report.figure_files import copy_own_figures
from meshsweep.results.tree import Tree
from meshsweep.results.words import closing_words
from meshsweep.spec.settings.config import Config
from meshsweep.spec.settings.loading import DEFAULT_CONFIG, LoadedConfig, load_config, overrides_in
from meshsweep.spec.tables.csv_files import read_own_csv
from meshsweep.sweep import rule_scripts
from meshsweep.sweep.console import Console
from meshsweep.sweep.internals import (
    Internals,
    force,
    has_remote_executor,
    has_status_command,
    is_only_described,
    runs_jobs,
)
from meshsweep.sweep.invocation import Invocation
from meshsweep.sweep.options import TIMED_RULES, SnakemakeOptions, rule_of
from meshsweep.sweep.scheduling import follow_scheduler
from meshsweep.sweep.supervisor import printable_lines, say, ticket
from meshsweep.sweep.sweep import Sweep
from meshsweep.sweep.targets import Target, Targets

BAD_INPUT = 2


@dataclass
class _Brief:
    """`meshsweep run` asks for its own output before Snakemake reads the Snakefile. Plain `snakemake` never does."""

    is_wanted: bool = False
    console: Console | None = None

    def clear(self) -> None:
        if self.console:
            self.console.clear()


BRIEF = _Brief()


@contextlib.contextmanager
def _one_message(is_module: bool) -> Iterator[None]:
    """Ends the process on bad input with one line and exit code 2. Snakemake would show a traceback and exit 1."""
    try:
        yield
    except (InputError, OSError) as error:
        if is_module:
            raise WorkflowError(f"meshsweep: {error}") from None
        BRIEF.clear()
        say(f"error: {error}")
        sys.stdout.flush()
        os._exit(BAD_INPUT)


def _load(workflow: Any, config: Mapping[str, Any], paths: list[Path]) -> LoadedConfig:
    if config is not workflow.config:
        # Another Snakefile uses this one as a module, and hands it a config.
        return load_config([], config)
    from_files: dict[str, Any] = {}
    for path in paths:
        update_config(from_files, load_configfile(path))
    shipped = Path(workflow.basedir) / DEFAULT_CONFIG
    default = DEFAULT_CONFIG if DEFAULT_CONFIG.exists() or "_workflow" in shipped.parts else shipped
    return load_config(paths, overrides_in(config, from_files), default)


def _open_invocation(workflow: Any, loaded: LoadedConfig, options: SnakemakeOptions) -> Invocation:
    clusters = {rule: options.cluster_for(rule, loaded.config.cluster) for rule in TIMED_RULES}
    # The runs' partition is the one that the sweep is planned for.
    config = loaded.config.model_copy(update={"cluster": clusters["train"]})
    setting = settle(replace(loaded, config=config), options.scheduler)
    clusters = {rule: settled_cluster(cluster, options.scheduler) for rule, cluster in clusters.items()}
    invocation = Invocation(setting, lambda task: clusters[rule_of(task)])
    invocation.is_module, invocation.supervisor.is_forced = options.is_module, options.is_forced

    def before_start() -> None:
        setting.backend.cluster = options.with_limits(setting.backend.cluster)
        follow_scheduler(workflow, invocation, 2 * setting.config.cluster.max_jobs)

    invocation.before_start, invocation.is_only_described = before_start, lambda: is_only_described(workflow)
    return invocation


def _pack_earlier_figures(tree: Tree, config: Config) -> None:
    """Up to 0.2.0, `snakemake --report` read the figures themselves."""
    if tree.state.exists() and tree.figures.is_dir() and not tree.packed_figures.exists():
        with contextlib.suppress(OSError):
            copy_own_figures(tree.figures, config, tree.packed_figures)


def open_sweep(workflow: Any, config: Mapping[str, Any]) -> tuple[Sweep, Targets]:
    with _one_message(False):
        internals = Internals(workflow, TIMED_RULES)
    options = SnakemakeOptions(internals)
    with _one_message(options.is_module):
        loaded = _load(workflow, config, internals.config_files)
        invocation = _open_invocation(workflow, loaded, options)
        with loaded.blamed():
            sweep, targets = Sweep(invocation), Targets(invocation)
        if options.is_module:
            # A module's `onstart`, which would check this, never runs.
            invocation.ownership.check_all(bool(sweep.pending))
    _pack_earlier_figures(sweep.tree, sweep.config)
    if BRIEF.is_wanted and not options.is_module:
        BRIEF.console = Console.take_over(internals, sweep)
    return sweep, targets


def inputs_of_job(planner: Sweep | Targets, folder: Path) -> list[Any]:
    with _one_message(planner.invocation.is_module):
        if folder.parent == planner.invocation.tree.health and isinstance(planner, Targets):
            planner.get("health")
        return planner.inputs_of(folder) if isinstance(planner, Sweep) else planner.before(folder)


def force_if_missing(workflow: Any, job_list: Path) -> list[Path]:
    """Forces the rule that writes a new list of jobs, and gives it no input.

    Snakemake makes no missing file behind a target that exists, so the old config's tables would pass as up to date.
    """
    if not job_list.exists():
        force(workflow, job_list)
    return []


def redraw_if_missing(workflow: Any, tree: Tree) -> list[Path]:
    """The folder of figures is no rule's output, since it may hold the user's files."""
    if not tree.figures.exists():
        force(workflow, tree.report)
    return []


def hand_over(workflow: Any, sweep: Sweep, folder: Path) -> str:
    """The job's ticket. A module's `onstart` never runs, so the first job may have to start the supervisor."""
    if runs_jobs(workflow):
        sweep.invocation.start()
    return ticket(folder)


def health(targets: Targets) -> Target:
    with _one_message(targets.invocation.is_module):
        return targets.get("health")


def on_start(workflow: Any, sweep: Sweep, targets: Targets) -> None:
    invocation = sweep.invocation
    with _one_message(invocation.is_module):
        if has_remote_executor(workflow) != (invocation.setting.backend.name != "local"):
            raise InputError(
                "the executor and the scheduler disagree; use one of the profiles in profiles/, and repeat its "
                "scheduler=... in your own --default-resources"
            )
        if has_status_command(workflow):
            raise InputError("this profile has a status command; delete profiles/, and run 'meshsweep init' again")
        to_do = [sweep.pending, *(target.pending for target in targets.planned())]
        invocation.ownership.check_all(any(to_do), targets.has_health)
        for pending in to_do:
            invocation.check(pending.values())
        invocation.start()
        invocation.refresh_stored_config()
    if invocation.is_module:
        return

    _own_the_process(invocation)


def _own_the_process(invocation: Invocation) -> None:
    """Signals and the supervisor's errors cancel the jobs and end the process with one line.

    An exception in Snakemake's main thread would do that too, but with a traceback from wherever it happened to be.
    """
    supervisor, leaving = invocation.supervisor, threading.Lock()

    def leave() -> None:
        if leaving.acquire(blocking=False):
            supervisor.stop()
            BRIEF.clear()
            error = supervisor.error
            if error and not isinstance(error, InputError | OSError):
                traceback.print_exception(error)
            say(f"error: {error}" if error else "the sweep was interrupted; the same command goes on from here")
            rule_scripts.terminate()
            invocation.ownership.note_claimed()
            os._exit(BAD_INPUT if error else 1)

    def start_leaving(*_: object) -> None:
        invocation.is_leaving = True
        supervisor.ask_to_stop()
        threading.Thread(target=leave).start()

    def name_a_full_disk() -> None:
        if problem := why_no_room(invocation.tree.root):
            say(f"error: {problem}; once there is room, the same command goes on from here")

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, start_leaving)
    rule_scripts.shield_from_ctrl_c()
    supervisor.on_error = start_leaving
    atexit.register(name_a_full_disk)


def on_success(sweep: Sweep, targets: Targets) -> None:
    sweep.invocation.supervisor.stop()
    if BRIEF.console:
        BRIEF.console.sum_up()
    tree = sweep.tree
    if targets.has_health:
        print(words_on(read_own_csv(tree.health / HEALTH_FILE, HEALTH_COLUMNS), tree.health), flush=True)
    elif tree.report.exists() and sweep.config.experiments and sweep.round_file(1).exists():
        print(printable_lines(closing_words(read_own_csv(tree.summary), tree.report)), flush=True)
    elif tree.report.exists():
        print(f"Report: {tree.report}", flush=True)


def on_error(sweep: Sweep) -> None:
    sweep.invocation.hold_if_leaving()
    supervisor = sweep.invocation.supervisor
    supervisor.stop()
    with _one_message(sweep.invocation.is_module):
        if supervisor.error:
            raise supervisor.error
        has_staged = sweep.round_file(0).exists()
        if deleted := [folder for folder in sweep.run_folders() if has_staged and not folder.exists()]:
            raise InputError(f"{deleted[0]} was deleted during the sweep; the same command makes that run again")
