"""Cost models: the time and memory of a layer at any size, from a layer benchmark."""
