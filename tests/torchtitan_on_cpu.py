"""Runs the real torchtitan on a CPU, in each of the run folders given: `python torchtitan_on_cpu.py VERSION FOLDER...`.

A folder's start.json has the arguments and variables of our command, and how far to go: `build` stops once the model is
built on the meta device, `start` before the first step, and `train` at the end. `logits` loads the starting weights,
and compares the model in fp32 with the `reference.pt` of odd_models.py, beside the folder. The log goes to log.txt and
the findings to found.json. What is replaced here needs a GPU, the network or a newer torch.
"""

import gc
import importlib
import json
import os
import signal
import sys
import time
import traceback
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import MagicMock

import torch
import torch._dynamo
import torch._inductor.compile_fx
import torch.utils.flop_counter
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import Shard
from torch.distributed.tensor.experimental import implicit_replication
from torch.distributed.tensor.experimental._attention import _cp_options
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

MODELS = ("llama3", "qwen3", "deepseek_v3")
RESERVED_GIB = 3
found = {}


class Built(BaseException):
    pass


class Documents(list):
    def state_dict(self):
        return {}


def pretend_device():
    torch.set_num_threads(1)
    torch.compile = lambda function=None, **options: function or (lambda function: function)
    torch._utils._get_available_device_type = lambda: "cpu"
    torch.cpu.get_device_name = lambda device: "H100"
    torch.cpu.get_device_properties = lambda device: SimpleNamespace(total_memory=80 * 2**30)
    torch.cpu.memory_stats = lambda device: {"reserved_bytes.all.peak": RESERVED_GIB * 2**30}
    torch.cpu.reset_peak_memory_stats = torch.cpu.empty_cache = lambda: None
    torch.cpu.current_device = lambda: 0
    torch.Tensor.pin_memory = lambda tensor: tensor
    for name in ("datasets", "datasets.distributed", "torch.utils.tensorboard"):
        sys.modules[name] = MagicMock()


def import_without_triton(*modules):
    """The stand-in goes again, since torch would take it for the real one."""
    names = ("triton", "triton.language")
    sys.modules.update(dict.fromkeys(names, MagicMock()))
    for module in modules:
        importlib.import_module(module)
    for name in names:
        del sys.modules[name]


def note_model(model):
    found["parameters"] = sum(weight.numel() for weight in model.parameters())
    found["adapters"] = sum(weight.numel() for name, weight in model.named_parameters() if "lora" in name)
    found["trained"] = sum(weight.numel() for weight in model.parameters() if weight.requires_grad)
    found["dtypes"] = sorted({str(weight.dtype) for weight in model.parameters()})
    found["classes"] = {name: type(module).__name__ for name, module in model.named_modules()}
    found["weights"] = {name: type(weight.data).__name__ for name, weight in model.named_parameters()}
    if found["depth"] == "build":
        raise Built


def compute_in_fp32():
    def grouped_mm(x_ti, weight_eio, offs):
        pieces = x_ti.tensor_split(offs.tolist())
        outputs = [piece @ weight for piece, weight in zip(pieces, weight_eio, strict=False)]
        return torch.cat([*outputs, x_ti.new_zeros(len(pieces[-1]), weight_eio.shape[-1])])

    def to(tensor, *arguments, real=torch.Tensor.to, **options):
        return real(tensor, *(torch.float32 if each is torch.bfloat16 else each for each in arguments), **options)

    torch.Tensor.bfloat16, torch.Tensor.to = torch.Tensor.float, to
    torch._grouped_mm = torch.nn.functional.grouped_mm = grouped_mm
    sys.modules["torchtitan.config"].TORCH_DTYPE_MAP["bfloat16"] = torch.float32


def note_logit_error(logits_of):
    reference = torch.load("../reference.pt")
    with torch.no_grad():
        difference = logits_of(reference["tokens"]) - reference["logits"]
    found["logit_error"] = (difference.abs().max() / reference["logits"].std()).item()


def stop_before_steps(trainer, logits_of):
    def train(self, real=trainer.train):
        if found["depth"] == "logits":
            note_logit_error(lambda tokens: logits_of(self, tokens))
        if found["depth"] in ("start", "logits"):
            raise Built
        real(self)

    trainer.train = train


