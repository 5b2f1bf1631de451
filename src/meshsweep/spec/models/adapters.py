"""LoRA: the model's own weights are frozen, and some projections get a pair of thin matrices that are trained."""

from dataclasses import replace

from meshsweep.spec.models.operations import Adapter, Matmul, Operation, RankLoad, Values, is_present
from meshsweep.spec.models.parts.base import Part

# Fused kernels read the weights of the last two directly.
_WITHOUT_ADAPTERS = ("index_", "compressor_", "o_a_proj", "mamba_out_proj")


def with_adapters(operations: list[Operation], load: RankLoad, part: Part) -> list[Operation]:
    """The operations of one part. Routers, routed experts and indexers get no adapters."""
    is_frozen = (load.lora_rank > 0) * 1
    is_adapted: Values = is_frozen * (1 if part.is_mixer else load.adapts_all)
    found: list[Operation] = []
    for operation in operations:
        if is_present(operation.matmul_input):
            # A multiply keeps its input only for the gradient of a weight.
            unused = operation.matmul_input * (is_frozen if operation.is_routed else is_frozen - is_adapted)
            operation = replace(operation, kept=operation.kept - unused, matmul_input=operation.matmul_input - unused)
        if not isinstance(operation, Matmul):
            found.append(operation)
            continue
        found.append(replace(operation, is_trained=operation.is_trained * (1 - is_frozen)))
        if not (operation.is_routed or operation.is_router or operation.name.startswith(_WITHOUT_ADAPTERS)):
            modules = 1 + (len(operation.pieces) - 1) * (1 - getattr(part, "is_fused", 0))
            count, rows = modules * is_adapted, operation.rows
            sizes = {
                "inputs": operation.inputs * count,
                "outputs": operation.outputs * is_adapted,
                "projections": modules,
            }
            kept = rows * count * load.lora_rank
            found.append(Adapter(name=f"{operation.name}_lora", rows=rows, rank=load.lora_rank, kept=kept, **sizes))
    return found
