# Single layers on CPU ranks, as a cost model. The largest points run out of memory.
results: results-layers
system: {base: local, device: cpu, gpus_per_node: 2, memory_gib: 0.012}
layer_costs:
  t5:
    model: t5-tiny
    tp: [1, 2]
    gpus: 2
    micro_batch_size: [1, 8]
    seq_len: [32, 256]
    decoder_seq_len: [16, 64]
    timed_s: 0.1 # brief, for an example