def prepare_02():
    models = (f"torchtitan.models.{name}" for name in MODELS)
    import_without_triton("torchtitan.train", *models, "torchao.prototype.moe_training.conversion_utils")
    from torchtitan import train
    from torchtitan.components.quantization import float8, mx
    from torchtitan.distributed import expert_parallel
    from torchtitan.hf_datasets import text_datasets
    from torchtitan.models.moe import kernels
    from torchtitan.protocols.model_converter import ModelConvertersContainer

    def convert(self, model, real=ModelConvertersContainer.convert):
        real(self, model)
        found["rotation"] = _cp_options.rotate_method.name
        note_model(model)

    def logits_of(trainer, tokens):
        assert trainer.checkpointer.load()
        return trainer.model_parts[0](tokens)[0]

    def read_documents(path, **options):
        return [json.loads(line) for line in Path(path, "data.json").read_text().splitlines()]

    # The CPU's flash kernel takes no DTensors, and its histogram no integers.
    plain = sdpa_kernel(SDPBackend.MATH)(scaled_dot_product_attention)
    torch.nn.functional.scaled_dot_product_attention = implicit_replication()(plain)
    torch.histc = lambda values, real=torch.histc, **options: real(values.float(), **options).to(values.dtype)
    # Before torch 2.13, a fake collective leaves its output as it finds it.
    expert_parallel.all_to_all_single = lambda counts, *splits, group: torch.full_like(counts, 2**50)
    ModelConvertersContainer.convert = convert
    # Its default is the command line as it was at the import.
    train.ConfigManager.parse_args = lambda self, real=train.ConfigManager.parse_args: real(self, sys.argv[1:])
    float8.has_cuda_capability = mx.has_cuda_capability = lambda *version: True
    stop_before_steps(train.Trainer, logits_of)
    kernels.fill_indices_wrapper = kernels.fill_indices_cpu
    text_datasets.load_dataset = read_documents
    text_datasets.Dataset = type("Dataset", (), {})
    text_datasets.split_dataset_by_node = lambda documents, rank, ranks: Documents(documents[rank::ranks])
    return lambda: train.main(train.Trainer)


def attend(q_thd, k_thd, v_thd, starts, *lengths, scale=None, **options):
    found["sequences"] = [length for length in starts.diff().tolist() if length]
    pieces = zip(*(x_thd.transpose(0, 1).split(found["sequences"], 1) for x_thd in (q_thd, k_thd, v_thd)), strict=True)
    outputs = [scaled_dot_product_attention(*qkv, is_causal=True, scale=scale, enable_gqa=True) for qkv in pieces]
    return torch.cat(outputs, 1).transpose(0, 1)


