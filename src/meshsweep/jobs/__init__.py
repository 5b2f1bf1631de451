"""A user's own job: the settings in its files, the GPUs that it asks for, and edits to it."""
