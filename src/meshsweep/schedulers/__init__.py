"""The places where jobs can run: this machine, SLURM's queue, an allocation, and PBS."""
