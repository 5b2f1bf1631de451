# AMD Instinct MI300X data sheet; dense rates.
format_version: 1
device: cuda
gpu_model: MI300X
gpus_per_node: 8
memory_gib: 192
peak_tflops: {bf16: 1307.4, fp16: 1307.4, fp32: 163.4}
