# A GPU here is one of a card's two dies, as torch sees it, in a node of LUMI or Frontier.
# Unconfirmed, where nothing else is said: half of the figures of the AMD Instinct MI250X data sheet.
format_version: 1
device: cuda
gpu_model: MI250X
gpus_per_node: 8
memory_gib: 63.98 # unconfirmed: what torch reports of 64 GB
# bf16 and fp16: torchtitan's get_peak_flops
peak_tflops: {bf16: 191.5, fp16: 191.5, fp32: 47.9} # dense, without sparsity
memory_bandwidth_gbs: 1638
fast_link_gbs: 150 # assumed: the links between two dies carry 50 to 200 GB/s
slow_link_gbs: 12.5 # four 200 Gb/s cards a node
gpu_power_w: 280
host_memory_gib: 512
host_link_gbs: 36 # Infinity Fabric
