# Where no other source is named: AMD Instinct MI300X data sheet.
format_version: 1
device: cuda
gpu_model: MI300X
gpus_per_node: 8 # AMD's eight-GPU platform
memory_gib: 191.98 # the total capacity in torch's out-of-memory messages
# fp8: ROCm documentation, "AMD Instinct MI300 series microarchitecture"
peak_tflops: {bf16: 1307.4, fp16: 1307.4, fp32: 163.4, fp8: 2614.9} # dense, without sparsity; fp32 without TF32
memory_bandwidth_gbs: 5300
fast_link_gbs: 448 # half of seven Infinity Fabric links of 128 GB/s, which counts both directions
fast_topology: mesh # one link to each other GPU
slow_link_gbs: 50 # AMD's eight-GPU platform with a 400 Gb/s card a GPU
gpu_power_w: 750 # gpu.blog/gpus/instinct-mi300x-mi300x
host_memory_gib: 1536 # unconfirmed: as much as its GPUs have
host_link_gbs: 63 # PCIe 5
