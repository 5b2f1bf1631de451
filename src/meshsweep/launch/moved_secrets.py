"""Keeps finished runs when a credential is taken out of their config, although that changes their jobs' keys."""

import contextlib
import difflib
import json
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from meshsweep.errors import InputError
from meshsweep.files import digest, write_json
from meshsweep.results.attempt import CONFIG_FILE
from meshsweep.results.tree import Tree
from meshsweep.spec.job import Job
from meshsweep.spec.secrets import is_secret, refuse_secrets, secret_spans
from meshsweep.spec.settings.config import Config

# An edit of up to this many words counts as removing a secret: enough for `huggingface-cli login --token X &&`.
_WORDS_AROUND_A_SECRET = 6


def _only_lost_secrets(old: Any, new: Any, name: str = "") -> bool:
    if old == new:
        return True
    if isinstance(old, Mapping):
        new = new if isinstance(new, Mapping) else {}
        return all(_only_lost_secrets(old.get(key), new.get(key), str(key)) for key in {*old, *new})
    before, after = (
        " ".join(map(str, each)) if isinstance(each, list | tuple) else str(each or "") for each in (old, new)
    )
    if not (spans := secret_spans(before)):
        return is_secret(name, before)
    words = list(re.finditer(r"\S+", before))
    edits = difflib.SequenceMatcher(None, [word[0] for word in words], after.split(), autojunk=False).get_opcodes()
    return all(
        max(last - first, new_last - new_first) <= _WORDS_AROUND_A_SECRET
        and any(word.start() < end and start < word.end() for word in words[first:last] for start, end in spans)
        for kind, first, last, new_first, new_last in edits
        if kind != "equal"
    )


def _holds_secrets(config: Config) -> bool:
    try:
        refuse_secrets(config.to_stored())
    except InputError:
        return True
    return False


def _without_its_secrets(job: Job, stored: Config, config: Config) -> Job:
    old_stack, new_stack = stored.cluster.software, config.cluster.software
    if job.stack == (digest(old_stack, 12) if old_stack else "") and _only_lost_secrets(old_stack, new_stack):
        job = replace(job, stack=digest(new_stack, 12) if new_stack else "")
    if _only_lost_secrets(job.env, config.cluster.env):
        job = replace(job, env=config.cluster.env)
    if job.training and (experiment := config.experiments.get(job.training.run.experiment)):
        options = experiment.training(job.training.run).options
        if _only_lost_secrets(job.training.options, options):
            job = replace(job, training=replace(job.training, options=options))
    return job


def earlier_keys(tree: Tree, config: Config) -> dict[str, str]:
    """From a job's key under this config to the key that it had with the credential."""
    keys: dict[str, str] = {}
    with contextlib.suppress(OSError, ValueError, TypeError):
        keys |= json.loads(tree.earlier_keys.read_bytes())
    with contextlib.suppress(InputError):
        stored = tree.read_config()
        for folder in tree.job_folders() if _holds_secrets(stored) else ():
            with contextlib.suppress(InputError, OSError):
                job = Job.read(folder / CONFIG_FILE)
                keys[_without_its_secrets(job, stored, config).key] = job.key
    return {new: old for new, old in keys.items() if new != old}


def keep_earlier_keys(tree: Tree, keys: dict[str, str]) -> None:
    """Stores the keys. Call it before replacing sweep.yaml, without which they cannot be found again."""
    if keys:
        write_json(tree.earlier_keys, keys)
