"""`trainer: command` on other trainers' logs. The lines follow the format strings in each trainer's source."""

import importlib.util
import re

import pytest
from support import ROOT, require

from meshsweep.importing.sources import import_rows, raise_it
from meshsweep.logs.dialects import ANY_STEP, STEP_BEGINNINGS
from meshsweep.logs.steps import read_steps
from meshsweep.results.attempt import LOG_FILE
from meshsweep.results.harvest import write_steps_from_log
from meshsweep.results.outcome import read_steps as read_step_table
from meshsweep.spec.job import Training
from meshsweep.spec.layout import Layout
from meshsweep.spec.models.shape import Shape
from meshsweep.spec.run import Run
from meshsweep.trainers.command import CommandOptions

# A step is 16 samples, or 16,000 tokens, on 8 GPUs. Each takes 2 s; every mean and every other rate says otherwise.
RUN = Run(Shape(2, 64, 4, 128, 256), Layout(dp=4, tp=2, micro_batch_size=4), 1000, trainer="command")
STEPS = {
    "megatron-bridge": (
        "Step Time : 2.00s GPU utilization: 400.0MODEL_TFLOP/s/GPU\n"
        " [2026-01-01 00:00:00] iteration {step:8d}/       6 | consumed samples:           16 |"
        " elapsed time per iteration (ms): 2000.0 | learning rate: 3.000000E-04 | global batch size:    16 |"
        " lm loss: 2.500000E+00 | loss scale: 1.0 | grad norm: 1.500 | number of nan iterations:   0 |"
    ),
    "primus": (
        " iteration {step:8d}/       6 | consumed samples:           16 |"
        " elapsed time per iteration (ms): 2000.0/3000.0 | compute per GPU (TFLOP/s/GPU): 400.0 (avg 300.0) "
        " | tokens/s/GPU inst/harmonic mean: 1000.0/700.0 | global batch size:    16 | lm loss: 2.500000E+00 |"
    ),
    "nemo": (
        "Training epoch 0, iteration {index}/5 | lr: 0.0003 | global_batch_size: 16 | global_step: {index} |"
        " reduced_train_loss: 2.5 | train_step_timing in s: 2.0 | consumed_samples: 16"
    ),
    "automodel": (
        "2026-01-01 00:00:00 | INFO | root | step {index} | epoch 0 | loss 2.5000 | grad_norm 1.5000 | lr 3.00e-04 |"
        " mem 10.00 GiB | tps 8000.00(2000.00/gpu) | num_label_tokens 16000\n"
        '[val] name "a" | step {index} | epoch 0 | loss 9.0000 | lr 3.00e-04 | num_label_tokens 100'
    ),
    "olmo-core": (
        "2026-01-01 00:00:00.000\tnode:0\tolmo_core.train.callbacks.console_logger:67\tINFO\t"
        "[step={step}/6,epoch=1,eta=1m]\n"
        "    gpu_memory/GPU reserved mem (GiB)=12.00\n    train/CE loss=2.500\n    throughput/device/BPS=0.5000\n"
        "    throughput/device/TPS=1,000\n    throughput/device/TPS (actual avg)=700.0\n"
        # Metrics are logged late, so a later step's progress may come first.
        "[step=6/6,epoch=1]"
    ),
    "composer": (
        "[batch={step}/6]:\n\t Train time/batch: {index}\n\t Train memory/peak_allocated_mem: 10.7374\n"
        "\t Train loss/train/total: 2.5000\n\t Train throughput/tokens_per_sec: 8000.0000\n"
        "\t Train throughput/device/samples_per_sec: 1.0000\n\t Train throughput/device/tokens_per_sec: 1000.0000\n"
        "[Eval batch=1/1] Eval on eval data:\n\t Eval loss/train/total: 9.0000"
    ),
    "deepspeed": (
        "[2026-01-01 00:00:00,000] [INFO] [timer.py:264:stop] epoch=0/micro_step={index}/global_step={step},"
        " RunningAvgSamplesPerSec=5.0, CurrSamplesPerSec=8.0, MemAllocated=4.0GB, MaxMemAllocated=10.0GB"
    ),
}


def log_of(*trainers, steps=range(1, 7)):
    return "".join(STEPS[trainer].format(step=step, index=step - 1) + "\n" for step in steps for trainer in trainers)


def table(folder, text, **options):
    (folder / LOG_FILE).write_text(text)
    assert not write_steps_from_log(folder, Training(RUN, 6, 2, options={"command": "train", **options}))
    return read_step_table(folder)


def rows_of(folder, text):
    (folder / "log").write_text(text)
    return list(read_steps(folder / "log"))


