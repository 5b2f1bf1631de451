"""One run, for torchtitan 0.4: python -m torchtitan.train --module meshsweep_recipe --config run"""

from dataclasses import dataclass, is_dataclass, replace
from functools import partial
from types import SimpleNamespace

import numpy as np
from torch import nn
from torchtitan.components import data
from torchtitan.components.data.text_datasets import DATASETS, TextProcessor
from torchtitan.components.loss import ChunkedLossWrapper, CrossEntropyLoss
from torchtitan.components.optim import AdamW, Optim, OptimizersContainer
from torchtitan.config import transform
from torchtitan.distributed.activation_remat import DefaultActivationRematConfig, FullActivationRematConfig
from torchtitan.models import common
from torchtitan.models.common import config_utils as parts
from torchtitan.models.common import decoder_sharding as sharding
from torchtitan.models.common.attention import MLAAttention, VarlenInnerAttention
from torchtitan.models.common.attention.cp_attention import UlyssesVarlenInnerAttention
from torchtitan.models.common.attention.cp_mla import UlyssesMLAAttention
from torchtitan.models.common.moe.moe import RoundRobinTokenChoiceTopKRouter
from torchtitan.models.common.moe.token_dispatcher import DeepEPTokenDispatcher, HybridEPTokenDispatcher
from torchtitan.models.common.param_init import skip_param_init
from torchtitan.models.deepseek_v3.flavors import (
    _build_mtp_layers,
    make_deepseek_v3_router_config,
    make_mla_attention_config,
)
from torchtitan.models.deepseek_v3.model import DeepSeekV3Model, DeepSeekV3TransformerBlock
from torchtitan.models.deepseek_v3.mtp import MTPLoss
from torchtitan.models.llama3.model import Llama3Model, Llama3TransformerBlock
from torchtitan.models.qwen3.model import Qwen3Model, Qwen3TransformerBlock
from torchtitan.trainer import Trainer

MODEL, SHAPE, CONSTANTS, LAYOUT, SETTINGS = ...

shape, constants, layout = SimpleNamespace(**SHAPE), SimpleNamespace(**CONSTANTS), SimpleNamespace(**LAYOUT)
DIM, SEQ_LEN = shape.hidden_size, SETTINGS["training"]["max_context_length"]
SP = {"enable_sp": SETTINGS["parallelism"]["enable_sequence_parallel"]}
INIT = {"weight": partial(nn.init.normal_, std=constants.initializer_range)}
ONES = {"weight": nn.init.ones_}
Model, Block, RoPE = {
    "llama3": (Llama3Model, Llama3TransformerBlock, common.ComplexRoPE),
    "qwen3": (Qwen3Model, Qwen3TransformerBlock, common.CosSinRoPE),
    "deepseek_v3": (DeepSeekV3Model, DeepSeekV3TransformerBlock, common.ComplexRoPE),
}.get(MODEL, (None, None, None))


def norm(width, placement=None):
    sizes = {"normalized_shape": width, "eps": constants.norm_eps}
    return common.RMSNorm.Config(param_init=ONES, sharding_config=placement, **sizes)


def attention(layer):
    rope = RoPE.Config(dim=shape.qk_rope_head_dim or shape.head_dim, max_context_length=SEQ_LEN, **constants.rope)
    sizes = {"dim": DIM, "n_heads": shape.num_attention_heads, "rope": rope, **SP}
    if shape.kv_lora_rank:
        widths = ("q_lora_rank", "kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim")
        return make_mla_attention_config(
            layer_id=layer,
            mscale=constants.mscale,
            attn_backend="varlen",
            linear_init=INIT,
            norm_init=ONES,
            depth_init=lambda layer: INIT,
            **{name: SHAPE[name] for name in widths},
            **sizes,
        )
    return parts.make_gqa_config(
        n_kv_heads=shape.num_key_value_heads,
        head_dim=shape.head_dim,
        qk_norm=norm(shape.head_dim) if shape.qk_norm else None,
        inner_attention=parts.get_attention_config("varlen"),
        wqkv_param_init=INIT,
        wo_param_init=INIT,
        **sizes,
    )


