"""What a sweep shows on a terminal and in a pipe."""

import contextlib
import io
import json
import os
import select
import shutil
import signal
import subprocess
import termios
import time
from pathlib import Path

import psutil
import pyte
import pytest
from rich.console import Console
from support import ROOT, rows_in, scripted, wait_for

from meshsweep.display.drawing import draw
from meshsweep.display.overview import JobState, Overview, Standings
from meshsweep.spec.layout import Layout
from meshsweep.spec.models.families import PRESETS
from meshsweep.spec.run import Run

RUN = ("meshsweep", "run", "--configfile", "sweep.yaml")
INTERRUPTED = "meshsweep: the sweep was interrupted; the same command goes on from here"
ODD_NAME = "[red]x[/]\x1b[2J\x07"


class Terminal:
    """A command in a pseudo-terminal of its own, and the screen that an emulator makes of its output."""

    def __init__(self, project, *command, columns=120, lines=40):
        self.screen, self.written = pyte.Screen(columns, lines), b""
        self._stream = pyte.ByteStream(self.screen)
        self._master, slave = os.openpty()
        termios.tcsetwinsize(slave, (lines, columns))
        self.process = subprocess.Popen(
            ["setsid", "--ctty", *map(str, command)],
            cwd=project.folder,
            env=os.environ | project.env | {"TERM": "xterm-256color", "COLUMNS": str(columns), "LINES": str(lines)},
            **dict.fromkeys(("stdin", "stdout", "stderr"), slave),
        )
        project.adopt(self.process)
        os.close(slave)

    def text(self):
        # Reading fails once the command has ended.
        with contextlib.suppress(OSError):
            while select.select([self._master], [], [], 0.02)[0]:
                data = os.read(self._master, 2**16)
                self.written += data
                self._stream.feed(data)
        return "\n".join(line.rstrip() for line in self.screen.display).strip()

    def showing(self, *words):
        deadline = time.monotonic() + 60
        while True:
            is_over, text = self.process.poll() is not None or time.monotonic() > deadline, self.text()
            if all(word in text for word in words):
                return text
            assert not is_over, text

    def press(self, keys):
        os.write(self._master, keys)

    def end(self, code=0):
        wait_for(lambda: (self.text(), self.process.poll())[1] is not None)
        assert self.process.returncode == code, self.text()
        return self.text()


def drawn(overview, height=24, width=100):
    console = Console(file=io.StringIO(), width=width)
    console.print(draw(overview, height))
    return console.file.getvalue()


