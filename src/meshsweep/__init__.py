"""Find the fastest way to train a transformer on a GPU cluster, and why."""

from meshsweep import aliases

__version__ = "0.3.0"

aliases.install()
