# This machine, as it is found. Its peak FLOP/s is measured.
format_version: 1
device: auto
