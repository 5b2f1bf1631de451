# NVIDIA GH200 datasheet, 96 GB of HBM3; dense rates, which are half of those quoted with sparsity.
format_version: 1
device: cuda
gpu_model: GH200
gpus_per_node: 4
memory_gib: 95
peak_tflops: {bf16: 989.4, fp16: 989.4, fp32: 67}
