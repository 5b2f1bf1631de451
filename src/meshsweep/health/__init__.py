"""Finding slow devices and nodes, against their peers."""
