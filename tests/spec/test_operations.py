"""Each part's operations, against what torch counts and autograd saves in the built-in trainer."""

from collections import Counter
from dataclasses import replace

import pytest
import torch
from ranks import on_ranks

from meshsweep.predict.layer_memory import LayerMemory
from meshsweep.predict.layers import kinds_of
from meshsweep.predict.runs import as_arrays
from meshsweep.spec.layer_grid import Point
from meshsweep.spec.layout import Layout
from meshsweep.spec.models.blocks import named_blocks
from meshsweep.spec.models.families import PRESETS
from meshsweep.spec.run import Run
from meshsweep.worker.benches.layer_point import Subject
from meshsweep.worker.dry.tally import Tally
from meshsweep.worker.parallel.mesh import Mesh

pytestmark = pytest.mark.slow
SHAPES = {name: PRESETS[name] for name in ("llama-tiny", "qwen3-moe-tiny", "deepseek-tiny", "gpt-tiny", "t5-tiny")}
SHAPES["post-norms"] = replace(PRESETS["qwen3-tiny"], post_norms=True, intermediate_size=200)
SHAPES["direct-queries"] = replace(PRESETS["deepseek-tiny"], q_lora_rank=0)


def observed(device, run, name):
    """For each part of one layer: the FLOPs of its forward pass, and the bytes of what it saves besides weights."""
    subject = Subject(run, Point(name, 1, "none", 2, run.seq_len, run.decoder_seq_len), 1, Mesh(run, "cpu"), device)
    (block,) = subject.stage.model.blocks()
    lasting = [*subject.stage.model.parameters(), *subject.stage.model.buffers(), *subject.inputs[: name == "decoder"]]
    seen, saved, starts = {tensor.untyped_storage().data_ptr() for tensor in lasting}, Counter(), []

    def pack(tensor):
        if starts and (storage := tensor.untyped_storage()).data_ptr() not in seen:
            seen.add(storage.data_ptr())
            saved[len(starts) - 1] += storage.nbytes()
        return tensor

    with Tally() as tally, torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        for norm in filter(None, (block.attention_norm, block.cross_norm, block.mlp_norm)):
            norm.register_forward_pre_hook(lambda *_: starts.append(tally.flops))
        subject.forward()
    ends = [*starts[1:], tally.flops]
    return [(end - start, saved[index]) for index, (start, end) in enumerate(zip(starts, ends, strict=True))]


def all_observed(device, cases):
    return [observed(device, *case) for case in cases]


@pytest.mark.parametrize("attention", ["flash", "plain"])
def test_each_part_has_the_flops_and_keeps_the_bytes_that_torch_shows(attention):
    cases = {
        (model, name): (Run(shape, layout, 48, "fp32", decoder_seq_len=24 * bool(shape.num_decoder_layers)), name)
        for model, shape in SHAPES.items()
        for layout in [Layout(micro_batch_size=2, attention=attention)]
        for name in named_blocks(shape)
        # The CPU's flash kernel needs latent attention's values padded, and a GPU's does not.
        if attention == "plain" or not shape.kv_lora_rank
    }
    (found,) = on_ranks(1, all_observed, list(cases.values()))
    wrong = {}
    for case, (run, name), real in zip(cases, cases.values(), found, strict=True):
        arrays = as_arrays([run])
        kind = next(kind for kind, block in kinds_of(run.shape).items() if block == named_blocks(run.shape)[name])
        for index, (part, (flops, kept_bytes)) in enumerate(zip(arrays.operations(True)[kind], real, strict=True)):
            kept = sum(elements for elements, _ in LayerMemory(arrays, True).kept_and_dropped(part))
            ratios = sum(operation.flops for operation in part) / flops, float(4 * kept / kept_bytes)
            if ratios != (pytest.approx(1), pytest.approx(1, abs=0.03)):
                wrong[*case, index] = ratios
    assert wrong == {}
