"""Small training runs, and what they computed."""

from dataclasses import replace

import torch
import torch.distributed as dist

from meshsweep.spec.families import PRESETS
from meshsweep.spec.job import Training
from meshsweep.spec.layout import Layout
from meshsweep.spec.run import Run
from meshsweep.worker.parallel.mesh import Mesh
from meshsweep.worker.trainer import Trainer

SAMPLES = 8
# No length divides by 2, so that every split of a sequence or a vocabulary is uneven.
MODELS = {
    "llama": {**vars(PRESETS["llama-tiny"]), "num_hidden_layers": 5, "vocab_size": 127, "seq_len": 23},
    "llama-tied": {**vars(PRESETS["llama-tiny-tied"]), "seq_len": 23},
    "gpt": {**vars(PRESETS["gpt-tiny"]), "vocab_size": 127, "seq_len": 23},
    "t5": {**vars(PRESETS["t5-tiny"]), "num_decoder_layers": 3, "seq_len": 23, "decoder_seq_len": 13},
    "vit": vars(PRESETS["vit-nano"]),
    "vit-3d": {
        **vars(PRESETS["vit-nano-3d"]),
        "image_size": 12,
        "patch_size": 4,
        "pooling": "mean",
        "positions": "sinusoidal",
    },
}


def make_run(model, dtype="fp32", **layout):
    layout = replace(Layout(micro_batch_size=1), **layout)
    count = SAMPLES // (layout.dp * layout.micro_batch_size)
    run = Run.from_row({**MODELS[model], "dtype": dtype, "experiment": "test"})
    return run.with_layout(replace(layout, batch_accumulation_per_replica=count).collapsed())


def build(device, run, **settings):
    return Trainer(
        Training(run, 3, 1, learning_rate=1e-2 if run.dtype == "fp32" else 1e-4, **settings),
        Mesh(run, device.torch_device.type),
        device.torch_device,
    )


def own_gradients(trainer):
    """For each weight: the size of the whole, and the places and values of this rank's part of its gradient."""
    parts = []
    for bucket in trainer.buckets:
        for weight in bucket.weights:
            span = bucket.spans[weight.name]
            start, stop = max(span.start, bucket.own.start), min(span.stop, bucket.own.stop)
            if start < stop:
                values = (
                    bucket.gradient[start - bucket.own.start : stop - bucket.own.start] / trainer.optimizer.loss_scale
                )
                places = weight.global_positions(torch.arange(start, stop) - span.start)
                parts.append((weight.name, weight.template.numel(), places, values.cpu()))
    return parts


def train(device, run, steps=3):
    """The first step's gradients, and every step's loss and gradient norm."""
    trainer, history = build(device, run), []
    for step in range(1, steps + 1):
        loss = trainer.compute_gradients(trainer.batches.for_step(step))
        if step == 1:
            gradients = own_gradients(trainer)
        dist.all_reduce(loss)
        history.append((loss.item(), trainer.update().item()))
    return gradients, history
