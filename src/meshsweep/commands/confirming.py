"""The sweep that confirms the advice on a job, with the job's own arguments and scheduler options."""

import re
from collections.abc import Mapping
from typing import Any

from meshsweep.advice.advice import Advice
from meshsweep.advice.layouts import allowed_values, broken_rules, canonical
from meshsweep.commands.question import Question, Site, sweep_config
from meshsweep.errors import InputError
from meshsweep.jobs.documents import flattened, nested
from meshsweep.jobs.job import Job
from meshsweep.shell.traced import HOLE
from meshsweep.spec.layout import AXES, FOLLOWING_AXES, FREE_AXES
from meshsweep.spec.secrets import is_secret
from meshsweep.spec.settings.experiment import model_as_typed
from meshsweep.spec.settings.model_source import Model
from meshsweep.spec.settings.validation import validate
from meshsweep.trainers import trainer_or_default

_OF_CLUSTER = ("partition", "account", "qos", "constraint", "exclude")
# A sweep sizes, names and times its own jobs.
_OF_ONE_JOB = re.compile(
    r"nodes|ntasks.*|gpus.*|gres|cpus-.*|mem.*|time.*|job-name|output|error|open-mode|array|dependency|chdir|mail-.*"
    r"|signal|(no-)?requeue|export|nodelist|wait-all-nodes|overcommit|begin|label|kill-on-bad-exit|wait|jobid|unbuffered"
)


def sweep_of_advice(advice: Advice, site: Site, results: str) -> str:
    """The text of a config whose first runs are the job's own layout and the advised ones."""
    case, run = advice.case, advice.case.run
    if not case.format:
        raise InputError(f"meshsweep cannot start {run.trainer}; write a config with trainer: command")
    own = canonical(run)
    axes: dict[str, Any] = {name: list(values) for name, values in allowed_values(case).items() if values}
    kept = (name for name in AXES if name not in (*FREE_AXES, *FOLLOWING_AXES))
    axes |= {name: value for name in kept if (value := getattr(own.layout, name)) != AXES[name].default}
    axes = {name: values for name, values in axes.items() if not (AXES[name].is_unset_at_zero and values == [0])}
    axes = {name: values for name, values in axes.items() if name in trainer_or_default(run.trainer).axes}
    model = model_as_typed(Model(run.model, run.shape, constants=run.constants))
    sizes = run.seq_len, None, run.layout.global_batch_size
    question = Question(model, [run.layout.gpus], [site], *sizes, run.trainer, axes=axes | {"dtype": run.dtype})
    options = case.format.sweep_options(case.job, run) if case.job.path else site.options_of(run.trainer)
    first = list(dict.fromkeys([*[own] * (not case.is_out_of_memory), *advice.runs[1:3]]))
    if not (first := [each for each in first if not broken_rules(case, each)]):
        reason = next((rule.reason for rule in broken_rules(case)), "no layout of it fits")
        raise InputError(f"a sweep cannot run this job: {reason}")
    options = _without_secrets(options)
    validate(trainer_or_default(run.trainer).options, options)
    cluster = _cluster_of(case.job)
    return sweep_config(question, first, results, "advise", options, cluster)


def _without_secrets(options: Mapping[str, Any]) -> dict[str, Any]:
    flat = {
        key: value for key, value in flattened(options).items() if not is_secret(key.rpartition(".")[2], str(value))
    }
    return nested(flat)


def _as_words(options: Mapping[str, str]) -> list[str]:
    kept = {
        name: value for name, value in options.items() if name not in _OF_CLUSTER and not _OF_ONE_JOB.fullmatch(name)
    }
    return [
        f"--{name}{f'={value}' * bool(value)}"
        for name, value in kept.items()
        if not (HOLE in value or is_secret(name, value))
    ]


def _cluster_of(job: Job) -> dict[str, Any]:
    options = job.request.options
    kind = re.search(r"gpu:([A-Za-z][\w.-]*):\d", options.get("gres", ""))
    cluster: dict[str, Any] = {name: options.get(name) for name in _OF_CLUSTER} | {"gpu_type": kind and kind[1]}
    cluster["submit_options"] = _as_words(options)
    cluster["launch_options"] = job.launcher and _as_words(job.launcher.srun_options)
    return {name: value for name, value in cluster.items() if value and HOLE not in value}
