"""Transformer Engine's modules as their weights alone, for the models that Megatron builds from nothing else."""

import contextlib
import importlib
import sys
from unittest import mock

import torch

_SPECS = ("core.models.hybrid.hybrid_layer_specs", "core.models.gpt.experimental_attention_variant_module_specs")


def _weight(*shape, is_split=False):
    weight = torch.nn.Parameter(torch.empty(shape))
    weight.tensor_model_parallel = is_split
    return weight


class Linear(torch.nn.Module):
    is_split, has_norm = False, False

    def __init__(self, input_size, output_size, *, config, bias, is_expert=False, count=1, **options):
        super().__init__()
        assert not bias
        parts = (
            config.expert_tensor_parallel_size if is_expert else config.tensor_model_parallel_size
        ) ** self.is_split
        self.weight = _weight(count * output_size * input_size // parts, is_split=self.is_split)
        self.layer_norm_weight = _weight(input_size) if self.has_norm else None


class SplitLinear(Linear):
    is_split = True


class NormAndLinear(SplitLinear):
    has_norm = True


class GroupedLinear(SplitLinear):
    def __init__(self, count, *sizes, **options):
        super().__init__(*sizes, count=count, **options)


class Norm(torch.nn.Module):
    def __init__(self, config, hidden_size, eps=0, **options):
        super().__init__()
        self.eps, self.weight = eps, _weight(hidden_size)
        self.bias = _weight(hidden_size) if config.normalization == "LayerNorm" else None


class GatedNorm(torch.nn.Module):
    def __init__(self, width, **options):
        super().__init__()
        self.weight = _weight(width, is_split=True)


class Weightless(torch.nn.Module):
    def __init__(self, *arguments, **options):
        super().__init__()


_STAND_INS = {
    **{"TELinear": Linear, "TELayerNormColumnParallelLinear": NormAndLinear, "TENorm": Norm},
    **dict.fromkeys(("TEColumnParallelLinear", "TERowParallelLinear"), SplitLinear),
    **dict.fromkeys(("TEColumnParallelGroupedLinear", "TERowParallelGroupedLinear"), GroupedLinear),
    "TEDotProductAttention": Weightless,
    "_TENormWithResidual": Norm,
    "chunk_gated_delta_rule": mock.Mock(),
    "get_dsv4_o_group_proj_spec": lambda: None,
    **dict.fromkeys(("RMSNormGated", "ExtendedRMSNorm"), GatedNorm),
    **dict.fromkeys(("HAVE_MAMBA_SSM", "HAVE_FLA", "HAVE_TE"), True),
}


@contextlib.contextmanager
def transformer_engine():
    for name in (*_SPECS, "core.extensions.transformer_engine_spec_provider"):
        importlib.import_module(f"megatron.{name}")
    # Some defaults have already taken the real class.
    real_norm = sys.modules["megatron.core.extensions.transformer_engine"].TENorm
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(real_norm, "__new__", lambda kind, **options: Norm(**options)))
        for module in [module for name, module in sys.modules.items() if name.startswith("megatron.")]:
            for name in _STAND_INS.keys() & vars(module).keys():
                if name != "HAVE_TE" or "spec" in module.__name__ or "backends" in module.__name__:
                    stack.enter_context(mock.patch.object(module, name, _STAND_INS[name]))
        for name in _SPECS:
            importlib.reload(sys.modules[f"megatron.{name}"])
        yield
