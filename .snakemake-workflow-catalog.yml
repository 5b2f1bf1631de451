usage:
  mandatory-flags:
    desc: >-
      None. Install the package first with `pip install .`. On a cluster, add `--profile profiles/slurm`,
      `profiles/salloc` or `profiles/pbs`.
    flags:
  software-stack-deployment:
    conda: false
    singularity: false
    singularity+conda: false
  report: true
