"""Find the fastest way to train a transformer on a GPU cluster, and why."""

__version__ = "0.3.0"
