# Snakemake's status command. After a restart Snakemake asks without submitting, so asking leaves a ticket too.
if [ -e "$MESHSWEEP_SPOOL/ended/$1" ]; then
  echo success
else
  [ -e "$MESHSWEEP_SPOOL/wanted/$1" ] || : >"$MESHSWEEP_SPOOL/wanted/$1"
  echo running
fi
