# NVIDIA A100 datasheet, SXM4 80 GB; dense rates.
format_version: 1
device: cuda
gpu_model: A100
gpus_per_node: 8
memory_gib: 80
peak_tflops: {bf16: 312, fp16: 312, fp32: 19.5}
