# Where no other source is named: NVIDIA's ai-dynamo/aiconfigurator, systems/gb200.yaml.
format_version: 1
device: cuda
gpu_model: GB200
generation: blackwell
gpus_per_node: 4 # DGX GB200 user guide: a compute tray
memory_gib: 184.31 # the total capacity in torch's out-of-memory messages
# fp32: half of a two-GPU superchip's 160, from hmc-tech.com/gpu/nvidia-gb200-vs-nvidia-h100-sxm
peak_tflops: {bf16: 2500, fp16: 2500, fp32: 80, fp8: 5000} # dense, without sparsity; fp32 without TF32
memory_bandwidth_gbs: 8000
fast_domain: 72 # DGX GB200 user guide: NVLink spans an NVL72 rack
fast_link_gbs: 900 # half of 1.8 TB/s of NVLink, which counts both directions
slow_link_gbs: 50 # DGX GB200 user guide: a 400 Gb/s card a GPU
gpu_power_w: 1200 # NVIDIA's ai-dynamo/aiconfigurator, systems/gb200.yaml
host_memory_gib: 894 # unconfirmed: two Grace CPUs of 480 GB
host_link_gbs: 225 # unconfirmed: two GPUs share a CPU's 450 GB/s of NVLink-C2C
