# The Workstation Edition; the Server and Max-Q editions are slower.
# Where no other source is named: hmc-tech.com/gpu/nvidia-rtx-pro-6000-blackwell-vs-amd-radeon-pro-duo-polaris.
format_version: 1
device: cuda
gpu_model: RTX PRO 6000 Blackwell Workstation
gpus_per_node: 8 # assumed
memory_gib: 94.97 # the total capacity in torch's out-of-memory messages
peak_tflops: {bf16: 503.8, fp16: 503.8, fp32: 126, fp8: 1007.6} # dense, without sparsity; fp32 without TF32
memory_bandwidth_gbs: 1792 # gpu.name/posts/nvidia-unveils-rtx-pro-6000-blackwell-gpu-with-24-064-cores-and-96gb-memory
fast_link_gbs: 63 # PCIe 5
fast_topology: pcie
slow_link_gbs: 12.5 # assumed: two 400 Gb/s cards a node
gpu_power_w: 600
host_memory_gib: 1024 # assumed
host_link_gbs: 63 # PCIe 5
tuning: {flash2_efficiency: 1} # assumed: there is no faster kernel for this GPU
