# NVIDIA publishes no datasheet. Where no other source is named: willitrunai.com/es/gpus/h20-96gb.
format_version: 1
device: cuda
gpu_model: H20
generation: hopper
gpus_per_node: 8 # assumed: an HGX board
memory_gib: 95 # unconfirmed: what torch reports of 96 GB
# fp32: zangshuxian.com/new/674733024499207168. fp8: unconfirmed, as its INT8.
peak_tflops: {bf16: 148, fp16: 148, fp32: 44, fp8: 296} # dense, without sparsity; fp32 without TF32
memory_bandwidth_gbs: 4000
fast_link_gbs: 450 # half of 900 GB/s of NVLink, which counts both directions
slow_link_gbs: 25 # assumed: a 200 Gb/s card a GPU
gpu_power_w: 400
host_memory_gib: 1024 # assumed
host_link_gbs: 63 # unconfirmed: PCIe 5
# Assumed: its tensor cores are capped far below what its power and its memory could feed.
tuning: {matmul_efficiency: 0.9, attention_efficiency: 0.75, flash2_efficiency: 0.7}
