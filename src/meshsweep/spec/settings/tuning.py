"""How much of a datasheet is reached in practice. The defaults are general; `meshsweep calibrate` fits them."""

from collections.abc import Sequence

from meshsweep.spec.settings.validation import Section
from meshsweep.spec.settings.values import NotNegative, Positive


class Tuning(Section):
    """Efficiencies and overheads."""

    matmul_efficiency: Positive = 0.8
    """Share of `peak_tflops` that a very large matrix multiply reaches."""
    matmul_half_outputs: Positive = 1e6
    """Outputs of a matrix multiply at which it fills half of the device."""
    matmul_half_depth: Positive = 100
    """Length of the summed dimension at which it reaches half of its rate."""
    attention_efficiency: Positive = 0.5
    """Share of `peak_tflops` that flash attention reaches on long sequences, without what the mask hides."""
    memory_efficiency: Positive = 0.75
    """Share of `memory_bandwidth_gbs` that elementwise kernels reach."""
    score_efficiency: Positive = 0.75
    """The same, for the passes of plain attention over its matrix."""
    fast_link_efficiency: Positive = 0.7
    """Share of `fast_link_gbs` that a collective reaches."""
    slow_link_efficiency: Positive = 0.7
    """The same, of `slow_link_gbs`."""
    slow_link_decay: NotNegative = 0.15
    """The slow network's bandwidth falls as this power of the number of nodes in a collective."""
    collective_us: Positive = 10
    """To start a collective, whatever its size."""
    fast_latency_us: Positive = 2.5
    """The latency of one hop within a fast domain."""
    slow_latency_us: Positive = 5
    """The latency of one hop between fast domains."""
    host_layer_us: Positive = 1200
    """The host's time to issue one layer's forward and backward kernels. A smaller layer waits for it."""
    host_tp_us: Positive = 1000
    """What tensor parallelism adds to that."""
    pipelined_tp_us: Positive = 30
    """What each tensor-parallel rank adds to that in a pipeline, where the ranks fall out of step."""
    pipeline_hop_us: Positive = 200
    """The cost of passing a micro-batch on, besides its bytes."""
    step_overhead_ms: Positive = 5
    """A fixed time for each step: the loss, clipping, logging."""
    overlap_efficiency: Positive = 0.8
    """Share of the backward pass behind which gradients can be reduced."""
    reserved_gib: NotNegative = 2.5
    """Device memory that tensors cannot have: the CUDA context and NCCL's buffers."""
    fragmentation: NotNegative = 0.1
    """Memory that the allocator wastes, as a share of the activations and other short-lived tensors."""
    crowding_slowdown: Positive = 0.3
    """How much longer a step takes when memory is so full that the allocator keeps freeing its cache."""
    crowding_share: Positive = 0.97
    """The share of device memory in use at which that sets in."""
    cores: Positive | None = None
    """On `cpu`: the cores that all ranks share. By default, each has its own."""
    flash2_efficiency: Positive = 0.65
    """A factor on `attention_efficiency` for FlashAttention-2, which leaves newer GPUs' instructions unused."""
    fp8_efficiency: Positive = 0.85
    """A factor on `matmul_efficiency`, against the FP8 peak, with one scale a tensor."""
    fine_fp8_efficiency: Positive = 0.75
    """The same, with a scale for each row or block."""
    expert_efficiency: Positive = 0.85
    """A factor on `matmul_efficiency` for the experts' grouped multiplies."""
    expert_half_rows: Positive = 100
    """An expert's tokens at which they reach half of that rate."""
    permute_passes: Positive = 12
    """Reads and writes of each token's copies, to sort them by expert and back, in both passes."""
    all_to_all_efficiency: Positive = 0.8
    """A factor on the links' efficiencies for the experts' transfers."""
    expert_imbalance: Positive = 0.25
    """The share of rows that the busiest of many ranks gets extra under natural routing."""
    host_expert_us: Positive = 2500
    """What experts add to `host_layer_us`."""
    host_update_ns: Positive = 0.3
    """What a node's cores together take to update one offloaded weight."""
    transfer_doubt: NotNegative = 0
    """The standard deviation of the logarithm of a transfer's time. With it, one that only just hides has a cost."""
    straggler_share: NotNegative = 0
    """The share of the compute that waits for the slowest node, for each doubling of a stage's GPUs beyond 8."""


class Calibration(Section):
    """What a fit was made from, and how far off it was on runs that it had not seen."""

    runs: int = 0
    """Completed runs that were fitted."""
    median_error: NotNegative | None = None
    """The median relative error of the step time."""
    interval: tuple[float, float] | None = None
    """The 5% and 95% points of log(measured / predicted), over 0.3 plus the share of the step that is not compute."""
    correction: Sequence[tuple[Positive, Positive, Positive, Positive, Positive, float]] = ()
    """A learned factor on the step time. It is there only if it helped on models that it had not seen."""
    models: Sequence[tuple[int, int, int, float]] = ()
    """For each measured model: its hidden size, heads and experts, and the logarithm of a factor on its times."""
