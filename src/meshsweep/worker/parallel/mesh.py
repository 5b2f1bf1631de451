"""Which ranks work together."""

from dataclasses import dataclass
from typing import Any

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from meshsweep.spec.layout import Layout


@dataclass(frozen=True)
class Mesh:
    pp: DeviceMesh
    dp: DeviceMesh
    tp: DeviceMesh
    # The first and the last stage, which each hold a copy of tied embeddings.
    pipeline_ends: Any


def build_mesh(layout: Layout, device_type: str) -> Mesh:
    # The axis that talks most comes last, which keeps its groups on neighbouring devices.
    mesh = init_device_mesh(device_type, (layout.pp, layout.dp, layout.tp), mesh_dim_names=("pp", "dp", "tp"))
    ends = None
    if layout.pp > 1:
        pairs = mesh.mesh[[0, -1]].flatten(1).T.tolist()
        ends = dist.new_subgroups_by_enumeration(pairs)[0]
    return Mesh(mesh["pp"], mesh["dp"], mesh["tp"], ends)
