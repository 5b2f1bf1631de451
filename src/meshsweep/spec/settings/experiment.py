"""One experiment of a config: the axes to sweep, and how each run is measured."""

import re
import typing
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import (
    BeforeValidator,
    Field,
    PlainSerializer,
    PlainValidator,
    TypeAdapter,
    ValidationInfo,
    create_model,
    model_validator,
)

from meshsweep.errors import InputError
from meshsweep.spec.datasets import cifar_files, token_layout
from meshsweep.spec.job import Data, Training
from meshsweep.spec.layout import AXES, FREE_AXES, Axis
from meshsweep.spec.models.families import FAMILIES, columns_of
from meshsweep.spec.models.shape import LLAMA_OPTIONS, Dtype
from meshsweep.spec.records import from_plain, off_default
from meshsweep.spec.run import BUILT_IN_TRAINER, FINE_TUNING_TRAINER, Run
from meshsweep.spec.settings.model_source import InlineModel, Model, find_model, name_of
from meshsweep.spec.settings.strategies import Budget, GivenBudget, GivenLongest
from meshsweep.spec.settings.validation import TRUSTED_PATHS, ExistingPath, KeyProblem, Section, shown
from meshsweep.spec.settings.values import (
    Count,
    CountAxis,
    Counts,
    Index,
    OneOrMore,
    Positive,
    Several,
    choices_or_all,
    counts_or_all,
)

_LIFTED = ("seq_len", "decoder_seq_len", "dtype")
SHORTLIST = 200


def _find_model(given: Any, info: ValidationInfo) -> Model:
    try:
        return find_model(given, info.context or Path())
    except InputError as error:
        raise ValueError(str(error)) from None


def _parse_limit(given: Any) -> str:
    text = str(given).replace(" ", "") if isinstance(given, int | str) else ""
    if not re.fullmatch(r"0*[1-9]\d*|\d*:\d*", text):
        raise ValueError(f"expected a number of runs or a slice such as 10:20, not {shown(given)}")
    return text


def model_as_typed(model: Model) -> dict[str, Any]:
    columns = {column: getattr(model.shape, column) for column in columns_of(model.shape.family)}
    shape = {name: value for name, value in columns.items() if value or (value is False and name not in LLAMA_OPTIONS)}
    return {"name": model.name or None} | shape | off_default(model.constants)


ModelChoice = Annotated[
    Model,
    PlainValidator(_find_model, json_schema_input_type=str | InlineModel),
    PlainSerializer(model_as_typed),
]


class Profiler(Section):
    """What the PyTorch profiler records."""

    steps: Count | None = None
    """How many of the last steps are profiled. By default 2, or 1 in a run of under 6 steps."""
    ranks: OneOrMore[Index] = (0,)
    """The ranks that write a trace. Those that a run does not have are ignored."""


class DataSection(Section):
    """What the built-in trainer trains on. By default, generated tokens or images."""

    tokens: ExistingPath | None = None
    """A file of tokens: `.npy`, or raw little-endian integers. They are taken modulo the vocabulary size."""
    token_bytes: Literal[2, 4, 8] = 2
    """The size of one token in a raw file."""
    cifar10: ExistingPath | None = None
    """The folder of CIFAR-10, binary or Python version. Its images are scaled to `image_size`."""
    log_samples: bool = False
    """Writes the numbers of each step's samples to `samples.csv`."""

    @model_validator(mode="after")
    def _readable(self, info: ValidationInfo) -> "DataSection":
        if info.context is TRUSTED_PATHS:
            return self
        if self.tokens and self.cifar10:
            raise KeyProblem("cifar10", "tokens is given too; keep one of them")
        try:
            if self.tokens:
                token_layout(Path(self.tokens), self.token_bytes)
            if self.cifar10:
                cifar_files(Path(self.cifar10))
        except (ValueError, OSError) as error:
            raise KeyProblem("tokens" if self.tokens else "cifar10", str(error)) from None
        return self


def _as_switch(given: Any) -> Any:
    """A boolean for what spells one, since Snakemake's `--config` gives nested values as text. Else it is kept."""
    try:
        return TypeAdapter(bool).validate_python(given)
    except ValueError:
        return given


def _parse_profiler(given: Any) -> Any:
    given = _as_switch(given)
    return {} if given is True else None if given is False else given


def _switch_or(word: str) -> BeforeValidator:
    def parse(given: Any) -> Any:
        if (value := _as_switch(given)) not in (True, False, word):
            raise ValueError(f"expected true, false or {word}, not {shown(given)}")
        return value

    return BeforeValidator(parse)


