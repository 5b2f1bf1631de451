"""Fitting a system and its trainers to measurements: the stage split, then memory, then time."""

from collections.abc import Sequence
from typing import NamedTuple

from meshsweep.predict.evidence import Evidence
from meshsweep.predict.habits import given_habits, habits_of, is_known, with_habits
from meshsweep.predict.memory_fit import MemoryFit, fit_memory
from meshsweep.predict.time_fit import TimeFit, fit_time
from meshsweep.spec.models.stages import SPLITTERS, StageSplit
from meshsweep.spec.run import BUILT_IN_TRAINER, Run
from meshsweep.spec.settings.system import System

# The log-likelihood by which another stage split must win, for an unknown trainer and for a known one.
_SPLIT_MARGINS = (2, 10)
_PIPELINES_FOR_A_SPLIT = 5


def _other_splits(system: System, trainer: str, runs: Sequence[Run]) -> list[StageSplit]:
    """The stage splits that would give the trainer's runs other stages than its own split, and than each other."""
    pipelined = [run for run in runs if run.trainer == trainer and run.layout.pp > 1]
    if (
        trainer == BUILT_IN_TRAINER
        or "stage_split" in given_habits(trainer, system)
        or len(pipelined) < _PIPELINES_FOR_A_SPLIT
    ):
        return []
    pipelines = {
        (run.shape, run.seq_len, run.layout.pp * run.layout.virtual_stages, run.decoder_seq_len) for run in pipelined
    }
    splitters = {None: habits_of(trainer, system).splitter} | SPLITTERS
    distinct: dict[object, StageSplit | None] = {}
    for name, splitter in splitters.items():
        distinct.setdefault(tuple(tuple(splitter(*pipeline)) for pipeline in pipelines), name)
    return [name for name in distinct.values() if name]


class SystemFit(NamedTuple):
    memory: MemoryFit
    time: TimeFit

    @property
    def system(self) -> System:
        return self.time.system

    @property
    def score(self) -> float:
        """A log-likelihood."""
        return self.memory.score + self.time.score


def _fitted(system: System, evidence: Evidence, by_model: bool, like: TimeFit | None = None) -> SystemFit:
    memory = fit_memory(system, evidence)
    return SystemFit(memory, fit_time(memory.system, evidence, like=like, by_model=by_model))


def fit_system(system: System, evidence: Evidence, by_model: bool = False) -> SystemFit:
    best, runs = _fitted(system, evidence, by_model), [*evidence.that_fit, *evidence.out_of_memory]
    for trainer in sorted({run.trainer for run in runs}):
        least_score, start = best.score + _SPLIT_MARGINS[is_known(trainer)], system
        for split in _other_splits(start, trainer, runs):
            other = with_habits(start, trainer, stage_split=split)
            if (found := _fitted(other, evidence, by_model, best.time)).score > least_score:
                best, least_score, system = found, found.score, other
    return best
