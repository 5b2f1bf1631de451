"""Models, each written for one device."""
