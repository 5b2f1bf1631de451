"""The files through which Snakemake's cluster-generic executor hands jobs over, and learns that they have ended."""

import contextlib
import os
import shutil
from pathlib import Path

from snakemake.utils import read_job_properties

import meshsweep.launch


class Spool:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._read_bytes = 0
        self._job_scripts: dict[str, Path] = {}

    def open(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)
        self._folder.mkdir(parents=True)
        (self._folder / "tickets").touch()
        os.environ["MESHSWEEP_SPOOL"] = str(self._folder)
        os.environ["MESHSWEEP_COMMANDS"] = str(Path(meshsweep.launch.__file__).parent)

    def new_tickets(self) -> list[str]:
        with (self._folder / "tickets").open("rb") as stream:
            stream.seek(self._read_bytes)
            lines = [line for line in stream if line.endswith(b"\n")]
        self._read_bytes += sum(map(len, lines))
        entries = [os.fsdecode(line).removesuffix("\n").partition(" ") for line in lines]
        self._job_scripts |= {ticket: Path(script) for ticket, _, script in entries}
        return [ticket for ticket, _, _ in entries]

    def report_end(self, ticket: str) -> None:
        self._mark(ticket, "jobfinished")

    def fail_all(self) -> None:
        self.new_tickets()
        for ticket in list(self._job_scripts):
            self._mark(ticket, "jobfailed")

    def _mark(self, ticket: str, outcome: str) -> None:
        """Leaves the file that Snakemake's job script would have left, had it run."""
        script = self._job_scripts.pop(ticket, None)
        # Snakemake removes its scripts when it is interrupted.
        with contextlib.suppress(FileNotFoundError):
            if script:
                script.with_name(f"{read_job_properties(script)['jobid']}.{outcome}").touch()
