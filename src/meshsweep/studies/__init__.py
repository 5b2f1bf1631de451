"""What-if studies: the best layouts on systems that need not exist."""
