# Snakemake's submit command. It leaves the job's ticket for the dispatcher, which talks to the scheduler.
: >"$MESHSWEEP_SPOOL/wanted/$1" && echo "$1"