def standings(*speeds, **columns):
    runs = [
        Run(PRESETS["llama-tiny"], Layout(micro_batch_size=2**index, batch_accumulation_per_replica=8 // 2**index), 16)
        for index in range(len(speeds))
    ]
    rows = [{"status": "completed", "tok/s/gpu": speed} | columns for speed in speeds]
    return Standings.of({run: run.to_row() | row for run, row in zip(runs, rows, strict=True)}, [], Path())


def test_the_best_is_the_fastest_and_cpu_ranks_are_never_called_gpus():
    on_gpus = drawn(Overview([], 0, standings=standings(1000, 3000, 2000, device="cuda")))
    assert "1 GPU  one device, micro-batch 2 x 4  3,000 tok/s/GPU\n" in on_gpus
    jobs = [JobState("a/1_GPUS/x", 2, status="completed", spent_s=1800)]
    on_cpus = drawn(Overview(jobs, 0, standings=standings(1000, device="cpu"), is_cpu=True))
    assert (
        "1 CPU rank  one device, micro-batch 1 x 8  1,000 tok/s/rank" in on_cpus
        and "1.00 hours of CPU ranks" in on_cpus
    )
    assert "GPU" not in on_cpus
    assert not standings(1000, doubt="it logged 1 of its 4 steps").best


def test_names_stay_text():
    job = JobState(f"{ODD_NAME}/1_GPUS/x", 1, status="running", detail=ODD_NAME, job_id=ODD_NAME)
    overview = Overview([job], 0, standings=standings(1000, model=ODD_NAME))
    for text in (drawn(overview, width=200), "\n".join(overview.lines())):
        assert text.count("[red]x[/]") == 4
        assert text.replace("\n", "").isprintable()


@pytest.mark.parametrize(("places", "wait_s"), [(1, 0), (10, 0), (10, 300)])
def test_the_time_left_is_that_of_a_simulated_queue(places, wait_s):
    """100 jobs of 10 minutes, which the plan took for 1 minute, seen halfway through the fourth wave."""
    period_s, jobs = 600 + wait_s, []
    now = 3 * period_s + wait_s + 300
    for wave in (index // places for index in range(100)):
        status = "completed" if wave < 3 else "running" if wave == 3 else "init"
        times = wave * period_s, wave * period_s + wait_s, 600 * (wave < 3)
        jobs.append(JobState("a/8_GPUS/x", 8, 60, status, "", "", *times))
    # The hour that planning took is no part of the pace.
    overview = Overview(jobs, now, since=-3600)
    assert overview.time_left_s() == pytest.approx(100 / places * period_s - now, rel=0.08)
    assert overview.gpu_hours() == pytest.approx(8 * places * 3.5 / 6)
    # What an earlier workflow measured says nothing about today's queue.
    assert Overview(jobs, now, since=now - 1).time_left_s() is None


@pytest.mark.parametrize(("height", "width"), [(5, 40), (12, 80), (23, 80), (60, 200)])
def test_ten_thousand_runs_fit_on_the_screen(height, width):
    statuses = ["completed"] * 6000 + ["pending"] * 150 + ["running"] * 50 + ["init"] * 3800
    jobs = [
        JobState(f"a/8_GPUS/{'long' * 20}", 8, 60, status, job_id=str(9000000 + index), spent_s=9)
        for index, status in enumerate(statuses)
    ]
    overview = Overview(jobs, 100, 0, Standings(standings(1000).best * 300))
    text = drawn(overview, height, width)
    assert height - 4 <= len(text.splitlines()) <= height
    assert "6,000/10,000" in text
    assert ("9006150  running" in text) == (height > 5)


@pytest.mark.slow
def test_what_a_sweep_says_in_a_pipe_in_status_on_an_error_and_when_resumed(project):
    steps = 'for step in 1 2 3 4; do echo "step $step took 0.{micro_batch_size}5 loss {micro_batch_size}"; done'
    options = {"command": steps, "pattern": r"step (?P<step>\d+) took (?P<step_time_s>\S+) loss (?P<loss>\S+)"}
    wrong = scripted(micro_batch_size=[1, 2], verify=True, trainer_options=options)
    project.configure({"a": wrong, "b": scripted("echo the dataset is locked; exit 1")})
    done = project.run("--until", "train")
    first, second, failed = (folder.relative_to(project.results) for folder in project.folders())
    lines = sorted(done.stdout.splitlines())
    # 16 sequences of 16 tokens in 0.15 s, and in 0.25 s.
    assert lines[:2] == [
        f"{first}  completed  1,707 tok/s/rank (CPU ranks)",
        f"{second}  completed  1,024 tok/s/rank (CPU ranks)",
    ]
    assert lines[2].startswith(f"{failed}  fail  error: ") and "the dataset is locked" in lines[2]
    assert (len(lines), done.stderr) == (3, "")
    (log,) = project.folder.glob(".snakemake/log/*")
    assert log.read_text().count("rule train:") == 3 and lines[0] in log.read_text()

    status, mismatch = project.meshsweep("status"), f"a/{second.name} disagrees with {first.name}"
    assert [(row["status"], row["runs"]) for row in rows_in(status.stdout)] == [("completed", "2"), ("fail", "1")]
    assert mismatch in status.stderr and "micro-batch 1 x 16; 1,707 tok/s/rank" in status.stderr
    assert mismatch in Terminal(project, "meshsweep", "status").end()

    # A rule that fails twice is one message, and Snakemake's own words are behind the flag.
    config = project.results / second / "config.yaml"
    whole = config.read_text()
    config.write_text("[")
    target = project.results.name / second / "result.csv"
    (message,) = project.run(target, "--retries", "1", code=1).stderr.splitlines()
    assert message.startswith("meshsweep: error: rule parse_run failed: ") and "config.yaml" in message
    assert "Error in rule parse_run" in project.run(target, "--full-output", code=1).stderr
    config.write_text(whole)

    # The next invocation shows the best of this one, and after SIGTERM only its last words.
    project.configure({"a": wrong, "c": scripted("sleep 300")})
    terminal = Terminal(project, *RUN, "--until", "train", columns=200)
    terminal.showing("2/3", "1 running", "1,707 tok/s/rank", mismatch)
    terminal.process.send_signal(signal.SIGTERM)
    warning, last = terminal.end(code=1).split("\n")
    assert "no longer in the config" in warning and last == INTERRUPTED


@pytest.mark.slow
def test_a_terminal_shows_slurm_s_jobs_until_ctrl_c(project, cluster):
    project.env["SLURM_CONF"] = str(cluster.conf)
    # Each takes the whole cluster, so the third waits for the second.
    stall = "[ {micro_batch_size} = 1 ] || sleep 300"
    experiment = scripted(stall, gpus=3, global_batch_size=12, micro_batch_size=[1, 2, 4], tp=1, pp=1)
    system = {"device": "cpu", "gpus_per_node": 1, "peak_tflops": 1}
    project.configure({"a": experiment}, system=system, cluster={"poll_s": 0.5})
    terminal = Terminal(project, *RUN, "--profile", "slurm", columns=90)
    terminal.showing("1/3", "Best so far", "427 tok/s/rank (CPU rehearsal)", "left")
    ids = [json.loads((folder / "attempt.json").read_text())["job_id"] for folder in project.folders()]
    text = terminal.showing(f"{ids[0]}  completed", f"{ids[1]}  running", f"{ids[2]}  queued")
    assert text.startswith("Runs") and text.count("Best so far") == 1
    assert sorted(cluster.call("squeue", "--noheader", "--format=%i").stdout.split(), key=int) == ids[1:]
    assert f"pending  job {ids[2]}" in project.meshsweep("status").stderr

    terminal.press(b"\x03")
    assert terminal.end(code=1) == INTERRUPTED and not terminal.screen.cursor.hidden
    wait_for(lambda: not cluster.call("squeue", "--noheader").stdout)


@pytest.mark.slow
def test_ctrl_c_ends_a_rule_s_script_without_a_traceback(project):
    project.configure({"a": scripted()})
    # Python runs this file as it starts. It holds the script up, and keeps the closing terminal from ending it.
    (project.folder / "sitecustomize.py").write_text(
        "import os, signal, sys, time\n"
        "if sys.orig_argv[-1].endswith('.parse_run.py'):\n"
        "    signal.signal(signal.SIGHUP, signal.SIG_IGN)\n"
        "    open(f'{os.getpid()}.pid', 'w').close()\n"
        "    time.sleep(60)\n"
    )
    project.env["PYTHONPATH"] = str(project.folder)
    terminal = Terminal(project, *RUN)
    (started,) = wait_for(lambda: (terminal.text(), list(project.folder.glob("*.pid")))[1])
    script = psutil.Process(int(started.stem))
    terminal.press(b"\x03")
    assert terminal.end(code=1).split("\n")[-1] == INTERRUPTED and "Traceback" not in terminal.text()
    wait_for(lambda: not script.is_running() or script.status() == psutil.STATUS_ZOMBIE, timeout_s=10)
    del project.env["PYTHONPATH"]
    project.measure()
    assert [(row["status"], row["attempts"]) for row in project.summary()] == [("completed", 1)]


@pytest.mark.parametrize("code", [0, 1])
def test_the_set_up_shows_what_pip_is_doing(project, code):
    """With a pip that only talks."""
    shutil.copytree(ROOT / "scripts", project.folder / "scripts")
    (project.folder / "pyproject.toml").touch()
    python = project.folder / ".venv/bin/python"
    python.parent.mkdir(parents=True)
    python.write_text(
        '#!/bin/sh\n[ "$2" = pip ] || exit 0\n'
        "echo Collecting numpy; echo Collecting torch; echo '  Downloading torch.whl (900 MB)'\n"
        f"until [ -e open ]; do sleep 0.05; done; printf 'the last word of pip'; exit {code}\n"
    )
    python.chmod(0o755)
    terminal = Terminal(project, "bash", "-euc", "source scripts/set-up.sh pinned")
    terminal.showing("[2/3]", "2 packages found, fetching torch.whl (900 MB)")
    (project.folder / "open").touch()
    text = terminal.end(code)
    assert "packages found" not in text
    assert ("the last word of pip" in text) == bool(code) != (project.folder / ".venv/installed-pinned").exists()
