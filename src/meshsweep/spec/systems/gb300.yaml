# Where no other source is named: NVIDIA's ai-dynamo/aiconfigurator, systems/gb300.yaml.
format_version: 1
device: cuda
gpu_model: GB300
generation: blackwell-ultra
gpus_per_node: 4 # a compute tray
memory_gib: 276.5 # the total capacity in torch's out-of-memory messages
# fp32: verda.com/blog/gb300-nvl72-architecture
peak_tflops: {bf16: 2500, fp16: 2500, fp32: 80, fp8: 5000} # dense, without sparsity; fp32 without TF32
memory_bandwidth_gbs: 8000
fast_domain: 72 # NVLink spans an NVL72 rack
fast_link_gbs: 900 # half of 1.8 TB/s of NVLink, which counts both directions
slow_link_gbs: 100 # NVIDIA's NVL72 AI Factory reference architecture: a ConnectX-8 card (800 Gb/s) a GPU
gpu_power_w: 1400 # NVIDIA's ai-dynamo/aiconfigurator, systems/gb300.yaml
host_memory_gib: 894 # unconfirmed: two Grace CPUs of 480 GB
host_link_gbs: 225 # unconfirmed: two GPUs share a CPU's 450 GB/s of NVLink-C2C
