# Where no other source is named: NVIDIA A100 datasheet, PCIe 80 GB, without NVLink bridges.
format_version: 1
device: cuda
gpu_model: A100 80GB PCIe
generation: ampere
gpus_per_node: 4 # assumed
memory_gib: 79.15 # as a100-80gb
peak_tflops: {bf16: 312, fp16: 312, fp32: 19.5} # as a100-80gb
memory_bandwidth_gbs: 1935 # unconfirmed
fast_link_gbs: 31.5 # PCIe 4
fast_topology: pcie
slow_link_gbs: 6.25 # assumed: a 200 Gb/s card a node
gpu_power_w: 300 # unconfirmed
host_memory_gib: 512 # assumed
host_link_gbs: 31.5 # PCIe 4
