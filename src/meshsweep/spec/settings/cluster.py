"""How jobs are started and watched."""

import re
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field, field_validator

from meshsweep.spec.settings.validation import ExistingPath, Section, shown
from meshsweep.spec.settings.values import Count, Index, Positive, Several, split_options

_CLOCK = re.compile(r"(?:(\d+)-)?(\d+):(\d\d):(\d\d)")
_WITH_UNIT = re.compile(r"(\d+(?:\.\d+)?) *(|m|min|h|d)")
_SOFTWARE = {"modules", "setup", "prefix", "python", "launch_options", "constraint", "module_paths", "bind_cores"}
_UNIT_MINUTES = {"": 1, "m": 1, "min": 1, "h": 60, "d": 1440}


def parse_minutes(given: Any) -> int:
    """Minutes, rounded up, from `90`, `1.5h`, `01:30:00` or `1-12:00:00`."""
    text = str(given).strip().lower() if isinstance(given, int | float | str) else ""
    minutes = 0.0
    if clock := _CLOCK.fullmatch(text):
        minutes = int(clock[1] or 0) * 1440 + int(clock[2]) * 60 + int(clock[3]) + int(clock[4]) / 60
    elif with_unit := _WITH_UNIT.fullmatch(text):
        minutes = float(with_unit[1]) * _UNIT_MINUTES[with_unit[2]]
    if not minutes:
        raise ValueError(f"expected minutes, or a time such as 2h or 01:30:00, not {shown(given)}")
    return -int(-minutes // 1)


def _number_as_text(given: Any) -> Any:
    return str(int(given) if isinstance(given, bool) else given) if isinstance(given, int | float) else given


def _matching(pattern: str, what: str) -> AfterValidator:
    def check(text: str) -> str:
        if not re.fullmatch(pattern, text):
            raise ValueError(f"{shown(text)} is not {what}")
        return text

    return AfterValidator(check)


Minutes = Annotated[int, BeforeValidator(parse_minutes, json_schema_input_type=float | str)]
Text = Annotated[str, BeforeValidator(_number_as_text, json_schema_input_type=str | float)]
# These go into a script's header, where nothing can be quoted.
Word = Annotated[Text, _matching(r"[\w.,:+@&|*()\[\]=/-]+", "a name that a scheduler knows; remove spaces and quotes")]
Variable = Annotated[str, _matching(r"[A-Za-z_][A-Za-z0-9_]*", "the name of an environment variable")]


class Cluster(Section):
    """How jobs are started. The keys from `partition` to `poll_s` matter only under a scheduler."""

    partition: Word | None = None
    """SLURM's partition or PBS's queue. By default, the scheduler's own default."""
    account: Word | None = None
    """The account to charge."""
    qos: Word | None = None
    """SLURM's quality of service."""
    constraint: Word | None = None
    """Features that the nodes must have."""
    exclude: Several[Word] = ()
    """Nodes to keep away from, such as `node[03-05]`."""
    exclude_file: ExistingPath | None = None
    """A file with more of them, one a line, as the target `health` writes it."""
    time_limit: Minutes | None = None
    """For a first attempt, in minutes, `2h` or `01:30:00`. By default, 15 minutes plus four times the estimate."""
    host_memory_gib: Positive | None = None
    """Host memory on each node, for a first attempt. By default, the job's share of the node."""
    cpus_per_gpu: Count | None = None
    """By default, a GPU's share of the node's CPUs."""
    submit_options: Several[Annotated[str, _matching(r"-[^\n\r]+", "an option; begin it with a dash")]] = ()
    """More options for `sbatch` or `qsub`, such as `--reservation=bench`. [They overrule ours](../docs/sites.md)."""
    launch_options: Several[str] = ()
    """More arguments for `srun` or `mpiexec`, such as `--container-image=/images/pytorch.sqsh`."""
    omit_options: Several[Word] = ()
    """Options of ours to leave out, by name: `gres`, `mem` or `export` for SLURM, `V` or `ngpus` for PBS."""
    gpu_type: Word | None = None
    """The type in SLURM's `--gres=gpu:TYPE:N`."""
    max_jobs: Count = 50
    """Jobs queued or running at once."""
    max_wait: Minutes | None = None
    """A job that has queued for this long is withdrawn, and its run is `rejected`. By default, a week."""
    max_refusal: Minutes = 30
    """How long [a refusal or a hold that may not pass](../docs/sites.md#refusals) is waited for."""
    poll_s: Positive = 5
    """Seconds between two questions to the scheduler."""
    module_paths: Several[str] = ()
    """Folders for `module use`, before the modules are loaded."""
    modules: Several[Text] = ()
    """Environment modules to load."""
    setup: str = ""
    """**A shell command** that runs at the start of each job."""
    prefix: str = ""
    """**A shell command** put before the worker's Python on each node, such as `apptainer exec --nv image.sif`."""
    python: str | None = None
    """The worker's Python, which needs only torch and PyYAML. By default, the workflow's own."""
    master_addr: (
        Annotated[str, _matching(r"(?:[\w.:-]|\{host\}|\{short_host\})+", "a host name with {host} or {short_host}")]
        | None
    ) = None
    """Where the ranks meet, such as `{short_host}i`. `{host}` is the first node's name, and the default."""
    bind_cores: bool = False
    """Binds each GPU rank to the cores of its GPU's NUMA node."""
    env: dict[Variable, Text] = Field(default_factory=dict)
    """Variables to set, taken literally. A whole `${NAME}` is [the job's variable](../docs/slurm.md#credentials)."""
    unset_env: Several[Variable] = ()
    """Variables to remove."""
    retries: Index = 3
    """Further attempts for each cause that another attempt could fix. If given, it wins over `--retries`."""
    startup_timeout_s: Positive = 1800
    """A job counts as hung when its first step has not ended after this long."""
    hang_timeout_s: Positive = 600
    """A job counts as hung when no later step has ended for this long."""

    @field_validator("launch_options")
    @classmethod
    def _can_be_split(cls, options: tuple[str, ...]) -> tuple[str, ...]:
        split_options(options)
        return options

    @property
    def software(self) -> dict[str, Any]:
        """The settings that choose a job's software and its kind of node, where they are not the defaults."""
        return self.model_dump(include=_SOFTWARE, exclude_defaults=True)
