# What would faster links, or a larger NVLink domain, buy for Llama 70B? Nothing is run.
results: results-what-if
studies:
  links:
    model: llama-70B
    system: h100-sxm
    seq_len: 8192
    global_batch_size: 2048
    gpus: [256, 1024, 4096]
    vary:
      fast_domain: [8, 64]
      slow_link_gbs: [12.5, 25, 50, 100]
    pp_schedule: [1f1b, interleaved]
    recompute: [none, full]
    train_tokens: 15T
