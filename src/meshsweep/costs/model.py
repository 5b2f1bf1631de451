"""The cost model, its file and its queries."""

import functools
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from meshsweep.costs.surface import FRONTIER, OUTSIDE, STANDINGS, Surface
from meshsweep.errors import InputError
from meshsweep.files import MIB, write_atomic
from meshsweep.predict.layers import kinds_of
from meshsweep.spec.layer_grid import POINT_COLUMNS
from meshsweep.spec.models.blocks import named_blocks
from meshsweep.spec.models.counts import PRETRAINING
from meshsweep.spec.models.families import make_shape
from meshsweep.spec.models.operations import Values
from meshsweep.spec.models.shape import DTYPE_BYTES, Shape
from meshsweep.spec.records import FORMAT_VERSION, check_format
from meshsweep.spec.run import BUILT_IN_TRAINER, Row, Run
from meshsweep.text import read_text

_KIND = "meshsweep cost model"


def _key(part: str, tp: int, recompute: str) -> tuple[str, int, str]:
    """Only layers are recomputed."""
    return part, tp, recompute if part.endswith(("layer", "decoder")) else "none"


@dataclass(frozen=True)
class Costs:
    """An array each, with an element a query. Figures are NaN where memory runs out."""

    forward_ms: Values
    backward_ms: Values
    stored_mib: Values
    peak_mib: Values
    parameter_mib: Values
    code: Values

    @property
    def standing(self) -> Values:
        """`measured range`, `outside the measured range`, `at the out-of-memory frontier` or `out of memory`."""
        return STANDINGS[self.code]


