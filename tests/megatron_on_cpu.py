"""Runs Megatron's own code on command lines, as far as it goes without a GPU.

Usage: megatron_on_cpu.py CASES.json RESULTS.json, with Megatron on the path. A case has `words`, `env`, the GPU's
`arch`, and `builds`. Each is parsed and validated as given. Transformer Engine is absent, so the model is then built
from Megatron's local layers, on the meta device, for the first rank of each pipeline stage. A case with a
`reference` from odd_models.py has its model built on the CPU with those weights, and gives the error of its logits.
"""

import argparse
import contextlib
import io
import json
import os
import runpy
import sys
import traceback
import typing
import warnings
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch
import torch._dynamo
import torch.distributed as dist
import torch.distributed.tensor
import typing_extensions
from megatron_stand_ins import transformer_engine
from megatron_weights import converted
from torch.testing._internal.distributed.fake_pg import FakeStore

warnings.simplefilter("ignore")
typing.override = typing_extensions.override
torch.compile = lambda function=None, **_: function or (lambda later: later)
for name in ("triton", "triton.language"):
    sys.modules[name] = mock.MagicMock(__version__="3.0.0")

from megatron.core import parallel_state, utils  # noqa: E402

utils.get_te_version = lambda: utils.PkgVersion("2.19.0")
utils.is_te_min_version = lambda *_, **__: True

from megatron.core.distributed.fsdp import mcore_adapter_v1 as fsdp  # noqa: E402
from megatron.core.models.common.embeddings import rope_utils  # noqa: E402
from megatron.core.process_groups_config import ProcessGroupCollection  # noqa: E402
from megatron.core.tensor_parallel import random  # noqa: E402
from megatron.core.transformer import multi_latent_attention, multi_token_prediction  # noqa: E402
from megatron.core.transformer.dot_product_attention import DotProductAttention  # noqa: E402
from megatron.core.transformer.moe import moe_utils  # noqa: E402
from megatron.core.transformer.utils import is_layer_window_attention  # noqa: E402
from megatron.training import argument_utils, arguments, vocab_utils  # noqa: E402
from megatron.training.models.gpt import GPTModelBuilder  # noqa: E402
from megatron.training.models.hybrid import HybridModelBuilder  # noqa: E402

START = str(Path(__file__).parents[1] / "src/meshsweep/trainers/megatron/templates/start.py")


def configure(case):
    """What `pretrain_gpt.py` and `pretrain` do before they touch a GPU."""
    sys.argv = ["pretrain_gpt.py", *case["words"]]
    torch.cuda.get_device_capability = lambda *_: (case["arch"], 0)
    torch.cuda.get_device_properties = lambda *_: SimpleNamespace(major=case["arch"])
    args = arguments.validate_args(arguments.parse_args(), {"tokenizer_type": "GPT2BPETokenizer"})
    data = argument_utils.gpt_data_config_from_args(args)
    of_model = (
        argument_utils.hybrid_config_from_args if args.hybrid_layer_pattern else argument_utils.gpt_config_from_args
    )
    config = argument_utils.pretrain_cfg_container_from_args(args, of_model(args), data_cfg=data)
    config.validate()
    config.finalize()
    if args.tokenizer_type == "NullTokenizer":
        vocab_utils.build_tokenizer_and_pad_vocab_size(
            config.tokenizer, args.make_vocab_size_divisible_by, args.tensor_model_parallel_size
        )
        argument_utils.resolve_tokenizer_vocab_size(config)
    return args, config


@contextlib.contextmanager
def process_groups(args, rank):
    dist.init_process_group("fake", rank=rank, world_size=args.world_size, store=FakeStore())
    try:
        parallel_state.initialize_model_parallel(
            args.tensor_model_parallel_size,
            args.pipeline_model_parallel_size,
            args.virtual_pipeline_model_parallel_size,
            context_parallel_size=args.context_parallel_size,
            hierarchical_context_parallel_sizes=args.hierarchical_context_parallel_sizes,
            expert_model_parallel_size=args.expert_model_parallel_size,
            expert_tensor_parallel_size=args.expert_tensor_parallel_size,
            num_distributed_optimizer_instances=args.num_distributed_optimizer_instances,
            create_gloo_process_groups=False,
        )
        yield ProcessGroupCollection.use_mpu_process_groups()
    finally:
        parallel_state.destroy_model_parallel()
        dist.destroy_process_group()


