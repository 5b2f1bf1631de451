"""The kernels and collectives of a forward pass on one rank. Counts, time and memory are all rules over these.

Every figure is one number, or a NumPy array with an element for each of many runs. Sizes count tensor elements.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

Values = Any


def larger(left: Values, right: Values) -> Values:
    """The maximum without NumPy, which the worker may lack."""
    return (left + right + abs(left - right)) / 2


def at_most(size: Values, limit: Values) -> Values:
    """The smaller of the two, where a limit of 0 means no limit."""
    return size - (limit > 0) * larger(size - limit, 0) if is_present(limit) else size


def is_present(size: Values) -> bool:
    """False for a size that is zero in every run, since that is always a single number."""
    return not isinstance(size, int | float) or size != 0


@dataclass(frozen=True)
class RankLoad:
    """What one rank has of a micro-batch, and how its trainer keeps it. The defaults are one sample on one device."""

    tokens: Values
    seq_len: Values  # of a whole sample, which context parallelism cuts into `tokens`
    encoder_tokens: Values = 0
    encoder_seq_len: Values = 0
    element_bytes: Values = 2
    tp: Values = 1
    stream_parts: Values = 1  # the pieces into which sequence parallelism cuts the residual stream
    ulysses: Values = 1
    ep: Values = 1
    expert_tp: Values = 1
    is_plain_attention: Values = 0
    lacks_bias_kernel: Values = 0  # flash attention cannot add a learned bias on this device
    lacks_scan_kernel: Values = 0  # Mamba and DeltaNet run in plain PyTorch
    # A trainer does one of these two with sparse attention. With neither, the FLOPs are the model's own.
    has_sparse_kernel: Values = 0
    masks_sparse: Values = 0
    masks_windows: Values = 0  # windows, chunks and documents are only masks, so the kernel skips no work
    document_len: Values = 0  # 0 where attention spans the sample
    lora_rank: Values = 0
    adapts_all: Values = 0  # whether feed-forwards get adapters too
    # These four are habits of the trainer.
    keeps_gathered: Values = 0
    keeps_activation: Values = 0
    qkv_copies: Values = 0
    keeps_expert_outputs: Values = 0

    @property
    def own_tokens(self) -> Values:
        """The tokens of the residual stream that the rank holds between projections."""
        return self.tokens / self.stream_parts


class Weights(NamedTuple):
    """Parameters of the whole model, by how ranks share them out."""

    split: Values = 0  # over tp
    whole: Values = 0  # on every tensor-parallel rank
    routed: Values = 0  # over ep and expert_tp


def total_weights(*parts: Weights) -> Weights:
    return Weights(*map(sum, zip(*parts, strict=True)))


@dataclass(kw_only=True, slots=True)
class Operation:
    """A tensor that is saved for the backward pass counts with the operation that makes it."""

    name: str
    weights: Weights = Weights()  # noqa: RUF009
    kept: Values = 0  # saved, unless this operation is recomputed
    always_kept: Values = 0  # saved even then: an input, or statistics
    matmul_input: Values = 0  # the part of `kept` that only a multiply reads, which FP8 can hold in one byte
    working: Values = 0  # short-lived tensors of its backward pass
    is_routed: bool = False  # its sizes follow the rows that the rank's experts get, which may be uneven

    @property
    def flops(self) -> Values:
        """The FLOPs of its matrix products in the forward pass."""
        return 0

    @property
    def backward_flops(self) -> Values:
        return 2 * self.flops


@dataclass(kw_only=True, slots=True)
class Scan(Operation):
    """A fused kernel of small products: a recurrence in chunks, a convolution, or an indexer's scores."""

    products: Values  # the FLOPs that the model needs
    executed: Values  # those that the kernel spends
    moved: Values  # the elements that it reads and writes
    exchanged: Values = 0  # those for which context parallelism trades positions for heads, and back
    has_backward: Values = 1
    masked_share: Values = 0

    @property
    def flops(self) -> Values:
        return self.products

    @property
    def backward_flops(self) -> Values:
        return 2 * self.has_backward * self.products


@dataclass(kw_only=True, slots=True)
class Matmul(Operation):
    rows: Values
    inputs: Values
    pieces: tuple[Values, ...]  # the output widths of the projections that one kernel computes, such as Q, K and V
    groups: Values = 0  # the experts on this rank, for a grouped multiply
    is_summed: bool = False  # over the tensor-parallel ranks, each of which has a part of the inputs
    is_router: bool = False  # a router never multiplies in FP8
    is_trained: Values = 1  # a frozen weight needs no gradient
    passes_gradient: Values = 1  # to its input

    @property
    def outputs(self) -> Values:
        return sum(self.pieces[1:], self.pieces[0])

    @property
    def flops(self) -> Values:
        return 2 * self.rows * self.inputs * self.outputs

    @property
    def backward_flops(self) -> Values:
        return (self.passes_gradient + self.is_trained) * self.flops


@dataclass(kw_only=True, slots=True)
class Adapter(Operation):
    """LoRA's thin matrices beside one kernel's projections. The widths are sums over those projections."""

    rows: Values
    inputs: Values
    outputs: Values
    rank: Values
    projections: Values

    @property
    def parameters(self) -> Values:
        return self.rank * (self.inputs + self.outputs)

    @property
    def flops(self) -> Values:
        return 2 * self.rows * self.parameters


@dataclass(kw_only=True, slots=True)
class AttentionKernel(Operation):
    queries: Values
    seq_len: Values
    span: Values  # of a document; `seq_len` where attention spans the sample
    window: Values  # the keys that a query sees at most; `span` for all
    heads: Values
    head_dim: Values
    query_width: Values  # over this rank's heads, as are the next two
    key_width: Values
    output_width: Values
    is_causal: Values
    makes_scores: Values  # 1 if the whole matrix of scores exists in memory
    effort: Values = 1  # the kernel's FLOPs over the model's

    @property
    def flops_per_key(self) -> Values:
        return 2 * self.queries * (self.query_width + self.output_width)

    @property
    def flops(self) -> Values:
        """The forward FLOPs, with the causal mask ignored."""
        return self.flops_per_key * self.window

    @property
    def masked_share(self) -> Values:
        return self.is_causal * self.window / (2 * self.span)


@dataclass(kw_only=True, slots=True)
class Elementwise(Operation):
    """A kernel whose time is that of its reads and writes."""

    elements: Values
    passes: tuple[Values, Values]  # over those elements when nothing is fused, forward and backward
    spans_modules: bool = False  # only compiling the whole layer fuses it
    is_norm: bool = False


@dataclass(kw_only=True, slots=True)
class TensorCollectives(Operation):
    """The all-gather before a pair of tensor-parallel projections, and the reduce-scatter after it."""

    elements: Values


@dataclass(kw_only=True, slots=True)
class ExpertExchange(Operation):
    """Sorting rows by their expert and sending them there, or bringing them back. A row is one copy of a token."""

    tokens: Values
    width: Values
    chosen: Values  # experts for each token
    rows: Values
