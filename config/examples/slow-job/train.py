"""An ordinary script for the transformers Trainer. It trains a new model on its own source, byte by byte."""

from dataclasses import dataclass
from pathlib import Path

from transformers import AutoConfig, AutoModelForCausalLM, HfArgumentParser, Trainer, TrainingArguments, set_seed


@dataclass
class Options:
    model_name_or_path: str
    block_size: int


options, arguments = HfArgumentParser((Options, TrainingArguments)).parse_args_into_dataclasses()
set_seed(arguments.seed)
model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(options.model_name_or_path))
text = list(Path(__file__).read_bytes())
blocks = [text[start : start + options.block_size] for start in range(512)]
Trainer(model, arguments, train_dataset=[{"input_ids": block, "labels": block} for block in blocks]).train()