def make_fsdp_meshes(args, groups):
    """Its FSDP asserts that they agree with the process groups."""
    ep = args.expert_model_parallel_size
    if args.num_distributed_optimizer_instances > 1:
        fsdp._get_hsdp_tp_mesh(groups.inter_dist_opt, groups.intra_dp_cp, groups.tp)
        fsdp._get_hsdp_tp_mesh(groups.inter_dist_opt, groups.intra_expt_dp, groups.expt_tp, ep)
    else:
        fsdp._get_dp_tp_mesh(groups.dp_cp, groups.tp)
        fsdp._get_dp_tp_mesh(groups.expt_dp, groups.expt_tp, ep)


def whole_size(name, parameter, args):
    """Over all the ranks that share out this parameter."""
    if getattr(parameter, "shared", False):
        return 0
    is_expert = ".experts." in name
    tp = args.expert_tensor_parallel_size if is_expert else args.tensor_model_parallel_size
    is_split = getattr(parameter, "tensor_model_parallel", False)
    return parameter.numel() * (tp if is_split else 1) * (args.expert_model_parallel_size if is_expert else 1)


def use_local_layers(model):
    # What only Transformer Engine can do. None of it adds a parameter.
    local = {"transformer_impl": "local", "fp8": None, "sequence_parallel": False, "context_parallel_size": 1}
    local |= dict.fromkeys(("persist_layer_norm", "gradient_accumulation_fusion", "perform_initialization"), False)
    local |= {"moe_grouped_gemm": False, "moe_permute_fusion": False, "moe_token_dispatcher_type": "alltoall"}
    vars(model.transformer).update(local)


class OnCpu(torch.overrides.TorchFunctionMode):
    """Megatron names the GPU wherever it makes or moves a tensor."""

    def __torch_function__(self, function, types, arguments=(), options=None):
        def on_cpu(value):
            return "cpu" if isinstance(value, torch.device) else value

        options = (options or {}) | ({"device": "cpu"} if "device" in (options or {}) else {})
        return torch.device("cpu") if function is torch.device else function(*map(on_cpu, arguments), **options)


def logit_error(args, config, path):
    """The largest difference from the reference's logits, over their spread."""
    reference, model = torch.load(path), config.model
    use_local_layers(model)
    # The local experts would clamp before their bias in the fused kernel. The grouped ones add it within the multiply.
    model.transformer.bias_activation_fusion &= not model.transformer.num_moe_experts
    fusions = ("apply_rope_fusion", "masked_softmax_fusion", "moe_router_fusion", "bf16")
    vars(model.transformer).update(
        dict.fromkeys(fusions, False), use_cpu_initialization=True, params_dtype=torch.float32
    )
    with (
        process_groups(args, 0) as groups,
        mock.patch("torch.cuda.current_device", lambda: 0),
        OnCpu(),
        torch.no_grad(),
    ):
        built = GPTModelBuilder(model).build_model(groups).eval()
        weights = converted(reference["weights"], model.transformer, model.share_embeddings_and_output_weights)
        missing, unexpected = built.load_state_dict(weights, strict=False)
        assert not [name for name in missing if "_extra_state" not in name] + unexpected, (missing, unexpected)
        tokens = reference["tokens"]
        logits = built(tokens, torch.arange(tokens.shape[1])[None], None)[0]
    return ((logits - reference["logits"]).abs().max() / reference["logits"].std()).item()


