"""Times the steps of train.py on made-up weights and tokens."""

import contextlib
import os
import time

import torch
import torch.distributed as dist
import train
import transformers
from torch.nn.parallel import DistributedDataParallel
from train import JOB

GIB = 2**30
ON_CPU = train.read("training_args.json").get("use_cpu")
BENCHMARK = JOB["benchmark"]


def is_norm(name, shape):
    return len(shape) == 1 and name.endswith("weight")


def made_up_weights(config):
    """Views of one random tensor, so that no host needs the whole model's memory."""
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    shapes = {name: each.shape for name, each in model.state_dict().items() if name not in model.all_tied_weights_keys}
    pool = torch.empty(max(shape.numel() for shape in shapes.values()) + len(shapes), dtype=torch.bfloat16)
    pool.normal_(std=config.initializer_range)
    return {
        name: torch.ones(shape) if is_norm(name, shape) else pool[start : start + shape.numel()].view(shape)
        for start, (name, shape) in enumerate(shapes.items())
    }


class MadeUpTokens(torch.utils.data.Dataset):
    def __init__(self, count, vocabulary):
        self.count, self.vocabulary = count, vocabulary

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        tokens = torch.randint(self.vocabulary, (JOB["seq_len"],), generator=torch.Generator().manual_seed(index))
        length = BENCHMARK["document_len"]
        positions = {"position_ids": torch.arange(JOB["seq_len"]) % length} if length else {}
        return {"input_ids": tokens, "labels": tokens, **positions}


class Timer(transformers.TrainerCallback):
    """A step lasts from the end of the one before, so its data and its logging count too."""

    def __init__(self, memory):
        self.memory, self.profiler = memory, None

    def now(self):
        if not ON_CPU:
            torch.cuda.synchronize()
        return time.perf_counter()

    def take_peaks_gib(self):
        """Allocated and reserved, since the last call."""
        if ON_CPU:
            peak_bytes, self.memory.peak_bytes = self.memory.peak_bytes, self.memory.live_bytes
            return peak_bytes / GIB, 0
        peaks = torch.cuda.max_memory_allocated() / GIB, torch.cuda.max_memory_reserved() / GIB
        torch.cuda.reset_peak_memory_stats()
        return peaks

    def on_train_begin(self, args, state, control, **others):
        self.take_peaks_gib()
        self.ended = self.now()

    def on_log(self, args, state, control, logs, **others):
        if "loss" not in logs:
            return
        began, self.ended = self.ended, self.now()
        figures = (self.ended - began, logs["loss"], logs.get("grad_norm", 0), *self.take_peaks_gib())
        named = zip(("step_time_s", "loss", "grad_norm", "peak_memory_gib", "reserved_gib"), figures, strict=True)
        # In one write, since the ranks share the log.
        line = f"timed step {state.global_step}: " + " ".join(f"{name}={value:.9g}" for name, value in named)
        print(f"{line}\n", end="", flush=True)
        if args.process_index in BENCHMARK["profiled_ranks"]:
            self.profile(args.max_steps - state.global_step, args.process_index)

    def profile(self, steps_left, rank):
        if steps_left == BENCHMARK["profiled_steps"]:
            self.profiler = torch.profiler.profile(schedule=lambda step: torch.profiler.ProfilerAction.RECORD)
            self.profiler.start()
        elif self.profiler and steps_left:
            self.profiler.step()
        elif self.profiler:
            self.profiler.stop()
            os.makedirs(BENCHMARK["trace_folder"], exist_ok=True)
            self.profiler.export_chrome_trace(f"{BENCHMARK['trace_folder']}/rank_{rank}.json")


def fake_the_peers():
    from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook
    from torch.testing._internal.distributed.fake_pg import FakeStore

    def without_reducing(self, *arguments, build=DistributedDataParallel.__init__, **options):
        build(self, *arguments, **options)
        # A fake all-reduce returns no tensor, which DDP needs.
        self.register_comm_hook(None, noop_hook)

    DistributedDataParallel.__init__ = without_reducing
    dist.init_process_group("fake", rank=0, world_size=int(os.environ["WORLD_SIZE"]), store=FakeStore())


def main(memory):
    if BENCHMARK["is_alone"]:
        fake_the_peers()
    arguments = train.training_arguments()
    transformers.set_seed(arguments.seed)
    config = transformers.AutoConfig.for_model(**train.read("model_config.json"))
    model = train.load_model(arguments, config, state_dict=made_up_weights(config))
    for weight in model.parameters() if ON_CPU else ():
        # Without a device to copy them to, they would still be views of each other.
        weight.data = weight.data.clone()
    model = train.with_adapters(model)
    if hasattr(model, "get_nb_trainable_parameters"):
        print("trained and all parameters: {} {}".format(*model.get_nb_trainable_parameters()))
    batch = arguments.per_device_train_batch_size * arguments.gradient_accumulation_steps * arguments.world_size
    train.train(arguments, model, MadeUpTokens(batch * arguments.max_steps, config.vocab_size), None, [Timer(memory)])


if __name__ == "__main__":
    counter = contextlib.nullcontext()
    if ON_CPU:
        from meshsweep.worker.devices.memory import ShardedTensorMemory

        counter = ShardedTensorMemory(BENCHMARK["memory_gib"] and int(BENCHMARK["memory_gib"] * GIB))
    with counter:
        main(counter)
    train.end()