@dataclass(frozen=True)
class CostModel:
    about: Mapping[str, Any]  # the model's name and shape, the settings, the device and the time that each tp took
    points: Sequence[Row]

    @staticmethod
    def load(path: Path | str) -> "CostModel":
        path = Path(path)
        try:
            plain = json.loads(read_text(path, limit_mib=64))
            if plain["kind"] != _KIND:
                raise KeyError("kind")
            check_format(plain, path)
            rows = [zip(plain["columns"], values, strict=True) for values in plain["points"]]
            model = CostModel(
                plain["about"],
                [{name: POINT_COLUMNS.get(name, str)(v) for name, v in row if v is not None} for row in rows],
            )
            model.shape, model._surfaces  # noqa: B018
        except (ValueError, KeyError, TypeError, RecursionError) as error:
            raise InputError(f"{path}: not a whole cost model ({type(error).__name__}: {error})") from None
        return model

    def save(self, path: Path) -> None:
        head = {"kind": _KIND, "format_version": FORMAT_VERSION, "about": self.about}
        points = ",\n".join(f"  {json.dumps([row.get(name) for name in POINT_COLUMNS])}" for row in self.points)
        tail = f',\n "columns": {json.dumps(list(POINT_COLUMNS))},\n "points": [\n{points}\n ]\n}}\n'
        write_atomic(path, json.dumps(head, indent=1).removesuffix("\n}") + tail)

    @functools.cached_property
    def shape(self) -> Shape:
        return make_shape(self.about["shape"])

    @functools.cached_property
    def _surfaces(self) -> dict[tuple[str, int, str], Surface]:
        groups: dict[tuple[str, int, str], list[Row]] = {}
        for row in self.points:
            groups.setdefault((row["part"], row["tp"], row["recompute"]), []).append(row)
        return {key: Surface(rows) for key, rows in groups.items()}

    def part(
        self,
        part: str,
        micro_batch_size: ArrayLike,
        seq_len: ArrayLike,
        decoder_seq_len: ArrayLike | None = None,
        *,
        tp: int = 1,
        recompute: str = "none",
    ) -> Costs:
        """The costs of a `layer` (an encoder's, for T5), a layer of another kind, the `embedding` or the `head`."""
        key = _key(part, tp, recompute)
        if key not in self._surfaces:
            known = ", ".join(
                f"{name} at tp {degree} with recompute {kind}"
                for name, degree, kind in self._surfaces
                if name != "optimizer"
            )
            raise InputError(f"{part} was not measured at tp {tp} with recompute {key[2]}; there are: {known}")
        given = (micro_batch_size, seq_len, seq_len if decoder_seq_len is None else decoder_seq_len)
        sizes = np.broadcast_arrays(*(np.atleast_1d(np.asarray(size, float)) for size in given))
        if not all((size >= 1).all() and np.isfinite(size).all() for size in sizes):
            raise InputError("a micro-batch and a sequence length must be at least 1")
        surface = self._surfaces[key]
        found = {
            name: values.reshape(sizes[0].shape) for name, values in surface(*(size.ravel() for size in sizes)).items()
        }
        return Costs(code=found.pop("standing"), parameter_mib=np.full(sizes[0].shape, surface.parameter_mib), **found)

    def stage(self, parts: Mapping[str, int], *sizes: ArrayLike, tp: int = 1, recompute: str = "none") -> Costs:
        """The costs of parts in a row, such as `{"embedding": 1, "layer": 8}`. Its standing is the worst of theirs."""
        found = [(self.part(name, *sizes, tp=tp, recompute=recompute), count) for name, count in parts.items() if count]
        if not found:
            raise InputError("a stage needs at least one part")
        sums = {
            name: sum(getattr(costs, name) * count for costs, count in found)
            for name in ("forward_ms", "backward_ms", "stored_mib", "parameter_mib")
        }
        working_mib = np.max([costs.peak_mib - costs.stored_mib for costs, _ in found], 0)
        return Costs(
            **sums, peak_mib=sums["stored_mib"] + working_mib, code=np.max([costs.code for costs, _ in found], 0)
        )

    def _is_measured_alike(self, run: Run) -> bool:
        """Whether the run's layout and trainer are those of the benchmark, which spreads experts over tp."""
        layout, about = run.layout, self.about
        is_same_way = (run.dtype, layout.attention, layout.fp8) == (about["dtype"], about["attention"], "none")
        is_same_way &= layout.tp == 1 or (layout.tp_mode == about["tp_mode"] and not layout.tp_overlap)
        is_same_way &= (layout.recompute_layers, layout.offload, layout.mode) == (0, "none", PRETRAINING)
        if run.shape.num_experts:
            is_same_way &= (layout.ep, layout.expert_tp, layout.routing) == (layout.tp, 1, "balanced")
        return is_same_way and run.trainer == BUILT_IN_TRAINER and layout.cp == 1 and not layout.compile

    def _parts_for(self, shape: Shape) -> dict[str, str]:
        """From the predictor's name of each thing that a model has, to the measured part. Empty for another model."""
        # Depth, the order of layers and the size of an image change nothing about a layer.
        measured = {block: name for name, block in named_blocks(self.shape).items()}
        layers = {kind: measured.get(block, "") for kind, block in kinds_of(shape).items()}
        same = ("family", "vocab_size", "patch_size", "num_channels", "image_dims", "pooling", "positions")
        is_alike = all(layers.values()) and all(getattr(shape, name) == getattr(self.shape, name) for name in same)
        return layers | {name: name for name in ("embedding", "head", "optimizer")} if is_alike else {}

    def seconds(self, runs: Sequence[Run]) -> dict[str, Values]:
        """For the predictor: both passes of each part, and the update of one parameter; or else NaN."""
        found: dict[str, Values] = {}
        groups: dict[tuple[Shape, int, str], list[int]] = {}
        for index, run in enumerate(runs):
            if self._is_measured_alike(run):
                groups.setdefault((run.shape, run.layout.tp, run.layout.recompute), []).append(index)
        for (shape, tp, recompute), indices in groups.items():
            covered = [runs[index] for index in indices]
            sizes = np.array(
                [(run.layout.micro_batch_size, run.seq_len, run.decoder_seq_len or 1) for run in covered]
            ).T
            for name, part in self._parts_for(shape).items():
                if _key(part, tp, recompute) in self._surfaces:
                    costs = self.part(part, *sizes, tp=tp, recompute=recompute)
                    parameters = costs.parameter_mib * MIB / DTYPE_BYTES[covered[0].dtype] if part == "optimizer" else 1
                    is_usable = (costs.code != OUTSIDE) & (costs.code <= FRONTIER)
                    if part == "head":
                        is_usable &= np.array([run.layout.fused_loss == self.about["fused_loss"] for run in covered])
                    seconds = np.where(is_usable, (costs.forward_ms + costs.backward_ms) / 1e3 / parameters, np.nan)
                    found.setdefault(name, np.full(len(runs), np.nan))[indices] = seconds
        return found
