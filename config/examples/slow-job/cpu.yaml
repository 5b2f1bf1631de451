# Rough figures for one core of a CPU, which stands in for a GPU.
name: two-cores
device: cpu
gpus_per_node: 2
memory_gib: 2
peak_tflops: 0.05
memory_bandwidth_gbs: 10
fast_link_gbs: 1
slow_link_gbs: 1
