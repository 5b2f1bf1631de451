"""The time of each kind of operation, forward and backward."""

import functools
from collections.abc import Mapping

import numpy as np

from meshsweep.predict.experts import exchange_s, merged_share, unevenness
from meshsweep.predict.machine import Machine
from meshsweep.predict.network import exposed, group
from meshsweep.predict.runs import Runs
from meshsweep.spec.models.operations import (
    Adapter,
    AttentionKernel,
    Elementwise,
    ExpertExchange,
    Matmul,
    Operation,
    Scan,
    TensorCollectives,
    Values,
    is_present,
)

# Flash attention reaches half of its rate at this many keys, and its backward pass takes 2.5 forward passes.
_ATTENTION_HALF_KEYS = 512
_FLASH_BACKWARD = 2.5
# Reads and writes of plain attention's scores in each pass, and of a ring's partial results when they are merged.
_SCORE_PASSES = (6, 8)
_MERGE_PASSES = 3
_COMPILED_SHARE = 0.45
# Eager casts to FP8 take this many times the passes of fused ones.
_EAGER_CASTS = 6
# Reads and writes of an adapter's input and of its output in each pass: casting, scaling and adding are kernels too.
_ADAPTER_PASSES = (4, 6)
# LLM.int8 quantizes a multiply's input, sets its outliers apart, and scales a 32-bit output.
_INT8_PASSES = 5
# A scan's rate of FLOPs over that of attention.
_SCAN_SHARE = 0.5
# A GPU's fast kernels load rows of 16 bytes. Other widths get generic kernels, assumed to be this much slower.
_ROW_BYTES, _UNALIGNED_SLOWDOWN = 16, 4
# Flash attention has kernels for these steps of the head's size, and pads a head to the next.
_HEAD_STEP = 32
Pair = tuple[Values, Values]


