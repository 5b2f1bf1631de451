# Written by benchmarks/fit_defaults.py. docs/benchmarks.md has the method and the sources.
tuning:
  any:
    matmul_efficiency: 0.725
    matmul_half_outputs: 1910000.0
    matmul_half_depth: 131.0
    attention_efficiency: 0.45
    memory_efficiency: 0.643
    score_efficiency: 0.73
    fast_link_efficiency: 0.734
    slow_link_efficiency: 0.755
    slow_link_decay: 0.163
    collective_us: 10.3
    fast_latency_us: 3.02
    slow_latency_us: 5.84
    host_layer_us: 1530.0
    host_tp_us: 1120.0
    pipelined_tp_us: 55.1
    step_overhead_ms: 8.68
    overlap_efficiency: 0.808
    crowding_slowdown: 0.271
    crowding_share: 0.986
    flash2_efficiency: 0.596
    fp8_efficiency: 0.967
    fine_fp8_efficiency: 0.814
    expert_half_rows: 114.0
    permute_passes: 14.6
    all_to_all_efficiency: 0.893
    expert_imbalance: 0.252
    host_expert_us: 3630.0
  ampere:
    flash2_efficiency: 0.927
    matmul_efficiency: 0.82
    matmul_half_outputs: 2020000.0
    attention_efficiency: 0.455
  hopper:
    matmul_half_outputs: 2040000.0
    attention_efficiency: 0.416
    fast_link_efficiency: 0.744
    flash2_efficiency: 0.541
    fp8_efficiency: 1.07
    fine_fp8_efficiency: 0.782
    expert_efficiency: 1.01
  grace-hopper:
    matmul_efficiency: 0.573
    matmul_half_outputs: 1930000.0
    attention_efficiency: 0.389
    fast_link_efficiency: 0.708
    flash2_efficiency: 0.541
    fp8_efficiency: 1.07
    fine_fp8_efficiency: 0.782
    expert_efficiency: 0.984
  blackwell:
    flash2_efficiency: 0.367
    matmul_efficiency: 0.579
    matmul_half_outputs: 3220000.0
    attention_efficiency: 0.433
    fast_link_efficiency: 0.758
    fp8_efficiency: 0.996
    fine_fp8_efficiency: 0.92
    expert_efficiency: 0.715
  blackwell-ultra:
    flash2_efficiency: 0.367
    matmul_efficiency: 0.658
    matmul_half_outputs: 2770000.0
    attention_efficiency: 0.474
    fast_link_efficiency: 0.823
    fp8_efficiency: 1.15
    fine_fp8_efficiency: 1.05
    expert_efficiency: 0.736
habits:
  megatron:
    merges_copies: 0.573
    elementwise_passes: 0.631
    accumulation_bytes: 5.92
    optimizer_bytes: 42.0
    overlaps_zero1: 0.919
    zero1_all_reduces: 0.0579
    tp_overlap: 0.258
    matmul_speed: 0.993
    attention_speed: 0.996
    expert_speed: 0.978
    host_speed: 0.617
    fp8_cast_bytes: 4.61
    tp_overlap_gain: 0.518
    overlaps_hops: 0.532
    overlaps_dispatch: 0.101
    uses_flash2: 0.017
    pipelined_tp_drift: 1.05
  torchtitan:
    uses_flash2: 0.906
    elementwise_passes: 1.17
    accumulation_bytes: 10.4
    optimizer_bytes: 37.7
    tp_overlap: 0.0298
    matmul_speed: 0.974
    attention_speed: 0.944
    fp8_cast_bytes: 3.61
    tp_overlap_gain: 0.452
  nanotron:
    uses_flash2: 1.0
    pipelined_tp_drift: 34.9
    accumulation_bytes: 9.39
    optimizer_bytes: 49.6
    reduced_bytes: 3.91
    zero1_all_reduces: 0.969
    tp_overlap: 0.315
    matmul_speed: 1.01
    host_speed: 0.792
  command:
    uses_flash2: 0.998
    merges_copies: 0.5
    elementwise_passes: 1.44
    accumulation_bytes: 30.2
    overlaps_gather: 0.282
    matmul_speed: 1.04
    attention_speed: 0.956
    expert_speed: 1.1
    host_speed: 0.972
    overlaps_hops: 0.105
    overlaps_dispatch: 0.34
