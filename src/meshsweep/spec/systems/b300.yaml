# Where no other source is named: NVIDIA's ai-dynamo/aiconfigurator, systems/b300_sxm.yaml.
format_version: 1
device: cuda
gpu_model: B300
generation: blackwell-ultra
gpus_per_node: 8
memory_gib: 267.69 # the total capacity in torch's out-of-memory messages
# fp32: glennklockwood.com/garden/processors/B300
peak_tflops: {bf16: 2250, fp16: 2250, fp32: 75, fp8: 4500} # dense, without sparsity; fp32 without TF32
memory_bandwidth_gbs: 7750
fast_link_gbs: 900 # half of 1.8 TB/s of NVLink, which counts both directions
slow_link_gbs: 100 # an 800 Gb/s card a GPU
gpu_power_w: 1100 # NVIDIA's ai-dynamo/aiconfigurator, systems/b300_sxm.yaml
host_memory_gib: 2048 # unconfirmed: DGX B300
host_link_gbs: 63 # unconfirmed: PCIe 5
