"""The lines by which failures are known."""

import enum
import re
from typing import NamedTuple

from meshsweep.logs.missing_gpus import NO_GPU
from meshsweep.spec.tables.measurements import FINISHED_MARK, HANG_MARK, INTERRUPTED_MARK


class Weight(enum.IntEnum):
    """How much a line proves. A later line replaces an earlier one only if it weighs more."""

    AFTERMATH = 1  # a launcher reports that something ended
    COMPLAINT = 2  # of a shell, which may well go on
    SIGNAL = 3  # somebody ended the job, and may yet say why
    SYMPTOM = 4  # a rank lost its peers, perhaps because one of them failed
    VAGUE = 5  # a failure, which the lines just after it may explain
    DEFINITE = 6


class Signature(NamedTuple):
    cause: str
    weight: Weight
    pattern: re.Pattern[str]


# A line is looked at only if its lower case holds one of these; every pattern below must imply one.
KEYWORDS = (
    *(b"error", b"fail", b"memory", b"kill", b"timeout", b"timed out", b"cancel", b"except", b"signal"),
    *(b"fault", b"xid", b"recogniz", b"not found", b"no such", b"meshsweep: ", b"training", b"net/", b"abort"),
    *(b"qsub: ", b"bad_alloc", b"interrupt", b"terminat", b"exit", b"has lost", b"no module", b"stopiter", b"outofres"),
    *(b"time limit", b"assert", b"stopped", b"expect", b"'train_loss", b"train metrics", b"successfully"),
    *(b"fatal", b"device handle", b"no space"),
)

FINISHED = re.compile(
    rf"{FINISHED_MARK}|\[after training is done\]|\[exiting program (?:at iteration|after \d)"
    r"|(?:- |\] )Training completed|`Trainer\.fit` stopped: `max_\w+=\d+` reached"
    r"|Training completed\. Do not forget|'train_runtime': .*'train_loss': |\*{5} train metrics \*{5}"
)
# A launcher's word on some of the job's processes. Another may still fail.
PART_FINISHED = re.compile(r"Process \d+ exits successfully|worker group successfully finished")
# Warnings about what a program survived, quoted source lines, and scripts that echo themselves.
HARMLESS = re.compile(
    r"Call to bind failed|Warning: (?!DeepEP timeout)|\bWARN(?:ING)?\b(?<!NCCL WARN)(?<!DEBUG=WARN)|NCCL INFO"
    # XLA asks again for less.
    r"|failed to allocate \S+ \(\d+ bytes\) from device|PMIX ERROR|[Rr]etrying"
    r"|will retry|\[W\d* |error reading|Exception ignored|Traceback \(most recent call last\):$| {4}\S.*  # [a-zA-Z]"
    r"|^(?: *\d+: |\W*rank\S+ +)*\s*(?:raise |except |if |\++ |File \"|#(?!\d))|\w \.{8,} "
)

