# The B200 of NERSC's transformer performance study. These are that study's figures, not all a datasheet's.
format_version: 1
device: cuda
gpus_per_node: 8
memory_gib: 178.8 # 192 GB
peak_tflops: {fp16: 2500}
memory_bandwidth_gbs: 8000
fast_link_gbs: 900
slow_link_gbs: 100
tuning: # the efficiencies and latencies that it states; its links do not slow down, and it counts no memory but tensors
  matmul_efficiency: 0.8
  fast_link_efficiency: 0.7
  slow_link_efficiency: 0.7
  fast_latency_us: 2.5
  slow_latency_us: 5
  slow_link_decay: 0
  transfer_doubt: 0
  straggler_share: 0
  reserved_gib: 0
  fragmentation: 0
  crowding_slowdown: 1.0e-9
