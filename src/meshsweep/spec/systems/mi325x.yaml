# It has the compute dies of mi300x, whose peaks and links it shares. The rest is unconfirmed: AMD's data sheet.
format_version: 1
device: cuda
gpu_model: MI325X
gpus_per_node: 8 # AMD's eight-GPU platform
memory_gib: 255.98 # unconfirmed: what torch reports of 256 GB
peak_tflops: {bf16: 1307.4, fp16: 1307.4, fp32: 163.4, fp8: 2614.9} # dense, without sparsity; fp32 without TF32
memory_bandwidth_gbs: 6000
fast_link_gbs: 448 # half of seven Infinity Fabric links of 128 GB/s, which counts both directions
fast_topology: mesh # one link to each other GPU
slow_link_gbs: 50 # assumed: a 400 Gb/s card a GPU
gpu_power_w: 1000
host_memory_gib: 2048 # assumed: as much as its GPUs have
host_link_gbs: 63 # PCIe 5
