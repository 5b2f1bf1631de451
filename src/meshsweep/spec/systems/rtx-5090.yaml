# Where no other source is named: spheron.network/blog/nvidia-rtx-5090-specs.
format_version: 1
device: cuda
gpu_model: RTX 5090
gpus_per_node: 8 # assumed
memory_gib: 31.36 # the total capacity in torch's out-of-memory messages
# With sums in fp32, as training has them, which halves a GeForce's rate: NVIDIA's RTX Blackwell architecture paper.
# fp8: unconfirmed, twice bf16.
peak_tflops: {bf16: 209.5, fp16: 209.5, fp32: 105, fp8: 419} # dense, without sparsity; fp32 without TF32
memory_bandwidth_gbs: 1792
fast_link_gbs: 31.5 # assumed: half of PCIe 5, since a GeForce sends to its peers through the host's memory
fast_topology: pcie
slow_link_gbs: 0.39 # assumed: 25 Gb/s Ethernet a node
gpu_power_w: 575
host_memory_gib: 512 # assumed
host_link_gbs: 63 # PCIe 5
# Assumed: kernels come close to a halved peak, and none is faster than FlashAttention-2.
tuning: {matmul_efficiency: 0.9, attention_efficiency: 0.75, flash2_efficiency: 1}
