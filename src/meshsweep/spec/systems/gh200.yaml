# Where no other source is named: NVIDIA GH200 datasheet, 96 GB of HBM3.
format_version: 1
device: cuda
gpu_model: GH200
generation: grace-hopper
gpus_per_node: 4 # four-way HPE Cray EX nodes
memory_gib: 94.5 # the total capacity in torch's out-of-memory messages
# fp8: as h100-sxm, whose other peaks it shares
peak_tflops: {bf16: 989.4, fp16: 989.4, fp32: 67, fp8: 1978.9} # dense, without sparsity; fp32 without TF32
memory_bandwidth_gbs: 4000
fast_link_gbs: 450 # half of 900 GB/s of NVLink, which counts both directions
fast_topology: mesh # four-way nodes have no NVSwitch
slow_link_gbs: 25 # four-way HPE Cray EX nodes: a 200 Gb/s card a GPU
host_memory_gib: 447 # unconfirmed: four Grace CPUs of 120 GB
host_link_gbs: 450 # half of 900 GB/s of NVLink-C2C, which counts both directions
