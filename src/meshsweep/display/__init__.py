"""What a terminal or a pipe shows of a sweep's progress."""
