"""Sending a sweep's runs to Weights & Biases."""

from collections.abc import Callable
from typing import Any

from meshsweep.errors import InputError
from meshsweep.files import digest
from meshsweep.results.outcome import read_steps
from meshsweep.results.ranking import caveat
from meshsweep.results.summary import results_of
from meshsweep.results.tree import Tree
from meshsweep.spec.tables.columns import PLANNED

_MOST_DELETIONS = 20


def _start_run(wandb: Any, identity: list[object], **options: Any) -> Any:
    """W&B never takes the id of a deleted run again, so such a run gets the next id of a fixed series."""
    for deletions in range(_MOST_DELETIONS):
        try:
            return wandb.init(id=digest(identity + [deletions] * bool(deletions), 16), resume="allow", **options)
        except wandb.Error as error:
            if "created and deleted" not in str(error):
                raise InputError(f"Weights & Biases: {error}") from None
    raise InputError(f"Weights & Biases: {options['name']} was deleted there too often; name another --project")


def send(tree: Tree, project: str, entity: str | None, is_offline: bool, say: Callable[[str], None]) -> int:
    """One W&B run for each that this sweep measured. Sending again updates them, since their ids stay the same."""
    try:
        import wandb
    except ImportError:
        raise InputError(
            "the wandb client is not installed; install meshsweep with its extra: pip install '.[wandb]'"
        ) from None

    results = {run: row for run, row in results_of(tree).items() if row.get("attempts")}
    settings = wandb.Settings(silent=True, console="off", x_disable_stats=True, x_disable_meta=True, disable_git=True)
    for count, (run, row) in enumerate(results.items(), 1):
        sent = _start_run(
            wandb,
            [str(tree.root.absolute()), str(run.folder), row["attempts"]],
            entity=entity,
            project=project,
            group=run.experiment,
            name=run.name,
            tags=list(filter(None, [row["status"], caveat(row)])),
            config={name: row[name] for name in PLANNED if name in row},
            dir=tree.root,
            mode="offline" if is_offline else None,
            settings=settings,
        )
        for step in read_steps(tree.root / run.folder):
            sent.log({f"step/{name}": value for name, value in step.items() if name != "step"}, step=step["step"])
        sent.summary.update({name: value for name, value in row.items() if name not in PLANNED and value is not None})
        sent.finish(exit_code=int(row["status"] != "completed"))
        say(f"{count} of {len(results)}: {run.name}")
    return len(results)
