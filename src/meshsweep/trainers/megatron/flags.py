"""The flags of Megatron-LM's `pretrain_gpt.py` for a run."""

from dataclasses import replace

from meshsweep.spec.job import Training
from meshsweep.spec.layout import MERGING_DISPATCHERS
from meshsweep.spec.models.blocks import parts_of
from meshsweep.spec.models.constants import CLAMPED_SWIGLU
from meshsweep.spec.models.parts import FeedForward, Mamba2, Part
from meshsweep.spec.models.stages import SPLITTERS
from meshsweep.spec.run import Run
from meshsweep.spec.tables.measurements import TRACE_FOLDER
from meshsweep.trainers.megatron.constants import constant_flags, experts_that_score_a_group, layer_list
from meshsweep.trainers.megatron.settings import plain_flags
from meshsweep.trainers.megatron.stacks import is_hybrid, plain_shape, stack_flags, staged_pattern

# True is a flag without a value, and False or None no flag.
Flags = dict[str, object]

MODULES = {
    "latent": ("mla_up_proj",),
    "experts": ("moe_act", "layernorm"),
    "mlp": ("mlp",),
    "latent_and_mlp": ("mla_up_proj", "mlp"),
}
# With one scale a tensor, gradients need the wider range of E5M2, which `hybrid` gives them.
FP8_FORMATS = {"tensorwise": "hybrid", "blockwise": "e4m3", "mxfp8": "e4m3"}
# Transformer Engine's backend, and its version of FlashAttention.
KERNELS = {"cudnn": ("fused", None), "fa2": ("flash", 2), "fa3": ("flash", 3)}
_FSDP_STRATEGIES = {2: "optim_grads", 3: "optim_grads_params"}
_EXPERT_LAYOUT = ("moe-token-dispatcher-type", "moe-flex-dispatcher-backend", "moe-grouped-gemm", "moe-router-dtype")


def _model_flags(run: Run) -> Flags:
    shape, is_llama = run.shape, run.shape.family == "llama"
    is_grouped = shape.num_key_value_heads != shape.num_attention_heads
    return plain_flags(run, of_layout=False) | {
        "kv-channels": shape.value_dim,
        "group-query-attention": is_grouped,
        "num-query-groups": is_grouped and shape.num_key_value_heads,
        "max-position-embeddings": max(run.seq_len, shape.max_position_embeddings),
        "untie-embeddings-and-output-weights": not shape.tie_word_embeddings,
        "swiglu": is_llama,
        "disable-bias-linear": is_llama and not shape.mlp_bias,
        "normalization": "RMSNorm" if is_llama else "LayerNorm",
        "position-embedding-type": "rope" if is_llama else "learned_absolute",
        "attention-dropout": 0.0,
        "hidden-dropout": 0.0,
        "tokenizer-type": "NullTokenizer",
        # Older releases add a token to this size and newer ones do not; the padding brings both to the shape's.
        "vocab-size": shape.vocab_size - 1,
        "make-vocab-size-divisible-by": shape.vocab_size // run.layout.tp,
        run.dtype: run.dtype != "fp32",
        # From the default of 2 ** 32, the first steps would overflow and skip the optimizer.
        "initial-loss-scale": run.dtype == "fp16" and 1024,
    }


def _attention_flags(run: Run) -> Flags:
    shape = run.shape
    flags: Flags = {
        # In latent attention, these are the norms of the latents.
        "qk-layernorm": shape.qk_norm or shape.kv_lora_rank > 0,
        "softmax-type": shape.attention_sinks and "learnable",
    }
    if shape.sliding_window:
        # Megatron counts the positions before and after the query's own.
        flags["window-size"] = f"{shape.sliding_window - 1},0"
    if shape.sliding_window_layers:
        flags["window-attn-skip-freq"] = layer_list(run.constants.is_windowed(shape))
    if shape.kv_lora_rank:
        flags["multi-latent-attention"] = True
    return flags


def _expert_flags(run: Run) -> Flags:
    shape, layout, dense = run.shape, run.layout, run.shape.num_dense_layers
    if not shape.num_experts:
        return {}
    is_flex = layout.dispatcher in MERGING_DISPATCHERS
    flags: Flags = {
        "moe-layer-freq": dense > 0 and f"([0]*{dense}+[1]*{shape.num_hidden_layers - dense})",
        "moe-router-score-function": shape.sigmoid_router and "sigmoid",
        "moe-router-enable-expert-bias": shape.sigmoid_router,
        # DeepEP and HybridEP take nothing else, and dispatchers must compete on the same model.
        "moe-router-dtype": "fp32",
        "moe-router-force-load-balancing": layout.routing == "balanced",
        # The next two are always given, since their defaults differ by release.
        "moe-token-dispatcher-type": "flex" if is_flex else layout.dispatcher or "alltoall",
        "moe-grouped-gemm": True,
        "moe-flex-dispatcher-backend": is_flex and layout.dispatcher,
    }
    if run.constants.dense_layers:
        flags["moe-layer-freq"] = layer_list(run.constants.has_experts(shape))
    # Of the known models, only gpt-oss has experts with biases.
    is_like_gpt_oss = shape.mlp_bias and not dense and bool(run.constants.missing_for(shape))
    if run.constants.hidden_act == CLAMPED_SWIGLU or is_like_gpt_oss:
        flags |= {"swiglu": False, "quick-geglu": True}
    elif shape.mlp_bias:
        # The experts' fused SwiGLU takes no bias.
        flags["no-bias-swiglu-fusion"] = True
    return flags | {"no-bias-dropout-fusion": shape.mlp_bias}


