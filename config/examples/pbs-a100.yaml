# A PBS Pro site with 4 A100s a node and Cray's mpiexec. Run it with --profile profiles/pbs.
system: {base: a100-40gb, gpus_per_node: 4}
cluster:
  partition: prod # the queue
  account: my-project
  cpus_per_gpu: 8
  time_limit: 20
  submit_options: ["-l filesystems=home"]
  launch_options: [--ppn, "1", --cpu-bind, none]
  modules: [conda]
  setup: conda activate base
  python: python
  max_jobs: 10
experiments:
  vit-large:
    model: vit-large
    nnodes: [1, 2]
    image_size: 1024
    global_batch_size: 64
    tp: [1, 2]
    pp: 1
    cp: [1, 4]
    micro_batch_size: [1, 2]
    zero_stage: [1, 3]
