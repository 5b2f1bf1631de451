"""Takes the memory that NCCL would, and then runs a script or `-m MODULE` as Python does."""

import os
import runpy
import sys

import torch

room_bytes = int(sys.argv[1])
room = torch.empty(room_bytes, dtype=torch.uint8, device="cuda")
with open(os.path.join(os.environ["MESHSWEEP_RUN_DIR"], "nccl_room_bytes.txt"), "w") as file:
    file.write(str(room_bytes))
if sys.argv[2] == "-m":
    sys.argv, sys.path[0] = sys.argv[3:], os.getcwd()
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
else:
    sys.argv, sys.path[0] = sys.argv[2:], os.path.dirname(os.path.realpath(sys.argv[2]))
    runpy.run_path(sys.argv[0], run_name="__main__")