def _is_true(given: Any) -> bool:
    """False for a value that is no boolean, which is refused later, when its key is validated."""
    return _as_switch(given) is True


class _Workload(Section):
    """What an experiment trains, and on how many GPUs."""

    model: OneOrMore[ModelChoice]
    """A preset, the path of a Hugging Face `config.json` or of its folder, `owner/name[@revision]`, or a shape."""
    trainer: str = BUILT_IN_TRAINER
    """`native`, `megatron`, `torchtitan`, `nanotron`, `command`, a plug-in's, or `transformers`, which LoRA gets."""
    trainer_options: dict[str, Any] = Field(default_factory=dict)
    """Settings of that trainer."""
    gpus: CountAxis | None = None
    """GPU counts. Without it they follow from `nnodes`, or from `dp`, `tp` and `pp`."""
    nnodes: CountAxis | None = None
    """Node counts to keep. Without `gpus`, each stands for that many whole nodes."""
    seq_len: CountAxis | None = None
    """Tokens in a sample; for T5, in its encoder. A ViT's follow from its image."""
    decoder_seq_len: CountAxis | None = None
    """Tokens in T5's decoder. By default, `seq_len`."""
    image_size: CountAxis | None = None
    """Replaces a ViT's image size."""
    patch_size: CountAxis | None = None
    """Replaces a ViT's patch size."""
    global_batch_tokens: CountAxis | None = None
    """Tokens in a step, over all replicas."""
    global_batch_size: CountAxis | None = None
    """Samples in a step, in place of `global_batch_tokens`."""
    vocab_size: CountAxis | None = None
    """Replaces the model's vocabulary size."""
    dtype: OneOrMore[Dtype] | None = None
    """By default `bf16` on a GPU and `fp32` on CPU."""


def _config_key(axis: Axis) -> tuple[Any, Any]:
    """The type and the default of an axis in a config."""
    if axis.kind is not int:
        return choices_or_all(axis.annotation), Field((axis.default,), description=axis.meaning)
    if axis.is_derived:
        return counts_or_all(1) | None, Field(None, description=axis.meaning)
    return counts_or_all(axis.default), Field(Counts((axis.default,)), description=axis.meaning)


def _one_value(axis: Axis) -> tuple[Any, None]:
    kind = axis.annotation if axis.kind is not int else Count if axis.default else Index
    return kind | None, None


if TYPE_CHECKING:
    _WithAxes = _Workload
    OneLayout = Section
else:
    OneLayout = create_model("OneLayout", __base__=Section, **{name: _one_value(AXES[name]) for name in AXES})
    _WithAxes = create_model("_WithAxes", __base__=_Workload, **{name: _config_key(AXES[name]) for name in AXES})


