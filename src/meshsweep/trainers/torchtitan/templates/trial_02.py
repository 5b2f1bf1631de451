import os

import torch

torch.distributed.init_process_group("fake", rank=int(os.environ["RANK"]), world_size=int(os.environ["WORLD_SIZE"]))