def feed_forward(layer):
    dense = {"dim": DIM, "w13_param_init": INIT, "w2_param_init": INIT, **SP}
    if not shape.num_experts or layer in constants.dense_layers:
        return parts.make_ffn_config(hidden_dim=shape.intermediate_size, **dense)
    sizes = {"dim": DIM, "num_experts": shape.num_experts, "top_k": shape.num_experts_per_tok}
    score = common.Sigmoid if shape.sigmoid_router else common.Softmax
    routing = {"route_norm": constants.norm_topk_prob, "route_scale": constants.routed_scaling_factor}
    routing |= {"gate_param_init": INIT, "score_func": score.Config(), **sizes}
    if layout.routing == "balanced":
        router = transform.convert_config_type(parts.make_router_config(**routing), RoundRobinTokenChoiceTopKRouter)
    elif constants.has_groups:
        groups = {"num_expert_groups": constants.n_group, "num_limited_groups": constants.topk_group}
        router = make_deepseek_v3_router_config(**groups, **routing)
    else:
        router = parts.make_router_config(**routing)
    experts = parts.make_routed_experts_config(
        hidden_dim=shape.moe_intermediate_size,
        param_init=dict.fromkeys(("w1_EFD", "w2_EDF", "w3_EFD"), INIT["weight"]),
        enable_ep=layout.ep > 1,
        **sizes,
    )
    shared = shape.shared_expert_intermediate_size
    # A sigmoid router has a bias that evens out the load. A softmax router has only the loss.
    balance = {"load_balance_coeff": 1e-3} if shape.sigmoid_router else {"aux_loss_type": "batch_wise"}
    return parts.make_moe_config(
        num_experts=shape.num_experts,
        router=router,
        routed_experts=experts,
        shared_experts=parts.make_shared_expert_ffn_config(hidden_dim=shared, **dense) if shared else None,
        aux_loss_coeff=constants.balance_loss,
        **balance,
        **SP,
    )


