"""Runs that an out-of-memory run has proved hopeless."""

from dataclasses import replace

from meshsweep.spec.run import Run


class MemoryProofs:
    def __init__(self) -> None:
        self._failed: dict[Run, list[Run]] = {}

    def add(self, out_of_memory: Run) -> None:
        self._failed.setdefault(_but_for_batch(out_of_memory), []).append(out_of_memory)

    def against(self, run: Run) -> str:
        """Why this run cannot fit, or an empty string."""
        for failed in self._failed.get(_but_for_batch(run), ()) if self._failed else ():
            # A pipeline with a smaller global batch may hold fewer samples at once, whatever its micro-batch.
            holds_as_much = run.layout.pp == 1 or run.layout.global_batch_size >= failed.layout.global_batch_size
            if run.layout.micro_batch_size > failed.layout.micro_batch_size and holds_as_much:
                return f"{failed.name} ran out of memory with a smaller micro-batch"
        return ""


def _but_for_batch(run: Run) -> Run:
    return run.with_layout(replace(run.layout, micro_batch_size=1, batch_accumulation_per_replica=1))
