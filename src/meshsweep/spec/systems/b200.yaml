# NVIDIA HGX B200 datasheet, for one of its eight GPUs; dense rates.
format_version: 1
device: cuda
gpu_model: B200
gpus_per_node: 8
memory_gib: 179
peak_tflops: {bf16: 2250, fp16: 2250, fp32: 75}