class OperationTimes:
    def __init__(self, runs: Runs, machine: Machine, near: Mapping[str, Values]) -> None:
        self._runs, self._machine, self._tuning = runs, machine, machine.tuning
        self.seconds_per_flop = 1 / (machine.peak_flops * self._tuning.matmul_efficiency * runs.habits.matmul_speed)
        self.seconds_per_byte = 1 / (machine.memory_bandwidth * self._tuning.memory_efficiency)
        self._seconds_per_element = runs.dtype_bytes * self.seconds_per_byte
        # What is left of the passes over memory, of kernels within a module and of those between modules.
        self.fusion = 1 - (1 - _COMPILED_SHARE) * np.maximum(runs.is_compiled, runs.is_fused_with_loss)
        self.layer_fusion = 1 - (1 - self.fusion) * runs.habits.compiles_layers
        self.tp, self.cp = group(machine, runs.tp, near["tp"]), functools.partial(group, machine, runs.cp, near["cp"])
        self._near_cp = near["cp"]

    def of(self, operation: Operation) -> dict[str, Pair]:
        """Seconds by the step's terms. A transfer's are those before anything hides it."""
        if isinstance(operation, Matmul):
            return self._matmul(operation)
        if isinstance(operation, Adapter):
            return {"elementwise": self._adapter_s(operation)}
        if isinstance(operation, Elementwise):
            return {"elementwise": self._elementwise_s(operation)}
        if isinstance(operation, AttentionKernel):
            kernel = self._attention_s(operation)
            return {"attention": kernel} | (
                {"context_parallel": self._context_s(operation, kernel)} if self._runs.has_cp else {}
            )
        if isinstance(operation, Scan):
            return self._scan(operation)
        if isinstance(operation, TensorCollectives):
            return {"tensor_parallel": self._tensor_s(operation)}
        assert isinstance(operation, ExpertExchange)
        return self._exchange(operation)

    @functools.cached_property
    def _busiest_load(self) -> Values:
        """The rows on the rank whose experts get most, over the mean."""
        return 1 + self._tuning.expert_imbalance * unevenness(self._runs)

    @functools.cached_property
    def _fp8_speedup(self) -> Values:
        share = np.where(self._runs.is_fine_fp8, self._tuning.fine_fp8_efficiency, self._tuning.fp8_efficiency)
        return self._machine.fp8_speedup * share

    @functools.cached_property
    def _cast_s(self) -> Values:
        """The time to cast one element to FP8, in one pass. Transformer Engine fuses its casts."""
        is_fused = np.maximum(self._runs.is_compiled, self._runs.habits.fp8_activations)
        return self._runs.habits.fp8_cast_bytes * np.where(is_fused, 1, _EAGER_CASTS) * self.seconds_per_byte / 2

    def _misalignment(self, *widths: Values) -> Values:
        """A factor on the time of a multiply with these sides."""
        if self._machine.is_cpu:
            return 1.0
        odd = sum(width * self._runs.dtype_bytes % _ROW_BYTES for width in widths)
        return np.where(odd, _UNALIGNED_SLOWDOWN, 1.0) if np.any(odd) else 1.0

    def linear_s(
        self, rows: Values, inputs: Values, outputs: Values, is_trained: Values, speedup: Values = 1.0
    ) -> Pair:
        """A roofline whose efficiency grows with the number of outputs and with the length of the sums."""
        area, depth = self._tuning.matmul_half_outputs, self._tuning.matmul_half_depth
        sizes = rows * outputs, rows * inputs, inputs * outputs
        floor_s = (sizes[0] + sizes[1] + sizes[2]) * self._seconds_per_element
        rate = 2 * self.seconds_per_flop / speedup
        forward = (sizes[0] + area) * (inputs + depth) * rate
        backward = ((sizes[1] + area) * (outputs + depth) + is_trained * (sizes[2] + area) * (rows + depth)) * rate
        return np.maximum(forward, floor_s), np.maximum(backward, (1 + is_trained) * floor_s)

    def _matmul(self, matmul: Matmul) -> dict[str, Pair]:
        runs, tuning, habits = self._runs, self._tuning, self._runs.habits
        rows = padded = matmul.rows
        outputs, casts = matmul.outputs, {}
        speedup: Values = 1.0
        if matmul.is_routed:
            rows, speedup = rows * self._busiest_load, tuning.expert_efficiency * habits.expert_speed
            # Each expert's rows fill whole tiles, and its weights are read however few they are.
            padded = rows + matmul.groups * tuning.expert_half_rows
        if runs.has_fp8 and not matmul.is_router:
            is_fp8 = runs.is_fp8 * habits.fp8_experts if matmul.is_routed else runs.is_fp8
            speedup = speedup * np.where(is_fp8, self._fp8_speedup, 1)
            # Transformer Engine caches the cast weights.
            weights = 2 * runs.local_weights(matmul.weights) * (1 - habits.fp8_activations)
            cast_s = is_fp8 * (rows * (matmul.inputs + outputs) + weights) * self._cast_s
            casts = {"elementwise": (cast_s, cast_s)}
        if is_present(runs.frozen_bytes):
            cast_s = self._dequantizing_s(matmul, rows) + casts.get("elementwise", (0.0,))[0]
            casts = {"elementwise": (cast_s, cast_s)}
        if not matmul.is_router:
            speedup = speedup / self._misalignment(matmul.inputs, outputs)
        term = "experts" if matmul.is_routed or matmul.is_router else "matmul"
        forward_s, backward_s = self.linear_s(padded, matmul.inputs, outputs, matmul.is_trained, speedup)
        if is_present(matmul.passes_gradient - 1):
            backward_s = matmul.is_trained * forward_s
        return {term: (forward_s, backward_s)} | casts

    def _dequantizing_s(self, matmul: Matmul, rows: Values) -> Values:
        """The time to convert frozen weights, such as quantized ones, to the model's dtype in each pass."""
        runs, size = self._runs, self._runs.frozen_bytes
        weights = runs.local_weights(matmul.weights) * (size + runs.dtype_bytes)
        activations = (size == 1) * _INT8_PASSES * rows * (matmul.inputs + matmul.outputs) * runs.dtype_bytes
        return (size > 0) * (size != runs.dtype_bytes) * (weights + activations) * self.seconds_per_byte

    def _adapter_s(self, adapter: Adapter) -> Pair:
        moved = adapter.rows * (_ADAPTER_PASSES[0] * adapter.inputs + _ADAPTER_PASSES[1] * adapter.outputs)
        fusion = 1 - (1 - _COMPILED_SHARE) * self._runs.is_compiled
        moving_s, multiplying_s = moved * fusion * self._seconds_per_element, adapter.flops * self.seconds_per_flop
        return moving_s + multiplying_s, moving_s + 2 * multiplying_s

    def _elementwise_s(self, kernel: Elementwise) -> Pair:
        elements = kernel.elements * self._busiest_load if kernel.is_routed else kernel.elements
        fusion = self.layer_fusion if kernel.spans_modules else self.fusion
        pass_s = elements * (fusion * (self._seconds_per_element * self._runs.habits.elementwise_passes))
        return kernel.passes[0] * pass_s, kernel.passes[1] * pass_s

    def _attention_s(self, kernel: AttentionKernel) -> Pair:
        runs, tuning, seq_len = self._runs, self._tuning, kernel.seq_len
        # A window of w sees as many pairs as a causal mask does on a sequence of 2w - w^2 / seq_len.
        keys = kernel.window * (2 - kernel.window / kernel.span)
        uses_flash2 = runs.habits.uses_flash2 * (1 - runs.has_kernel) + runs.is_flash2
        speed = runs.habits.attention_speed * (1 + uses_flash2 * (tuning.flash2_efficiency - 1))
        rate = self._machine.peak_flops * tuning.attention_efficiency * speed
        if not self._machine.is_cpu:
            rate = rate * kernel.head_dim / (np.ceil(kernel.head_dim / _HEAD_STEP) * _HEAD_STEP)
        flash = kernel.flops_per_key * (
            (keys + _ATTENTION_HALF_KEYS) * (1 - kernel.is_causal / 2) * kernel.effort / rate
        )
        if not np.any(kernel.makes_scores):
            return flash, _FLASH_BACKWARD * flash
        products = (
            kernel.flops_per_key * seq_len * self.seconds_per_flop * (1 + tuning.matmul_half_depth / kernel.head_dim)
        )
        products = products * self._misalignment(kernel.head_dim)
        score_bytes = kernel.queries * seq_len * kernel.heads * runs.dtype_bytes
        score_s = score_bytes / (self._machine.memory_bandwidth * tuning.score_efficiency)
        return (
            np.where(kernel.makes_scores, products + _SCORE_PASSES[0] * score_s, flash),
            np.where(kernel.makes_scores, 2 * products + _SCORE_PASSES[1] * score_s, _FLASH_BACKWARD * flash),
        )

    def _scan(self, scan: Scan) -> dict[str, Pair]:
        """A scan's multiplies are small, and do not overlap with its passes over memory, so the two times add up."""
        rate = self._machine.peak_flops * self._tuning.attention_efficiency * _SCAN_SHARE
        forward_s = scan.executed / rate + scan.moved * self._seconds_per_element
        found = {"attention": (forward_s, _FLASH_BACKWARD * scan.has_backward * forward_s)}
        if self._runs.has_cp and is_present(scan.exchanged):
            ranks, share = self.cp(), 1 - 1 / self._runs.cp
            way_s = 2 * ranks.latency_s + scan.exchanged * self._runs.dtype_bytes * share * ranks.link_seconds_per_byte
            found["context_parallel"] = way_s, way_s
        return found

    def _context_s(self, kernel: AttentionKernel, kernel_s: Pair) -> Pair:
        """What is left exposed of Ulysses' exchanges and of the keys and values that go round a ring."""
        runs, query, key = self._runs, kernel.query_width, kernel.key_width
        width_bytes = kernel.queries * runs.dtype_bytes
        near = np.minimum(self._near_cp, runs.ulysses)
        ulysses = group(self._machine, runs.ulysses, near)
        share = (runs.ulysses - 1) / runs.ulysses
        ulysses_s = 2 * ulysses.latency_s + 2 * (query + key) * width_bytes * share * ulysses.link_seconds_per_byte
        ring = runs.cp / runs.ulysses
        # Under a window nothing goes round: each of a rank's two pieces fetches the keys that it reaches, and waits.
        goes_round = kernel.window >= kernel.span
        reach = np.minimum(2 * kernel.window / kernel.span * ring / np.maximum(ring - 1, 1), 1)
        ring_s = group(self._machine, ring, np.minimum(self._near_cp / near, ring)).pass_s(
            2 * key * width_bytes * ring * reach
        )
        hidden = goes_round * (ring - 1) / ring * self._tuning.overlap_efficiency
        # The backward pass sends the blocks again, and their gradients in fp32.
        back_s = ring_s * (1 + goes_round * 4 / runs.dtype_bytes)
        # Every further block is one more kernel that starts slowly, and its result is added to those before.
        blocks = goes_round * (ring - 1) * (1 - runs.is_summa)
        starts = blocks * _ATTENTION_HALF_KEYS / (kernel.span + _ATTENTION_HALF_KEYS)
        merge_s = blocks * _MERGE_PASSES * width_bytes * self.seconds_per_byte
        split = starts * kernel_s[0] + merge_s * query, starts * kernel_s[1] + merge_s * (query + 2 * key)
        return (
            ulysses_s + split[0] + exposed(self._machine, ring_s, hidden * kernel_s[0]),
            ulysses_s + split[1] + exposed(self._machine, back_s, hidden * kernel_s[1]),
        )

    def _tensor_s(self, collectives: TensorCollectives) -> Pair:
        runs = self._runs
        # In FP8, the gathers are half as large.
        size = runs.dtype_bytes * (1 - runs.is_fp8 * runs.habits.fp8_activations / 4)
        one_s = self.tp.pass_s(collectives.elements * size)
        return 2 * one_s, (2 + runs.regathers) * one_s

    def _exchange(self, exchange: ExpertExchange) -> dict[str, Pair]:
        # A merging dispatcher sorts as it sends. The passes are those of both exchanges and both directions.
        passes = self._tuning.permute_passes * (1 - merged_share(self._runs) / 2) / 4
        sorting_s = exchange.rows * self._busiest_load * exchange.width * passes * self._seconds_per_element
        sending_s = exchange_s(exchange, self._runs, self._machine) * self._busiest_load
        return {"elementwise": (sorting_s, sorting_s), "expert_parallel": (sending_s, sending_s)}