def build(args, config, needs_engine):
    model, pp = config.model, args.pipeline_model_parallel_size
    use_local_layers(model)
    if needs_engine:
        vars(model.transformer).update(transformer_impl="transformer_engine", moe_grouped_gemm=True)
        model.hybrid_stack_spec = sys.modules["megatron.core.models.hybrid.hybrid_layer_specs"].hybrid_stack_spec
    parameters, stages, builder = 0, {}, HybridModelBuilder if args.hybrid_layer_pattern else GPTModelBuilder
    for stage in range(pp):
        with process_groups(args, stage * args.world_size // pp) as groups:
            if args.use_megatron_fsdp:
                make_fsdp_meshes(args, groups)
            for chunk in range(args.virtual_pipeline_model_parallel_size or 1):
                vp_stage = chunk if args.virtual_pipeline_model_parallel_size else None
                place, last = chunk * pp + stage, pp * (args.virtual_pipeline_model_parallel_size or 1) - 1
                with torch.device("meta"):
                    part = builder(model).build_model(groups, place == 0, place == last, vp_stage)
                parameters += sum(whole_size(name, each, args) for name, each in part.named_parameters())
                stages[place] = [layer.layer_number for layer in part.decoder.layers]
    windows = [
        args.window_size[0] + 1
        if is_layer_window_attention(args.window_size, args.window_attn_skip_freq, number)
        else 0
        for number in range(1, args.num_layers + 1)
    ]
    return {"parameters": parameters, "stages": [stages[index] for index in sorted(stages)], "windows": windows}


def mock_documents():
    """Their lengths, under the script that starts Megatron."""
    from megatron.core.datasets.gpt_dataset import MockGPTLowLevelDataset

    runpy.run_path(START)["set_constants"]()
    documents = MockGPTLowLevelDataset(SimpleNamespace(vocab_size=100, eod=0))
    return sorted({len(documents[index]) for index in range(50)})


def result_of(case):
    log, result = io.StringIO(), {}
    with mock.patch.dict(os.environ, case["env"], clear=True), contextlib.redirect_stdout(log):
        try:
            args, config = configure(case)
            result = {"reduces_in_fp32": config.ddp.grad_reduce_in_fp32, "tokenizer": args.tokenizer_type}
            result["recomputed"] = config.model.transformer.recompute_modules
            if args.dataloader_inter_document_masking:
                result["mock_documents"] = mock_documents()
            needs_engine = args.hybrid_layer_pattern or args.experimental_attention_variant
            with transformer_engine() if needs_engine else contextlib.nullcontext():
                result |= build(args, config, needs_engine) if case["builds"] else {}
            if "reference" in case:
                attention = multi_latent_attention.MLASelfAttention
                with (
                    mock.patch.object(moe_utils, "group_limited_topk", moe_utils.group_limited_topk),
                    mock.patch.object(attention, "__init__", attention.__init__),
                ):
                    if start := case["start"]:
                        runpy.run_path(start)["set_constants"]()
                    result["logit_error"] = logit_error(args, config, case["reference"])
        except (Exception, SystemExit):
            result["error"] = traceback.format_exc(limit=-4)
    return result | {"log": log.getvalue()}


def stand_in_for_the_gpu():
    torch.cuda.Stream = mock.Mock
    torch.cuda.current_stream, torch.cuda.stream = mock.Mock(), lambda _: contextlib.nullcontext()
    torch.Tensor.record_stream = lambda *_: None
    multi_latent_attention.QuantizedTensor = ()
    multi_token_prediction.is_inference_column_parallel_linear = lambda module: False
    # The precision-aware optimizer looks for these arguments of Transformer Engine's.
    adam = SimpleNamespace(
        FusedAdam=lambda master_weights, master_weight_dtype, exp_avg_dtype, exp_avg_sq_dtype, use_decoupled_grad: None
    )
    sys.modules["transformer_engine.pytorch.optimizers"] = adam
    torch.cuda.current_device = lambda: "meta"
    torch.cuda.is_current_stream_capturing = lambda: False
    random.CudaRNGStatesTracker.fork = lambda *_: contextlib.nullcontext()
    torch.Tensor.cuda = lambda tensor, *_, **__: tensor
    rope_utils.fused_apply_rotary_pos_emb = rope_utils.fused_apply_rotary_pos_emb_thd = mock.Mock()
    for kernel in (
        "permute",
        "permute_with_probs",
        "sort_chunks_by_index",
        "sort_chunks_by_index_with_probs",
        "unpermute",
    ):
        setattr(moe_utils, f"fused_{kernel}", mock.Mock())
    # Only Transformer Engine's attention takes the widths of latent attention's keys and values.
    start = DotProductAttention.__init__
    DotProductAttention.__init__ = lambda *given, k_channels=0, v_channels=0, **named: start(*given, **named)


if __name__ == "__main__":
    stand_in_for_the_gpu()
    # Making the parser takes a second.
    parser = arguments.add_megatron_arguments(argparse.ArgumentParser(allow_abbrev=False))
    arguments.add_megatron_arguments = lambda _: parser
    Path(sys.argv[2]).write_text(json.dumps([result_of(case) for case in json.loads(Path(sys.argv[1]).read_text())]))
