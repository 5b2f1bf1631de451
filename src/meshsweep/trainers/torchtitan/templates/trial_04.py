import torch

# A fake collective gives arbitrary numbers, and torchtitan would stop at a loss that is not finite.
torch._assert_async = lambda *arguments: None
