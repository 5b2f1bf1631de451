# Where no other source is named: NVIDIA H100 datasheet, PCIe, without NVLink bridges.
format_version: 1
device: cuda
gpu_model: H100 PCIe
generation: hopper
gpus_per_node: 4 # assumed
memory_gib: 79.15 # as h100-sxm
peak_tflops: {bf16: 756.5, fp16: 756.5, fp32: 51, fp8: 1513} # dense, without sparsity; fp32 without TF32
memory_bandwidth_gbs: 2000
fast_link_gbs: 63 # PCIe 5
fast_topology: pcie
slow_link_gbs: 12.5 # assumed: a 400 Gb/s card a node
gpu_power_w: 350 # unconfirmed
host_memory_gib: 512 # assumed
host_link_gbs: 63 # PCIe 5
