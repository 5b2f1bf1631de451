"""All that meshsweep knows of Megatron-LM. `adapter.py` holds its `Trainer`."""
