# A guided search on CPU ranks. To see what it saves, set search to exhaustive, drop the budget and run it again.
results: results-guided
system: {base: local, device: cpu, gpus_per_node: 2, memory_gib: 0.2}
experiments:
  guided:
    model: llama-mini
    gpus: 2
    seq_len: 128
    global_batch_size: 8
    steps: 5
    train_tokens: 10M
    search: guided
    budget: 4
