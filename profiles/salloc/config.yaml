# Each run is a job step in the allocation that salloc gave you. Its settings are under `cluster` in the config.
default-resources:
  scheduler: salloc
executor: cluster-generic
cluster-generic-submit-cmd: sh "$MESHSWEEP_COMMANDS/submit.sh" {params.ticket}
cluster-generic-status-cmd: sh "$MESHSWEEP_COMMANDS/status.sh"
cluster-generic-cancel-cmd: "true"
jobs: unlimited
local-cores: 2
# The status command reads a file. The scheduler itself is asked once every cluster.poll_s.
seconds-between-status-checks: 1
max-status-checks-per-second: 1000
max-jobs-per-timespan: 1000/1s
