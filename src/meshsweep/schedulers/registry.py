"""The places where jobs can run, by the name that a profile gives."""

from meshsweep.errors import InputError, suggestion
from meshsweep.schedulers.allocation import Allocation
from meshsweep.schedulers.backend import Backend
from meshsweep.schedulers.local import Local
from meshsweep.schedulers.pbs import Pbs
from meshsweep.schedulers.slurm import Slurm
from meshsweep.spec.settings.cluster import Cluster

BACKENDS: dict[str, type[Backend]] = {"local": Local, "slurm": Slurm, "salloc": Allocation, "pbs": Pbs}


def open_backend(name: str, cluster: Cluster) -> Backend:
    if name not in BACKENDS:
        raise InputError(f"{name} is no scheduler; {suggestion(name, BACKENDS)}")
    return BACKENDS[name](cluster)