def layers_by_stage(run: Run) -> list[int]:
    """Stage i is on pipeline rank i % pp."""
    return list(map(len, _stages(run)))


def _stages(run: Run) -> list[range]:
    return SPLITTERS["megatron"](run.shape, run.seq_len, run.layout.pp * run.layout.virtual_stages, 0)


def usual_modules(has_latents: object, has_experts: object) -> tuple[str, ...]:
    """The modules that NVIDIA's recipes recompute."""
    return MODULES["latent"] * bool(has_latents) + MODULES["experts"] * bool(has_experts)


def _recomputed_modules(run: Run) -> tuple[str, ...] | None:
    """None leaves `core_attn`, which frees nothing under flash attention."""
    modules = MODULES.get(run.layout.recompute_modules) or usual_modules(run.shape.kv_lora_rank, run.shape.num_experts)
    return modules + ("core_attn",) * (run.layout.attention == "plain") if modules else None


def has_part(run: Run, kind: type[Part]) -> bool:
    return any(isinstance(part, kind) for part in parts_of(run.shape))


def _graph_and_overlap_flags(run: Run) -> Flags:
    layout, shape = run.layout, run.shape
    # The experts' own shapes vary from step to step, so only what comes before their dispatch is captured.
    # Megatron refuses to capture a dense feed-forward under `ep_overlap`, or in a hybrid with experts.
    captured = {
        "attn": True,
        "mamba": has_part(run, Mamba2),
        "mlp": has_part(run, FeedForward) and not (layout.ep_overlap or (is_hybrid(shape) and shape.num_experts)),
        "moe_router": shape.num_experts,
        "moe_preprocess": shape.num_experts,
    }
    has_bias = shape.qkv_bias or shape.mlp_bias
    return {
        "cuda-graph-impl": layout.cuda_graphs and "transformer_engine",
        "cuda-graph-modules": layout.cuda_graphs and tuple(name for name, is_there in captured.items() if is_there),
        "overlap-moe-expert-parallel-comm": layout.ep_overlap,
        "delay-wgrad-compute": layout.ep_overlap and not (layout.cuda_graphs and has_bias),
    }


def _pipeline_flags(run: Run) -> Flags:
    counts, depths = layers_by_stage(run), "m" * run.shape.mtp_layers
    if is_hybrid(run.shape):
        return {"hybrid-layer-pattern": staged_pattern(run.shape, _stages(run))}
    if len(set(counts)) == 1 and not (depths and len(counts) > 1):
        return {"num-layers-per-virtual-pipeline-stage": run.layout.virtual_stages > 1 and counts[0]}
    return {"pipeline-model-parallel-layout": f"E{'|'.join('t' * count for count in counts)}{depths}L"}


