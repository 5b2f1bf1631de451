# Any script can be swept: here DeepSpeed's ZeRO stages, on two CPU ranks. It needs `pip install deepspeed transformers`.
results: results-deepspeed
system: {base: local, device: cpu}
network_bench: false
experiments:
  deepspeed:
    trainer: command
    trainer_options:
      workdir: scripts # beside this file
      command: >-
        {python} deepspeed_train.py --zero-stage {zero_stage} --steps {steps} --seq-len {seq_len}
        --micro-batch {micro_batch_size} --accumulation {batch_accumulation_per_replica}
        --shape {num_hidden_layers} {hidden_size} {num_attention_heads} {num_key_value_heads} {intermediate_size} {vocab_size}
      pattern: 'step (?P<step>\d+) took (?P<step_time_s>\S+) s, loss (?P<loss>\S+)'
    model: llama-mini
    gpus: 2
    seq_len: 128
    global_batch_size: 8
    micro_batch_size: 2
    zero_stage: [0, 1, 2, 3]
    steps: 6
