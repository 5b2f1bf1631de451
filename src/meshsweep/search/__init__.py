"""Guided search: which runs to measure next, and how sure the answer is."""
