"""Many runs as one array a quantity. A quantity that they all share may be a single number."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from meshsweep.predict.habits import habits_of
from meshsweep.predict.layers import Layers, layer_arrays, pipeline_of, sliced, stacked
from meshsweep.spec.habits import HABIT_TABLE, Habits
from meshsweep.spec.layout import MERGING_DISPATCHERS, Layout
from meshsweep.spec.models.block import Block
from meshsweep.spec.models.blocks import block_counts
from meshsweep.spec.models.counts import embedding_totals, head_totals
from meshsweep.spec.models.families import FAMILIES, anatomy_of
from meshsweep.spec.models.operations import Adapter, Operation, RankLoad, Values, Weights, is_present
from meshsweep.spec.models.shape import DTYPE_BYTES, Dtype, Shape
from meshsweep.spec.run import Run
from meshsweep.spec.sequence import FUSED_PIECE_TOKENS, FUSED_PIECES, LEAST_FUSED_PIECES
from meshsweep.spec.settings.system import System

_GRADIENT_BYTES = {"": 0, "bf16": 2, "fp32": 4}
_MOMENT_BYTES = {"adamw": 8, "adamw_bf16": 4, "adamw_8bit": 2, "muon": 4}
# 64 weights of 4 bits share a scale in fp32.
_FROZEN_BYTES = {0: 0, 4: 0.5 + 4 / 64, 8: 1, 16: 2, 32: 4}


@dataclass
class Runs:
    """An array or a shared number for each quantity of the runs. Flags are 0 or 1, so that they can multiply."""

    # The model
    layers: dict[str, Layers]  # by kind
    embedding: Weights
    head: Weights
    hidden: Values
    streams: Values  # of the residual, each this wide
    depths: Values  # of multi-token prediction
    rotary_width: Values  # of the tables of rotary positions
    biased_heads: Values  # the heads with a learned bias for each pair of positions
    vocab: Values
    is_tied: Values
    patch_values: Values  # 0 for a model of tokens
    seq: Values
    decoder_seq: Values
    dtype_bytes: Values
    is_fp16: Values
    # The layout
    dp: Values
    tp: Values
    pp: Values
    cp: Values
    samples: Values  # in a micro-batch
    micro_batches: Values
    zero_stage: Values
    shards: Values
    is_sequence_parallel: Values
    ulysses: Values
    virtual: Values
    is_gpipe: Values
    is_looped: Values
    is_zero_bubble: Values
    is_selective: Values
    is_full: Values
    is_plain: Values
    is_fused_loss: Values
    is_compiled: Values
    is_tp_overlapped: Values
    ep: Values
    expert_tp: Values
    expert_shards: Values
    is_natural: Values
    has_dispatcher: Values
    is_merging: Values  # its dispatcher sends a token once to a GPU or a node, however many experts are there
    is_gathering: Values  # its dispatcher sends every token to every rank
    is_fp8: Values
    is_fine_fp8: Values
    grad_dtype_bytes: Values  # 0 for the trainer's default
    recompute_layers: Values  # 0 for all
    offloads_optimizer: Values
    offloads_weights: Values
    offloads_activations: Values
    has_kernel: Values
    is_flash2: Values
    is_flash_package: Values  # FlashAttention 2 or 3
    moment_bytes: Values  # beside master weights
    is_muon: Values
    has_master: Values
    lora_rank: Values
    adapts_all: Values
    frozen_bytes: Values  # 0 for the trainer's default
    document_len: Values
    is_graphed: Values
    is_ep_overlapped: Values
    # With `recompute_modules`; otherwise all three are 0
    repeats_latent: Values
    repeats_experts: Values
    repeats_mlp: Values
    rank: Values  # [ranks, runs]: the pipeline ranks of `layers.Pipeline`, of which the first is rank 0
    habits: Any
    # What only a study has: cp as SUMMA's second axis, and each axis's ranks within a fast domain
    is_summa: float = 0.0
    fast: dict[str, Values] | None = None

    def __len__(self) -> int:
        return self.rank.shape[-1]

    def __getitem__(self, chosen: Any) -> "Runs":
        return sliced(self, chosen)

    def load(self, block: Block | None, is_cpu: bool) -> RankLoad:
        """What a rank has of a micro-batch in this block, or without one in the head."""
        habits, is_decoder = self.habits, block and block.is_decoder
        # Runs of other models have no decoder, and their times there must stay finite.
        seq = np.maximum(self.decoder_seq, 1) if is_decoder else self.seq
        return RankLoad(
            tokens=self.samples * seq if is_decoder else self.tokens if block else self.head_tokens,
            seq_len=seq,
            encoder_tokens=self.tokens,
            encoder_seq_len=self.seq,
            element_bytes=self.dtype_bytes,
            tp=self.tp,
            stream_parts=self.stream_parts,
            ulysses=self.ulysses,
            ep=self.ep,
            expert_tp=self.expert_tp,
            is_plain_attention=self.is_plain,
            lacks_bias_kernel=is_cpu,
            lacks_scan_kernel=is_cpu,
            has_sparse_kernel=1 - habits.masks_sparse,
            masks_sparse=habits.masks_sparse,
            masks_windows=habits.masks_sparse * (1 - self.is_flash_package) if is_present(habits.masks_sparse) else 0,
            document_len=self.document_len,
            lora_rank=self.lora_rank,
            adapts_all=self.adapts_all,
            keeps_gathered=habits.keeps_gathered * (1 - self.is_summa),
            keeps_activation=habits.keeps_activation * (1 - self.is_fused_with_loss),
            qkv_copies=habits.qkv_copies,
            keeps_expert_outputs=habits.keeps_expert_outputs,
        )

    @functools.cached_property
    def _operations(self) -> dict[bool, dict[str, list[list[Operation]]]]:
        return {}

    def operations(self, is_cpu: bool) -> dict[str, list[list[Operation]]]:
        """For each kind of layer, the operations of each of its parts."""
        if is_cpu not in self._operations:
            blocks = {kind: layers.block for kind, layers in self.layers.items()}
            self._operations[is_cpu] = {kind: each.operations(self.load(each, is_cpu)) for kind, each in blocks.items()}
        return self._operations[is_cpu]

    @functools.cached_property
    def gpus(self) -> Values:
        return self.dp * self.tp * self.pp * self.cp

    @functools.cached_property
    def tokens(self) -> Values:
        """The tokens of a micro-batch on one context-parallel rank."""
        return self.samples * np.ceil(self.seq / self.cp)

    @functools.cached_property
    def head_tokens(self) -> Values:
        return np.where(self.decoder_seq > 0, self.samples * self.decoder_seq, self.tokens)

    @functools.cached_property
    def is_head_fused(self) -> Values:
        return self.is_fused_loss * self.habits.fuses_head * (self.patch_values == 0)

    @functools.cached_property
    def head_pieces(self) -> Values:
        """The number of pieces into which a fused head cuts its tokens."""
        return np.clip(self.head_tokens // FUSED_PIECE_TOKENS, LEAST_FUSED_PIECES, FUSED_PIECES)

    @functools.cached_property
    def stream_parts(self) -> Values:
        """The number of ranks over which the residual stream is split between a layer's projections."""
        return 1 + (self.tp - 1) * self.is_sequence_parallel

    @functools.cached_property
    def weight_parts(self) -> Values:
        return self.tp * (1 + (self.cp - 1) * self.is_summa)

    @functools.cached_property
    def regathers(self) -> Values:
        """1 if the backward pass gathers a projection's input again."""
        return self.is_sequence_parallel * (1 - self.habits.keeps_gathered)

    def or_unsaid(self, switch: Values) -> Values:
        """The chance that a switch is on. A row with experts that names no dispatcher may leave it unstated too."""
        return np.maximum(switch, (1 - self.has_dispatcher) * (self.ep > 1) * self.habits.tunes_experts)

    @functools.cached_property
    def has_cp(self) -> bool:
        return bool(np.any(self.cp > 1))

    @functools.cached_property
    def has_fp8(self) -> bool:
        return bool(np.any(self.is_fp8))

    @functools.cached_property
    def reduced_bytes(self) -> Values:
        usual = np.where(self.lacks_master, self.dtype_bytes, self.habits.reduced_bytes)
        return np.where(self.grad_dtype_bytes, self.grad_dtype_bytes, usual)

    @functools.cached_property
    def gradient_bytes(self) -> Values:
        is_given = self.grad_dtype_bytes * self.habits.sums_in_grad_dtype
        summed = np.where(is_given, self.grad_dtype_bytes, self.habits.gradient_bytes)
        return np.maximum(summed * (1 - self.lacks_master), self.dtype_bytes)

    @functools.cached_property
    def lacks_master(self) -> Values:
        """1 for 16-bit weights without a master copy. Weights in fp32 are their own."""
        return (1 - self.has_master) * (self.dtype_bytes < 4)

    @functools.cached_property
    def is_lora(self) -> Values:
        return (self.lora_rank > 0) * 1.0

    @functools.cached_property
    def frozen_weight_bytes(self) -> Values:
        usual = self.dtype_bytes + self.habits.freezes_master * self.has_master * (4 - self.dtype_bytes)
        return np.where(self.frozen_bytes, self.frozen_bytes, usual)

    @functools.cached_property
    def is_fused_with_loss(self) -> Values:
        return self.is_fused_loss * self.habits.fuses_with_loss if np.any(self.habits.fuses_with_loss) else 0.0

    @functools.cached_property
    def is_autocast(self) -> Values:
        if not np.any(self.habits.autocasts):
            return 0.0
        return self.habits.autocasts * self.has_master * (self.dtype_bytes < 4) * (self.zero_stage == 0)

    def recomputed_share(self, stage_layers: Values) -> Values:
        """The share of a stage's layers that `recompute: full` repeats."""
        if not is_present(self.recompute_layers):
            return self.is_full
        share = np.minimum(self.recompute_layers / np.maximum(stage_layers, 1), 1)
        return self.is_full * np.where(self.recompute_layers, share, 1)

    @functools.cached_property
    def is_kept_whole(self) -> Values:
        """Whether its pipeline leaves weights and gradients unsharded until the step ends."""
        return self.habits.pipeline_keeps_whole * (self.pp > 1) if np.any(self.habits.pipeline_keeps_whole) else 0.0

    @functools.cached_property
    def is_first(self) -> Values:
        return (self.rank == 0).astype(float)

    @functools.cached_property
    def is_last(self) -> Values:
        return (self.rank == self.pp - 1).astype(float)

    def local_weights(self, weights: Weights) -> Values:
        """The parameters that one rank holds of these, before ZeRO shards them."""
        local = weights.split / self.weight_parts + weights.whole
        return local + weights.routed / (self.ep * self.expert_tp) if is_present(weights.routed) else local

    @functools.cached_property
    def rank_layers(self) -> Values:
        return sum(layers.on_rank for layers in self.layers.values())

    @functools.cached_property
    def rank_routed(self) -> Values:
        """The parameters of routed experts on each rank."""
        with_experts = (layers for layers in self.layers.values() if is_present(layers.weights.routed))
        return sum(
            layers.on_rank * self.local_weights(Weights(routed=layers.weights.routed)) for layers in with_experts
        )

    @functools.cached_property
    def rank_ends(self) -> Values:
        """The parameters of the embedding and the head on each rank."""
        head = self.local_weights(self.head) - self.is_tied * (self.pp == 1) * self.head.split / self.weight_parts
        # Multi-token prediction embeds tokens on the last stage too, where a tied head already has the table.
        embeds = self.is_first + self.is_last * (self.pp > 1) * (self.depths > 0) * (1 - self.is_tied)
        return embeds * self.local_weights(self.embedding) + self.is_last * head

    @functools.cached_property
    def rank_parameters(self) -> Values:
        """The parameters on each rank, except those of routed experts."""
        layers = (each.on_rank * self.local_weights(each.weights._replace(routed=0)) for each in self.layers.values())
        return sum(layers) + self.rank_ends

    @functools.cached_property
    def rank_trained(self) -> tuple[Values, Values]:
        """The parameters that get gradients on each rank: those outside routed experts, and those inside."""
        if not is_present(self.lora_rank):
            return self.rank_parameters, self.rank_routed
        adapters = sum(
            self.layers[kind].on_rank * operation.parameters
            for kind, parts in self.operations(False).items()
            for part in parts
            for operation in part
            if isinstance(operation, Adapter)
        )
        return adapters + (1 - self.is_lora) * self.rank_parameters, (1 - self.is_lora) * self.rank_routed

    @functools.cached_property
    def rank_shard(self) -> Values:
        """The parameters that a rank updates."""
        return self.rank_trained[0] / self.shards + self.rank_trained[1] / self.expert_shards


