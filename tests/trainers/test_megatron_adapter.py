"""What the Megatron adapter plans, refuses, doubts and starts. test_megatron.py runs Megatron itself on it."""

import subprocess
from dataclasses import replace
from pathlib import Path

import pandas as pd
import pytest

from meshsweep import api
from meshsweep.errors import InputError
from meshsweep.plan.enumeration import combinations
from meshsweep.plan.validity import rules_for
from meshsweep.spec.job import Placement, Training
from meshsweep.spec.layout import AXES, Layout
from meshsweep.spec.models.families import FAMILIES, columns_of
from meshsweep.spec.models.shape import Shape
from meshsweep.spec.rules import first_broken
from meshsweep.spec.run import Run
from meshsweep.spec.settings.experiment import Experiment
from meshsweep.spec.settings.model_source import Model, find_model
from meshsweep.spec.settings.system import System
from meshsweep.trainers import find_trainer
from meshsweep.trainers.megatron.adapter import flags_of
from meshsweep.trainers.megatron.flags import layers_by_stage

MEGATRON = find_trainer("megatron")
SCRIPT = {"script": "/opt/megatron/pretrain_gpt.py"}
SHAPES = {**FAMILIES["llama"].presets, "gpt": Shape(4, 64, 4, 256, 512, family="gpt", tie_word_embeddings=True)}
CONNECTIONS = "CUDA_DEVICE_MAX_CONNECTIONS"


def training_of(model, dtype="bf16", *, shape=None, options=None, profiled_steps=0, **axes):
    layout = Layout(**{"batch_accumulation_per_replica": 8} | axes)
    found = Model(model, SHAPES[model]) if model in SHAPES else find_model(model, Path())
    run = Run(replace(found.shape, **shape or {}), layout, 1024, dtype, "megatron", constants=found.constants)
    return Training(run, 10, 3, profiled_steps, (0,), options=SCRIPT | (options or {}))


def with_arguments(*arguments):
    return training_of("llama-tiny", options={"arguments": list(arguments)})


def reason_for(training):
    run = training.run
    given = {"trainer": "megatron", "model": "llama-tiny", "gpus": 1, "seq_len": 8, "global_batch_size": 1}
    return first_broken(rules_for(Experiment.model_validate(given | {"tp": run.layout.tp}), "cuda"), run)


def started(training, gpu_model="H100", trial_rank=None, env=None):
    """The arguments and the environment that bash gives Megatron."""
    gpus = training.run.layout.gpus
    placement = Placement("cuda", gpus, gpu_model=gpu_model)
    if trial_rank is None:
        program = MEGATRON.program(training, placement)
    else:
        program = MEGATRON.trial_program(training, placement, trial_rank)
    return started_by(program.command, gpus if trial_rank is None else 1, env)


def started_by(command, world_size, env=None):
    stand_in = "exec() { printf '%s\\0' \"${@:3}\" ''; /usr/bin/env -0; }\n"
    env = {"WORLD_SIZE": str(world_size), "RANK": "0"} | (env or {})
    printed = subprocess.check_output(["/bin/bash", "-c", stand_in + command], env=env, text=True)
    words, variables = printed.rstrip("\0").split("\0\0")
    return {"words": words.split("\0"), "env": dict(entry.split("=", 1) for entry in variables.split("\0"))}


def plan(**keys):
    experiment = {"trainer": "megatron", "trainer_options": SCRIPT, "model": "llama-8B", "gpus": 8, "seq_len": 4096}
    experiment |= {"global_batch_size": 64, "micro_batch_size": 1, "pp": 1} | keys
    return api.plan({"system": "h100-sxm", "experiments": {"e": experiment}})


def published_runs(data):
    for path in [data / "published" / "dense.csv", data / "published" / "moe.csv", *sorted(data.glob("runs/*.csv"))]:
        table = pd.read_csv(path, low_memory=False).convert_dtypes()
        for row in table[table["trainer"] == "megatron"].to_dict("records") if "trainer" in table else []:
            yield Run.from_row({name: value for name, value in row.items() if not pd.isna(value)})


