model:
  model_config:
    hidden_size: 2048
    intermediate_size: 8192
    num_attention_heads: 32
    num_hidden_layers: 16
    num_kv_heads: 8
    vocab_size: 49152
optimizer:
  zero_stage: 0
parallelism:
  dp: 2  # one for each node
  pp: 2
  tp: 4
  pp_engine: 1f1b
  recompute_layer: true
tokens:
  batch_accumulation_per_replica: 32
  micro_batch_size: 2
  sequence_length: 2048
