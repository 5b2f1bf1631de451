"""All that meshsweep knows of torchtitan. `adapter.py` holds its `Trainer`."""
