"""Records what a release promises, for tests/test_promises.py.

Usage: python scripts/pin_release.py CHECKOUT FOLDER. It runs the code in CHECKOUT, and writes into FOLDER its
documented names, flags and keys, its run names and job hashes, and a project in which it has finished the sweep
of FOLDER/sweep.yaml.
"""

import io
import json
import os
import re
import shutil
import socket
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

checkout, folder = (Path(argument).absolute() for argument in sys.argv[1:])
tests = Path(__file__).parents[1] / "tests"
environment = os.environ | {"PYTHONPATH": f"{checkout / 'src'}:{folder.parent / 'plugin'}:{tests}"}


def python(*arguments, cwd):
    return subprocess.run([sys.executable, *arguments], cwd=cwd, env=environment, check=True, stdout=subprocess.PIPE)


def write_lines(name, content):
    """JSON with one entry a line."""
    lines = [f"{json.dumps(key)}: {json.dumps(value)}" for key, value in content.items()]
    (folder / name).write_text("{\n" + ",\n".join(lines) + "\n}\n")


def without_this_machine(content, project):
    replacements = {sys.executable: "python3", str(project): "/project", socket.gethostname(): "host"}
    for text, neutral in (replacements | {sys.prefix: "/venv", str(checkout): "/meshsweep"}).items():
        content = re.sub(rf"(?<!\w){re.escape(text)}(?!\w)".encode(), neutral.encode(), content)
    return content


with tempfile.TemporaryDirectory() as scratch:
    project = Path(scratch)
    for name, call in (("surface.json", f"surface(Path({str(checkout)!r}))"), ("jobs.json", "job_hashes()")):
        code = f"import json; from pathlib import Path; import surface; print(json.dumps(surface.{call}))"
        write_lines(name, json.loads(python("-c", code, cwd=project).stdout))

    shutil.copy(folder / "sweep.yaml", project)
    python("-m", "meshsweep", "run", "--configfile", "sweep.yaml", cwd=project)
    shutil.copytree(checkout / "profiles", project / "profiles", ignore=shutil.ignore_patterns("default"))
    query = ("cost", "results/layer_costs/tiny/cost_model.json", "-b", "1", "-b", "2", "-s", "16", "-s", "24")
    python("-m", "meshsweep", *query, "-o", "costs.csv", cwd=project)

    # Pictures, traces and the worker's zip file are large, and nothing is made from them again.
    unwanted = re.compile(r"\.png$|\.pyz$|report\.html$|/profiler/|^\.snakemake")
    with tarfile.open(folder / "project.tar.xz", "w:xz") as archive:
        for path in sorted(path for path in project.rglob("*") if path.is_file()):
            if not unwanted.search(name := str(path.relative_to(project))):
                content = without_this_machine(path.read_bytes(), project)
                entry = tarfile.TarInfo(name)
                entry.size, entry.mtime = len(content), path.stat().st_mtime
                archive.addfile(entry, io.BytesIO(content))
