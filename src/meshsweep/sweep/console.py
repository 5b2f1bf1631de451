"""What `meshsweep run` prints in place of Snakemake's messages, which still go to Snakemake's log."""

import contextlib
import logging
import os
import re
import threading
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Any

from snakemake.logging import logger
from snakemake_interface_logger_plugins.common import LogEvent

from meshsweep.display.overview import printable
from meshsweep.launch.launcher import Task
from meshsweep.results.attempt import VERDICT_FILE
from meshsweep.spec.status import Verdict
from meshsweep.sweep.internals import Internals
from meshsweep.sweep.options import TIMED_RULES
from meshsweep.sweep.script_log import BRIEF_VARIABLE
from meshsweep.sweep.supervisor import say
from meshsweep.sweep.sweep import Sweep
from meshsweep.sweep.watch import Watch

if TYPE_CHECKING:
    from meshsweep.display.terminal import Terminal

_NO_NEWS = ("Assuming unrestricted shared filesystem", "Restored previous version of")
# Snakemake's message of an exception in a rule: its kind and place, its own words, and then its stack.
_EXCEPTION = re.compile(r"(?:RuleException:\n)?(?:\w+(?: in .*)?:\n)?((?s:.*?))(?:\n  File \"|\Z)")


class Console(logging.Handler):
    """Stands in for Snakemake's handler of the terminal.

    Until Snakemake starts to execute, messages pass unchanged, so every option that only informs prints as ever.
    """

    def __init__(self, internals: Internals, sweep: Sweep, replaced: Any) -> None:
        super().__init__()
        self._internals, self._invocation, self._replaced = internals, sweep.invocation, replaced
        self._watch = Watch(sweep)
        self._terminal: Terminal | None = None
        self._is_drawn = self._is_executing = self._has_jobs = False
        self._closing = threading.Lock()
        self._dag_size = 0
        self._light_rules: dict[int, str] = {}  # those that are running, by Snakemake's job id
        self._errors: list[logging.LogRecord] = []
        self._attempts: Counter[int] = Counter()
        # By rule and reason, so that a thousand jobs that fail alike are one message.
        self._untold: dict[tuple[str, str], str] = {}
        self._told: set[tuple[str, str]] = set()

    @staticmethod
    def take_over(internals: Internals, sweep: Sweep) -> "Console | None":
        """Replaces Snakemake's terminal handler. Returns None if a user's logger plugin writes there instead."""
        replaced = next((handler for handler in logger.handlers if handler.name == "DefaultStreamHandler"), None)
        if not replaced:
            return None
        console = Console(internals, sweep, replaced)
        logger.removeHandler(replaced)
        logger.addHandler(console)
        sweep.invocation.supervisor.announce = console._announce
        os.environ[BRIEF_VARIABLE] = "1"
        return console

    def emit(self, record: logging.LogRecord) -> None:
        event, text = getattr(record, "event", None), str(record.msg)
        if event == LogEvent.WORKFLOW_STARTED:
            self._start()
        elif text.startswith(_NO_NEWS):
            return
        elif not self._is_executing:
            self._replaced.handle(record)
        elif event in (LogEvent.RUN_INFO, LogEvent.JOB_INFO, LogEvent.JOB_FINISHED):
            self._follow(event, vars(record))
        elif self._invocation.is_leaving or self._invocation.supervisor.error:
            # The hooks say why the workflow ends. That rules fail then is no news.
            return
        elif event == LogEvent.JOB_ERROR:
            self._note_failure(vars(record))
        elif record.levelno >= logging.ERROR and self._has_jobs:
            self._errors.append(record)
        elif record.levelno >= logging.WARNING or text.startswith("Nothing to be done"):
            self._replaced.handle(record)

    def _start(self) -> None:
        self._is_executing = True
        if os.isatty(1):
            # A piped sweep does without rich.
            from meshsweep.display.terminal import Terminal, can_draw

            self._terminal = Terminal(self._frame) if can_draw() else None
            self._is_drawn = bool(self._terminal)
            # What appears above the display is plain text.
            self._replaced.nocolor |= self._is_drawn

    def _follow(self, event: LogEvent, fields: dict[str, Any]) -> None:
        self._has_jobs = True
        # The DAG grows with each round.
        if self._is_drawn and self._internals.job_count != self._dag_size:
            self._dag_size = self._internals.job_count
            outputs = self._internals.outputs_to_make(TIMED_RULES)
            self._watch.plan(path.parent for path in outputs if path.name == VERDICT_FILE)
        if event == LogEvent.JOB_FINISHED:
            self._light_rules.pop(fields["job_id"], None)
        elif event == LogEvent.JOB_INFO and fields["rule_name"] not in TIMED_RULES:
            self._light_rules[fields["jobid"]] = fields["rule_name"]

    def _frame(self, height: int) -> Any:
        from meshsweep.display.drawing import draw

        overview, rules = self._watch.overview(), sorted(set(self._light_rules.copy().values()))
        if self._invocation.is_leaving:
            activity = "cancelling the jobs"
        elif not self._has_jobs:
            activity = "planning"
        elif self._watch.is_reading:
            activity = "reading earlier results"
        else:
            activity = f"now in {', '.join(rules)}" if rules else ""
        return draw(overview, height, self._watch.latest, activity)

    def _announce(self, task: Task, verdict: Verdict) -> None:
        line = self._watch.end(task, verdict).line()
        # Without this line, Snakemake's log would name the job only by its ticket.
        logger.info(line)
        if not self._is_drawn:
            # The reader may have gone, or the disk be full.
            with contextlib.suppress(OSError):
                print(line, flush=True)

    def _note_failure(self, fields: dict[str, Any]) -> None:
        self._light_rules.pop(fields["jobid"], None)
        self._attempts[fields["jobid"]] += 1
        raised = _EXCEPTION.match(self._errors.pop().getMessage()) if self._errors else None
        reason = " ".join(raised[1].split()) if raised else ""
        logs = [*map(os.path.relpath, self._internals.log_files)]
        # A script that ends by itself leaves its error in its own log.
        if reason.endswith("exit status 1.") and fields["log"] and (last := _last_line(Path(fields["log"][0]))):
            reason, logs = last, fields["log"]
        key = (fields["rule_name"], reason)
        if key not in self._told:
            self._untold[key] = f"error: rule {key[0]} failed: {reason}" + "".join(f"; see {path}" for path in logs)
            # Other jobs may go on for hours, so this cannot wait for the end.
            if self._attempts[fields["jobid"]] > self._internals.retries:
                self._told.add(key)
                say(self._untold.pop(key))

    def clear(self) -> None:
        """Takes the live display away. Any thread may call it, and more than once."""
        with self._closing:
            if self._terminal:
                self._terminal.close()
                self._terminal = None

    def sum_up(self) -> None:
        """Replaces the live display with a summary, after a success. A pipe has already had a line for each job."""
        self.clear()
        if self._is_drawn and (overview := self._watch.overview()).jobs and not self._watch.is_reading:
            counts = [
                f"{kind.capitalize()}: {', '.join(f'{count:,} {status}' for status, count in statuses.most_common())}."
                for kind, statuses in overview.counts().items()
            ]
            print(printable(f"{' '.join(counts)} {overview.cost_words()}. Results: {self._invocation.tree.root}"))

    def explain_failure(self) -> None:
        """Prints the failures not yet reported. Snakemake's own errors are shown only if no rule failed."""
        for message in self._untold.values():
            say(message)
        for record in [] if self._attempts else self._errors:
            self._replaced.handle(record)


def _last_line(log: Path) -> str:
    try:
        return log.read_text(errors="replace").strip().rpartition("\n")[2]
    except OSError:
        return ""
