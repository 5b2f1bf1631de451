"""The time of one micro-batch in one layer, the embedding and the head."""

from collections.abc import Mapping

import numpy as np

from meshsweep.predict.layer_memory import LayerMemory
from meshsweep.predict.machine import Machine
from meshsweep.predict.network import exposed
from meshsweep.predict.operation_time import OperationTimes, Pair
from meshsweep.predict.recomputation import checkpoint_by_operation, has_modules, repeated_by_name
from meshsweep.predict.runs import Runs
from meshsweep.spec.models.operations import Matmul, Operation, Values, is_present

# Bytes moved for each logit by a loss in fp32, and by a fused one.
_LOGIT_BYTES, _FUSED_LOGIT_BYTES = 40, 16
# The softmax, two maxima and the gradient read or write each logit this often, where they stay in the model's dtype.
_LOGIT_PASSES = 7
# What CUDA graphs leave of the host's work. Dispatch and the experts stay outside them, since their shapes vary.
_GRAPHED_LAYER, _GRAPHED_EXPERTS = 0.25, 0.6


class LayerTimes(OperationTimes):
    def __init__(self, runs: Runs, machine: Machine, near: Mapping[str, Values]) -> None:
        super().__init__(runs, machine, near)
        self._operations = runs.operations(machine.is_cpu)
        layers = sum(each.count for each in runs.layers.values())
        self._recomputed = runs.recomputed_share(layers / (runs.pp * runs.virtual))

    def _exposed_tensor_s(self, sent: Pair, matmul: Pair) -> Pair:
        """What the layer's multiplies do not hide of its tensor-parallel transfers."""
        runs = self._runs
        can_hide_s = (2 * runs.habits.tp_overlap + runs.regathers) * sent[0] / 2
        forward, backward = sent[0], sent[1] - np.minimum(can_hide_s, matmul[1] / 2)
        if not np.any(runs.is_tp_overlapped):
            return forward, backward
        # CPU ranks have no spare core for a transfer.
        share = runs.is_tp_overlapped * runs.habits.tp_overlap_gain * (not self._machine.is_cpu)
        return forward - share * np.minimum(forward, matmul[0]), backward - share * np.minimum(backward, matmul[1])

    def _exposed_dispatch_s(self, pairs: Mapping[str, Pair]) -> Values:
        """The time of the experts' transfers that no compute hides, in each pass."""
        runs, sending_s = self._runs, pairs["expert_parallel"][0]
        hidden_s = runs.habits.overlaps_dispatch * np.minimum(sending_s, sum(pairs["experts"]) / 2)
        if not is_present(is_overlapped := runs.or_unsaid(runs.is_ep_overlapped)):
            return sending_s - hidden_s
        # One micro-batch's forward pass is paired with another's backward pass, except in a step's first and last.
        # Compute that already hides the transfers of tp or cp hides no more.
        free = {"experts": 1, "matmul": runs.tp == 1, "attention": runs.cp == 1}
        busy_s = sum(sum(pairs[term]) * is_free for term, is_free in free.items() if term in pairs) / 2
        share = is_overlapped * runs.habits.ep_overlap_gain * (1 - 1 / runs.micro_batches)
        return sending_s - np.maximum(hidden_s, share * (sending_s - exposed(self._machine, sending_s, busy_s)))

    def _summa_s(self, operations: list[Operation], matmul: Pair) -> Pair:
        """SUMMA broadcasts each product's input along one axis and its weight along the other, panel by panel."""
        runs, multiplies = self._runs, [each for each in operations if isinstance(each, Matmul) and not each.is_routed]
        inputs = sum(each.rows * each.inputs * (runs.tp if each.is_summed else 1) for each in multiplies)
        weights = sum(each.weights.split for each in multiplies) / runs.tp
        panels_s = self.tp.pass_s(inputs * runs.dtype_bytes) + self.cp().pass_s(weights * runs.dtype_bytes)
        first_s = panels_s / np.maximum(16, np.maximum(runs.tp, runs.cp))
        return np.maximum(panels_s - matmul[0], first_s), np.maximum(2 * panels_s - matmul[1], 2 * first_s)

    def selective_shares(self, kind: str) -> list[Values]:
        """How much of each of a layer's operations `recompute: selective` repeats."""
        runs, modules, parts = self._runs, has_modules(self._runs, self._operations), self._operations[kind]
        shares = [share for part in parts for share in repeated_by_name(part, runs, modules)]
        if not np.any(by_operation := runs.habits.selective_by_operation):
            return shares
        others = checkpoint_by_operation([operation for part in parts for operation in part], runs)[0]
        return [np.maximum(own, by_operation * other) for own, other in zip(shares, others, strict=True)]

    def _selective_s(self, kind: str, times: list[dict[str, Pair]], shown: Values) -> Values:
        """The forward passes that are repeated. `shown` is the share of tensor-parallel transfers that shows."""
        shares = self.selective_shares(kind)
        return sum(
            share * forward * (shown if term == "tensor_parallel" else 1)
            for share, pairs in zip(shares, times, strict=True)
            if is_present(share)
            for term, (forward, _) in pairs.items()
            if term != "context_parallel"
        )

    def _host_s(self, kind: str, device_s: Values) -> Values:
        runs, tuning, habits, block = self._runs, self._tuning, self._runs.habits, self._runs.layers[kind].block
        drift_us = (runs.pp > 1) * runs.tp * (tuning.pipelined_tp_us * habits.pipelined_tp_drift)
        host_us = tuning.host_layer_us * self.layer_fusion + (runs.tp > 1) * (tuning.host_tp_us + drift_us)
        is_graphed = runs.or_unsaid(runs.is_graphed)
        host_us = host_us * (1 - is_graphed * (1 - _GRAPHED_LAYER))
        host_us = host_us + block.has_experts * tuning.host_expert_us * (1 - is_graphed * (1 - _GRAPHED_EXPERTS))
        # These figures are for a layer of two parts.
        host_s = host_us * (1 + self._recomputed / 3) * (len(block.parts) / 2e6 / habits.host_speed)
        # A GPU works while the host issues the next kernels, so the slower of the two sets the pace.
        return host_s if self._machine.is_cpu else np.sqrt(np.sqrt((device_s**2) ** 2 + (host_s**2) ** 2)) - device_s

    def layer(self, kind: str) -> dict[str, Values]:
        """Seconds by term, for both passes."""
        runs, habits = self._runs, self._runs.habits
        operations = [operation for part in self._operations[kind] for operation in part]
        times = list(map(self.of, operations))
        pairs: dict[str, Pair] = {}
        for term, pair in (entry for own in times for entry in own.items()):
            pairs[term] = (pairs[term][0] + pair[0], pairs[term][1] + pair[1]) if term in pairs else pair
        # A layer with only experts has neither of these.
        sent = pairs.setdefault("tensor_parallel", (0.0, 0.0))
        pairs.setdefault("matmul", (0.0, 0.0))
        if runs.is_summa:
            pairs["tensor_parallel"] = self._summa_s(operations, pairs["matmul"])
        else:
            pairs["tensor_parallel"] = self._exposed_tensor_s(sent, pairs["matmul"])
        if "expert_parallel" in pairs:
            exposed_s = self._exposed_dispatch_s(pairs)
            pairs["expert_parallel"] = exposed_s, exposed_s

        terms = {name: forward + backward for name, (forward, backward) in pairs.items()}
        accumulated = runs.local_weights(runs.layers[kind].weights) * (
            habits.accumulation_bytes * runs.gradient_bytes / 4 * (1 - runs.is_lora)
        )
        terms["elementwise"] = terms["elementwise"] + accumulated * self.seconds_per_byte
        forward_s = sum(forward for forward, _ in pairs.values())
        terms["recompute"] = self._recomputed * forward_s
        if np.any(runs.is_selective):
            shown = pairs["tensor_parallel"][0] / np.maximum(sent[0], 1e-30)
            terms["recompute"] = terms["recompute"] + runs.is_selective * self._selective_s(kind, times, shown)
        device_s = sum(terms.values())
        if is_present(runs.offloads_activations):
            terms["offload"] = self._offload_s(kind, forward_s, device_s - forward_s)
        return terms | {"host": self._host_s(kind, device_s)}

    def _offload_s(self, kind: str, *passes_s: Values) -> Values:
        """A layer's activations go to the host in one pass, and come back in the other."""
        runs, layer = self._runs, LayerMemory(self._runs, self._machine.is_cpu).layer(kind)
        way_s = runs.offloads_activations * (layer.kept - self._recomputed * layer.freed) / self._machine.host_bandwidth
        return sum(way_s - runs.habits.overlaps_offload * np.minimum(way_s, pass_s) for pass_s in passes_s)

    def embedding_s(self) -> Values:
        runs = self._runs
        stream_bytes = runs.tokens * runs.hidden * runs.dtype_bytes
        # Without a fresh gradient of the whole table, only the tokens' own rows are added to.
        table_bytes = runs.local_weights(runs.embedding) * (runs.habits.accumulation_bytes + runs.dtype_bytes)
        moved_bytes = 4 * stream_bytes + runs.habits.fresh_gradients * (1 - runs.is_lora) * table_bytes
        patches_s = 4 * runs.tokens / runs.stream_parts * runs.patch_values * runs.hidden * self.seconds_per_flop
        return (
            moved_bytes * self.seconds_per_byte
            + patches_s
            + 2 * (runs.patch_values == 0) * self.tp.pass_s(stream_bytes)
        )

    def head_s(self) -> Values:
        runs = self._runs
        has_tokens = runs.patch_values == 0
        tokens, vocab = (
            np.where(has_tokens, runs.head_tokens, runs.samples),
            runs.vocab / np.where(has_tokens, runs.tp, 1),
        )
        logit_bytes = (_LOGIT_BYTES - (_LOGIT_BYTES - _FUSED_LOGIT_BYTES) * runs.is_fused_loss) * self.fusion
        logit_bytes = np.where(runs.habits.fp32_loss, logit_bytes, _LOGIT_PASSES * runs.dtype_bytes)
        is_trained = 1 - runs.is_lora
        summed_bytes = is_trained * runs.local_weights(runs.head) * runs.habits.accumulation_bytes
        moving_s = (tokens * vocab * logit_bytes + summed_bytes) * self.seconds_per_byte
        gather_s = 2 * has_tokens * self.tp.pass_s(tokens * runs.hidden * runs.dtype_bytes)
        return sum(self.linear_s(tokens, runs.hidden, vocab, is_trained)) + moving_s + gather_s
