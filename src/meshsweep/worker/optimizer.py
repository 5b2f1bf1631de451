"""Gradient clipping and AdamW on fp32 master weights, with no wait for the device."""

from collections.abc import Sequence

import torch
import torch.distributed as dist

from meshsweep.spec.job import Training
from meshsweep.worker.parallel.data import Bucket

BETAS = (0.9, 0.95)
WEIGHT_DECAY = 0.1


class Optimizer:
    def __init__(self, buckets: Sequence[Bucket], training: Training) -> None:
        self._buckets = buckets
        self._grad_clip = training.grad_clip
        masters = [bucket.master for bucket in buckets]
        self._adamw = torch.optim.AdamW(masters, training.learning_rate, BETAS, weight_decay=WEIGHT_DECAY, fused=True)
        # AdamW would make its state after the first backward pass, and so hide it from that step's peak memory.
        for master in masters:
            self._adamw.state[master] = {
                "step": master.new_zeros(()),
                "exp_avg": torch.empty_like(master).zero_(),
                "exp_avg_sq": torch.empty_like(master).zero_(),
            }

    def step(self) -> torch.Tensor:
        """Gives the norm of the whole model's gradient, before clipping."""
        squares = []
        for bucket in self._buckets:
            assert bucket.master.grad is not None
            squares.append(torch.dot(bucket.master.grad, bucket.master.grad) / bucket.copies)
        square = torch.stack(squares).sum()
        if dist.get_world_size() > 1:
            dist.all_reduce(square)
        norm = square.sqrt()
        # The fused kernel divides gradients by this as it reads them, which is how GradScaler uses it.
        self._adamw.grad_scale = ((norm + 1e-6) / self._grad_clip).clamp(min=1.0)  # type: ignore[attr-defined]
        self._adamw.step()
        for transfer in [bucket.publish() for bucket in self._buckets]:
            if transfer:
                transfer.wait()
        return norm
