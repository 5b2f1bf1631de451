"""One rank's part of a model, and the step that trains it."""

import torch
from torch.profiler import record_function

from meshsweep.spec.job import Training
from meshsweep.spec.run import Run
from meshsweep.worker.data.batch import Batch, Batches
from meshsweep.worker.devices.device import TORCH_DTYPES
from meshsweep.worker.models.transformer import Stretch
from meshsweep.worker.parallel.bucket import Replication
from meshsweep.worker.parallel.loss import CrossEntropy
from meshsweep.worker.parallel.mesh import Mesh
from meshsweep.worker.parallel.pipeline import accumulating_passes, pipelined_passes
from meshsweep.worker.parallel.ties import find_ties, holders
from meshsweep.worker.training.optimizer import Optimizer
from meshsweep.worker.training.share import Share
from meshsweep.worker.training.stage import Stage


def cross_entropy_for(run: Run, share: Share, mesh: Mesh) -> CrossEntropy:
    group = mesh.tp.get_group() if run.layout.tp > 1 and not share.reads_images else None
    return CrossEntropy(share.vocabulary.start, group, run.layout.compile)


class Trainer:
    def __init__(self, training: Training, mesh: Mesh, device: torch.device, draws_weights: bool = True) -> None:
        run, layout, dtype = training.run, training.run.layout, TORCH_DTYPES[training.run.dtype]
        self._device, self._gathers_once = device, layout.zero_stage in (1, 2)
        self.share = Share(run, mesh, device)
        self.batches = Batches(training, self.share, mesh.dp_rank, dtype)
        replication, seed = Replication(layout, mesh, device, dtype), training.seed if draws_weights else None
        self.stages = [
            Stage(run, Stretch.of(run.shape, layers), self.share, replication, seed, index, holders(run))
            for index, layers in enumerate(run.stage_layers())
            if index % layout.pp == mesh.pp_rank
        ]
        self.buckets = [bucket for stage in self.stages for bucket in stage.buckets]
        self.ties = find_ties(run, mesh, self.buckets)

        targets = layout.global_batch_size * (1 if self.share.reads_images else run.decoder_seq_len or run.seq_len)
        # Ranks that pool an image together all get its loss, and their gradients are summed.
        poolers = layout.cp * (layout.tp if layout.sequence_parallel else 1) if self.share.reads_images else 1
        self._loss_share = 1 / (targets * poolers)
        self._loss_copies = 1 if self.share.reads_images and layout.sequence_parallel else layout.tp
        self._cross_entropy = cross_entropy_for(run, self.share, mesh)
        self.optimizer = Optimizer(self.buckets, training, targets)
        self._run = run
        self._mixtures = {index: each for stage in self.stages for index, each in stage.model.mixtures().items()}
        loss_scale = self.optimizer.loss_scale
        for mixture in self._mixtures.values():
            mixture.sample_scale = lambda: loss_scale / layout.global_batch_size
        if layout.pp > 1:
            self._passes = pipelined_passes(self.stages, run, self._loss, mesh, device)
        else:
            self._passes = accumulating_passes(self.stages[0], run, self._loss)

    def _loss(self, output: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        # A share of the global batch's mean, so that gradients need only be summed.
        return self.stages[-1].loss(self._cross_entropy, output, targets, self.optimizer.loss_scale * self._loss_share)

    def start_gathers(self) -> None:
        """Under ZeRO 1 and 2, starts gathering the updated weights in the order of the forward pass."""
        for stage in self.stages if self._gathers_once else ():
            for bucket in reversed(stage.buckets):
                bucket.prefetch()

    def compute_gradients(self, batch: Batch) -> torch.Tensor:
        """Gives this rank's share of the loss; the shares of all ranks add up to it."""
        self.start_gathers()
        losses = self._passes(batch)
        with record_function("reduce_gradients"):
            for bucket in self.buckets:
                bucket.finish_reducing()
            for tie in self.ties:
                tie.sum_gradients()
        total = torch.stack(losses).sum() if losses else torch.zeros((), device=self._device)
        return total / (self.optimizer.loss_scale * self._loss_copies)

    def take_expert_loads(self) -> torch.Tensor:
        """This rank's rows for each layer and expert, since the last call."""
        shape = self._run.shape
        loads_le = torch.zeros(shape.num_hidden_layers, shape.num_experts, device=self._device)
        for index, mixture in self._mixtures.items():
            if mixture.load_e is not None:
                loads_le[index], mixture.load_e = mixture.load_e, None
        return loads_le

    def update(self) -> torch.Tensor:
        """Gives the gradient norm."""
        with record_function("optimizer"):
            return self.optimizer.step()

    def step(self, batch: Batch) -> tuple[torch.Tensor, torch.Tensor]:
        with record_function("train_step"):
            return self.compute_gradients(batch), self.update()
