"""Trains a causal language model with the transformers Trainer. Start one process a GPU, in this folder.

job.json names the weights and the data. training_args.json has the TrainingArguments, and lora.json the LoraConfig.
"""

import functools
import itertools
import json
import os
import re
import sys
from pathlib import Path

import torch
import transformers
from accelerate import DistributedType, PartialState
from torch.distributed.fsdp import MixedPrecisionPolicy
from torch.nn.parallel import DistributedDataParallel
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.pytorch_utils import Conv1D
from transformers.trainer_utils import get_last_checkpoint


def read(name):
    return json.loads(Path(name).read_text(encoding="utf-8"))


JOB = read("job.json")
WITHOUT_ADAPTERS = re.compile(
    r"\.(gate|router|shared_expert_gate|indexer|compressor|o_a_proj)(\.|$)|vision|visual|audio"
)


def training_arguments():
    """They come before the model, which FSDP and DeepSpeed shard as it is loaded."""
    given = read("training_args.json")
    is_sharded = given.get("fsdp") or given.get("deepspeed")
    if os.environ.get("WORLD_SIZE") == "1" and not is_sharded:
        # Otherwise a single process would get DDP, whose buckets hold the gradients through the whole step.
        os.environ.pop("LOCAL_RANK", None)
    if given.get("use_cpu"):
        # Accelerate shards only on GPUs, and would quietly run DDP on CPU ranks.
        os.environ["ACCELERATE_TORCH_DEVICE"] = "cpu"
    arguments = transformers.TrainingArguments(**given)
    if given.get("use_cpu") and is_sharded:
        PartialState._shared_state["distributed_type"] = DistributedType.MULTI_GPU
    return arguments


def load_model(arguments, config, **source):
    """`source` has the `revision` of job.json's weights, or a `state_dict`."""
    options = dict(JOB["from_pretrained"])
    if quantization := options.pop("quantization_config", None):
        options["quantization_config"] = transformers.BitsAndBytesConfig(**quantization)
    if not (arguments.fsdp or arguments.deepspeed):
        options["device_map"] = {"": arguments.device}
    if getattr(config, "activation_function", "") == "gelu_new":
        # The same function in one kernel, which keeps less.
        config.activation_function = "gelu_pytorch_tanh"
    kind = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    model = kind.from_pretrained(JOB["weights"], config=config, **source, **options)
    model.config.use_cache = False
    return model


def linear_modules(model):
    """The whole names of the layers' projections that get adapters."""
    names = []
    for name, module in model.named_modules():
        if not isinstance(module, (torch.nn.Linear, Conv1D)) or not re.search(r"\.\d+\.", name):
            continue
        parent = model.get_submodule(name.rpartition(".")[0])
        is_mixer = re.search("Att|Mixer|Delta|Conv|Gate$", type(parent).__name__)
        # Mamba's fused kernel reads the weight of its output projection directly.
        is_unreachable = hasattr(parent, "D") and name.endswith("out_proj")
        if not (WITHOUT_ADAPTERS.search(name) or is_unreachable) and (is_mixer or JOB["lora_targets"] == "all"):
            names.append(name)
    return names


def with_adapters(model):
    if not Path("lora.json").exists():
        return model
    import peft

    config = peft.LoraConfig(**{"target_modules": linear_modules(model)} | read("lora.json"))
    return peft.get_peft_model(model, config, autocast_adapter_dtype=JOB["master_weights"])


def packed_data(arguments, tokenizer):
    """Each record's `messages` or `text`, joined and cut into samples of one length. Every token is trained on."""
    import datasets

    def tokens_of(record):
        if record.get("messages"):
            return tokenizer.apply_chat_template(record["messages"], return_dict=True)["input_ids"]
        return [*tokenizer(record["text"])["input_ids"], tokenizer.eos_token_id]

    def pack(batch):
        documents = [tokens_of(dict(zip(batch, values, strict=True))) for values in zip(*batch.values(), strict=True)]
        tokens, length = list(itertools.chain(*documents)), JOB["seq_len"]
        starts = range(0, len(tokens) - length + 1, length)
        samples = {"input_ids": [tokens[start : start + length] for start in starts]}
        if JOB["within_documents"]:
            # A position of 0 starts a document, also where the end of a sample has cut one.
            places = [place for document in documents for place in range(len(document))]
            samples["position_ids"] = [[min(places[start + i], i) for i in range(length)] for start in starts]
        return samples | {"labels": samples["input_ids"]}

    kind = {".jsonl": "json", ".json": "json", ".parquet": "parquet", ".txt": "text"}.get(Path(JOB["data"]).suffix)
    with arguments.main_process_first(local=False):
        records = datasets.load_dataset(kind or JOB["data"], data_files=JOB["data"] if kind else None, split="train")
        samples = records.map(pack, batched=True, batch_size=10_000, remove_columns=records.column_names)
    if len(samples) < arguments.per_device_train_batch_size * arguments.world_size:
        raise SystemExit(f"{JOB['data']} makes only {len(samples)} samples of {JOB['seq_len']} tokens.")
    return samples


class RecomputeFirstLayers(transformers.TrainerCallback):
    def on_train_begin(self, args, state, control, model, **others):
        layers = [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]
        for layer in layers[JOB["recompute_layers"] or len(layers) :]:
            layer.gradient_checkpointing = False


def train(arguments, model, samples, tokenizer=None, callbacks=()):
    trainer = transformers.Trainer(
        model=model,
        args=arguments,
        train_dataset=samples,
        processing_class=tokenizer,
        data_collator=transformers.default_data_collator,
        callbacks=[RecomputeFirstLayers(), *callbacks],
    )
    # Otherwise DDP would hold every gradient twice.
    trainer.accelerator.ddp_handler.gradient_as_bucket_view = True
    DistributedDataParallel.zero_grad = functools.partialmethod(torch.nn.Module.zero_grad, set_to_none=False)
    if arguments.fsdp and arguments.bf16:
        # Accelerate would reduce in bf16, where DDP reduces in fp32.
        trainer.accelerator.state.fsdp_plugin.mixed_precision_policy = MixedPrecisionPolicy(
            torch.bfloat16, torch.float32
        )
    if JOB["cudnn_attention"]:
        torch.backends.cuda.enable_flash_sdp(False)
        torch.backends.cuda.enable_mem_efficient_sdp(False)
    trainer.train(get_last_checkpoint(arguments.output_dir) if Path(arguments.output_dir).is_dir() else None)
    return trainer


def end():
    """Without Python's own shutdown, which the process groups' threads can abort after the work is done."""
    if torch.distributed.is_initialized():
        torch.distributed.barrier()
    sys.stdout.flush()
    os._exit(0)


def main():
    arguments = training_arguments()
    transformers.set_seed(arguments.seed)
    tokenizer = transformers.AutoTokenizer.from_pretrained(JOB["weights"], revision=JOB["revision"])
    samples = packed_data(arguments, tokenizer)
    config = transformers.AutoConfig.from_pretrained(JOB["weights"], revision=JOB["revision"])
    model = with_adapters(load_model(arguments, config, revision=JOB["revision"]))
    train(arguments, model, samples, tokenizer).save_model("trained")


if __name__ == "__main__":
    main()
    end()
