"""Advice on a job that a user already has."""
