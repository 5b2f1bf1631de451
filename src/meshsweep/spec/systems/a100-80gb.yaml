# Where no other source is named: NVIDIA A100 datasheet, SXM4 80 GB.
format_version: 1
device: cuda
gpu_model: A100
generation: ampere
gpus_per_node: 8 # DGX A100
memory_gib: 79.15 # the total capacity in torch's out-of-memory messages
peak_tflops: {bf16: 312, fp16: 312, fp32: 19.5} # dense, without sparsity; fp32 without TF32
memory_bandwidth_gbs: 2039
fast_link_gbs: 300 # half of 600 GB/s of NVLink, which counts both directions
slow_link_gbs: 25 # DGX A100: a 200 Gb/s card a GPU
gpu_power_w: 400 # NVIDIA's ai-dynamo/aiconfigurator, systems/a100_sxm.yaml
host_memory_gib: 2048 # unconfirmed: DGX A100
host_link_gbs: 15.75 # unconfirmed: in a DGX A100, two GPUs share a PCIe 4 link