@functools.lru_cache(maxsize=4096)
def _model_quantities(shape: Shape, seq_len: int, decoder_seq_len: int, dtype: Dtype) -> dict[str, Any]:
    positions = anatomy_of(shape).positions
    return {
        "embedding": embedding_totals(shape, seq_len).weights,
        "head": head_totals(shape, seq_len).weights,
        "hidden": shape.hidden_size,
        "streams": next(iter(block_counts(shape))).streams,
        "depths": shape.mtp_layers,
        "rotary_width": shape.head_dim * (positions == "rotary"),
        "biased_heads": shape.num_attention_heads * (positions == "relative"),
        "vocab": shape.vocab_size,
        "is_tied": shape.tie_word_embeddings,
        "patch_values": max(1, shape.patch_values) if FAMILIES[shape.family].reads_images else 0,
        "seq": seq_len,
        "decoder_seq": decoder_seq_len,
        "dtype_bytes": DTYPE_BYTES[dtype],
        "is_fp16": dtype == "fp16",
    }


def layout_quantities(layout: Layout, shape: Shape) -> dict[str, float]:
    is_looped, shards = layout.is_looped, layout.zero_shards
    expert_shards = layout.expert_zero_shards if shape.num_experts else 1
    return {
        "dp": layout.dp,
        "tp": layout.tp,
        "pp": layout.pp,
        "cp": layout.cp,
        "samples": layout.micro_batch_size,
        "micro_batches": layout.batch_accumulation_per_replica,
        "zero_stage": layout.zero_stage if shards * expert_shards > 1 or layout.offloads_state else 0,
        "shards": shards,
        "is_sequence_parallel": layout.sequence_parallel,
        "ulysses": layout.ulysses_ranks(shape) if layout.cp > 1 else 1,
        "virtual": layout.virtual_stages if is_looped else 1,
        "is_gpipe": layout.pp > 1 and layout.pp_schedule == "gpipe",
        "is_looped": is_looped,
        "is_zero_bubble": is_looped and layout.pp_schedule == "zero_bubble",
        "is_selective": layout.recompute == "selective",
        "is_full": layout.recompute == "full",
        "is_plain": layout.attention == "plain",
        "is_fused_loss": layout.fused_loss,
        "is_compiled": layout.compile,
        "is_tp_overlapped": layout.tp_overlap,
        "ep": layout.ep,
        "expert_tp": layout.expert_tp,
        "expert_shards": expert_shards,
        "is_natural": layout.routing == "natural",
        "has_dispatcher": layout.dispatcher != "",
        "is_merging": layout.dispatcher in MERGING_DISPATCHERS,
        "is_gathering": layout.dispatcher == "allgather",
        "is_fp8": layout.fp8 != "none",
        "is_fine_fp8": layout.fp8 not in ("none", "tensorwise"),
        "grad_dtype_bytes": _GRADIENT_BYTES[layout.grad_dtype],
        "recompute_layers": layout.recompute_layers,
        "offloads_optimizer": layout.offloads_state,
        "offloads_weights": layout.offload == "all",
        "offloads_activations": layout.offload == "activations",
        "has_kernel": layout.attention_kernel != "",
        "is_flash2": layout.attention_kernel == "fa2",
        "is_flash_package": layout.attention_kernel in ("fa2", "fa3"),
        "moment_bytes": _MOMENT_BYTES[layout.optimizer],
        "is_muon": layout.optimizer == "muon",
        "has_master": layout.master_weights,
        "lora_rank": layout.lora_rank,
        "adapts_all": layout.lora_targets == "all",
        "frozen_bytes": _FROZEN_BYTES.get(layout.frozen_bits, 0),
        "document_len": layout.document_len,
        "is_graphed": layout.cuda_graphs,
        "is_ep_overlapped": layout.ep_overlap and layout.batch_accumulation_per_replica > 1,
        "repeats_latent": "latent" in layout.recompute_modules,
        "repeats_experts": layout.recompute_modules == "experts",
        "repeats_mlp": "mlp" in layout.recompute_modules,
    }


