# On CPU ranks under a memory limit: the longest sequence that fits grows with context parallelism.
results: results-longest
system: {base: local, device: cpu, memory_gib: 0.03}
network_bench: false
experiments:
  longest:
    model: llama-tiny
    dp: 1
    tp: 1
    pp: 1
    cp: [1, 2, 4]
    cp_mode: ring
    seq_len: 1024 # where each search starts
    global_batch_size: 1
    steps: 2
    longest: {axis: seq_len, precision: 0.5}
