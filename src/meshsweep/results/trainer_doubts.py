"""Whether another trainer ran what a row says."""

from pathlib import Path
from typing import Any

from meshsweep.errors import InputError
from meshsweep.spec.job import Training
from meshsweep.spec.soundness import join_doubts
from meshsweep.trainers import find_trainer
from meshsweep.trainers.logged_settings import logged_settings


def trainer_doubts(log: Path, training: Training) -> str:
    """The user's settings that no column describes, and the columns that the trainer's log contradicts."""
    try:
        trainer = find_trainer(training.run.trainer)
    except InputError:
        # The results of a plug-in can be read where it is not installed.
        return ""
    try:
        doubts = list(trainer.doubts(training))
    except ValueError:
        doubts = ["its trainer_options set what an axis controls"]
    logged = (
        logged_settings(log, trainer if trainer.log_keywords else None)
        if trainer.logged_columns and log.exists()
        else {}
    )
    row = training.run.to_row()

    def differs(stated: Any, planned: Any) -> bool:
        # An empty axis, such as grad_dtype, leaves the choice to the trainer.
        return stated != planned if planned is not None else bool(stated) and not isinstance(stated, str)

    doubts += [
        f"its log has {name} {logged[name]}"
        for name in trainer.logged_columns
        if logged.get(name) is not None and differs(logged[name], row.get(name))
    ]
    return join_doubts(*doubts)
