# Where no other source is named: AMD's ROCm/system-acceptance-docs, gpus/mi355x.md.
format_version: 1
device: cuda
gpu_model: MI355X
gpus_per_node: 8
memory_gib: 287.98 # the total capacity in torch's out-of-memory messages
# bf16 and fp16: torchtitan's get_peak_flops. fp8: AMD's ISSCC talk, as world-today-news.com reports it.
# fp32: svethardware.cz's report of the launch.
peak_tflops: {bf16: 2500, fp16: 2500, fp32: 157.3, fp8: 5000} # dense, without sparsity; fp32 without TF32
memory_bandwidth_gbs: 8000 # theregister.com/2025/06/12/amd_mi355x
# A link's rate: humeconsulting.co/amd-mi355x-strong-node-level-inference-but-not-yet-rack-scale
fast_link_gbs: 535 # half of seven Infinity Fabric links of about 153 GB/s, which counts both directions
fast_topology: mesh # one link to each other GPU
slow_link_gbs: 50 # a 400 Gb/s card a GPU
gpu_power_w: 1400 # tomshardware.com/pc-components/gpus/amds-instinct-mi355x-accelerator-will-consume-1-400-watts
host_memory_gib: 2304 # unconfirmed: as much as its GPUs have
host_link_gbs: 63 # unconfirmed: PCIe 5