def prepare_04():
    from torch.distributed import fsdp, pipelining

    ao = ("mx_formats.kernels", "moe_training.config", "moe_training.utils")
    absent = (
        "renderers",
        "renderers.configs",
        "torchtitan.distributed.deepep",
        "torchtitan.models.common.attn_gym",
        *(f"torchao.prototype.{n}" for n in ao),
    )
    sys.modules.update(dict.fromkeys(absent, MagicMock()))
    pipelining.analyze_pipeline_activation_liveness = pipelining.PipelineStageInfo = None
    policy = fsdp.MixedPrecisionPolicy
    fsdp.MixedPrecisionPolicy = lambda param_dtype_override_fn=None, **options: policy(**options)

    def shard_alone(modules, *, mp_policy, real=fsdp.fully_shard, **options):
        """This torch cannot shard 0.4's weights, so FSDP gets a group of one rank."""
        if not alone:
            group = torch.distributed.new_group([torch.distributed.get_rank()])
            alone.append(torch.distributed.DeviceMesh.from_group(group, "cpu", mesh_dim_names=("dp_shard",)))
        # A checkpoint's converter takes stacked matrices apart, so they must not be sharded along the stack.
        by_rows = {"shard_placement_fn": lambda weight: Shard(1) if weight.ndim == 3 and len(weight) == 2 else None}
        return real(modules, mesh=alone[0], mp_policy=mp_policy, **by_rows)

    alone, fsdp.fully_shard = [], shard_alone
    import_without_triton("torchtitan.train", *(f"torchtitan.models.{name}.flavors" for name in MODELS))
    from torchtitan import train
    from torchtitan.config.transform import quantization
    from torchtitan.distributed import utils
    from torchtitan.models.common import config_utils
    from torchtitan.models.common.attention import attention
    from torchtitan.models.common.decoder import Decoder

    def build(self, real=Decoder.Config.build):
        model = real(self)
        note_model(model)
        return model

    def logits_of(trainer, tokens):
        engine = trainer.engine
        engine.load_checkpoint()
        inputs = next(trainer.microbatch_generator(trainer.dataloader))
        inputs = inputs[0] if isinstance(inputs, list) else inputs
        counts = torch.tensor([tokens.numel()])
        _, _, options, _ = engine._preprocess_microbatch_group([inputs], global_routing_token_counts=counts)
        with engine.parallelism_context.activate_spmd():
            return engine.model_parts[0](tokens[0], **options)

    Decoder.Config.build = build
    torch._C._set_storage_data_ptr_access_error_msg = lambda storage, message: None
    torch.distributed.set_timeout = lambda timeout, group: None
    # Under `shard_alone` a weight is this rank's share, as it is without FSDP.
    config_utils.DTensor = type("DTensor", (), {})
    utils.dist_config = SimpleNamespace(pipeline_per_edge_p2p=False)
    quantization.has_cuda_capability = quantization.find_spec = lambda *arguments: True
    stop_before_steps(train.Trainer, logits_of)
    attention.varlen_attn = attend
    return train.main


def run_as_rank():
    """In place of `python -m torchtitan.train` of 0.2. It notes each micro-batch in batches<RANK>.jsonl."""
    if sys.orig_argv[1:3] != ["-m", "torchtitan.train"]:
        return
    sys.argv = sys.orig_argv[2:]
    pretend_device()
    main = prepare_02()
    trainer = sys.modules["torchtitan.train"].Trainer

    def step(self, *, input_dict, labels, real=trainer.forward_backward_step, **others):
        with Path(f"batches{os.environ['RANK']}.jsonl").open("a") as batches:
            print(json.dumps([input_dict["input"].tolist(), labels.tolist()]), file=batches)
        return real(self, input_dict=input_dict, labels=labels, **others)

    def divide_by(self, factor, real=FSDPModule.set_gradient_divide_factor):
        """gloo cannot scale within a reduction."""
        real(self, factor)
        self.set_force_sum_reduction_for_comms(True)

    FSDPModule.set_gradient_divide_factor = divide_by
    trainer.forward_backward_step, found["depth"] = step, "train"
    main()
    sys.stdout.flush()
    os._exit(0)


def run_in(folder, main):
    start = json.loads((folder / "start.json").read_text())
    os.chdir(folder)
    with (folder / "log.txt").open("w") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    os.environ.update(start["env"])
    sys.path.insert(0, str(folder))
    sys.argv[1:], found["depth"] = start["arguments"], start["depth"]
    time.sleep = lambda seconds, real=time.sleep: real(min(seconds, 0.01))
    signal.alarm(200)
    if start["depth"] == "logits":
        compute_in_fp32()
    if ranks := start.get("fake_ranks"):
        os.environ["LOCAL_RANK"] = "0"
        torch.distributed.init_process_group("fake", rank=ranks - 1, world_size=ranks)
    try:
        main()
    except Built:
        pass
    except BaseException:
        found["error"] = traceback.format_exc()
    (folder / "found.json").write_text(json.dumps(found))
    sys.stdout.flush()


if __name__ == "__main__":
    version, *folders = sys.argv[1:]
    pretend_device()
    main = {"0.2": prepare_02, "0.4": prepare_04}[version]()
    gc.freeze()
    # A fork for each run shares the slow imports, and nothing else.
    for folder in folders:
        if not os.fork():
            run_in(Path(folder), main)
            os._exit(0)
        os.wait()
