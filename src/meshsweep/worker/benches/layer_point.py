"""Timing one point of a layer benchmark, on one tensor-parallel group."""

import statistics
import time
from dataclasses import replace

import torch
import torch.distributed as dist

from meshsweep.files import MIB
from meshsweep.spec.job import Training
from meshsweep.spec.layer_grid import LayerGrid, Point
from meshsweep.spec.models.blocks import named_blocks
from meshsweep.spec.run import Row, Run
from meshsweep.spec.tables.measurements import spread
from meshsweep.worker.benches.timing import largest_over_ranks, over_ranks, own_time_s
from meshsweep.worker.devices.device import TORCH_DTYPES, Device
from meshsweep.worker.models.transformer import Stretch
from meshsweep.worker.parallel.bucket import Replication
from meshsweep.worker.parallel.mesh import Mesh
from meshsweep.worker.parallel.weights import INIT_STD
from meshsweep.worker.training.optimizer import Optimizer
from meshsweep.worker.training.share import Share
from meshsweep.worker.training.stage import Stage
from meshsweep.worker.training.trainer import cross_entropy_for

_SETTLE_S = 0.005
_MOST_ITERATIONS = 2000
_NEVER_REDUCED = 2**40


class Subject:
    """Some layers, the embedding or the head of the trainer's own model, with inputs for them."""

    def __init__(self, run: Run, point: Point, layers: int, mesh: Mesh, device: Device) -> None:
        kinds = named_blocks(run.shape)
        kind = kinds.get(point.part, kinds["layer"])
        shape = replace(
            run.shape,
            num_hidden_layers=layers + 1,
            num_decoder_layers=layers * bool(run.decoder_seq_len),
            num_dense_layers=(layers + 1) * (run.shape.num_experts > 0 and not kind.has_experts),
            sliding_window=kind.window,
            sliding_window_layers=0,
        )
        run = replace(run, shape=shape, layout=replace(run.layout, batch_accumulation_per_replica=_NEVER_REDUCED))
        indices = {"decoder": range(layers + 1, 2 * layers + 1), "embedding": range(0), "head": range(0)}
        stretch = Stretch(indices.get(point.part, range(layers)), point.part == "embedding", point.part == "head")
        share, dtype = Share(run, mesh, device.torch_device), TORCH_DTYPES[run.dtype]
        self.stage = Stage(run, stretch, share, Replication(run.layout, mesh, device.torch_device, dtype), seed=None)
        for bucket in self.stage.buckets:
            # A GPU multiplies zeros faster than real numbers.
            bucket.values.normal_(std=INIT_STD)
        self._part, self._model, self._loss = point.part, self.stage.model, cross_entropy_for(run, share, mesh)

        def like(example: torch.Tensor) -> torch.Tensor:
            made = torch.empty_like(example, device=device.torch_device, requires_grad=False)
            return (
                made.normal_().requires_grad_(example.requires_grad)
                if made.is_floating_point()
                else made.random_(shape.vocab_size)
            )

        self.inputs = [like(example) for example in self.stage.example_inputs()]
        self._targets = like(torch.empty(self.stage.example_outputs()[0].shape[:-1], dtype=torch.int64, device="meta"))
        self._scale = torch.ones((), device=device.torch_device)
        self.optimizer = (
            Optimizer(self.stage.buckets, Training(run, 1, 0), 1, spans_ranks=False)
            if point.part == "optimizer"
            else None
        )

    def forward(self) -> torch.Tensor:
        model, (first, *rest) = self._model, self.inputs
        if self.optimizer:
            return self.optimizer.step()
        if model.embedding:
            return model.embedding(first)[0]
        if model.head:
            return self.stage.loss(self._loss, model.head(self.inputs[-1]), self._targets, self._scale)
        x_bsd, memory_bsd = (rest[0], first) if self._part == "decoder" else (first, None)
        relative = model.decoder_bias or model.encoder_bias
        bias = relative() if relative else None
        for block in model.blocks():
            x_bsd = block(x_bsd, bias, memory_bsd)
        return x_bsd

    def backward(self, output: torch.Tensor) -> None:
        if output.requires_grad:
            output.backward(torch.ones_like(output))
        for tensor in self.inputs:
            tensor.grad = None


def measure_point(grid: LayerGrid, point: Point, layers: int, mesh: Mesh, device: Device) -> Row:
    """Times and memory are those of one layer. The peak includes what the layer stores."""
    run, group = grid.run_at(point), mesh.tp.get_group()

    def timed_pass() -> tuple[float, float]:
        forward_s, output = own_time_s(device, subject.forward)
        return forward_s, own_time_s(device, lambda: subject.backward(output))[0]

    with device.running_out_together(group), device.counting_memory():
        subject = Subject(run, point, layers, mesh, device)
        started = time.perf_counter()
        # A first pass allocates what lasts, such as a library's workspace.
        subject.backward(subject.forward())
        # gloo lets go of what it has sent only a moment later.
        time.sleep(_SETTLE_S)
        before = device.restart_peak()
        output = subject.forward()
        time.sleep(_SETTLE_S)
        stored = (device.live_memory_bytes() - before) / layers
        subject.backward(output)
        peak = device.peak_memory_bytes() - before - (layers - 1) * stored
        del output
    pass_s, stored, peak = largest_over_ranks(device, [sum(timed_pass()), stored, peak], group)
    count = max(grid.iterations, min(_MOST_ITERATIONS, int(grid.timed_s / pass_s)))
    # Times are means over the ranks. Ranks wait for each other in turn, so the passes' maxima would exceed the whole.
    shares_s = [time_s / point.tp for _ in range(count) for time_s in timed_pass()]
    times_s = over_ranks(device, shares_s, dist.ReduceOp.SUM, group)
    parameters = sum(weight.local_shape.numel() for bucket in subject.stage.buckets for weight in bucket.weights)
    row: Row = {"status": "completed", "layers": layers, "stored_mib": stored / MIB, "peak_mib": peak / MIB}
    for name, pass_times_s in (("forward", times_s[0::2]), ("backward", times_s[1::2])):
        row |= {f"{name}_ms": statistics.median(pass_times_s) * 1e3 / layers, f"{name}_spread": spread(pass_times_s)}
    row["parameter_mib"] = parameters * TORCH_DTYPES[run.dtype].itemsize / layers / MIB
    return row | {"measuring_s": time.perf_counter() - started}
