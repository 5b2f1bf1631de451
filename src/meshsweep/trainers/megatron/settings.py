"""Which of Megatron-LM's flags follow from which column: the table for writing, refusing and reading them."""

from typing import NamedTuple

from meshsweep.spec.run import Run


class Setting(NamedTuple):
    column: str
    flag: str = ""  # the flag whose value is the column's; empty where flags.py and columns.py have to translate it
    # A pattern for every other flag that would change the column, without `--`, `--no-` or `--disable-`.
    others: str = ""
    group: str = "always"  # when `flag` is written: also "latent" or "experts", for models with those

    @property
    def logged_name(self) -> str:
        return self.flag.replace("-", "_")

    @property
    def pattern(self) -> str:
        return "|".join(filter(None, (self.flag, self.others)))


SETTINGS = (
    Setting("tp", "tensor-model-parallel-size", r"model-parallel-size|tensor-parallel-num-(weight|sequence)-shards"),
    Setting(
        "pp",
        "pipeline-model-parallel-size",
        r"pipeline-model-parallel-layout|decoder-(first|last)-pipeline-num-layers|account-for-.*-split",
    ),
    Setting("cp", "context-parallel-size", r"(dynamic|hybrid)-context-parallel"),
    Setting("micro_batch_size", "micro-batch-size", "batch-size"),
    Setting(
        "global_batch_size",
        "global-batch-size",
        r"rampup-batch-size|step-batch-size-schedule|decrease-batch-size-if-needed",
    ),
    Setting(
        "zero_stage",
        others=r"use-(distributed-optimizer|megatron-fsdp|custom-fsdp|torch-fsdp2)|overlap-param-gather"
        r"|(expert-)?data-parallel-sharding-strategy|torch-fsdp2-no-reshard-after-forward",
    ),
    Setting(
        "zero_group_size",
        others=r"(expert-)?(num-distributed-optimizer-instances|outer-dp-sharding-strategy)|enable-full-sharding-in-hsdp",
    ),
    Setting("tp_mode", others="sequence-parallel"),
    Setting("cp_mode", others="cp-comm-type"),
    Setting("ulysses_degree", others="hierarchical-context-parallel-sizes"),
    Setting("virtual_stages", others=r"num-layers-per-virtual-pipeline-stage|num-virtual-stages-per-pipeline-rank"),
    Setting(
        "recompute",
        others=r"recompute-(granularity|method|num-layers|activations)|checkpoint-activations|moe-layer-recompute",
    ),
    Setting("attention", others=r"attention-backend|use-flash-attn"),
    Setting("fused_loss", "cross-entropy-loss-fusion"),
    Setting("tp_overlap", "tp-comm-overlap"),
    Setting("ep", "expert-model-parallel-size", group="experts"),
    # It is given even at 1, since it defaults to tp.
    Setting("expert_tp", "expert-tensor-parallel-size", "expert-tensor-parallel-num-weight-shards", "experts"),
    Setting("routing", others=r"moe-router-force-(load-balancing|biased)"),
    Setting("fp8", others=r"fp8-(format|recipe)"),
    Setting(
        "grad_dtype",
        others=r"grad-reduce-in-bf16|accumulate-allreduce-grads-in-fp32|(megatron-fsdp-)?main-grads-dtype"
        r"|megatron-fsdp-grad-comm-dtype",
    ),
    Setting("dispatcher", others=r"moe-(token-dispatcher-type|flex-dispatcher-backend|enable-deepep)"),
    Setting("dtype", others=r"bf16|fp16"),
    Setting("seq_len", "seq-length", "encoder-seq-length"),
    Setting("dry_run", others="fake-process-group"),
    Setting("model", others=r"yaml-cfg|use-(mp-args-from-)?checkpoint-args"),
    Setting("family", others=r"swiglu|quick-geglu|normalization"),
    Setting("num_hidden_layers", "num-layers", "encoder-num-layers"),
    Setting("hidden_size", "hidden-size"),
    Setting("intermediate_size", "ffn-hidden-size"),
    Setting("num_attention_heads", "num-attention-heads"),
    Setting("num_key_value_heads", others=r"group-query-attention|num-query-groups"),
    Setting("head_dim", others="kv-channels"),
    Setting("vocab_size", others=r"(padded-|pad-)?vocab-size|make-vocab-size-divisible-by"),
    Setting("max_position_embeddings", others="max-position-embeddings"),
    Setting("tie_word_embeddings", others="untie-embeddings-and-output-weights"),
    Setting("num_experts", "num-experts", group="experts"),
    Setting("num_experts_per_tok", "moe-router-topk", group="experts"),
    Setting("moe_intermediate_size", "moe-ffn-hidden-size", group="experts"),
    Setting("shared_expert_intermediate_size", "moe-shared-expert-intermediate-size", group="experts"),
    Setting("shared_expert_gate", "moe-shared-expert-gate", group="experts"),
    Setting("num_dense_layers", others="moe-layer-freq"),
    Setting("sigmoid_router", others="moe-router-score-function"),
    Setting("q_lora_rank", "q-lora-rank", group="latent"),
    Setting("kv_lora_rank", "kv-lora-rank", "multi-latent-attention", "latent"),
    Setting("qk_nope_head_dim", "qk-head-dim", group="latent"),
    Setting("qk_rope_head_dim", "qk-pos-emb-head-dim", group="latent"),
    Setting("v_head_dim", "v-head-dim", group="latent"),
    Setting("sliding_window", others="window-size"),
    Setting("sliding_window_layers", others="window-attn-skip-freq"),
    Setting("qkv_bias", "add-qkv-bias"),
    Setting("qk_norm", others="qk-layernorm"),
    Setting("mlp_bias", others="bias-linear"),
    Setting("attention_sinks", others="softmax-type"),
)


def plain_flags(run: Run, of_layout: bool) -> dict[str, object]:
    """The flags that take a column's value as it is: those of the layout, or those of the model."""
    groups = {"always": True, "latent": run.shape.kv_lora_rank, "experts": run.shape.num_experts}
    layout = vars(run.layout) | {"global_batch_size": run.layout.global_batch_size}
    values = layout if of_layout else vars(run.shape) | {"seq_len": run.seq_len}
    chosen = (each for each in SETTINGS if each.flag and each.column in values and groups[each.group])
    return {each.flag: values[each.column] or None for each in chosen}


def logged_counts(group: str) -> dict[str, str]:
    """From the name under which Megatron prints a number of this group, to its column."""
    return {each.logged_name: each.column for each in SETTINGS if each.flag and each.group == group}
