"""The options of sbatch and srun, and the variables that would overrule them."""

import os
import re
from collections.abc import Iterable

from meshsweep.schedulers.options import names_in, unwanted_names, with_site_options
from meshsweep.schedulers.site import Request
from meshsweep.spec.settings.cluster import Cluster
from meshsweep.spec.settings.validation import validate
from meshsweep.spec.settings.values import split_options

# Where a variable is not named as its option is.
_OPTION_OF_VARIABLE = {"TIMELIMIT": "time", "MEM_PER_NODE": "mem"}
# These would make several jobs of one, block the submission, or take output away from the log.
_NEVER_INHERITED = ("SBATCH_ARRAY_INX", "SBATCH_WAIT", "SBATCH_ERROR")
# An allocation describes its tasks in these variables, and srun would apply them to our one task on each node.
TASK_VARIABLES = (
    *("SLURM_GPUS", "SLURM_GPUS_PER_TASK", "SLURM_GPUS_PER_SOCKET", "SLURM_GPU_BIND", "SLURM_NTASKS_PER_GPU"),
    *("SLURM_TRES_PER_TASK", "SLURM_TRES_BIND", "SLURM_CPUS_PER_TASK", "SRUN_CPUS_PER_TASK", "SLURM_CPUS_PER_GPU"),
)


def with_inherited_defaults(cluster: Cluster) -> Cluster:
    """Fills an unset account, partition or QOS from its SBATCH_* variable, so that planning and the script see it."""
    names = (name for name in ("account", "partition", "qos") if getattr(cluster, name) is None)
    inherited = {name: value for name in names if (value := os.environ.get(f"SBATCH_{name.upper()}"))}
    validate(Cluster, inherited)
    return cluster.model_copy(update=inherited)


def chosen_clusters(cluster: Cluster) -> str:
    """What sbatch gets as --clusters, if anything."""
    named = re.findall(r"(?:^| )(?:--clusters?[= ]|-M ?)([\w.,-]+)", " ".join(cluster.submit_options))
    return named[-1] if named else os.environ.get("SBATCH_CLUSTERS", "")


def overruling_variables(options: Iterable[str], omitted: Iterable[str]) -> list[str]:
    """SBATCH_* variables win over a script's header, so those for its options must not reach sbatch."""
    taken = set().union(*map(names_in, [*options, *(f"--{name.lstrip('-')}" for name in omitted)]))

    def option_of(variable: str) -> str:
        name = variable.removeprefix("SBATCH_")
        return f"--{_OPTION_OF_VARIABLE.get(name, name.lower().replace('_', '-'))}"

    inherited = (name for name in os.environ if name.startswith("SBATCH_"))
    return [name for name in inherited if name in _NEVER_INHERITED or names_in(option_of(name)) & taken]


def gres_of(cluster: Cluster, gpus: int) -> str:
    return ":".join(filter(None, ["gpu", cluster.gpu_type, str(gpus)]))


def sbatch_options(cluster: Cluster, request: Request, first: Iterable[str] = ()) -> list[str]:
    wanted = {
        "nodes": request.nnodes,
        "segment": request.segment,
        "ntasks-per-node": 1,
        "cpus-per-task": request.cpus,
        "gres": request.gpus and gres_of(cluster, request.gpus),
        "mem": request.memory_mib and f"{request.memory_mib}M",
        "time": request.time_limit_min,
        "partition": cluster.partition,
        "account": cluster.account,
        "qos": cluster.qos,
        "constraint": cluster.constraint,
        "nodelist": ",".join(request.nodes),
        "exclude": ",".join([*cluster.exclude, *request.exclude]),
    }
    options = [*first, *(f"--{name}={value}" for name, value in wanted.items() if value)]
    options += ["--exclusive"] if request.is_exclusive else []
    return with_site_options(options, cluster.submit_options, cluster.omit_options, request)


def srun(cluster: Cluster, request: Request, *options: str) -> list[str]:
    """The srun command for one task on each node, which starts that node's ranks."""
    # Since 22.05 srun does not inherit the job's CPUs per task. A task that has its node to itself gets all of them.
    is_ours = "cpus-per-task" not in unwanted_names(cluster.submit_options, ())
    cpus = f"--cpus-per-task={request.cpus}" if request.cpus and is_ours else "--cpu-bind=none"
    counts = [f"--nodes={request.nnodes}", f"--ntasks={request.nnodes}", "--ntasks-per-node=1", cpus]
    # With --wait, a node that ends well would start the clock for the others. A node that fails waits for them itself.
    ours = [*counts, "--export=ALL", "--kill-on-bad-exit=1", "--wait=0", *options]
    return ["srun", *with_site_options(ours, split_options(cluster.launch_options), cluster.omit_options, request)]
