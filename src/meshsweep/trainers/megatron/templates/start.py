"""Runs a Megatron-LM script with those constants of the model for which Megatron has no flag.

Variables name the script (MEGATRON_SCRIPT) and the constants (GROUP_SCORE_EXPERTS, LATENT_NORM_EPS, DOCUMENT_LEN).
This file is copied into a run's folder and runs in the job's Python, so it needs only the standard library.
"""

import importlib
import os
import runpy
import sys
from pathlib import Path
from typing import Any


def score_groups_by(count: int) -> None:
    """A group scores as the sum of its best `count` experts. Megatron would take a token's experts over its groups."""

    def choose(scores: Any, topk: int, num_tokens: int, num_experts: int, num_groups: int, group_topk: int) -> Any:
        by_group = scores.view(num_tokens, num_groups, -1)
        group_scores = by_group.topk(count).values.sum(-1)
        is_open = group_scores.new_zeros(group_scores.shape).scatter(1, group_scores.topk(group_topk).indices, 1) > 0
        return by_group.masked_fill(~is_open[..., None], -float("inf")).view(num_tokens, num_experts).topk(topk)

    routing: Any = importlib.import_module("megatron.core.transformer.moe.moe_utils")
    if not hasattr(routing, "group_limited_topk"):
        sys.exit("This Megatron-LM has no group_limited_topk, so its router cannot be made the model's.")
    routing.group_limited_topk = choose


def set_latent_epsilon(eps: float) -> None:
    """Megatron would give the norms within latent attention the epsilon of all the others."""
    attention = importlib.import_module("megatron.core.transformer.multi_latent_attention").MLASelfAttention
    build = attention.__init__

    def build_with_epsilon(self: Any, *arguments: Any, **options: Any) -> None:
        build(self, *arguments, **options)
        # Transformer Engine fuses each norm into the projection that follows it.
        holders = (self.q_layernorm, self.kv_layernorm, self.linear_q_up_proj, self.linear_kv_up_proj)
        if len(norms := [module for module in holders if hasattr(module, "eps")]) != 2:
            sys.exit("This Megatron-LM has its latent norms elsewhere, so they cannot be given the model's epsilon.")
        for norm in norms:
            norm.eps = eps

    attention.__init__ = build_with_epsilon


def set_mock_documents(length: int) -> None:
    """Megatron's mock documents would have random lengths up to 4,096."""
    documents = importlib.import_module("megatron.core.datasets.gpt_dataset").MockGPTLowLevelDataset
    build = documents.__init__

    def build_with_length(self: Any, *arguments: Any, **options: Any) -> None:
        build(self, *arguments, **options)
        self.sequence_lengths[:] = length

    documents.__init__ = build_with_length


def set_constants() -> None:
    if length := os.environ.get("DOCUMENT_LEN"):
        set_mock_documents(int(length))
    if count := os.environ.get("GROUP_SCORE_EXPERTS"):
        score_groups_by(int(count))
    if eps := os.environ.get("LATENT_NORM_EPS"):
        set_latent_epsilon(float(eps))


if __name__ == "__main__":
    sys.argv[0] = os.environ["MEGATRON_SCRIPT"]
    sys.path[0] = str(Path(sys.argv[0]).parent)
    set_constants()
    runpy.run_path(sys.argv[0], run_name="__main__")
