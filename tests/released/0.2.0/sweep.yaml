# One of everything that a results folder can hold.
system: {base: local, device: cpu, gpus_per_node: 2, memory_gib: 1}
network_bench: {max_bytes: 16Ki, collectives: [all_reduce, all_gather]}
experiments:
  built-in:
    {model: llama-tiny, gpus: [1, 2], seq_len: 16, global_batch_size: 4, micro_batch_size: 2, pp: 1, steps: 5,
     profiler: true, verify: layers, train_tokens: 1G}
  plug-in:
    {trainer: toy, trainer_options: {step_ms: 200}, model: gpt-tiny, gpus: 1, seq_len: 16, global_batch_size: 4,
     micro_batch_size: [1, 2], steps: 4}
  fallback: &scripted
    trainer: command
    trainer_options:
      command: |
        [ $(({micro_batch_size} * {seq_len})) -lt 64 ] || exec echo 'RuntimeError: CUDA error: out of memory'
        for step in 1 2 3 4; do echo "step $step took 0.0$((60 / {micro_batch_size}))"; done
      pattern: 'step (?P<step>\d+) took (?P<step_time_s>\S+)'
      workdir: /
    model: llama-tiny
    gpus: 1
    seq_len: 16
    global_batch_size: 8
    micro_batch_size: [4, 8]
    steps: 4
  guided: {<<: *scripted, seq_len: 4, micro_batch_size: [1, 2, 4, 8], search: guided, budget: {runs: 2, runs_per_round: 1}}
  longest: {<<: *scripted, micro_batch_size: 1, longest: {axis: seq_len, step: 16}}
  experts:
    {model: mixtral-tiny, gpus: 2, ep: [1, 2], tp: 1, pp: 1, seq_len: 16, global_batch_size: 4, micro_batch_size: 2, steps: 3}
  broken: {<<: *scripted, micro_batch_size: 1, trainer_options: {command: exit 3, workdir: /}}
layer_costs:
  tiny: {model: llama-tiny, micro_batch_size: [1, 2], seq_len: [16, 32], iterations: 2, timed_s: 0.05}
studies:
  what-if: {model: llama-8B, system: h100-sxm, seq_len: 4096, global_batch_size: 64, gpus: 16, keep: 2}
