#!/usr/bin/env bash
# Installs Hugging Face's datasets into DIR, for the exported fine-tuning job of the tests (MESHSWEEP_DATASETS=DIR).
# It stays out of the environment, since pandas would use its pyarrow, which meshsweep's users do not have.
set -euo pipefail
folder=${1:?usage: set-up-datasets.sh DIR}

python -m pip install --quiet --no-deps --no-compile --upgrade --target "$folder" \
  datasets==5.2.0 pyarrow==27.0.0 dill==0.4.1 multiprocess==0.70.19 xxhash==4.1.0