def test_every_published_layout_is_planned(data):
    runs = list(published_runs(data))
    assert len(runs) > 1600
    for run in runs:
        layout = run.layout.collapsed(run.shape)
        axes = {name: value for name, value in vars(layout).items() if value or AXES[name].default}
        model = {name: value for name in columns_of(run.shape.family) if (value := getattr(run.shape, name))}
        workload = {"model": model, "seq_len": run.seq_len, "dtype": run.dtype, "gpus": layout.gpus}
        experiment = Experiment.model_validate({"trainer": "megatron", **workload, **axes})
        system = System(device="cuda", gpus_per_node=layout.gpus // run.nnodes)
        (planned,) = combinations("published", experiment, system)
        assert isinstance(planned, Run), (run.model, run.name, planned.reason)
        # fp32 is Megatron's default for the gradients of a bf16 model.
        assert planned.layout == replace(
            layout,
            grad_dtype=layout.grad_dtype.replace("fp32", ""),
            dispatcher="alltoall" if planned.shape.num_experts else "",
        )
        assert planned.shape == run.shape


@pytest.mark.parametrize(("pp", "virtual_stages", "most"), [(16, 1, 8), (8, 8, 2), (16, 8, 1)])
def test_405b_is_split_as_meta_and_nvidia_split_it(pp, virtual_stages, most):
    counts = layers_by_stage(training_of("llama-405B", pp=pp, virtual_stages=virtual_stages).run)
    assert counts == [most - 1, *[most] * (pp * virtual_stages - 2), most - 1]


@pytest.mark.parametrize(
    ("model", "settings", "words"),
    [
        ("llama-tiny", {"pp": 7}, "the embedding or the loss"),
        ("llama-tiny", {"shape": {"num_attention_heads": 12, "num_key_value_heads": 3}, "tp": 2}, "multiple of them"),
        ("llama-tiny", {"shape": {"attention_out_bias": True}}, "together"),
        ("llama-tiny", {"dp": 2, "pp": 2, "zero_stage": 3}, "needs pp 1"),
        ("llama-tiny", {"fp8": "rowwise"}, "needs fp8"),
        ("llama-tiny", {"fp8": "mxfp8"}, "multiples of 16"),
        ("llama-8B", {"fp8": "tensorwise", "dtype": "fp16"}, "dtype bf16"),
        ("mistral-tiny", {"cp": 2, "cp_mode": "ring"}, "cp_mode ulysses"),
        ("mixtral-tiny", {"tp": 2, "tp_mode": "all_reduce"}, "reduce_scatter"),
        ("mixtral-tiny", {"dispatcher": "deepep"}, "above 1"),
        ("mixtral-tiny", {"dp": 4, "ep": 4, "zero_stage": 1, "zero_group_size": 2}, "ZeRO groups"),
        ("gpt-oss-tiny", {"dp": 2, "expert_tp": 2}, "expert_tp 1"),
    ],
)
def test_what_it_cannot_run_is_left_out(model, settings, words):
    assert words in reason_for(training_of(model, **settings))


def test_tp_overlap_goes_only_to_runs_that_can_have_it():
    runs = plan(tp=[1, 2], tp_mode=["reduce_scatter", "all_reduce"], tp_overlap=True)
    assert sorted(zip(runs["tp"], runs["tp_mode"], runs["tp_overlap"], strict=True)) == [
        (1, "reduce_scatter", False),
        (2, "all_reduce", False),
        (2, "reduce_scatter", True),
    ]


def test_its_defaults_are_not_run_twice():
    runs = plan(
        model="mixtral-8x7B", tp=1, ep=8, grad_dtype=["", "fp32", "bf16"], dispatcher=["", "alltoall", "deepep"]
    )
    assert len(runs) == 2 * 2


@pytest.mark.parametrize(
    ("arguments", "key"),
    [
        (["--tp-comm-overlap"], "tp_overlap"),
        (["--num-experts", 8], "num_experts"),
        (["--fp8-format=hybrid"], "fp8"),
        (["--no-sequence-parallel"], "tp_mode"),
        (["--disable-pad-vocab-size"], "vocab_size"),
    ],
)
def test_an_argument_that_an_axis_controls_is_refused(arguments, key):
    with pytest.raises(InputError, match=rf"trainer_options: .* contradicts {key};"):
        plan(trainer_options=SCRIPT | {"arguments": arguments})
    # A run that was measured with it keeps its row.
    assert key in MEGATRON.doubts(with_arguments(*arguments))[0]


@pytest.mark.parametrize(
    "arguments", ["--mtp-num-layers 1", "--fp4-format=e2m1", "--hidden-dropout 0.1", "--no-fp8-wgrad"]
)
def test_another_model_or_precision_is_kept_with_a_doubt(arguments):
    training, flag = with_arguments(*arguments.split()), arguments.replace("=", " ").split()[0]
    (doubt,) = MEGATRON.doubts(training)
    assert flag in doubt
    assert flag not in [name for name, *_ in flags_of(training)]


def test_pasted_flags_that_agree_are_accepted_and_all_others_are_listed_at_once():
    pasted = "--num-layers 32 --swiglu --bf16 --vocab-size 128256 --tensor-model-parallel-size 2 --use-flash-attn"
    options = SCRIPT | {"arguments": f"{pasted} --max-position-embeddings 8192 --lr 0.1"}
    assert len(plan(tp=2, trainer_options=options)) == 1
    training = training_of("llama-8B", tp=2, options=options)
    assert not MEGATRON.doubts(training)
    assert (
        started(training)["words"] == started(training_of("llama-8B", tp=2, options={"arguments": "--lr 0.1"}))["words"]
    )
    with pytest.raises(
        InputError, match=r"--tensor-model-parallel-size contradicts tp; --hidden-size contradicts hidden_size;"
    ):
        plan(tp=[1, 2], trainer_options=SCRIPT | {"arguments": f"{pasted} --hidden-size 64"})


def test_tuning_gives_no_doubt():
    arguments = "--tp-comm-overlap-cfg x --rotary-base 500000 --hidden-dropout 0 --optimizer adam --no-rope-fusion"
    assert not MEGATRON.doubts(with_arguments(*arguments.split()))
    assert len(plan(tp=1, trainer_options=SCRIPT | {"arguments": arguments.split()})) == 1


@pytest.mark.parametrize(
    "arguments",
    ["--recompute-modules mlp", "--vocab-extra-ids 100", "--use-mup", "--fp8-quantizer-factory a.b", "--of-a-fork"],
)
def test_an_argument_that_is_not_known_to_be_harmless_gives_a_doubt(arguments):
    (doubt,) = MEGATRON.doubts(with_arguments(*arguments.split()))
    assert f"{arguments.split()[0]}, which may change" in doubt


def test_the_older_spellings_of_rope_give_no_doubt_to_a_model_with_rope():
    arguments = ["--use-rotary-position-embeddings", "--no-position-embedding"]
    assert not MEGATRON.doubts(with_arguments(*arguments))
    assert len(MEGATRON.doubts(training_of("gpt", options={"arguments": arguments}))) == 2


@pytest.mark.parametrize(
    ("arguments", "ours"),
    [("--no-moe-grouped-gemm", "--moe-grouped-gemm"), ("--initial-loss-scale 8", "--initial-loss-scale")],
)
def test_tuning_is_not_overruled(arguments, ours):
    given = arguments.split()
    assert ours in started(training_of("mixtral-tiny", "fp16"))["words"]
    assert ours not in started(training_of("mixtral-tiny", "fp16", options={"arguments": given}))["words"][len(given) :]


def test_data_and_tokenizer_are_kept():
    own = ["--data-path=/own", "--split", "9,1,0", "--tokenizer-type", "TikTokenizer"]
    words = started(with_arguments(*own))["words"]
    assert words[: len(own)] == own
    assert not {"--mock-data", "--split", "--tokenizer-type"} & set(words[len(own) :])


@pytest.mark.parametrize(
    ("axes", "gpu_model", "value"),
    [
        ({"tp": 2}, "GH200", "1"),
        ({"cp": 2}, "", "1"),
        ({"dp": 2, "pp": 2}, "H100", None),
        ({"tp": 2}, "NVIDIA B200", None),
        ({"tp": 2, "dp": 2, "zero_stage": 3}, "H100", None),
        ({"tp": 2, "options": {"benchmark_recipe": True}}, "GB200", "32"),
    ],
)
def test_connections_are_limited_only_where_needed(axes, gpu_model, value):
    training = training_of("llama-tiny", **axes)
    assert started(training, gpu_model)["env"].get(CONNECTIONS) == value
    assert started(training, gpu_model, env={CONNECTIONS: "8"})["env"][CONNECTIONS] == "8"


def test_a_trial_is_the_first_rank_of_its_stage_and_needs_no_peer():
    training = training_of(
        "llama-tiny", dp=2, tp=2, pp=2, tp_overlap=True, options={"arguments": ["--data-path", "/a"]}
    )
    trial = started(training, trial_rank=7)
    assert [trial["env"][name] for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK")] == ["4", "8", "0"]
    assert {"--fake-process-group", "--mock-data"} <= set(trial["words"])
    assert not {"--tp-comm-overlap", "/a"} & set(trial["words"])


def test_a_trial_balances_the_experts():
    training = training_of("mixtral-tiny", dp=2, pp=2, ep=2, routing="natural")
    assert "--moe-router-force-load-balancing" not in started(training)["words"]
    assert "--moe-router-force-load-balancing" in started(training, trial_rank=2)["words"]


def test_steps_have_both_peaks_of_memory(tmp_path):
    step = (
        " iteration {}/ 2 | elapsed time per iteration (ms): 500.0 | lm loss: 9.1E+00 | number of nan iterations: 0 |\n"
    )
    memory = "[Rank {}] memory (MB) | allocated: 1.00 | max allocated: {} | reserved: 2.00 | max reserved: {}\n"
    log = step.format(1) + memory.format(0, "2048.00", "4096.00") + memory.format(4, "1024.00", "2048.00")
    (tmp_path / "log").write_text(log + step.format(2))
    first, _ = MEGATRON.read_steps(tmp_path / "log", training_of("llama-tiny"))
    assert (first["peak_memory_gib"], first["reserved_gib"]) == (2, 4)


def test_graphs_are_captured_before_the_first_timed_step():
    training = training_of("llama-tiny", cuda_graphs=True)
    assert ["--cuda-graph-warmup-steps", "2"] in flags_of(training)
    assert not MEGATRON.doubts(training)
    assert "timed step" in MEGATRON.doubts(replace(training, warmup_steps=1))[0]


def test_a_user_s_own_graphs_keep_that_axis_at_its_default():
    assert set(plan(tp=1, cuda_graphs="all").cuda_graphs) == {False, True}
    own = SCRIPT | {"arguments": "--cuda-graph-impl local"}
    assert set(plan(tp=1, cuda_graphs="all", trainer_options=own).cuda_graphs) == {False}
