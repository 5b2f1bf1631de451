"""Trains transformers' Llama with DeepSpeed on CPU ranks. meshsweep starts it once a rank, as torchrun would."""

import argparse
import os
import time

os.environ["DS_ACCELERATOR"] = "cpu"

import deepspeed
import torch
from transformers import LlamaConfig, LlamaForCausalLM

parser = argparse.ArgumentParser(description=__doc__)
for name in ("zero-stage", "steps", "seq-len", "micro-batch", "accumulation"):
    parser.add_argument(f"--{name}", type=int, required=True)
parser.add_argument("--shape", type=int, nargs=6, required=True)
arguments = parser.parse_args()

# Compiling DeepSpeed's shared-memory transport would take minutes.
deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
deepspeed.init_distributed("gloo")
torch.manual_seed(0)
sizes = (
    "num_hidden_layers",
    "hidden_size",
    "num_attention_heads",
    "num_key_value_heads",
    "intermediate_size",
    "vocab_size",
)
config = LlamaConfig(**dict(zip(sizes, arguments.shape, strict=True)), use_cache=False)
model = LlamaForCausalLM(config)
settings = {
    "train_micro_batch_size_per_gpu": arguments.micro_batch,
    "gradient_accumulation_steps": arguments.accumulation,
    "gradient_clipping": 1.0,
    "zero_optimization": {"stage": arguments.zero_stage, "reduce_bucket_size": 25_000_000},
}
optimizer = torch.optim.AdamW(model.parameters(), 3e-4, fused=True)
engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=settings)

torch.manual_seed(engine.global_rank)
for step in range(1, arguments.steps + 1):
    batch = torch.randint(config.vocab_size, (arguments.accumulation, arguments.micro_batch, arguments.seq_len))
    torch.distributed.barrier()
    start = time.perf_counter()
    for tokens in batch:
        loss = engine(tokens, labels=tokens).loss
        engine.backward(loss)
        engine.step()
    print(f"step {step} took {time.perf_counter() - start} s, loss {loss.item()}")

# gloo's threads can abort a process that exits while they are still letting go of the last collective.
torch.distributed.barrier()
torch.distributed.destroy_process_group()
