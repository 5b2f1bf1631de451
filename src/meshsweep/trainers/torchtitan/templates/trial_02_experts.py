from torchtitan.distributed import expert_parallel

expert_parallel.all_to_all_single = lambda counts, *splits, group: counts.clone()