def _layout_flags(run: Run) -> Flags:
    layout, ulysses = run.layout, run.layout.ulysses_ranks(run.shape)
    is_full = layout.recompute == "full"
    has_replicas = layout.replicas > 1 or (run.shape.num_experts > 0 and layout.expert_replicas > 1)
    backend, version = KERNELS.get(layout.attention_kernel, (None, None))
    return plain_flags(run, of_layout=True) | {
        "cp-comm-type": layout.cp > 1 and {"ulysses": "a2a", "ring": "p2p", "hybrid": "a2a+p2p"}[layout.cp_mode],
        "hierarchical-context-parallel-sizes": layout.cp_mode == "hybrid" and (ulysses, layout.cp // ulysses),
        **_pipeline_flags(run),
        "sequence-parallel": layout.sequence_parallel,
        "use-distributed-optimizer": layout.zero_stage > 0,
        "num-distributed-optimizer-instances": bool(layout.zero_group_size) and layout.replicas // layout.zero_shards,
        "overlap-grad-reduce": has_replicas,
        "overlap-param-gather": has_replicas and layout.zero_stage > 0,
        "recompute-granularity": layout.recompute != "none" and layout.recompute,
        "recompute-modules": layout.recompute == "selective" and _recomputed_modules(run),
        "recompute-method": is_full and ("block" if layout.recompute_layers else "uniform"),
        "recompute-num-layers": is_full and (layout.recompute_layers or 1),
        "attention-backend": "unfused" if layout.attention == "plain" else backend,
        "flash-attention-version": version,
        **_graph_and_overlap_flags(run),
        "dataloader-inter-document-masking": layout.document_len > 0,
        # Megatron's own fused kernel keeps as much as the unfused loss.
        "cross-entropy-fusion-impl": layout.fused_loss and "te",
    }


def _fsdp_flags(run: Run) -> Flags:
    if run.layout.zero_stage not in _FSDP_STRATEGIES:
        return {}
    return {
        "use-megatron-fsdp": True,
        "data-parallel-sharding-strategy": _FSDP_STRATEGIES[run.layout.zero_stage],
        "ckpt-format": "fsdp_dtensor",
        # Otherwise every rank would first build the whole model, which may not fit.
        "init-model-with-meta-device": run.layout.zero_stage == 3,
        "megatron-fsdp-main-grads-dtype": run.layout.grad_dtype or "fp32",
    }


def _precision_flags(run: Run) -> Flags:
    fp8, grad_dtype = run.layout.fp8, run.layout.grad_dtype
    return {
        "grad-reduce-in-bf16": grad_dtype == "bf16",
        "accumulate-allreduce-grads-in-fp32": grad_dtype == "fp32",
        "fp8-format": FP8_FORMATS.get(fp8),
        "fp8-recipe": fp8 != "none" and fp8,
        # Otherwise Transformer Engine keeps FP8 copies beside the weights. It needs a sharded optimizer.
        "fp8-param-gather": fp8 != "none" and run.layout.zero_stage > 0,
    } | _state_flags(run)


def _state_flags(run: Run) -> Flags:
    layout, moments = run.layout, run.layout.optimizer == "adamw_bf16" and "bf16"
    return {
        "optimizer": layout.optimizer == "muon" and "muon",
        "use-precision-aware-optimizer": bool(moments) or layout.offloads_state,
        "exp-avg-dtype": moments,
        "exp-avg-sq-dtype": moments,
        "optimizer-cpu-offload": layout.offloads_state,
        "overlap-cpu-optimizer-d2h-h2d": layout.offloads_state,
        # Megatron insists that the last layer's activations stay.
        "cpu-offloading-num-layers": layout.offload == "activations" and run.shape.num_hidden_layers - 1,
    }


def _training_flags(training: Training) -> Flags:
    flags: Flags = {
        "train-iters": training.steps,
        "lr": training.learning_rate,
        "clip-grad": training.grad_clip,
        # Megatron refuses a seed of 0.
        "seed": training.seed + 1,
        "mock-data": True,
        # The kernels mask by themselves, and a mask for every sample would slow long sequences.
        "no-create-attention-mask-in-dataloader": True,
        "split": "100,0,0",
        "eval-iters": 0,
        "eval-interval": training.steps + 1,
        "log-interval": 1,
        # The step after these captures the graphs, and must not be a timed one.
        "cuda-graph-warmup-steps": training.run.layout.cuda_graphs and max(training.warmup_steps - 1, 1),
    }
    if training.profiled_steps:
        # The profiler warms up in one step and writes in another, and neither may be a timed one.
        end = training.steps + 2
        flags |= {
            "train-iters": end,
            "eval-interval": end + 1,
            "profile": True,
            "use-pytorch-profiler": True,
            "profile-step-start": end - training.profiled_steps,
            "profile-step-end": end,
            "profile-ranks": training.profiled_ranks,
            # Traces go to a folder beside this one.
            "tensorboard-dir": f"{TRACE_FOLDER}/tensorboard",
        }
    return flags


def recipe_flags(run: Run) -> Flags:
    """The settings of NVIDIA's benchmark recipes that no axis controls."""
    has_experts = run.shape.num_experts > 0
    return {
        # Ranks that collect garbage at different times would wait for each other.
        "manual-gc": True,
        "manual-gc-interval": 100,
        "no-check-for-nan-in-loss-and-grad": True,
        "moe-permute-fusion": has_experts,
        # The fused router would bypass the scoring of groups that templates/start.py patches in.
        "moe-router-fusion": has_experts and not experts_that_score_a_group(run),
    }


def layout_flags(run: Run) -> Flags:
    """The flags that follow from the axes, and not from the model or the training."""
    of_experts = {name: value for name, value in _expert_flags(run).items() if name in _EXPERT_LAYOUT}
    return _layout_flags(run) | of_experts | _fsdp_flags(run) | _precision_flags(run)


def run_flags(training: Training) -> Flags:
    """All of a benchmark's flags that do not depend on the trainer's options."""
    run = training.run
    plain = replace(run, shape=plain_shape(run.shape))
    model = _model_flags(plain) | _attention_flags(plain) | _expert_flags(plain) | constant_flags(run)
    of_stack = stack_flags(run.shape).items()
    model |= {name: layer_list(value) if isinstance(value, list) else value for name, value in of_stack}
    model["mtp-num-layers"] = run.shape.mtp_layers or None
    return model | _layout_flags(run) | _fsdp_flags(run) | _precision_flags(run) | _training_flags(training)


def as_words(flags: Flags) -> list[list[str]]:
    return [
        [f"--{name}", *([] if value is True else map(str, value if isinstance(value, tuple) else [value]))]
        for name, value in flags.items()
        if value is not None and value is not False
    ]
