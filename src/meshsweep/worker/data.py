"""Generated training data. Sample n is the same under every layout."""

import torch

from meshsweep.spec.job import Training
from meshsweep.worker.noise import uniform


def token_batch(training: Training, step: int, replica: int, device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
    """One replica's inputs and next-token targets for a step, each [samples, sequence]."""
    run = training.run
    samples = run.layout.global_batch_size // run.layout.dp
    first_sample = (step - 1) * run.layout.global_batch_size + replica * samples
    length = run.seq_len + 1
    positions = torch.arange(first_sample * length, (first_sample + samples) * length, device=device)
    # Squaring makes low tokens common, which gives the model something to learn.
    draws = uniform(f"{training.seed}:tokens", positions).square_()
    tokens = (draws * run.shape.vocab_size).long().clamp_(max=run.shape.vocab_size - 1).view(samples, length)
    return tokens[:, :-1].contiguous(), tokens[:, 1:].contiguous()