_TABLE: dict[Weight, dict[str, tuple[str, ...]]] = {
    Weight.DEFINITE: {
        "device_oom": (
            r"(?:CUDA|HIP|XPU|CPU rank) out of memory|_RESULT_ERROR_OUT_OF_DEVICE_MEMORY",
            r"(?<!ray\.exceptions\.)(?<!Ray)(?<!java\.lang\.)OutOfMemoryError:(?!.*low on memory)",
            r"(?i:cuda|hip) (?:driver |runtime )?[Ee]rror(?: \(\d+\) )?: out of memory|_DEVICE_ALLOCATION_FAILED",
            r"Failed to (?:CUDA|HIP) (?:c|m)alloc(?! host)|(?i:cuda|hip) failure (?:\d )?'out of memory'",
            r"(?:CUBLAS|CUDNN|HIPBLAS|CUSOLVER)_STATUS_ALLOC_FAILED|cudaErrorMemoryAllocation|hipErrorOutOfMemory",
            r"Triton Error \[(?:CUDA|HIP)\]:.* out of memory|HSA_STATUS_ERROR_OUT_OF_RESOURCES",
            r"CUDA_ERROR_OUT_OF_MEMORY|RESOURCE_EXHAUSTED: .*(?:[Oo]ut of memory|Attempting to (?:allocate|reserve))",
        ),
        "host_oom": (
            r"oom[-_]kill|(?i:exceeded (?:job |step )?memory limit)|task.*: Out Of Memory|Out of memory: Kill",
            r"DefaultCPUAllocator: (?:can't allocate|not enough) memory|\b(?:_Array)?MemoryError\b(?::|$)",
            r"(?:\[Errno 12\]|mmap.*:) Cannot allocate memory|(?:fork|malloc)\S*: Cannot allocate memory",
            r"PBS: job killed: [pv]?mem |[Cc]group mem(?:ory|sw)? limit exceeded|OOMKilled|terminate.*std::bad_alloc",
            r"NCCL WARN Failed to (?:malloc|(?:CUDA|HIP) host alloc) \d",
            r"(?:ray\.exceptions\.|Ray|java\.lang\.)OutOfMemoryError:|killed due to the node running low on memory",
            r"_RESULT_ERROR_OUT_OF_HOST_MEMORY",
        ),
        "time_limit": (
            r"CANCELLED AT .*DUE TO TIME LIMIT|PBS: job killed: (?:walltime|cput)",
            r"time limit for job execution has been reached",
        ),
        "preempted": (
            r"CANCELLED AT .*DUE TO (?:PREEMPTION|JOB REQUEUE)|PBS: job killed:.*preempt",
            r"Preemption detected, saving checkpoint and exiting",
        ),
        "node_failure": (
            r"CANCELLED AT .*DUE TO NODE FAILURE|srun: error: Node failure on|PBS: job killed: node .*requested job",
            r"error: Task launch for .* failed on node(?!.*credential revoked)|RPC (?:launch|signal).*failed",
            r"[OP]RTE has lost communication",
        ),
        "hang": (HANG_MARK,),
        "collective_timeout": (
            r"Watchdog caught collective operation timeout|watchdog got stuck|Heartbeat monitor timed out",
            r"Timed out waiting \d+ ?ms for (?:recv|send)|[Mm]onitoredBarrier.*(?:failed|timed out)",
            r"NCCL [Tt]imeout(?! (?:to|is|of|set|value|in)\b|\s*[:=]\s*\d)",
            r"failed to pass monitoredBarrier|due to a collective timeout|Operation timed out after",
            r"(?<!Warning: )DeepEP\b.*\btimeout(?! *[:=] *\d)|Dispatch CPU wait exception",
            r"SymmetricMemory::\w+: rank \d+ failed to (?:send|receive) signal",
            # Transformer Engine's userbuffers.
            r"(?:\bSM \d|NVONLY|[Uu]serbuffers|pu(?:sh|ll)\w*recv).*expect(?:ing|ed) -?\d+,? (?:got|observed) -?\d",
            r"\[\d+\].*expecting -?\d+,? got -?\d+$",
        ),
        "device_error": (
            r"illegal memory access|(?:CUDA|HIP) error: (?:illegal instruction|an illegal|misaligned address)",
            r"unspecified launch failure|uncorrectable (?:ECC|NVLink) error|\bXid (?:\(PCI|\d)|cudaErrorIllegalAddress",
            r"Memory access fault by GPU|HW Exception by GPU|HSA_STATUS_ERROR_(?:MEMORY|EXCEPTION|ILLEGAL)",
            r"(?:CUDA|HIP) error: (?:.*busy or unavailable|unknown error|system not yet initialized|the launch timed)",
            r"Error.*(?:CUDA unknown error|CUDA driver initialization failed)|Error.*GPU (?:is lost|has fallen off)",
            r"Invalid access of peer GPU memory|Error 802: system not yet|Unable to determine the device handle",
            r"\b(?:UR_RESULT|ZE_RESULT|PI)_ERROR_DEVICE_(?:LOST|REQUIRES_RESET)|Segmentation fault from GPU",
        ),
        "network_error": (
            r"NET/(?:IB|OFI)(?:/\w+)? ?:? .*(?:[Cc]ompletion.* (?:error|status)|completed with error|async fatal)",
            r"(?:Error|failed).*(?:No route to host|Network is unreachable|Name or service not known)",
            r"(?:Error|failed to listen).*(?:EADDRINUSE|[Aa]ddress already in use)",
        ),
        "rejected": (
            r"sbatch: error: Batch job submission failed|qsub: .*(?:violates|Unknown queue|exceed|rejected|error)",
            r"srun: error: Unable to allocate resources|salloc: error: Job submit/allocate failed",
        ),
        # The program or its container is at fault, whichever library reports it. Another node would fail alike.
        "error": (
            r"device-side assert triggered|thread: \[[\d,]+\] Assertion `.*` failed|Assertion failed: \S+\.cuh?:\d",
            r"while (?:creating|attaching to) shared memory segment|/dev/shm.*No space left|insufficient shared memory",
            rf"(?:Error|error|failure).*(?:{NO_GPU})",
        ),
    },
    Weight.VAGUE: {
        "device_error": (r"NCCL error.*unhandled (?:cuda|hip) error|ncclUnhandledCudaError.*failed|_EXECUTION_FAILED",),
        # Its low-latency kernels can be told to go on without that peer.
        "collective_timeout": (r"Warning: DeepEP timeout",),
    },
    Weight.SYMPTOM: {
        "network_error": (
            r"remote process exited or there was a network error|nccl(?:Remote|System)Error|unhandled system error",
            r"(?:Error|failed|NET/).*(?:Connection (?:closed|reset|refused|timed out)|Broken pipe|Socket Timeout)",
            r"Dist(?:Network|Store)Error:|Rendezvous(?:Connection|Timeout)Error(?::|$)|NCCL communicator was aborted",
            r"client socket has timed out|Timed out initializing process group|store->get.*got error",
        ),
    },
    Weight.SIGNAL: {
        "cancelled": (r"\*\*\* JOB \S+ ON \S+ CANCELLED AT|PBS: job killed|srun: forcing job termination",),
    },
    Weight.COMPLAINT: {"error": (r": command not found|line \d+: .*No such file or directory",)},
    Weight.AFTERMATH: {
        "cancelled": (
            rf"{INTERRUPTED_MARK}|SignalException: Process \d+ got signal: \d+|\*\*\* STEP \S+ ON \S+ CANCELLED AT",
            r"(?:^|[\s\]:])KeyboardInterrupt$|Main process received SIG(?:TERM|INT), exiting",
            r"srun: error: Unable to create step .*: Job/step already completing",
        ),
        # The kernel kills without a word when the host's memory is full.
        "host_oom": (
            r"exits with return code = -9\b|failed \(exitcode: -9\)|terminated with signal SIGKILL",
            r"(?:exited on|died from) signal 9\b|died with <Signals.SIGKILL|line \d+: +\d+ Killed",
            r"srun: error: \S+ tasks? \S+ Killed|worker \(pid \d+\) is killed by signal: Killed",
            r"Workers \(tasks / actors\) killed due to memory pressure",
        ),
        "error": (
            r"ChildFailedError|CalledProcessError: |ProcessExitedException: |failed \(exitcode: |sigkill_\S+ .*exits",
            r"meshsweep: rank \d+ (?:exited|was killed)|srun: error: .*(?:Exited with|Killed|Aborted|Segm|Bus err)",
            r"exited on signal|died from signal|mpi(?:run|exec) detected that one or more|MPI_ABORT was invoked",
            r"BAD TERMINATION OF ONE|: rank \d+ exited with code [1-9]|a non-zero exit code\. Per user",
            r"line \d+: +\d+ (?:Killed|Aborted|Bus error)|worker \(pid \d+\) is killed by signal|Python error: Aborted",
            r"aborted before step completely launched|srun: error: (?:task \d+|Application) launch failed",
            r"srun: error: (?:[Ii]nvalid MPI type|.*[Cc]annot create (?:mpi )?context)|spank: required plugin .* fail",
        ),
    },
}
_PROGRAM_ERROR = (
    r"(?:^|[\s\]:])(?:[a-z_]\w*\.)*(?:[A-Z]\w*)?(?:Error|Exception)(?:: \S|$)|Unrecognized (?:options|arguments)",
    r"\(ModuleNotFoundError: No module named|\(ImportError: ",
    r"\.py: error: |meshsweep: error: |Segmentation fault|Fatal Python error|: No module named \w|srun: (?:error: "
    r"Unable to create step|fatal|unrecognized)|(?:execve\(\)|can't open file):? .*No such file or directory",
    r"(?:^|[\s\]:])(?:StopIteration$|(?:[a-z_]\w*\.)+(?:[A-Z]\w*Failed|OutOfResources): )",
)

# The first that matches a line counts, so the catch-all for exceptions comes last.
SIGNATURES = (
    *(
        Signature(cause, weight, re.compile("|".join(patterns)))
        for weight, causes in _TABLE.items()
        for cause, patterns in causes.items()
    ),
    Signature("error", Weight.DEFINITE, re.compile("|".join(_PROGRAM_ERROR))),
)
