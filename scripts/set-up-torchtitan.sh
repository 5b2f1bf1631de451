#!/usr/bin/env bash
# Installs torchtitan 0.4 into DIR for tests/trainers/test_torchtitan.py, which finds it through MESHSWEEP_TORCHTITAN_04=DIR.
# It runs on the active environment's torch: its full set of dependencies is for GPUs.
set -euo pipefail
folder=${1:?usage: set-up-torchtitan.sh DIR}

install=(python -m pip install --quiet --no-deps --no-compile --upgrade --target)
"${install[@]}" "$folder" torchtitan==0.4.0 spmd_types==0.3.1 attn-gym==0.0.17 torch_remat==0.2.2 \
  torch_checkpointing==0.1.1 grain==0.2.18 absl-py==2.5.1 array-record==0.10.0 cloudpickle==3.1.3 etils==1.15.0 \
  importlib_resources==7.1.0 portpicker==1.6.0 zipp==4.1.2
# The FP8 converters of torchtitan 0.2, which is in the environment itself.
"${install[@]}" "$folder/for-0.2" torchao==0.16.0
