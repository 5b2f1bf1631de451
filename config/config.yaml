# The demo: real distributed training of a tiny Llama on CPU ranks. config/README.md lists every key.
results: results
system:
  base: local
  device: cpu # a "GPU" is one rank here; on a machine with GPUs, write cuda
  gpus_per_node: 4
  memory_gib: 0.012 # enforced, and so small that the largest micro-batch runs out
experiments:
  demo:
    model: llama-tiny
    gpus: [1, 2, 4]
    seq_len: 64
    global_batch_tokens: 1024
    micro_batch_size: [4, 8]
    tp: [1, 2]
    pp: [1, 2]
    steps: 5
    profiler: true
    verify: true
