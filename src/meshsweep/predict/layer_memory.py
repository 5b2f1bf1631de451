"""The activations of one layer and one micro-batch, as rules over its operations."""

import functools
from typing import NamedTuple

import numpy as np

from meshsweep.predict.experts import unevenness
from meshsweep.predict.recomputation import checkpoint_by_operation, has_modules, repeated_by_name
from meshsweep.predict.runs import Runs
from meshsweep.spec.models.operations import Adapter, Elementwise, Matmul, Operation, Values, is_present


class LayerBytes(NamedTuple):
    kept: Values  # for its backward pass
    working: Values  # what more it holds at the peak of that pass
    deferred: Values  # what a zero-bubble schedule keeps for the weights' pass, less `kept`
    freed: Values  # what a checkpoint of the whole layer takes off `kept`, and brings back in its backward pass


class LayerMemory:
    def __init__(self, runs: Runs, is_cpu: bool) -> None:
        self._runs, self._operations = runs, runs.operations(is_cpu)
        self._is_any_selective = bool(np.any(runs.is_selective))
        self._has_modules = has_modules(runs, self._operations) if self._is_any_selective else 0.0
        self._is_plain_torch = bool(np.any(runs.habits.plain_norms) or np.any(runs.is_autocast))

    @functools.cached_property
    def _fullest_load(self) -> Values:
        """The rows on the rank whose experts get most, over the mean."""
        return 1 + self._runs.habits.imbalance_memory * unevenness(self._runs)

    def kept_and_dropped(self, part: list[Operation]) -> list[tuple[Values, Values]]:
        """For each operation: the elements that it keeps, and those that selective recomputation makes again."""
        shares = repeated_by_name(part, self._runs, self._has_modules) if self._is_any_selective else [0.0] * len(part)
        return list(map(self._kept_and_dropped, part, shares))

    def _kept_and_dropped(self, operation: Operation, repeated: Values) -> tuple[Values, Values]:
        runs, habits = self._runs, self._runs.habits
        kept, dropped = operation.kept, 0.0
        if runs.has_fp8 and is_present(operation.matmul_input):
            in_fp8 = runs.is_fp8 * habits.fp8_activations * (habits.fp8_experts if operation.is_routed else 1)
            kept = kept - in_fp8 * operation.matmul_input / 2
        if is_present(repeated) and is_present(kept):
            dropped = runs.is_selective * repeated * kept
            kept = kept - dropped
        kept = kept + operation.always_kept if is_present(operation.always_kept) else kept
        if self._is_plain_torch:
            kept = kept + self._copies(operation)
        return (kept * self._fullest_load, dropped * self._fullest_load) if operation.is_routed else (kept, dropped)

    def _copies(self, operation: Operation) -> Values:
        """What unfused norms and autocast keep beyond a fused kernel's needs."""
        runs, fp32 = self._runs, 4 / self._runs.dtype_bytes
        is_eager, is_trained = 1 - runs.is_compiled, 1 - runs.is_lora
        # Each projection that is trained casts its input for itself.
        if isinstance(operation, Adapter):
            return is_eager * runs.is_autocast * operation.rows * operation.inputs * (1 - 1 / operation.projections)
        if isinstance(operation, Matmul) and not operation.is_routed:
            casts = is_eager * runs.is_autocast * is_trained * (len(operation.pieces) - 1)
            return casts * operation.rows * operation.inputs
        if not (isinstance(operation, Elementwise) and operation.is_norm):
            return 0.0
        width = 1 + runs.is_autocast * is_trained * (operation.name == "norm") * (fp32 - 1)
        is_plain = runs.habits.plain_norms * is_eager * (1 - runs.is_fused_with_loss)
        # The input in fp32, and its normalized copy for the weight's gradient.
        return operation.elements * (is_plain * (fp32 - 1 + is_trained * width) + (1 - is_plain) * (width - 1))

    def _working(self, operation: Operation) -> Values:
        runs = self._runs
        if operation.is_routed:
            return operation.working * self._fullest_load
        fresh = runs.habits.fresh_gradients * (1 - runs.is_lora)
        return operation.working + fresh * operation.weights.split / runs.weight_parts

    def _deferred(self, operations: list[Operation], kept: Values, stream: Values) -> Values:
        """Autograd also keeps each multiply's gradient. A trainer with its own multiplies keeps only their operands."""
        if not np.any(self._runs.is_zero_bubble):
            return 0.0
        multiplies = [each for each in operations if isinstance(each, Matmul) and not each.is_router]
        gradients, inputs = (
            sum(each.rows * getattr(each, side) for each in multiplies) for side in ("outputs", "inputs")
        )
        return np.where(self._runs.habits.fresh_gradients, gradients + 2 * stream, gradients + inputs - kept)

    def layer(self, kind: str) -> LayerBytes:
        runs, habits, parts = self._runs, self._runs.habits, self._operations[kind]
        operations = [operation for part in parts for operation in part]
        stream = runs.load(runs.layers[kind].block, False).own_tokens * runs.hidden * runs.streams
        kept: Values = 0.0
        peak: Values = -np.inf
        # The backward pass frees the later parts' tensors before it comes to an earlier part.
        for part in reversed(parts):
            own, dropped = (
                sum(filter(is_present, column)) for column in zip(*self.kept_and_dropped(part), strict=True)
            )
            needs = [self._working(each) for each in part if is_present(each.working)]
            working = functools.reduce(np.maximum, needs or [0.0])
            peak, kept = np.maximum(peak, working + dropped - kept), kept + own
        dropped = 0.0
        if self._is_any_selective and np.any(habits.selective_by_operation):
            saved = stream + checkpoint_by_operation(operations, runs)[1]
            dropped = runs.is_selective * habits.selective_by_operation * np.maximum(kept - saved, 0)
        # Under autocast, the stream between the layers is in fp32.
        freed = kept - stream * (1 + runs.is_autocast * (1 - runs.is_lora))
        deferred = self._deferred(operations, kept - dropped - runs.is_full * freed, stream)
        # A graph copies its input into a buffer of its own, and lends its working memory to nothing outside its pool.
        kept, peak = kept + runs.is_graphed * stream, peak * (1 + runs.is_graphed)
        counts = kept - dropped, stream + peak + dropped, deferred, freed
        return LayerBytes(*(count * (runs.dtype_bytes * habits.activation_scale) for count in counts))
