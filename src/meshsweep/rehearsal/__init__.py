"""A SLURM cluster on one machine, to rehearse a sweep on."""
