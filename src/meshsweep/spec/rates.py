"""Throughput, TFLOP/s and MFU from a step time: the same for every trainer."""

from meshsweep.spec.run import Row, Run


def rates(run: Run, step_time_s: float, peak_tflops: float | None) -> Row:
    tokens_per_gpu_s = run.tokens_per_step / step_time_s / run.layout.gpus
    full, causal = (run.flops_per_token(is_causal) * tokens_per_gpu_s / 1e12 for is_causal in (False, True))
    row = {"step_time_s": step_time_s, "tok/s/gpu": tokens_per_gpu_s, "model_tflops": full}
    if peak_tflops:
        row |= {"mfu": 100 * full / peak_tflops, "mfu_causal": 100 * causal / peak_tflops, "peak_tflops": peak_tflops}
    return row
