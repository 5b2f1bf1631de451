from torchtitan.distributed import activation_checkpoint
from torchtitan.tools.logging import logger

RECOMPUTED_OF_A_STAGE, RECOMPUTED_LAYERS = ...


# torchtitan can recompute every n-th layer, but not any number of them.
def checkpoint_some(block, *arguments, base_fqn, apply=activation_checkpoint._apply_ac_to_transformer_block, **options):
    if int(base_fqn.removeprefix("layers.")) not in RECOMPUTED_LAYERS:
        return block
    logger.info(f"Applied recomputation to {base_fqn}, one of the first {RECOMPUTED_OF_A_STAGE} of its stage")
    return apply(block, *arguments, base_fqn=base_fqn, **options)


activation_checkpoint._apply_ac_to_transformer_block = checkpoint_some
