"""What runs on the devices. It needs only torch, PyYAML and the standard library."""