def qwen35():
    """From torchtitan's own builders, without the vision tower."""
    from torchtitan.models.qwen3_5 import flavors

    # Of a text, the three sections of the rotary frequencies all get the token's position.
    pairs = constants.rotary_dim // 2
    sections = [(pairs + 2 - axis) // 3 for axis in range(3)]
    rope = flavors.MRoPE.Config(dim=2 * pairs, max_context_length=SEQ_LEN, mrope_section=sections, **constants.rope)
    sizes = {"n_layers": shape.num_hidden_layers, "dim": DIM, "n_heads": shape.num_attention_heads, **constants.qwen35}
    sizes |= {"n_kv_heads": shape.num_key_value_heads, "head_dim": shape.head_dim, "rotary_dim": 2 * pairs}
    sizes |= {"rope": rope, "attn_backend": "varlen", "has_vision_encoder": False, **SP}
    if shape.num_experts:
        sizes |= {"num_experts": shape.num_experts, "top_k": shape.num_experts_per_tok, "enable_ep": layout.ep > 1}
        widths = {"moe_hidden_dim": shape.moe_intermediate_size}
        widths["shared_expert_hidden_dim"] = shape.shared_expert_intermediate_size
        layers = flavors._build_qwen35_moe_layers(**sizes, **widths)
        for experts in (layer.feed_forward for layer in layers if layout.routing == "balanced"):
            experts.router = transform.convert_config_type(experts.router, RoundRobinTokenChoiceTopKRouter)
    else:
        layers = flavors._build_qwen35_layers(hidden_dim=shape.intermediate_size, **sizes)
    last_norm = flavors._offset_norm(DIM, sharding_config=sharding.pre_lm_head_norm_sharding_config(**SP))
    return flavors.Qwen35Model, {"layers": layers, "norm": last_norm, "vision_encoder": None}


def usual_model():
    layers = [
        Block.Config(
            attention_norm=norm(DIM, sharding.norm_sharding_config(**SP)),
            attention=attention(layer),
            ffn_norm=norm(DIM, sharding.norm_sharding_config(**SP)),
            feed_forward=feed_forward(layer),
        )
        for layer in range(shape.num_hidden_layers)
    ]
    own = {"layers": layers, "norm": norm(DIM, sharding.pre_lm_head_norm_sharding_config(**SP))}
    if shape.mtp_layers:
        own["mtp_layers"] = _build_mtp_layers(layers[-1], dim=DIM, num_mtp_layers=shape.mtp_layers, **SP)
    return Model, own


def model():
    kind, own = qwen35() if MODEL == "qwen3_5" else usual_model()
    config = kind.Config(
        **own,
        dim=DIM,
        vocab_size=shape.vocab_size,
        max_context_length=SEQ_LEN,
        enable_weight_tying=shape.tie_word_embeddings,
        tok_embeddings=common.Embedding.Config(
            num_embeddings=shape.vocab_size,
            embedding_dim=DIM,
            param_init={"weight": skip_param_init} if shape.tie_word_embeddings else INIT,
            sharding_config=sharding.token_embedding_sharding_config(**SP),
        ),
        lm_head=common.Linear.Config(
            in_features=DIM,
            out_features=shape.vocab_size,
            param_init=INIT,
            sharding_config=sharding.lm_head_sharding_config(),
        ),
        **({} if layout.compile else {"local_compile_regions": []}),
    )
    config = transform.transform_model_config_(config, list(transforms()))
    if layout.fp8 == "mxfp8":
        # The output head and the routers stay in bf16.
        linears = [".attention.", ".feed_forward.w", ".shared_experts."]
        config = transform.MXFP8LinearConverter.Config(fqns=linears).build().convert(config)
        if shape.num_experts:
            config = transform.MXFP8GroupedLinearConverter.Config().build().convert(config)
    return config


def transforms():
    if layout.lora_rank:
        targets = ["wqkv", "wo"]
        if layout.lora_targets == "all":
            targets += [f"{part}.{name}" for part in ("feed_forward", "shared_experts") for name in ("w13", "w2")]
        yield transform.LoRATransform(rank=layout.lora_rank, alpha=2.0 * layout.lora_rank, target_modules=targets)
    if layout.cp > 1:
        ulysses = {VarlenInnerAttention: UlyssesVarlenInnerAttention, MLAAttention: UlyssesMLAAttention}
        yield transform.ContextParallelTransform(inner_attention_map=ulysses)
    if layout.tp_overlap:
        yield transform.AsyncTensorParallelTransform(enable_sequence_parallel=True, disable_inplace_wgrad_accum=True)
    if layout.dispatcher:
        yield transform.TokenDispatcherTransform(
            dispatcher={"deepep": DeepEPTokenDispatcher, "hybridep": HybridEPTokenDispatcher}[layout.dispatcher],
            num_max_tokens_per_rank=layout.micro_batch_size * SEQ_LEN // (layout.cp * layout.tp),
        )


@dataclass(frozen=True)
class WholeSequences:
    """Packed documents, with attention over spans of one length. Otherwise its cost would depend on the data."""

    dataset: object

    def build(self, *, context, dataset_iteration_policy):
        rows = data.ConcatThenSplitPackingConfig(dataset=self.dataset).build(
            context=replace(context, max_num_documents=None), dataset_iteration_policy=dataset_iteration_policy
        )
        span = layout.document_len or SEQ_LEN
        return rows.map(lambda row: replace(row, positions=np.arange(len(row.input_ids)) % SEQ_LEN % span))


@dataclass(kw_only=True, slots=True)
class FirstLayersRematConfig(FullActivationRematConfig):
    def apply(self, model, **options):
        first = nn.ModuleDict(list(model.layers.named_children())[: layout.recompute_layers])
        FullActivationRematConfig.apply(self, nn.ModuleDict({"layers": first}), **options)


def documents(name):
    if name in DATASETS:
        return DATASETS[name]
    return data.SingleDatasetConfig(
        source=data.IndexedJsonlSource.Config(patterns=(name,)),
        processor=TextProcessor.Config(),
        post_filters=(lambda sample: sample is not None,),
    )


def updated(config, settings):
    def merge(old, new):
        return updated(old, new) if is_dataclass(old) and isinstance(new, dict) else new

    return replace(config, **{key: merge(getattr(config, key), value) for key, value in settings.items()})


def run():
    loader, optim = dict(SETTINGS["dataloader"]), dict(SETTINGS["optim"])
    adam = AdamW.Config(pattern=".*", **optim.pop("optimizer"))
    loss = (MTPLoss if shape.mtp_layers else CrossEntropyLoss).Config(global_vocab_size=shape.vocab_size)
    remat = {"selective": DefaultActivationRematConfig(), "full": FullActivationRematConfig()}
    remat |= {"full": FirstLayersRematConfig()} if layout.recompute_layers else {}
    packing = WholeSequences
    if loader.pop("within_documents", False):
        packing = data.ConcatThenSplitPackingConfig
    # The model comes last, since every change checks it against the other settings.
    config = Trainer.Config(
        model=None,
        dataloader=data.GrainDataLoader.Config(dataset=packing(dataset=documents(loader.pop("dataset")))),
        optim=Optim.Config(optimizer=OptimizersContainer.Config(optimizers=[adam])),
        loss=ChunkedLossWrapper.Config(loss_fn=loss) if layout.fused_loss else loss,
        activation_remat=remat.get(layout.recompute),
    )
    return updated(config, SETTINGS | {"dataloader": loader, "optim": optim, "model": model()})
