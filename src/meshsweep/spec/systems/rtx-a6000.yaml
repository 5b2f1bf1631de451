# Unconfirmed, where nothing else is said: NVIDIA RTX A6000 datasheet, without NVLink bridges.
format_version: 1
device: cuda
gpu_model: RTX A6000
generation: ampere
gpus_per_node: 4 # assumed
memory_gib: 47.5 # unconfirmed: what torch reports of 48 GB
peak_tflops: {bf16: 154.8, fp16: 154.8, fp32: 38.7} # dense, without sparsity; fp32 without TF32
memory_bandwidth_gbs: 768
fast_link_gbs: 31.5 # PCIe 4
fast_topology: pcie
slow_link_gbs: 0.78 # assumed: 25 Gb/s Ethernet a node
gpu_power_w: 300
host_memory_gib: 256 # assumed
host_link_gbs: 31.5 # PCIe 4
