"""Reading a model type that has no entry of ours, from the modules that the transformers library builds for it."""
