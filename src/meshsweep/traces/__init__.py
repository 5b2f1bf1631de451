"""Reading PyTorch profiler traces."""
