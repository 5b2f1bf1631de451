"""Models of step time and memory, evaluated on arrays of runs. Nothing here imports torch."""
