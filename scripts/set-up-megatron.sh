#!/usr/bin/env bash
# Puts Megatron into DIR for tests/trainers/test_megatron.py, which finds it through MESHSWEEP_MEGATRON=DIR.
# It runs on the torch of the active environment: its own dependencies are for GPUs.
set -euo pipefail
folder=${1:?usage: set-up-megatron.sh DIR}
version=0.21.0
[ ! -d "$folder/megatron_core-$version.dist-info" ] || exit 0
# It asks for Python 3.12. All that it uses of that is typing.override, which the test supplies.
python -m pip install --quiet --disable-pip-version-check --no-deps --ignore-requires-python --upgrade \
  --target "$folder" "megatron-core==$version" einops==0.8.2
