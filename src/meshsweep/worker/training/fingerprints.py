"""Each layer's activations and gradients, boiled down to two numbers that are the same under every layout."""

import contextlib
import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from meshsweep.files import write_atomic
from meshsweep.spec.run import Run
from meshsweep.spec.tables.csv_files import to_csv
from meshsweep.spec.tables.measurements import FINGERPRINT_COLUMNS, FINGERPRINTS_FILE
from meshsweep.worker.devices.collectives import from_every_rank
from meshsweep.worker.training.noise import uniform
from meshsweep.worker.training.trainer import Trainer

_PIECE = 2**20


class _Sums:
    """The sum of squares, and a projection on a fixed random direction, which also sees a value in a wrong place."""

    def __init__(self) -> None:
        self.totals: dict[tuple[str, str], torch.Tensor] = {}

    def add(self, key: tuple[str, str], values: torch.Tensor, places: torch.Tensor, copies: int) -> None:
        values, direction = values.detach().double(), uniform("direction", places).sub_(0.5).sign_()
        sums = torch.stack([values.square().sum(), (values * direction).sum()]) / copies
        self.totals[key] = self.totals.get(key, 0) + sums


def _see_activation(sums: _Sums, name: str, trainer: Trainer, run: Run, module: Any, inputs: Any, output: Any) -> None:
    x_bsd = output[0] if isinstance(output, tuple) else output
    positions_s = trainer.share.decoder_streamed_s if name.startswith("decoder") else trainer.share.streamed_s
    places_sd = positions_s[:, None] * x_bsd.shape[-1] + torch.arange(x_bsd.shape[-1], device=x_bsd.device)
    sums.add(("activation", name), x_bsd, places_sd, 1 if run.layout.sequence_parallel else run.layout.tp)


def _see_gradients(sums: _Sums, trainer: Trainer) -> None:
    for bucket in trainer.buckets:
        for weight in bucket.weights:
            span = bucket.spans[weight.name]
            stop = min(span.stop, bucket.own.stop)
            for start in range(max(span.start, bucket.own.start), stop, _PIECE):
                values = bucket.gradient[start - bucket.own.start : min(start + _PIECE, stop) - bucket.own.start]
                local = torch.arange(len(values), device=values.device) + start - span.start
                values = values / trainer.optimizer.loss_scale
                sums.add(("gradient", weight.name), values, weight.global_positions(local), bucket.copies)


def _order(key: tuple[str, str]) -> tuple[bool, int, str]:
    """The order of computing: activations from the first layer on, then gradients from the last."""
    kind, name = key
    unit, _, rest = name.partition(".")
    depth = int(rest.partition(".")[0]) if unit.endswith("layers") else 10**6 if unit == "head" else -1
    return kind == "gradient", -depth if kind == "gradient" else depth, name


@contextlib.contextmanager
def recording_fingerprints(trainer: Trainer, run: Run) -> Iterator[None]:
    """Wraps the computing of one batch's gradients, and then writes its fingerprints."""
    sums = _Sums()
    hooks = [
        unit.register_forward_hook(functools.partial(_see_activation, sums, name, trainer, run))
        for stage in trainer.stages
        for name, unit in stage.model.units().items()
        if name == "embedding" or "layers." in name
    ]
    yield
    for hook in hooks:
        hook.remove()
    _see_gradients(sums, trainer)
    local = [[*key, total.tolist()] for key, total in sums.totals.items()]
    ranks = [{(kind, name): total for kind, name, total in rank} for rank in from_every_rank(local)]
    rows = []
    for key in sorted({key for rank in ranks for key in rank}, key=_order):
        square, projection = map(sum, zip(*(rank[key] for rank in ranks if key in rank), strict=True))
        rows.append({"kind": key[0], "layer": key[1], "norm": square**0.5, "projection": projection})
    if dist.get_rank() == 0:
        write_atomic(Path(FINGERPRINTS_FILE), to_csv(rows, list(FINGERPRINT_COLUMNS)))
