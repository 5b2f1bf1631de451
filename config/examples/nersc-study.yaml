# NERSC's study: 32 capacities by 28 bandwidths, 13 GPU counts and three strategies, for each of its two models.
results: results-nersc
studies:
  gpt3_1T: &study
    model: gpt3_1T
    seq_len: 2048
    system: systems/nersc-b200.yaml
    dtype: fp16
    global_batch_size: 4096
    gpus: {min: 4, max: 16384}
    vary:
      memory_gib: {min: 74.5, max: 931.3, count: 32} # 80 to 1000 GB
      memory_bandwidth_gbs: {min: 500, max: 16000, count: 28}
    train_tokens: 1T
  vit_era5:
    <<: *study
    model: vit_era5
    seq_len:
