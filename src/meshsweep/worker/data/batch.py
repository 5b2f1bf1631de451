"""One replica's part of a step's batch. It is made before the step's clock starts."""

import math
import random
from pathlib import Path
from typing import NamedTuple

import torch

from meshsweep.spec.job import Training
from meshsweep.worker.data.sources import Cifar, Generated, Images, TokenFile, Tokens
from meshsweep.worker.training.share import Share


class Batch(NamedTuple):
    inputs: tuple[torch.Tensor, ...]
    targets: torch.Tensor
    samples: list[int]


class Batches:
    def __init__(self, training: Training, share: Share, replica: int, dtype: torch.dtype) -> None:
        self._run, self._seed, self._share, self._replica, self._dtype = (
            training.run,
            training.seed,
            share,
            replica,
            dtype,
        )
        data = training.data
        self._tokens: Tokens = (
            TokenFile(training, Path(data.tokens), data.token_bytes) if data.tokens else Generated(training)
        )
        self._images: Images = Cifar(training, Path(data.cifar10)) if data.cifar10 else Generated(training)

    def _sample(self, place: int) -> int:
        """The sample at this place in the stream. Each epoch is shuffled by a random stride, which needs no table."""
        count = (self._images if self._share.reads_images else self._tokens).count
        if count is None:
            return place
        epoch, index = divmod(place, count)
        draw = random.Random(f"{self._seed}:{epoch}")
        stride = next(stride for stride in iter(lambda: draw.randint(1, count), 0) if math.gcd(stride, count) == 1)
        return (draw.randrange(count) + index * stride) % count

    def for_step(self, step: int) -> Batch:
        run, share = self._run, self._share
        size = run.layout.global_batch_size // run.layout.dp
        first = (step - 1) * run.layout.global_batch_size + self._replica * size
        samples = [self._sample(place) for place in range(first, first + size)]
        samples_b = share.attended_s.new_tensor(samples)
        if share.reads_images:
            patches_s = (share.streamed_s - int(run.shape.pooling == "class_token")).clamp_(min=0)
            patches = samples_b.new_empty(size, len(patches_s), run.shape.patch_values, dtype=self._dtype)
            for index, sample in enumerate(samples):
                patches[index] = self._images.patches(sample, patches_s)
            return Batch((patches,), self._images.labels(samples_b), samples)
        # A decoder goes on where its encoder's text ends.
        positions = [share.attended_s, *([share.decoded_s + run.seq_len] if run.decoder_seq_len else [])]
        *inputs, targets = (self._read(samples_b, each) for each in (*positions, positions[-1] + 1))
        return Batch(tuple(inputs), targets, samples)

    def _read(self, samples_b: torch.Tensor, positions_s: torch.Tensor) -> torch.Tensor:
        # In pieces, so that the temporaries never set the peak of memory.
        pieces = samples_b.split(max(self._run.layout.micro_batch_size, len(samples_b) // 8))
        return torch.cat([self._tokens.read(piece, positions_s) for piece in pieces])
