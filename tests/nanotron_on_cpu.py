"""Runs a Python script, given as the first argument, with what nanotron needs of a GPU replaced by plain PyTorch.

Each rank writes its parameter count, its losses and a sum of its weights to `rank<N>.json`. Beside a
`reference.pt` of odd_models.py, it writes the error of its logits with those weights instead, and takes no step.
"""

import atexit
import importlib.abc
import importlib.machinery
import json
import os
import runpy
import sys
from pathlib import Path
from unittest.mock import MagicMock

import torch
import torch.distributed as dist
from torch.nn import functional

ABSENT = ("flash_attn", "grouped_gemm", "transformer_engine", "transformer_engine_extensions", "triton", "numba")
ABSENT += ("datasets", "datatrove", "lighteval", "s3fs", "boto3", "transformers", "wandb")


class Stubs(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name, path, target=None):
        return importlib.machinery.ModuleSpec(name, self, is_package=True) if name.split(".")[0] in ABSENT else None

    def create_module(self, spec):
        return MagicMock(__name__=spec.name, __path__=[], __spec__=spec, __version__="2.7.0", **KERNELS)

    def exec_module(self, module):
        pass


class Rotary(torch.nn.Module):
    """Like flash-attn's, it turns the two halves of a head, with the frequencies of `_compute_inv_freq`."""

    def __init__(self, dim, base, **options):
        super().__init__()
        self.dim, self.base = dim, base

    def _compute_inv_freq(self, device=None):
        return self.base ** -(torch.arange(0, self.dim, 2) / self.dim)

    def forward(self, q, kv=None, **kwargs):
        angles = torch.outer(torch.arange(q.shape[1]), self._compute_inv_freq())[:, None]

        def turned(x):
            pairs = torch.complex(*x.float().chunk(2, -1)) * torch.polar(torch.ones_like(angles), angles)
            return torch.cat([pairs.real, pairs.imag], -1).to(x.dtype)

        return turned(q), torch.stack([turned(kv[:, :, 0]), kv[:, :, 1]], 2)


def rms_norm(x, weight, bias, eps, **kwargs):
    return functional.rms_norm(x, weight.shape, weight, eps)


def attention(q, k, v, max_seqlen_q, **kwargs):
    heads_first = (x.unflatten(0, (-1, max_seqlen_q)).transpose(1, 2) for x in (q, k, v))
    out = functional.scaled_dot_product_attention(*heads_first, is_causal=True, enable_gqa=True)
    return out.transpose(1, 2).flatten(0, 1)


def packed_attention(q, kv, starts_q, starts_k, max_seqlen, *args, return_attn_probs=False, **kwargs):
    out = attention(q, *kv.unbind(1), max_seqlen)
    return (out, torch.zeros(q.shape[1], q.shape[0]), None) if return_attn_probs else out


KERNELS = {
    "RotaryEmbedding": Rotary,
    "layer_norm_fn": rms_norm,
    "flash_attn_varlen_func": attention,
    "flash_attn_varlen_kvpacked_func": packed_attention,
}


def replace_cuda():
    for name in ("set_device", "synchronize", "reset_peak_memory_stats", "Stream", "stream", "device"):
        setattr(torch.cuda, name, MagicMock())
    for name in ("memory_allocated", "max_memory_allocated", "memory_reserved", "max_memory_reserved"):
        setattr(torch.cuda, name, lambda *args: 0)
    torch.cuda.get_rng_state, torch.cuda.set_rng_state = lambda *args: torch.get_rng_state(), lambda *args: None
    torch.cuda.current_device = lambda: "cpu"
    # Unlike NCCL, gloo averages with an operation that autograd sees.
    all_reduce = dist.all_reduce
    dist.all_reduce = lambda tensor, *args, **kwargs: all_reduce(tensor.detach(), *args, **kwargs)
    # nanotron's 1f1b counts on sends that do not hold up the host. gloo's wait for the receiver.
    isend, sent = dist.isend, []

    def send(tensor, *args, **kwargs):
        sent.append(isend(tensor.detach().clone(), *args, **kwargs))
        return MagicMock()

    dist.send = dist.isend = send


def logit_error(model):
    reference = torch.load("../reference.pt")
    sources = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}
    names = {"token_position_embeddings.token_embedding": "embed_tokens", "final_layer_norm": "norm"}
    names |= {"decoder.": "layers.", ".attn.": ".self_attn.", "model.lm_head": "lm_head"}
    with torch.no_grad():
        for name, weight in model.named_parameters():
            name = name.replace(".pp_block", "")
            for theirs, ours in names.items():
                name = name.replace(theirs, ours)
            module = name.split(".")[-2]
            parts = [reference["weights"][name.replace(module, part)] for part in sources.get(module, [module])]
            weight.copy_(torch.cat(parts))
        tokens = reference["tokens"]
        logits = model.model(input_ids=tokens, input_mask=torch.ones_like(tokens, dtype=torch.bool))[:, 0]
    return ((logits - reference["logits"]).abs().max() / reference["logits"].std()).item()


def record_steps():
    from nanotron import trainer
    from nanotron.nn import rotary
    from nanotron.parallel import ParallelContext

    rotary.FlashRotaryEmbedding = Rotary
    ParallelContext.set_device = lambda context: None
    trainer.log_libraries_versions = lambda logger: None
    trainer.wandb = None
    record, step = {"losses": []}, trainer.DistributedTrainer.training_step

    def training_step(self, dataloader):
        if Path("../reference.pt").exists():
            record["logit_error"] = logit_error(self.unwrapped_model)
            sys.exit()
        result = step(self, dataloader)
        weights = list(self.model.parameters())
        state = self.optimizer.get_base_optimizer().state.values()
        record["losses"] += [] if result[1] is None else [result[1].item()]
        record.update(
            model=type(self.unwrapped_model).__name__,
            parameters=self.num_params["total"],
            local_parameters=sum(weight.numel() for weight in weights),
            moments=sum(entry["exp_avg"].numel() for entry in state),
            weight_sum=sum(weight.double().abs().sum().item() for weight in weights),
        )
        return result

    trainer.DistributedTrainer.training_step = training_step
    atexit.register(lambda: Path(f"rank{os.environ['RANK']}.json").write_text(json.dumps(record)))


if __name__ == "__main__":
    # These look for triton, and must not find its stub.
    import torch._dynamo
    import torch.distributed.nn

    sys.meta_path.insert(0, Stubs())
    replace_cuda()
    dist.init_process_group("gloo")
    record_steps()
    del sys.argv[0]
    runpy.run_path(sys.argv[0], run_name="__main__")
    dist.barrier()
    dist.destroy_process_group()
