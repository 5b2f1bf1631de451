"""The environment variables that a layout needs under Megatron-LM."""

from meshsweep.spec.layout import Layout
from meshsweep.trainers.hardware import is_blackwell, lacks_multicast


def default_variables(layout: Layout, gpu_model: str, is_recipe: bool) -> dict[str, str]:
    variables = {}
    # Megatron insists on 1 here, so that a transfer starts before the kernel that hides it. Its FSDP refuses 1.
    if (layout.tp > 1 or layout.cp > 1) and layout.zero_stage < 2 and not is_blackwell(gpu_model):
        variables["CUDA_DEVICE_MAX_CONNECTIONS"] = "1"
    if layout.ep_overlap:
        # Two micro-batches' streams must run side by side.
        variables["CUDA_DEVICE_MAX_CONNECTIONS"] = "32"
    if layout.cuda_graphs:
        # With expandable segments, NCCL would register a graph's buffers and read outside them.
        variables["NCCL_GRAPH_REGISTER"] = "0"
    if layout.tp_overlap and lacks_multicast(gpu_model):
        # Otherwise Transformer Engine raises. With it, the overlap's buffers are shared by CUDA IPC.
        variables["UB_SKIPMC"] = "1"
    if is_recipe:
        variables |= {"CUDA_DEVICE_MAX_CONNECTIONS": "32"} if is_blackwell(gpu_model) else {}
        # Multiprocessors that the norms leave free for communication.
        variables |= dict.fromkeys(("NVTE_FWD_LAYERNORM_SM_MARGIN", "NVTE_BWD_LAYERNORM_SM_MARGIN"), "20")
        variables["PYTORCH_CUDA_ALLOC_CONF"] = "${PYTORCH_ALLOC_CONF:-expandable_segments:True}"
    return variables
