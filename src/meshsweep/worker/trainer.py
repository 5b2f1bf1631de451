"""One rank's part of a model, and the step that trains it."""

import torch
from torch.profiler import record_function

from meshsweep.spec.job import Training
from meshsweep.worker.data import token_batch
from meshsweep.worker.device import TORCH_DTYPES
from meshsweep.worker.models.llama import Llama
from meshsweep.worker.optimizer import Optimizer
from meshsweep.worker.parallel.data import Bucket, group_into_buckets
from meshsweep.worker.parallel.loss import summed_cross_entropy
from meshsweep.worker.parallel.mesh import build_mesh
from meshsweep.worker.parallel.pipeline import accumulating_passes, pipelined_passes
from meshsweep.worker.parallel.recompute import apply_full_recompute
from meshsweep.worker.parallel.tensor import apply_tensor_parallel
from meshsweep.worker.parallel.weights import weights_of


class Trainer:
    def __init__(self, training: Training, device: torch.device) -> None:
        self._training = training
        self._device = device
        run, layout, dtype = training.run, training.run.layout, TORCH_DTYPES[training.run.dtype]
        self.mesh = build_mesh(layout, device.type)

        layers = run.stage_layers()[self.mesh.pp.get_local_rank()]
        self.model = Llama(run.shape, run.seq_len, layers, device, dtype)
        if layout.tp > 1:
            apply_tensor_parallel(self.model, self.mesh.tp, layout.sequence_parallel)
        if layout.recompute == "full":
            apply_full_recompute(self.model)
        self.weights = weights_of(self.model)
        self.buckets = [
            Bucket(weights, layout, self.mesh, device, dtype, training.seed)
            for weights in group_into_buckets(self.weights)
        ]
        self._optimizer = Optimizer(self.buckets, training)
        if layout.pp > 1:
            self._passes = pipelined_passes(self.model, run, self._loss, self.mesh, device, dtype)
        else:
            self._passes = accumulating_passes(self.model, run, self._loss)

    def _loss(self, logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        # A share of the global batch's mean, so that gradients need only be summed.
        return summed_cross_entropy(logits, targets, self.mesh.tp) / self._training.run.tokens_per_step

    def batch(self, step: int) -> tuple[torch.Tensor, torch.Tensor]:
        return token_batch(self._training, step, self.mesh.dp.get_local_rank(), self._device)

    def compute_gradients(self, inputs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        """Gives this rank's share of the loss; the shares of all ranks add up to it."""
        losses = self._passes(inputs, targets)
        with record_function("reduce_gradients"):
            for bucket in self.buckets:
                bucket.finish_reducing()
        return torch.stack(losses).sum() / self.mesh.tp.size() if losses else torch.zeros((), device=self._device)

    def update(self) -> torch.Tensor:
        """Gives the gradient norm."""
        with record_function("optimizer"):
            return self._optimizer.step()

    def step(self, inputs: torch.Tensor, targets: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        with record_function("train_step"):
            return self.compute_gradients(inputs, targets), self.update()
