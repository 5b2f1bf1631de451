"""All that meshsweep knows of nanotron. `adapter.py` holds its `Trainer`."""
