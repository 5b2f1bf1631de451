# Where no other source is named: waredb.com/processor/nvidia-geforce-rtx-4090.
format_version: 1
device: cuda
gpu_model: RTX 4090
gpus_per_node: 8 # assumed
memory_gib: 23.6 # the total capacity in torch's out-of-memory messages
# With sums in fp32, as training has them, which halves a GeForce's rate.
peak_tflops: {bf16: 165.2, fp16: 165.2, fp32: 82.6, fp8: 330.3} # dense, without sparsity; fp32 without TF32
memory_bandwidth_gbs: 1008
fast_link_gbs: 15.75 # assumed: half of PCIe 4, since a GeForce sends to its peers through the host's memory
fast_topology: pcie
slow_link_gbs: 0.39 # assumed: 25 Gb/s Ethernet a node
gpu_power_w: 450 # hmc-tech.com/gpus/nvidia-geforce-rtx-4090-vs-nvidia-rtx-pro-5000-blackwell
host_memory_gib: 512 # assumed
host_link_gbs: 31.5 # PCIe 4
# Assumed: kernels come close to a halved peak, and none is faster than FlashAttention-2.
tuning: {matmul_efficiency: 0.9, attention_efficiency: 0.75, flash2_efficiency: 1}
