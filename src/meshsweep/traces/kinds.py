"""What an event of a trace stands for."""

import enum
import re


class Kind(enum.IntEnum):
    IGNORED = 0
    KERNEL = 1
    COPY = 2
    COLLECTIVE = 3
    LAUNCH = 4
    CPU_OPERATOR = 5
    CPU_COLLECTIVE = 6
    FORWARD = 7
    BACKWARD = 8
    OPTIMIZER = 9
    STEP = 10
    DISPATCH = 11
    COMBINE = 12
    DATA_LOADER = 13


PHASES = {"forward": Kind.FORWARD, "backward": Kind.BACKWARD, "optimizer": Kind.OPTIMIZER}
# The two halves of an expert exchange. Their marks lie inside those of the phases.
EXCHANGES = {"dispatch": Kind.DISPATCH, "combine": Kind.COMBINE}

_EXPERT_EXCHANGE = r"deep_ep::|dpsk::ep::|hybrid_ep::"
_COMMUNICATION = re.compile(
    rf"^(?:void )?(?:[nr]ccl|mscc?l|nvshmem|deep_ep|k?userbuffers_)|nccl(?:Dev|Sym\w*)?Kernel|{_EXPERT_EXCHANGE}"
    # torch's collectives on symmetric memory
    r"|multimem_(?:all_|broadcast|reduce)|(?:one|two)_shot_all_reduce|symmetric_memory::(?:barrier|wait_sig)",
    re.IGNORECASE,
)
_COPY = re.compile(r"Memcpy|Memset|dma\b|CopyHostToDevice|CopyDeviceTo|FillBuffer")
_MARKS = (
    (Kind.DATA_LOADER, re.compile(r"enumerate\(DataLoader\)#.*")),
    (Kind.STEP, re.compile(r"ProfilerStep#\d+|train_step")),
    (
        Kind.FORWARD,
        re.compile(r"(?i)[# \[]*forward(?:[-_ ](?:step|pass|compute))?[# \]]*|DistributedDataParallel\.forward"),
    ),
    (Kind.BACKWARD, re.compile(r"(?i)[# \[]*backward(?:[-_ ](?:step|pass|compute))?[# \]]*")),
    (Kind.OPTIMIZER, re.compile(r"(?i)[# \[]*optimizer(?:[-_ ]step)?[# \]]*|Optimizer\.step#.*")),
)
# nanotron marks nothing, but records Python's stack.
_NANOTRON_PASS = re.compile(r"pipeline_parallel/engine\.py\(\d+\): (forward|backward)$")
_COLLECTIVES = ("reduce_scatter", "all_reduce", "all_gather", "all_to_all", "broadcast", "sendrecv", "barrier")


def kind_of(category: str, name: str) -> Kind:
    category = category.lower()
    if category == "kernel":
        return Kind.COLLECTIVE if _COMMUNICATION.search(name) else Kind.COPY if _COPY.match(name) else Kind.KERNEL
    if category in ("gpu_memcpy", "gpu_memset", "memcpy", "memset"):
        return Kind.COPY
    if category in ("cuda_runtime", "cuda_driver", "runtime"):
        return Kind.LAUNCH
    if category == "python_function":
        match = _NANOTRON_PASS.search(name)
        return PHASES[match[1]] if match else Kind.IGNORED
    if category not in ("cpu_op", "operator", "user_annotation"):
        return Kind.IGNORED
    if category == "user_annotation" and name in EXCHANGES:
        return EXCHANGES[name]
    if name.startswith("gloo:"):
        return Kind.CPU_COLLECTIVE
    if name.startswith("autograd::engine::evaluate_function"):
        return Kind.BACKWARD
    mark = next((kind for kind, pattern in _MARKS if pattern.fullmatch(name)), None)
    # Other operators, such as an autograd function, may hold a wait for a collective.
    is_work = name.startswith("aten::") and category != "user_annotation"
    return mark or (Kind.CPU_OPERATOR if is_work else Kind.IGNORED)


def exchange_of(kernel: str) -> str:
    """`dispatch` or `combine` for such a kernel of DeepEP or HybridEP, and otherwise nothing."""
    match = re.search(rf"(?:{_EXPERT_EXCHANGE}).*?(dispatch|combine)", kernel)
    return match[1] if match else ""


def collective_of(name: str) -> str:
    """One of our names for collectives, from a kernel's name or torch's."""
    if exchange_of(name):
        return "all_to_all"
    letters = re.sub("[^a-z]", "", name.lower())
    known = next((collective for collective in _COLLECTIVES if collective.replace("_", "") in letters), None)
    return known or ("sendrecv" if "send" in letters or "recv" in letters else "other")
