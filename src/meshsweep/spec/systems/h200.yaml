# Where no other source is named: NVIDIA H200 datasheet, SXM.
format_version: 1
device: cuda
gpu_model: H200
generation: hopper
gpus_per_node: 8 # DGX H200
memory_gib: 139.8 # the total capacity in torch's out-of-memory messages
# fp8: as h100-sxm; NVIDIA's ai-dynamo/aiconfigurator, systems/h200_sxm.yaml, has 1978
peak_tflops: {bf16: 989.4, fp16: 989.4, fp32: 67, fp8: 1978.9} # dense, without sparsity; fp32 without TF32
memory_bandwidth_gbs: 4800
fast_link_gbs: 450 # half of 900 GB/s of NVLink, which counts both directions
slow_link_gbs: 50 # DGX H200: a 400 Gb/s card a GPU
gpu_power_w: 700 # NVIDIA's ai-dynamo/aiconfigurator, systems/h200_sxm.yaml
host_memory_gib: 2048 # unconfirmed: DGX H200
host_link_gbs: 63 # PCIe 5
