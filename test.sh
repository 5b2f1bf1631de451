#!/usr/bin/env bash
# Sets up .venv and runs the tests. --quick leaves out the slow ones, and --all adds the thorough ones.
# Other arguments go to pytest.
set -euo pipefail
source "$(dirname "$0")/scripts/set-up.sh" pinned,dev
case ${1:-} in
  --quick) set -- -m "not slow" "${@:2}" ;;
  --all) shift ;;
  *) set -- -m "not thorough" "$@" ;;
esac
# Some tests time real jobs, which more processes than cores would disturb.
# Both cores are then busy, so the further threads of NumPy and torch would only spin.
export OMP_NUM_THREADS=1
exec python -m pytest --numprocesses 2 --dist loadgroup "$@"
