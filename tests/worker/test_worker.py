"""What the ranks measure, read and check."""

import pickle

import numpy as np
import pytest
import torch
import torch.distributed as dist
from ranks import on_ranks
from training import (
    build,
    dropping_a_reduction,
    fingerprinted,
    make_run,
    samples_and_inputs,
    scan_with_a_wrong_sum,
    slow_second_rank,
)

from meshsweep.results.parity import disagreement, first_differing_layer
from meshsweep.spec.job import Data
from meshsweep.worker.devices.device import Device
from meshsweep.worker.devices.kernels import RmsNorm
from meshsweep.worker.parallel.loss import CrossEntropy


def test_a_step_lasts_as_long_as_its_slowest_rank():
    first, second = on_ranks(2, slow_second_rank, 0.2)
    assert first == second >= 0.2


def test_the_network_bench_notices_a_wrong_result():
    with pytest.raises(AssertionError, match=r"all_reduce of 1024 bytes gave \d+ wrong values"):
        on_ranks(2, scan_with_a_wrong_sum)


def test_a_dropped_gradient_reduction_is_caught_and_located():
    ((steps, layers),) = on_ranks(1, fingerprinted, make_run("llama", micro_batch_size=4))
    run = make_run("llama", dp=2, tp=2, micro_batch_size=2)
    sound_steps, sound_layers = on_ranks(4, fingerprinted, run)[0]
    assert disagreement(sound_steps, steps, "fp32") < 1
    assert first_differing_layer(sound_layers, layers, "fp32") == ""
    assert disagreement(on_ranks(4, dropping_a_reduction, run, True)[0][0], steps, "fp32") > 1
    # The norms' gradients are too small a part of the whole to show in the first step's norm.
    faulty_layers = on_ranks(4, dropping_a_reduction, run, False)[0][1]
    assert first_differing_layer(faulty_layers, layers, "fp32") == "gradient of head.norm.weight"


@pytest.mark.parametrize("suffix", ["bin", "npy"])
def test_a_token_file_gives_the_same_samples_under_every_layout(tmp_path, suffix):
    tokens, path = np.arange(24 * 5, dtype=np.uint16), tmp_path / f"tokens.{suffix}"
    np.save(path, tokens.astype(np.int32)) if suffix == "npy" else tokens.tofile(path)
    ((samples, inputs),) = on_ranks(1, samples_and_inputs, make_run("llama"), Data(tokens=str(path)))
    assert sorted(samples[:5]) == list(range(5))
    assert inputs.tolist() == [list(range(24 * sample, 24 * sample + 23)) for sample in samples]
    halves = on_ranks(2, samples_and_inputs, make_run("llama", dp=2), Data(tokens=str(path)))
    assert halves[0][0] + halves[1][0] == samples


@pytest.mark.parametrize("version", ["binary", "python"])
def test_cifar_is_read_without_running_its_pickles(tmp_path, version):
    pixels = np.random.default_rng(0).integers(0, 256, (10, 3072), dtype=np.uint8)
    if version == "binary":
        np.hstack([np.arange(10, dtype=np.uint8)[:, None], pixels]).tofile(tmp_path / "data_batch_1.bin")
    else:
        trap = type("Trap", (), {"__reduce__": lambda _: (print, ("ran",))})
        batch = {"data": pixels, "labels": list(range(10)), "batch_label": trap()}
        (tmp_path / "data_batch_1").write_bytes(pickle.dumps(batch, protocol=2))
    ((samples, inputs),) = on_ranks(1, samples_and_inputs, make_run("vit"), Data(cifar10=str(tmp_path)))
    first_patch = torch.tensor(pixels[samples[0]]).view(3, 32, 32)[:, :8, :8].flatten() / 127.5 - 1
    torch.testing.assert_close(inputs[0, 1], first_patch)


def test_the_update_is_that_of_torch_s_own_clipping_and_adamw(tmp_path):
    dist.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        trainer = build(Device(torch.device("cpu")), make_run("gpt", micro_batch_size=4), grad_clip=0.1)
        plain = [bucket.master.clone().requires_grad_() for bucket in trainer.buckets]
        optimizer = torch.optim.AdamW(plain, 1e-2, (0.9, 0.95), weight_decay=0.1)
        for step in (1, 2):
            batch = trainer.batches.for_step(step)
            logits = trainer.stages[0].model(*batch.inputs).detach()
            loss = trainer.compute_gradients(batch)
            torch.testing.assert_close(
                loss, torch.nn.functional.cross_entropy(logits.flatten(0, 1), batch.targets.flatten())
            )
            for own, bucket in zip(plain, trainer.buckets, strict=True):
                own.grad = bucket.gradient.clone()
            torch.testing.assert_close(trainer.update(), torch.nn.utils.clip_grad_norm_(plain, 0.1), rtol=1e-4, atol=0)
            optimizer.step()
            torch.testing.assert_close([bucket.master for bucket in trainer.buckets], plain, rtol=1e-4, atol=1e-5)
    finally:
        dist.destroy_process_group()


def test_our_own_gradients_of_the_norm_and_the_loss():
    torch.manual_seed(0)
    x, targets = torch.randn(2, 20, 8, requires_grad=True), torch.randint(8, (2, 20))
    norm = RmsNorm(8, 1e-5)
    norm.weight.data.normal_()
    expected = torch.nn.functional.cross_entropy(
        torch.nn.RMSNorm.forward(norm, x).flatten(0, 1), targets.flatten(), reduction="sum"
    )
    loss = CrossEntropy(0, None, is_compiled=False)(norm(x), targets)
    found, wanted = (torch.autograd.grad(own, (x, norm.weight), retain_graph=True) for own in (loss, expected))
    torch.testing.assert_close(found, wanted, rtol=1e-4, atol=1e-5)
