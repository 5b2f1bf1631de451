# Written by benchmarks/fit_defaults.py. docs/benchmarks.md has the method and the sources.
tuning:
  any:
    transfer_doubt: 0.569
    straggler_share: 0.00627
    fast_link_efficiency: 0.741
    matmul_efficiency: 0.72
    matmul_half_outputs: 1430000.0
    matmul_half_depth: 144.0
    attention_efficiency: 0.461
    memory_efficiency: 0.65
    score_efficiency: 0.719
    slow_link_efficiency: 0.728
    slow_link_decay: 0.202
    collective_us: 10.6
    fast_latency_us: 4.52
    slow_latency_us: 6.49
    host_layer_us: 1600.0
    host_tp_us: 1060.0
    pipelined_tp_us: 52.2
    pipeline_hop_us: 169.0
    step_overhead_ms: 15.1
    overlap_efficiency: 0.752
    crowding_slowdown: 0.324
    crowding_share: 1.01
    flash2_efficiency: 0.6
    fp8_efficiency: 0.974
    fine_fp8_efficiency: 0.819
    expert_efficiency: 0.802
    expert_half_rows: 164.0
    permute_passes: 17.3
    all_to_all_efficiency: 0.682
    expert_imbalance: 0.299
    host_expert_us: 3520.0
  cdna:
    fast_link_efficiency: 0.591
    matmul_efficiency: 0.509
    attention_efficiency: 0.323
    flash2_efficiency: 0.923
  ampere:
    fast_link_efficiency: 0.74
    flash2_efficiency: 0.996
    matmul_efficiency: 0.83
    matmul_half_outputs: 1670000.0
    attention_efficiency: 0.496
    expert_efficiency: 0.823
  hopper:
    fast_link_efficiency: 0.74
    matmul_efficiency: 0.727
    attention_efficiency: 0.426
    flash2_efficiency: 0.598
    fp8_efficiency: 1.1
    fine_fp8_efficiency: 0.775
    expert_efficiency: 0.923
  grace-hopper:
    fast_link_efficiency: 0.74
    matmul_efficiency: 0.56
    matmul_half_outputs: 1330000.0
    attention_efficiency: 0.406
    flash2_efficiency: 0.598
    fp8_efficiency: 1.1
    fine_fp8_efficiency: 0.775
    expert_efficiency: 0.99
  blackwell:
    fast_link_efficiency: 0.737
    flash2_efficiency: 0.317
    matmul_efficiency: 0.591
    matmul_half_outputs: 1770000.0
    attention_efficiency: 0.427
    fp8_efficiency: 0.992
    fine_fp8_efficiency: 0.945
    expert_efficiency: 0.641
  blackwell-ultra:
    fast_link_efficiency: 0.743
    flash2_efficiency: 0.317
    matmul_efficiency: 0.684
    matmul_half_outputs: 1450000.0
    attention_efficiency: 0.487
    fp8_efficiency: 1.15
    fine_fp8_efficiency: 1.08
    expert_efficiency: 0.721
habits:
  megatron:
    merges_copies: 0.431
    elementwise_passes: 0.599
    accumulation_bytes: 6.04
    optimizer_bytes: 41.6
    overlaps_zero1: 0.953
    tp_overlap: 0.254
    overlaps_gather: 0.985
    matmul_speed: 0.995
    attention_speed: 1.02
    expert_speed: 1.03
    host_speed: 0.627
    fp8_cast_bytes: 4.2
    tp_overlap_gain: 0.577
    overlaps_hops: 0.568
    pipelined_tp_drift: 1.02
    ep_overlap_gain: 0.835
  torchtitan:
    uses_flash2: 0.914
    elementwise_passes: 1.21
    accumulation_bytes: 10.1
    optimizer_bytes: 37.8
    tp_overlap: 0.0266
    matmul_speed: 0.975
    attention_speed: 0.918
    fp8_cast_bytes: 3.53
    tp_overlap_gain: 0.471
  nanotron:
    uses_flash2: 1.0
    pipelined_tp_drift: 34.2
    accumulation_bytes: 9.66
    optimizer_bytes: 50.9
    reduced_bytes: 3.97
    tp_overlap: 0.285
    matmul_speed: 1.0
    host_speed: 0.817
  transformers:
    elementwise_passes: 2.03
    optimizer_bytes: 42.7
    attention_speed: 1.01
    expert_speed: 1.03
  command:
    uses_flash2: 1.0
    merges_copies: 0.122
    elementwise_passes: 1.52
    accumulation_bytes: 22.3
    optimizer_bytes: 36.6
    reduced_bytes: 2.74
    overlaps_zero1: 1.0
    zero1_all_reduces: 0.233
    matmul_speed: 1.06
    attention_speed: 1.06
    expert_speed: 0.643
    overlaps_hops: 0.153
    overlaps_dispatch: 0.956
