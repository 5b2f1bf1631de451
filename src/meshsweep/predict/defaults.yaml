# Written by benchmarks/fit_defaults.py. docs/benchmarks.md has the method and the sources.
tuning:
  any:
    transfer_doubt: 0.589
    straggler_share: 0.00734
    fast_link_efficiency: 0.743
    matmul_efficiency: 0.714
    matmul_half_outputs: 1430000.0
    matmul_half_depth: 143.0
    attention_efficiency: 0.453
    memory_efficiency: 0.65
    score_efficiency: 0.726
    slow_link_efficiency: 0.715
    slow_link_decay: 0.181
    collective_us: 10.7
    fast_latency_us: 4.13
    slow_latency_us: 5.77
    host_layer_us: 1540.0
    host_tp_us: 1100.0
    pipelined_tp_us: 51.9
    pipeline_hop_us: 173.0
    step_overhead_ms: 9.79
    overlap_efficiency: 0.77
    crowding_slowdown: 0.26
    crowding_share: 0.999
    flash2_efficiency: 0.607
    fp8_efficiency: 0.958
    fine_fp8_efficiency: 0.805
    expert_efficiency: 0.808
    expert_half_rows: 178.0
    permute_passes: 17.5
    all_to_all_efficiency: 0.705
    expert_imbalance: 0.288
    host_expert_us: 3600.0
  cdna:
    fast_link_efficiency: 0.593
    matmul_efficiency: 0.5
    attention_efficiency: 0.317
    flash2_efficiency: 0.934
  ampere:
    fast_link_efficiency: 0.742
    flash2_efficiency: 1.01
    matmul_efficiency: 0.817
    matmul_half_outputs: 1710000.0
    attention_efficiency: 0.488
    expert_efficiency: 0.828
  hopper:
    matmul_efficiency: 0.726
    matmul_half_outputs: 1400000.0
    attention_efficiency: 0.424
    flash2_efficiency: 0.604
    fp8_efficiency: 1.07
    fine_fp8_efficiency: 0.77
    expert_efficiency: 0.916
  grace-hopper:
    fast_link_efficiency: 0.742
    matmul_efficiency: 0.56
    matmul_half_outputs: 1340000.0
    attention_efficiency: 0.403
    flash2_efficiency: 0.604
    fp8_efficiency: 1.07
    fine_fp8_efficiency: 0.77
    expert_efficiency: 0.973
  blackwell:
    fast_link_efficiency: 0.74
    flash2_efficiency: 0.325
    matmul_efficiency: 0.586
    matmul_half_outputs: 1740000.0
    attention_efficiency: 0.407
    fp8_efficiency: 0.963
    fine_fp8_efficiency: 0.903
    expert_efficiency: 0.661
  blackwell-ultra:
    fast_link_efficiency: 0.746
    flash2_efficiency: 0.325
    matmul_efficiency: 0.698
    matmul_half_outputs: 1390000.0
    attention_efficiency: 0.471
    fp8_efficiency: 1.11
    fine_fp8_efficiency: 1.04
    expert_efficiency: 0.752
habits:
  megatron:
    merges_copies: 0.5
    elementwise_passes: 0.594
    accumulation_bytes: 6.01
    optimizer_bytes: 41.2
    reduced_bytes: 3.96
    overlaps_zero1: 0.979
    tp_overlap: 0.252
    overlaps_gather: 0.992
    matmul_speed: 0.99
    attention_speed: 1.02
    expert_speed: 1.02
    host_speed: 0.617
    fp8_cast_bytes: 4.28
    tp_overlap_gain: 0.549
    overlaps_hops: 0.617
    ep_overlap_gain: 0.81
  torchtitan:
    uses_flash2: 0.91
    elementwise_passes: 1.2
    tp_overlap: 0.0267
    matmul_speed: 0.979
    attention_speed: 0.919
    fp8_cast_bytes: 3.54
    tp_overlap_gain: 0.469
  nanotron:
    uses_flash2: 1.0
    pipelined_tp_drift: 34.3
    elementwise_passes: 1.01
    accumulation_bytes: 9.65
    optimizer_bytes: 50.9
    reduced_bytes: 3.95
    zero1_all_reduces: 0.991
    tp_overlap: 0.287
    matmul_speed: 1.0
    attention_speed: 0.996
    host_speed: 0.811
  transformers:
    elementwise_passes: 2.04
    optimizer_bytes: 42.6
    matmul_speed: 1.0
    attention_speed: 1.01
    expert_speed: 1.03
  command:
    uses_flash2: 1.0
    merges_copies: 0.0906
    elementwise_passes: 1.49
    accumulation_bytes: 23.4
    optimizer_bytes: 36.6
    reduced_bytes: 2.71
    overlaps_zero1: 1.0
    zero1_all_reduces: 0.242
    matmul_speed: 1.06
    attention_speed: 1.05
    expert_speed: 0.685
    host_speed: 1.02
    overlaps_hops: 0.082
    overlaps_dispatch: 0.719