class Experiment(_WithAxes):
    """A set of runs."""

    tp_within_node: bool | None = None
    """Leaves out layouts whose TP group spans nodes. By default on, unless `tp` lists its values."""
    limit: Annotated[str, BeforeValidator(_parse_limit, json_schema_input_type=int | str)] | None = None
    """Keeps the first N runs, or the slice `a:b` (from 0, without b), in the order of `meshsweep plan`."""
    steps: Count = 10
    """Steps in a run, the warm-up and profiled ones included."""
    warmup_steps: Count | None = None
    """First steps that are not timed. By default a third of `steps`, from 1 to 3."""
    profiler: Annotated[Profiler | None, BeforeValidator(_parse_profiler, json_schema_input_type=bool | Profiler)] = (
        None
    )
    """`true`, or a mapping of the keys below."""
    data: DataSection = DataSection()
    """A mapping of the keys below."""
    seed: Index = 0
    """Fixes the weights and the data. With the built-in trainer they are the same under every layout."""
    learning_rate: Positive = 3e-4
    """AdamW's learning rate."""
    grad_clip: Positive = 1.0
    """The largest gradient norm."""
    search: Literal["exhaustive", "guided"] = "exhaustive"
    """`guided` runs only the layouts that could win, and learns from each."""
    budget: GivenBudget = Budget()
    """What a guided search may spend: runs for each model and GPU count, or a mapping of the keys below."""
    longest: GivenLongest = None
    """`seq_len`, `image_size` or `micro_batch_size`: finds the largest that fits. Or a mapping of the keys below."""
    train_tokens: Count | None = None
    """The tokens of the real training, for its days and GPU-hours at each GPU count."""
    deadline_days: Positive | None = None
    """With `train_tokens`, picks the cheapest GPU count that is done in time."""
    dry_run: Annotated[bool | Literal["device"], _switch_or("device")] = False
    """Makes a dry run of each run first, and skips those that cannot fit. `device` makes it a job on one GPU."""
    fallback: bool = True
    """After a run is out of device memory, tries the same global batch with less memory."""
    earlier_results: Several[ExistingPath] = ()
    """Whatever `meshsweep import` reads. Runs that these hold as completed or out of memory are not run again."""
    verify: Annotated[bool | Literal["layers"], _switch_or("layers")] = False
    """Compares each layout's losses and gradient norms with a reference's. `layers` also finds the first to differ."""

    all_axes: bool = False
    """Opens every axis that is not given, but those that change the numerics or the routing. It runs a `shortlist`."""
    shortlist: Annotated[Count, Field(le=2000)] = SHORTLIST
    """With `all_axes`: how many layouts are kept for each model and GPU count, of those predicted fastest."""
    first_layouts: Several[OneLayout] = ()
    """With `all_axes`: layouts to run first, each a mapping of axes that includes `dp` and the batch's two."""

    def given(self, axis: str) -> Any:
        """The `Counts` of a numeric axis or the choices of another, or None where planning chooses them."""
        return getattr(self, axis)

    @property
    def kept(self) -> slice:
        start, _, stop = (self.limit or "").rpartition(":")
        return slice(int(start or 0), int(stop) if stop else None)

    @property
    def _warmup_steps(self) -> int:
        return self.warmup_steps or min(3, max(1, self.steps // 3))

    @property
    def _profiled_steps(self) -> int:
        return (self.profiler.steps or (2 if self.steps >= 6 else 1)) if self.profiler else 0

    def training(self, run: Run) -> Training:
        ranks = sorted({rank for rank in self.profiler.ranks if rank < run.layout.gpus}) or [0] if self.profiler else []
        return Training(
            run=run,
            steps=self.steps,
            warmup_steps=self._warmup_steps,
            profiled_steps=self._profiled_steps,
            profiled_ranks=tuple(ranks),
            seed=self.seed,
            learning_rate=self.learning_rate,
            grad_clip=self.grad_clip,
            data=from_plain(Data, self.data.model_dump()),
            records_layers=self.verify == "layers",
            options=self.trainer_options or None,
        )

    @model_validator(mode="before")
    @classmethod
    def _lift_from_shapes(cls, given: Any) -> Any:
        """Moves the keys in `_LIFTED` from inline models up to the experiment, whose own values win."""
        models = given.get("model") if isinstance(given, dict) else None
        models = models if isinstance(models, list) else [models]
        if not any(isinstance(model, dict) and model.keys() & _LIFTED for model in models):
            return given
        lifted: dict[str, Any] = {}
        for key in (key for key in _LIFTED if key not in given):
            values = [model[key] for model in models if isinstance(model, dict) and model.get(key)]
            if any(value != values[0] for value in values):
                raise KeyProblem("model", f"the shapes differ in {key}; give each an experiment of its own")
            lifted |= {key: values[0]} if values else {}
        if all(isinstance(model, dict) and model.get("image_size") for model in models):
            lifted.pop("seq_len", None)
        shapes = [
            {k: entry[k] for k in entry if k not in _LIFTED} if isinstance(entry, dict) else entry for entry in models
        ]
        return given | lifted | {"model": shapes}

    @model_validator(mode="before")
    @classmethod
    def _lower_depths(cls, given: Any) -> Any:
        """Moves an experiment's `mtp_layers` down into its models, with a copy of each model for each depth."""
        if not (isinstance(given, dict) and "mtp_layers" in given and given.get("model")):
            return given
        models, depths = (each if isinstance(each, list) else [each] for each in (given["model"], given["mtp_layers"]))
        shapes = [each if isinstance(each, dict) else {"base": each, "name": name_of(each)} for each in models]
        rest = {key: value for key, value in given.items() if key != "mtp_layers"}
        return rest | {"model": [shape | {"mtp_layers": depth} for shape in shapes for depth in depths]}

    @model_validator(mode="before")
    @classmethod
    def _open_axes(cls, given: Any) -> Any:
        if not (isinstance(given, dict) and _is_true(given.get("all_axes"))):
            return given
        every = {name: list(typing.get_args(AXES[name].annotation)) or "all" for name in FREE_AXES}
        return given | {name: values for name, values in every.items() if given.get(name) is None}

    @model_validator(mode="before")
    @classmethod
    def _trainer_for_lora(cls, given: Any) -> Any:
        has_lora = isinstance(given, dict) and given.get("lora_rank") not in (None, 0, "0", [0], ["0"])
        return given | {"trainer": FINE_TUNING_TRAINER} if has_lora and not given.get("trainer") else given

    @model_validator(mode="after")
    def _consistent(self) -> "Experiment":
        if not (self.gpus or self.nnodes or self.given("dp")):
            raise KeyProblem("gpus", "missing; give gpus, nnodes or dp")
        families = [FAMILIES[model.shape.family] for model in self.model]
        if not self.seq_len and not all(family.reads_images for family in families):
            raise KeyProblem("seq_len", "missing; add this key")
        applies = {
            "seq_len": not all(family.reads_images for family in families),
            "decoder_seq_len": any(family.has_decoder for family in families),
            **dict.fromkeys(("image_size", "patch_size"), any(family.reads_images for family in families)),
        }
        for key in (key for key in applies if getattr(self, key) and not applies[key]):
            raise KeyProblem(key, "means nothing to this kind of model (a ViT takes image_size instead of seq_len)")
        if self.global_batch_tokens and self.global_batch_size:
            raise KeyProblem("global_batch_size", "global_batch_tokens is given too; keep one of them")
        has_batch = self.global_batch_tokens or self.global_batch_size
        if self.all_axes and not (has_batch and (self.gpus or self.nnodes)):
            raise KeyProblem("all_axes", "needs gpus or nnodes, and global_batch_tokens or global_batch_size")
        if not has_batch and not (self.given("batch_accumulation_per_replica") and self.given("micro_batch_size")):
            raise KeyProblem(
                "global_batch_tokens",
                "missing; give it, or global_batch_size, or both micro_batch_size and batch_accumulation_per_replica",
            )
        if max(self.given("zero_stage").among(range(4)), default=4) > 3:
            raise KeyProblem("zero_stage", "expected stages from 0 to 3")
        if self.trainer != BUILT_IN_TRAINER and (self.data != DataSection() or self.verify == "layers"):
            raise KeyProblem("verify" if self.verify == "layers" else "data", "only the built-in trainer can do this")
        if any((layout.model_dump()["zero_stage"] or 0) > 3 for layout in self.first_layouts):
            raise KeyProblem("first_layouts", "expected a zero_stage from 0 to 3")
        self._check_training()
        self._check_strategy([family.reads_images for family in families])
        untimed = self._warmup_steps + self._profiled_steps
        if self.steps <= untimed:
            raise KeyProblem("steps", f"warm-up and profiling leave no step to time; give at least {untimed + 1}")
        return self

    def _check_training(self) -> None:
        for name in ("lora_rank", "document_len"):
            if not self.given(name).listed:
                raise KeyProblem(name, "expected a number, or a list of numbers")
        if not set(self.given("frozen_bits").listed) <= set(AXES["frozen_bits"].values):
            raise KeyProblem("frozen_bits", "expected 4, 8, 16 or 32")
        if self.given("lora_rank").listed == (0,):
            for name, default in (("frozen_bits", Counts((0,))), ("lora_targets", ("all",))):
                if self.given(name) != default:
                    raise KeyProblem(name, "needs lora_rank, since otherwise no weight is frozen")

    def _check_strategy(self, reads_images: list[bool]) -> None:
        axis = self.longest.axis if self.longest else ""
        problems = {
            "budget": self.budget != Budget() and self.search != "guided" and "needs search: guided",
            "search": bool(axis) and self.search == "guided" and "longest is given too; keep one of them",
            "longest": (axis == "image_size" and not all(reads_images) and "only a model of images has an image_size")
            or (axis == "seq_len" and any(reads_images) and "a ViT's sequence follows from its image; use image_size"),
            "shortlist": self.shortlist != SHORTLIST and not self.all_axes and "needs all_axes: true",
            "first_layouts": self.first_layouts and not self.all_axes and "needs all_axes: true",
            "all_axes": bool(axis) and self.all_axes and "longest is given too; keep one of them",
            "deadline_days": self.deadline_days and not self.train_tokens and "needs train_tokens",
            "dry_run": self.dry_run is True
            and self.trainer != BUILT_IN_TRAINER
            and "only the built-in trainer can do this",
        }
        for key, problem in problems.items():
            if problem:
                raise KeyProblem(key, problem)
