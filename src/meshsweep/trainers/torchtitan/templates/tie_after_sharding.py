from torch import nn
from torchtitan.models.qwen3.infra import parallelize


# FSDP refuses a weight that two of its groups share. torchtitan ties the two again when it initializes them.
def apply_fsdp_untied(model, *arguments, apply=parallelize.apply_fsdp, **options):
    if model.output.weight is model.tok_embeddings.weight:
        model.output.weight = nn.Parameter(model.output.weight.detach().clone())
    apply(model, *arguments, **options)


parallelize.apply_fsdp = apply_fsdp_untied
