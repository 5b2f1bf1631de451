"""How long `meshsweep advise` takes, beside `best` on the same question."""

import tempfile
from pathlib import Path

from shared import ROOT, run, show, under

EXAMPLES = ROOT / "tests/jobs/examples"
LARGE = """torchrun --nnodes 256 --nproc_per_node 8 pretrain_gpt.py --num-layers 60 --hidden-size 7168 --swiglu \\
    --num-attention-heads 128 --disable-bias-linear --seq-length 4096 --vocab-size 129280 --ffn-hidden-size 18432 \\
    --num-experts 256 --moe-router-topk 8 --moe-ffn-hidden-size 2048 --expert-model-parallel-size 32 \\
    --bf16 --pipeline-model-parallel-size 4 --micro-batch-size 1 --global-batch-size 8192 --use-distributed-optimizer
"""

with tempfile.TemporaryDirectory() as scratch:
    Path(scratch, "large.sh").write_text(LARGE)
    jobs = {
        "Llama 8B under Megatron-LM, on 32 GPUs": EXAMPLES / "megatron.sh",
        "Llama 1B under the Trainer, on 8": EXAMPLES / "trainer.sh",
        "256 experts that do not fit, on 2,048": "large.sh",
    }
    for what, job in jobs.items():
        command = ("meshsweep", "advise", job, "--system", "h100-sxm", "--patch", "job.diff")
        under(what, min(run(*command, cwd=scratch)[0] for _ in range(3)), 5, "s")
    question = ("llama-8B", "--gpus", 32, "--system", "h100-sxm", "--seq-len", 4096, "--global-batch-size", 256)
    show("best, on the first of these", f"{min(run('meshsweep', 'best', *question)[0] for _ in range(3)):.2f} s")
