# Where no other source is named: NVIDIA HGX B200 datasheet, for one of its eight GPUs.
format_version: 1
device: cuda
gpu_model: B200
generation: blackwell
gpus_per_node: 8 # DGX B200
memory_gib: 178.35 # the total capacity in torch's out-of-memory messages
# fp8: NVIDIA's ai-dynamo/aiconfigurator, systems/b200_sxm.yaml
peak_tflops: {bf16: 2250, fp16: 2250, fp32: 75, fp8: 4500} # dense, without sparsity; fp32 without TF32
memory_bandwidth_gbs: 7700
fast_link_gbs: 900 # half of 1.8 TB/s of NVLink, which counts both directions
slow_link_gbs: 50 # DGX B200: a 400 Gb/s card a GPU
gpu_power_w: 1000 # NVIDIA's ai-dynamo/aiconfigurator, systems/b200_sxm.yaml
host_memory_gib: 2048 # unconfirmed: DGX B200
host_link_gbs: 63 # PCIe 5
