# The H200 of NERSC's transformer performance study.
base: nersc-b200.yaml
memory_gib: 131.3 # 141 GB
peak_tflops: {fp16: 989.4}
memory_bandwidth_gbs: 4800
fast_link_gbs: 450
slow_link_gbs: 50
