"""Older results, as rows of the run table."""
