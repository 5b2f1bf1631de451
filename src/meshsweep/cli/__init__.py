"""The meshsweep command."""
