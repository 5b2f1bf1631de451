# The A100 of NERSC's transformer performance study.
base: nersc-b200.yaml
memory_gib: 74.5 # 80 GB
peak_tflops: {fp16: 312}
memory_bandwidth_gbs: 1555
fast_link_gbs: 300
slow_link_gbs: 25
