# Where no other source is named: NVIDIA's ai-dynamo/aiconfigurator, systems/l40s.yaml.
format_version: 1
device: cuda
gpu_model: L40S
gpus_per_node: 8
memory_gib: 44.39 # the total capacity in torch's out-of-memory messages
# fp32: unconfirmed, NVIDIA L40S datasheet
peak_tflops: {bf16: 362.05, fp16: 362.05, fp32: 91.6, fp8: 733} # dense, without sparsity; fp32 without TF32
memory_bandwidth_gbs: 864
fast_link_gbs: 31.5 # PCIe 4
fast_topology: pcie
slow_link_gbs: 25 # a 200 Gb/s card a GPU
gpu_power_w: 350
host_memory_gib: 512 # assumed
host_link_gbs: 15.75 # assumed: two GPUs share a PCIe 4 link
tuning: {flash2_efficiency: 1} # assumed: there is no faster kernel for this GPU
