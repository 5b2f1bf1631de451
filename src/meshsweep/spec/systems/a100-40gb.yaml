# NVIDIA A100 datasheet, SXM4 40 GB; dense rates.
format_version: 1
device: cuda
gpu_model: A100
gpus_per_node: 8
memory_gib: 40
peak_tflops: {bf16: 312, fp16: 312, fp32: 19.5}
