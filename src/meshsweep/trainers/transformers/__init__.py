"""The Trainer of Hugging Face's transformers, with FSDP2, DeepSpeed, PEFT, bitsandbytes and Liger."""