def _columns(records: Sequence[dict[str, float]], index: Values) -> dict[str, Values]:
    table = np.array([tuple(record.values()) for record in records], float).T
    return {
        name: float(row[0]) if (row == row[0]).all() else row[index]
        for name, row in zip(records[0], table, strict=True)
    }


def as_arrays(runs: Sequence[Run], system: System | None = None, every_rank: bool = False) -> Runs:
    """The runs as arrays, with their trainers' habits on the system. With `every_rank`, they must share their pp."""
    workloads: dict[tuple[object, ...], int] = {}
    # Rows of a table share their shapes, whose identity is far quicker to compare than their fields.
    keys = ((id(run.shape), run.seq_len, run.decoder_seq_len, run.dtype, run.trainer) for run in runs)
    index = np.array([workloads.setdefault(key, len(workloads)) for key in keys])
    examples = [runs[first] for first in np.unique(index, return_index=True)[1]]
    models = [_model_quantities(run.shape, run.seq_len, run.decoder_seq_len, run.dtype) for run in examples]
    habits = {trainer: habits_of(trainer, system) for trainer in {run.trainer for run in examples}}
    # They share their layouts too.
    places: dict[tuple[int, int], int] = {}
    of_layout = np.array([places.setdefault((id(run.layout), id(run.shape)), len(places)) for run in runs])
    distinct = (runs[first] for first in np.unique(of_layout, return_index=True)[1].tolist())
    layouts = _columns([layout_quantities(run.layout, run.shape) for run in distinct], of_layout)
    pipelines = np.stack(np.broadcast_arrays(index, layouts["pp"], layouts["virtual"])).astype(int)
    # One number for each pipeline, since sorting whole columns is slow.
    codes = np.ravel_multi_index(tuple(pipelines), tuple(pipelines.max(1) + 1))
    _, firsts, of_run = np.unique(codes, return_index=True, return_inverse=True)
    splits = [
        pipeline_of(habits[run.trainer].splitter, run.shape, run.seq_len, run.decoder_seq_len, pp, virtual, every_rank)
        for model, pp, virtual in pipelines.T[firsts].tolist()
        for run in [examples[model]]
    ]
    ranks = runs[0].layout.pp if every_rank else 3 + any(pipeline.needs_slowest for pipeline in splits)
    rank, layers = layer_arrays([run.shape for run in examples], index, splits, of_run, ranks)
    numbers = [{name: getattr(habits[run.trainer], name) for name in HABIT_TABLE} for run in examples]
    return Runs(
        **{name: stacked([model[name] for model in models], index) for name in models[0]},
        **layouts,
        layers=layers,
        rank=rank,
        habits=Habits(**_columns(numbers, index)),
    )
