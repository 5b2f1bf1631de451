# Snakemake applies this profile by itself, beside any other.
cores: all
# The rules share one sweep in memory, and cost no process each.
force-use-threads: true
# meshsweep locks the results folder itself, with a lock that a kill releases.
nolock: true
rerun-incomplete: true
# A job is run again when its own settings change, and never because the code did.
rerun-triggers: mtime
scheduler: greedy
