base_model: llama-3.1-8B
load_in_4bit: true
adapter: qlora
lora_r: 32
lora_target_modules:
lora_target_linear: true
sequence_len: 4096
sample_packing: true
micro_batch_size: 1
gradient_accumulation_steps: 4
optimizer: paged_adamw_8bit
bf16: auto
fp16:
gradient_checkpointing: true
flash_attention: true
deepspeed:
fsdp:
