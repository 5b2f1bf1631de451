# NVIDIA H100 datasheet, SXM5; dense rates, which are half of those quoted with sparsity.
format_version: 1
device: cuda
gpu_model: H100 80GB HBM3
gpus_per_node: 8
memory_gib: 80
peak_tflops: {bf16: 989.4, fp16: 989.4, fp32: 67}
