"""Readers for what trainers, profilers and schedulers write."""