@pytest.mark.parametrize("labels", [[""], ["[rank0@node] "], ["[rank0@a] ", "[rank4@b] "]])
@pytest.mark.parametrize("trainer", STEPS)
def test_steps_need_no_pattern(tmp_path, trainer, labels):
    rows = table(tmp_path, "".join(label + line for line in log_of(trainer).splitlines(True) for label in labels))
    assert [row["step"] for row in rows] == [1, 2, 3, 4, 5, 6]
    for row in rows[2:]:
        assert (row["phase"], row["step_time_s"], row["tok/s/gpu"]) == ("timed", 2, 1000)
        assert row.get("loss") == (None if trainer == "deepspeed" else 2.5)
        if trainer in ("automodel", "composer", "deepspeed"):
            assert row["peak_memory_gib"] == pytest.approx(10, rel=1e-4)


@pytest.mark.parametrize("trainer", STEPS)
def test_a_step_shows_progress(trainer):
    match = re.search(ANY_STEP, log_of(trainer))
    assert match[0].encode().startswith(STEP_BEGINNINGS)


@pytest.mark.parametrize("trainer", STEPS)
def test_a_log_that_is_cut_gives_no_wrong_number(tmp_path, trainer):
    start, last = log_of(trainer, steps=[1, 2]), log_of(trainer, steps=[3])
    whole = rows_of(tmp_path, start + last)[-1]
    for end in range(len(last)):
        assert all(row.items() <= whole.items() for row in rows_of(tmp_path, start + last[:end])[2:])


def test_primus_s_rates_are_the_step_s_own(tmp_path):
    row = rows_of(tmp_path, log_of("primus"))[-1]
    assert (row["tok/s/gpu"], row["reported_tflops"]) == (1000, 400)


def test_deepspeed_s_timer_yields_to_the_trainer_s_own_line(tmp_path):
    assert rows_of(tmp_path, log_of("deepspeed", "primus")) == rows_of(tmp_path, log_of("primus"))


@pytest.mark.parametrize(("window", "timed"), [(1, [3, 4, 5, 6]), (3, [5, 6]), (5, [])])
def test_composer_s_mean_must_not_take_in_the_warm_up(tmp_path, window, timed):
    filling = re.sub(r".*throughput.*\n", "", log_of("composer", steps=range(1, window + 1)))
    rows = table(tmp_path, filling + log_of("composer", steps=range(window + 1, 7)))
    assert [row["step"] for row in rows if row.get("step_time_s")] == timed


def imported(folder, text):
    (folder / "job.log").write_text(text)
    (row,) = import_rows(folder / "job.log", None, raise_it)
    return row


def test_an_imported_automodel_log_has_the_rate_of_a_gpu(tmp_path):
    row = imported(tmp_path, "2026-01-01 00:00:00 | INFO | root | World size: 8\n" + log_of("automodel"))
    assert (row["gpus"], row["tok/s/gpu"], row["peak_memory_gib"], row.get("doubt")) == (8, 1000, 10, None)


def test_an_imported_deepspeed_log_has_a_step_time(tmp_path):
    label = "[2026-01-01 00:00:00,000] [INFO] [config.py:978:print]   "
    settings = f"{label}train_batch_size ............. 16\n{label}world_size ................... 8\n"
    row = imported(tmp_path, settings + log_of("deepspeed"))
    assert (row["gpus"], row["global_batch_size"], row["step_time_s"], row.get("doubt")) == (8, 16, 2, None)


@pytest.mark.parametrize(("trainer", "missing"), [("automodel", "number of GPUs"), ("deepspeed", "global batch")])
def test_an_imported_log_without_a_speed_says_why(tmp_path, trainer, missing):
    row = imported(tmp_path, log_of(trainer))
    assert not row.keys() & {"step_time_s", "tok/s/gpu"}
    assert missing in row["doubt"]


def test_a_pattern_may_give_samples_a_second(tmp_path):
    pattern = CommandOptions(command="train", pattern=r"(?P<samples_per_s>\S+) samples/s").pattern
    assert [row["step_time_s"] for row in table(tmp_path, "4 samples/s\n8 samples/s\n", pattern=pattern)] == [4, 2]


@pytest.mark.slow
def test_the_transformers_trainer_is_sharded(project):
    require(importlib.util.find_spec("accelerate"), "accelerate is not installed")
    one_layout = "experiments={fsdp: {zero_stage: 3, model: llama-tiny, seq_len: 32}}"
    example = ROOT / "config/examples/transformers-fsdp.yaml"
    # Drawing the report would take as long again.
    project.meshsweep(
        "run", "results/global_summary.csv", "--configfile", example, "--config", "results=results", one_layout
    )
    (row,) = project.summary()
    assert (row["status"], row["zero_stage"], row.get("doubt")) == ("completed", 3, None)
    assert row["tok/s/gpu"] > 0 and row["loss"] > 0
    logs = "".join(path.read_text() for path in project.results.rglob(LOG_FILE))
    shares = [(2 * int(held), int(whole)) for held, whole in re.findall(r"holds (\d+) of (\d+) parameters", logs)]
    assert shares == [(row["parameters"], row["parameters"])] * 2
