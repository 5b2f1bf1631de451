"""Readers for what trainers and nccl-tests print."""
